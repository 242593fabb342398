"""Lists and deletes machines' objects in the bucket, and grants hosts access to them."""

import asyncio
import json
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Protocol

from runyard.protocol.storage import Access

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_sts import STSClient

ACCESS_LIFETIME = 900
"""A host's credentials for the bucket last this many seconds, which is the least that STS allows."""
_DELETE_BATCH = 1000


class Bucket(Protocol):
    """The calls that a pass makes to the bucket."""

    async def objects(self, prefix: str) -> dict[str, float]:
        """Returns the time at which each object was written, by its name under the prefix."""
        ...

    async def delete(self, prefix: str, names: Collection[str]) -> None: ...


class S3Bucket:
    """The installation's bucket in S3."""

    def __init__(self, s3: "S3Client", name: str) -> None:
        self._s3 = s3
        self._name = name

    async def objects(self, prefix: str) -> dict[str, float]:
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=prefix)
        found = await asyncio.to_thread(lambda: [each for page in pages for each in page.get("Contents", [])])
        return {each["Key"].removeprefix(prefix): each["LastModified"].timestamp() for each in found}

    async def delete(self, prefix: str, names: Collection[str]) -> None:
        keys = sorted(prefix + name for name in names)
        for at in range(0, len(keys), _DELETE_BATCH):
            reply = await asyncio.to_thread(
                self._s3.delete_objects,
                Bucket=self._name,
                Delete={"Objects": [{"Key": key} for key in keys[at : at + _DELETE_BATCH]], "Quiet": True},
            )
            if errors := reply.get("Errors"):
                raise OSError(f"S3 kept {len(errors)} objects: {errors[0].get('Code')}")

    async def grant(self, sts: "STSClient", role: str, prefix: str, epoch: int | None, sources: list[str]) -> Access:
        """Returns credentials that can only write the objects of one epoch, and read those that match `sources`.

        The role itself reaches every machine's objects, so a session policy narrows it. Without an epoch, the
        credentials write nothing.
        """
        objects = f"arn:{role.split(':')[1]}:s3:::{self._name}/{prefix}"
        statements = []
        if epoch is not None:
            writing = ["s3:PutObject", "s3:AbortMultipartUpload"]
            statements.append({"Effect": "Allow", "Action": writing, "Resource": [f"{objects}{epoch}/*"]})
        if sources:
            statements.append(
                {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": [objects + each for each in sources]}
            )
        return await self.assume(sts, role, prefix.split("/")[1], _policy(statements), prefix, epoch or 0)

    async def share(self, sts: "STSClient", role: str, prefix: str, host: str) -> Access:
        """Returns credentials with which a host can read and write, but not list or delete, what all hosts share."""
        objects = f"arn:{role.split(':')[1]}:s3:::{self._name}/{prefix}*"
        statement = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:PutObject"], "Resource": [objects]}
        return await self.assume(sts, role, f"@{host}", _policy([statement]), prefix)

    async def assume(
        self, sts: "STSClient", role: str, session: str, policy: dict[str, Any], prefix: str, epoch: int = 0
    ) -> Access:
        """Returns the role's credentials, narrowed by a session policy."""
        reply = await asyncio.to_thread(
            sts.assume_role,
            RoleArn=role,
            RoleSessionName=session,
            DurationSeconds=ACCESS_LIFETIME,
            Policy=json.dumps(policy, separators=(",", ":")),
        )
        credentials = reply["Credentials"]
        return Access(
            bucket=self._name,
            region=self._s3.meta.region_name,
            endpoint=self._s3.meta.endpoint_url,
            prefix=prefix,
            epoch=epoch,
            access_key=credentials["AccessKeyId"],
            secret_key=credentials["SecretAccessKey"],
            session_token=credentials["SessionToken"],
            expires_at=credentials["Expiration"].timestamp(),
        )


def _policy(statements: list[dict[str, Any]]) -> dict[str, Any]:
    return {"Version": "2012-10-17", "Statement": statements}
