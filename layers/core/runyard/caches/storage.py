"""Lists and removes the cache's entries in the bucket, and lends hosts access to them."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from runyard.aws.bucket import S3Bucket
from runyard.protocol.cache import (
    Grant,
    Manifest,
    are_of_several_uploads,
    data_prefix,
    is_manifest,
    reservations_prefix,
    scope_of,
    use_marker,
    use_markers_prefix,
)
from runyard.protocol.storage import Access

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_sts import STSClient

MAX_MANIFEST_BYTES = 8 << 20
"""This is enough for the most blocks that an entry may have."""
REMOVAL_BATCH = 1000
"""S3 deletes this many objects in one request."""


@dataclass
class StoredEntry:
    """An entry or a copy, with all of its objects. Without a manifest, it is an upload that has not been committed."""

    manifest: str | None = None
    saved_at: float = 0
    used_at: float = 0
    size: int = 0
    others: list[str] = field(default_factory=list)
    chunks: dict[str, tuple[float, int]] = field(default_factory=dict)
    """This has the time and the size of each of `others` that is a chunk."""

    @property
    def was_uploaded_twice(self) -> bool:
        return are_of_several_uploads(name.rpartition("/")[2] for name in self.chunks)


def session_policy(bucket_arn: str, grant: Grant) -> dict[str, Any]:
    """Returns a policy that reads and lists only the grant's scopes, and writes only to the one that it may."""
    readable = [f"{scope}*" for scope in grant.reads]
    writable = [f"{use_markers_prefix(grant.repository)}*", *([f"{grant.writes}*"] if grant.writes else [])]
    statements: list[dict[str, Any]] = [
        {"Action": ["s3:GetObject"], "Resource": [f"{bucket_arn}/{each}" for each in readable]},
        {"Action": ["s3:PutObject"], "Resource": [f"{bucket_arn}/{each}" for each in writable]},
        {"Action": ["s3:ListBucket"], "Resource": [bucket_arn], "Condition": {"StringLike": {"s3:prefix": readable}}},
    ]
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **each} for each in statements]}


class CacheStorage:
    """The cache's part of the installation's bucket."""

    def __init__(self, s3: "S3Client", bucket: str, deadline: float = math.inf, kept_for_removal: float = 0) -> None:
        """The deadline is a time of `time.monotonic`. Listings of entries end `kept_for_removal` seconds before it."""
        self._s3, self._bucket = s3, bucket
        self._deadline, self._listing_deadline = deadline, deadline - kept_for_removal

    async def folders(self, prefix: str) -> list[str]:
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/")
        return await asyncio.to_thread(lambda: [x["Prefix"] for page in pages for x in page.get("CommonPrefixes", [])])

    async def entries(self, repository: str) -> list[StoredEntry]:
        """Returns everything under a repository's prefix, the most recently used first.

        It raises `TimeoutError` if it has a page to read after the deadline for listings.
        """
        return await asyncio.to_thread(self._entries, repository)

    def _entries(self, repository: str) -> list[StoredEntry]:
        by_data: dict[str, StoredEntry] = defaultdict(StoredEntry)
        markers: dict[str, float] = {}
        self._check_time_to_list(repository)
        for page in self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=repository):
            if page.get("IsTruncated"):
                self._check_time_to_list(repository)
            for each in page.get("Contents", []):
                name, at = each["Key"], each["LastModified"].timestamp()
                if name.startswith(use_markers_prefix(repository)):
                    markers[name] = at
                    continue
                if is_manifest(name):
                    entry = by_data[data_prefix(name)]
                    entry.manifest, entry.saved_at = name, at
                else:
                    is_reservation = name.startswith(reservations_prefix(scope_of(name)))
                    entry = by_data[name if is_reservation else name.rpartition("/")[0] + "/"]
                    entry.others.append(name)
                    entry.chunks[name] = at, each["Size"]
                entry.size, entry.used_at = entry.size + each["Size"], max(entry.used_at, at)
        for entry in by_data.values():
            if entry.manifest and (marker := use_marker(entry.manifest)) in markers:
                entry.used_at = max(entry.used_at, markers.pop(marker))
                entry.others.append(marker)
        strays = [StoredEntry(used_at=at, others=[name]) for name, at in markers.items()]
        return sorted([*by_data.values(), *strays], key=lambda entry: -entry.used_at)

    def _check_time_to_list(self, repository: str) -> None:
        if time.monotonic() >= self._listing_deadline:
            raise TimeoutError(f"s3://{self._bucket}/{repository} has too many objects to list in time")

    async def without_spare_chunks(self, entry: StoredEntry) -> list[StoredEntry]:
        """Returns the entry and then, as an upload that was not committed, any chunks that its manifest does not name.

        Jobs that save one key at the same time all upload their chunks, and only the first manifest stands.
        """
        if not (entry.manifest and entry.was_uploaded_twice):
            return [entry]
        named = await asyncio.to_thread(self._chunks_named_by, entry.manifest)
        if named is None or not (spare := {name: it for name, it in entry.chunks.items() if name not in named}):
            return [entry]
        size, written_at = sum(size for _, size in spare.values()), max(at for at, _ in spare.values())
        own = replace(entry, size=entry.size - size, others=[name for name in entry.others if name not in spare])
        return [own, StoredEntry(used_at=written_at, size=size, others=[*spare])]

    def _chunks_named_by(self, manifest: str) -> set[str] | None:
        """Returns None if the manifest has gone or is damaged."""
        try:
            stored = self._s3.get_object(Bucket=self._bucket, Key=manifest)["Body"].read(MAX_MANIFEST_BYTES)
        except ClientError:
            return None
        decoded = Manifest.decode(manifest, stored)
        return {data_prefix(manifest) + chunk.name for chunk in decoded.chunks} if decoded else None

    async def remove(self, entries: list[StoredEntry]) -> None:
        """Removes the manifests first, so that no job finds an entry that has lost its chunks."""
        await self.remove_objects(entry.manifest for entry in entries if entry.manifest)
        await self.remove_objects(name for entry in entries for name in entry.others)

    async def remove_in_time(self, entries: list[StoredEntry]) -> int:
        """Removes entries in their order until the deadline, and returns how many have lost their manifests.

        If the deadline leaves some of their chunks, the sweep takes those for an upload that was not committed.
        """
        removed = 0
        while removed < len(entries) and time.monotonic() < self._deadline:
            batch = entries[removed : removed + REMOVAL_BATCH]
            await self.remove_objects(entry.manifest for entry in batch if entry.manifest)
            removed += len(batch)
            others = [name for entry in batch for name in entry.others]
            for at in range(0, len(others), REMOVAL_BATCH):
                if time.monotonic() >= self._deadline:
                    break
                await self.remove_objects(others[at : at + REMOVAL_BATCH])
        return removed

    async def remove_objects(self, names: Iterable[str]) -> None:
        await S3Bucket(self._s3, self._bucket).delete("", list(names))

    async def lend(self, sts: "STSClient", role: str, runner: str, grant: Grant) -> Access:
        policy = session_policy(f"arn:{role.split(':')[1]}:s3:::{self._bucket}", grant)
        return await S3Bucket(self._s3, self._bucket).assume(sts, role, runner, policy, grant.repository)
