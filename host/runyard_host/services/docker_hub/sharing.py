"""Shares content with other hosts through the bucket, so that only one of them fetches it from Docker Hub.

The host that will fetch a digest first claims it, by creating an object that only one host can create. The others
wait for the content to appear. A claim lapses unless it is renewed, and the next one has the next number.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable

from pydantic import BaseModel, ValidationError

from runyard.protocol.docker_hub import CLAIMS, CONTENT
from runyard_host.services.bucket import Bucket, BucketError
from runyard_host.services.docker_hub.content import Content, Damaged, Ranges
from runyard_host.services.usage import Usage

CLAIM_LIFETIME = 15
MAX_CLAIMS = 10
MAX_WAIT = 120
"""A host waits for another's download for at most this many seconds, and then makes its own."""
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 2.0


class Claim(BaseModel):
    """Says that one host is fetching a digest."""

    holder: str = ""
    until: float = 0


class SharedCopy:
    """The bucket's copy of one digest, for the length of one fetch."""

    def __init__(self, bucket: Bucket, digest: str, usage: Usage) -> None:
        self._usage = usage
        self._bucket, self._hex = bucket, digest.removeprefix("sha256:")
        self._holder = secrets.token_hex(16)
        self._number = 0
        self._damaged = False
        self._renewing: asyncio.Task[None] | None = None

    async def read_or_claim(self, save: Callable[[int, Ranges], Awaitable[Content]]) -> Content | None:
        """Returns the content, or None if this host should fetch it. In that case `publish` must follow."""
        deadline, pause = time.monotonic() + MAX_WAIT, FIRST_PAUSE
        try:
            while not (content := await self._read(save)):
                # Whoever replaces a damaged copy need not wait, since each look at it would read all of it again.
                if self._damaged or time.monotonic() > deadline or not await self._is_claimed_by_another():
                    break
                await asyncio.sleep(pause)
                pause = min(LONGEST_PAUSE, pause * 1.5)
        except BucketError as error:
            self._usage.problem("mirror", f"it could not use the bucket, since {error}")
            return None
        return content

    async def publish(self, content: Content | None) -> None:
        """Uploads the content. Without any, or if that fails, it gives the claim up so that no host waits in vain."""
        published = False
        try:
            if content:
                await self._bucket.put(CONTENT + self._hex, content.size, content.chunks)
                published = True
        except BucketError as error:
            self._usage.problem("mirror", f"it could not write to the bucket, since {error}")
        finally:
            if self._renewing:
                self._renewing.cancel()
        if self._renewing and not published:
            with contextlib.suppress(BucketError):
                await self._write_claim(until=0)

    async def _read(self, save: Callable[[int, Ranges], Awaitable[Content]]) -> Content | None:
        try:
            async with self._bucket.reading_in_ranges(CONTENT + self._hex) as found:
                return await save(*found) if found else None
        except Damaged:
            self._usage.problem("mirror", f"the bucket's copy of sha256:{self._hex} is damaged, and will be replaced")
            self._damaged = True
            return None

    async def _is_claimed_by_another(self) -> bool:
        """Claims the digest if no other host has a claim that is still good."""
        while self._number < MAX_CLAIMS:
            if not (claim := await self._read_claim()):
                await self._write_claim(time.time() + CLAIM_LIFETIME, replace=False)
                # S3 may refuse both of two writes that race, in which case the next look tries again.
                if not (claim := await self._read_claim()):
                    return True
            if claim.holder == self._holder:
                self._renewing = asyncio.create_task(self._renew())
                return False
            if time.time() < claim.until < time.time() + 2 * CLAIM_LIFETIME:
                return True
            self._number += 1
        return False

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(CLAIM_LIFETIME / 3)
            with contextlib.suppress(BucketError):
                await self._write_claim(time.time() + CLAIM_LIFETIME)

    async def _read_claim(self) -> Claim | None:
        async with self._bucket.reading(f"{CLAIMS}{self._hex}/{self._number}") as stream:
            if not stream:
                return None
            body = b""
            while data := await stream.read(1024 - len(body)):
                body += data
        try:
            return Claim.model_validate_json(body)
        except ValidationError:
            return Claim()

    async def _write_claim(self, until: float, *, replace: bool = True) -> None:
        body = Claim(holder=self._holder, until=until).model_dump_json().encode()
        await self._bucket.put(f"{CLAIMS}{self._hex}/{self._number}", len(body), lambda: body, replace=replace)
