"""Finds entries in the bucket by GitHub's rules, and the copies of blobs that GitHub has named."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

from runyard.protocol.cache import (
    MAX_ESCAPED_KEY,
    Grant,
    Manifest,
    copied_chunk,
    copy_name,
    entry_name,
    escape_key,
    scope_of,
    unescape_key,
    use_marker,
)
from runyard_host.services.bucket import BucketError, Listed
from runyard_host.services.cache.chunks import CHUNK_BYTES
from runyard_host.services.cache.github import GitHubBlob, blob_path
from runyard_host.services.cache.job import Job

MARK_USE_AFTER = 12 * 3600
"""A restore is not recorded for an entry that is younger than this, which saves a write for each small entry."""
MOST_TIES = 16


@dataclass(frozen=True)
class Entry:
    """Something that can be restored. For a copy, `original` can supply any chunk that is missing."""

    name: str
    manifest: Manifest
    original: GitHubBlob | None = None

    @property
    def key(self) -> str:
        return unescape_key(self.name.rpartition("/")[2])


def can_store(*keys: str) -> bool:
    return all(0 < len(key) <= 512 and len(escape_key(key)) <= MAX_ESCAPED_KEY for key in keys)


async def exists(job: Job, name: str) -> bool:
    return [each.name for each in await job.bucket.starting_with(name, first_only=True)] == [name]


async def load(job: Job, name: str) -> Entry | None:
    if (stored := await job.bucket.get(name)) is None:
        return None
    if manifest := Manifest.decode(name, stored):
        return Entry(name, manifest)
    job.found_damaged(name)
    return None


async def publish(job: Job, name: str, manifest: Manifest) -> None:
    """Writes a manifest. The first of an entry's stands, while a copy follows GitHub's blob."""
    stored = manifest.encode(name)
    await job.bucket.put(name, len(stored), lambda: stored, replace=bool(manifest.etag))


async def find(job: Job, grant: Grant, keys: list[str], version: str) -> Entry | None:
    """Tries each scope in turn, and within it each key: first exactly, and then as a prefix of the newest entry's."""
    prefixes = [entry_name(scope, version, key) for scope in grant.reads for key in keys]
    if entry := await load(job, prefixes[0]):
        return _used(job, entry)
    listings = (job.bucket.starting_with(prefix, narrow=partial(_candidates, prefix)) for prefix in prefixes)
    for listed in await asyncio.gather(*listings):
        if loaded := [entry for entry in await asyncio.gather(*(load(job, each.name) for each in listed)) if entry]:
            return _used(job, max(loaded, key=lambda entry: entry.manifest.saved_at))
    return None


def _candidates(prefix: str, listed: list[Listed]) -> list[Listed]:
    """Returns the exact match, or else the newest."""
    if listed and listed[0].name == prefix:
        return listed[:1]
    # S3's times are whole seconds, and BuildKit saves its indexes faster than that.
    newest = max((each.modified for each in listed), default="")
    return [each for each in listed if each.modified == newest][-MOST_TIES:]


async def find_copy(job: Job, grant: Grant, key: str, url: str) -> Entry | None:
    """Returns the copy of the blob at GitHub's URL, which may have no chunk yet. It gives None if none can be made."""

    async def stored() -> list[Entry | None]:
        try:
            scopes = grant.reads if job.bucket_works else []
            return await asyncio.gather(*(load(job, copy_name(scope, blob_path(url), key)) for scope in scopes))
        except BucketError as error:
            job.bucket_failed(error)
            return []

    blob, copies = await asyncio.gather(job.github.identify(url), stored())
    if not blob or blob.size > grant.max_bytes:
        return None
    for copy in filter(None, copies):
        if (copy.manifest.etag, copy.manifest.size) == (blob.etag, blob.size):
            return _used(job, Entry(copy.name, copy.manifest, blob))
    entry = empty_copy(copy_name(grant.writes or grant.reads[0], blob_path(url), key), blob)
    if scope_of(entry.name) == grant.writes:
        job.in_background(publish(job, entry.name, entry.manifest.model_copy(update={"saved_at": time.time()})))
    return entry


def empty_copy(name: str, blob: GitHubBlob) -> Entry:
    """Lays a blob out in chunks in the way that every host does, so that hosts can fill in each other's copy."""
    offsets = range(0, blob.size, CHUNK_BYTES)
    chunks = [copied_chunk(blob.etag, blob.size, at, min(CHUNK_BYTES, blob.size - at)) for at in offsets]
    return Entry(name, Manifest(etag=blob.etag, chunks=chunks), blob)


def _used(job: Job, entry: Entry) -> Entry:
    if entry.manifest.saved_at < time.time() - MARK_USE_AFTER:
        job.in_background(job.bucket.put(use_marker(entry.name), 0, bytes))
    return entry
