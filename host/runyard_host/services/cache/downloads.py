"""Sends an entry to a guest. Each chunk comes from the nearest place that has it intact."""

import asyncio
import contextlib
import os
import re
from collections import deque
from collections.abc import Iterator
from typing import BinaryIO
from weakref import WeakValueDictionary

from aiohttp import web

from runyard.protocol.cache import Chunk, Grant, data_prefix, scope_of, short_hash
from runyard_host.services.bucket import BucketError
from runyard_host.services.cache import chunks, github
from runyard_host.services.cache.entries import Entry
from runyard_host.services.cache.job import Job

READ_AHEAD, JOB_READ_AHEAD = 32, 64
"""A download opens this many chunks ahead of the one that it sends, and all of a job's downloads together that many.

An open chunk keeps its room on the disk even if it is evicted.
"""
HELD_BACK, TRICKLE_INTERVAL = 60, 2.0
"""Node gives up on a body after 5 s of silence. So a chunk's last bytes go one by one while the next is awaited."""
ATTEMPTS = 2

_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
"""Jobs that want one chunk at the same time fetch it once."""


class Unavailable(Exception):
    """No place has an intact chunk."""


async def send(request: web.Request, job: Job, grant: Grant, entry: Entry) -> web.StreamResponse:
    size = entry.manifest.size
    headers = {"Accept-Ranges": "bytes", "ETag": f'"{short_hash(entry.name)}"', "x-ms-blob-type": "BlockBlob"}
    response = web.StreamResponse(headers=headers)
    start, end = 0, size
    if wanted := request.headers.get("x-ms-range") or request.headers.get("Range"):
        match = re.fullmatch(r"bytes=(\d{1,18})-(\d{0,18})", wanted, re.ASCII)
        start, end = (int(match[1]), min(size, int(match[2] or size) + 1)) if match else (0, 0)
        if start >= end:
            raise web.HTTPRequestRangeNotSatisfiable(headers={"Content-Range": f"bytes */{size}"})
        response.set_status(206)
        response.headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    response.content_length = end - start
    if request.method == "HEAD" or start == end:
        return response
    try:
        await _stream(request, response, _Reader(job, grant, entry), start, end)
    except (Unavailable, OSError):
        if not response.prepared and entry.original:
            # GitHub serves what the host's disk cannot hold. If its URL has expired, its refusal has BuildKit renew it.
            return web.Response(status=307, headers={"Location": entry.original.url})
        if not response.prepared:
            raise web.HTTPNotFound(text="The entry is damaged or gone.") from None
        # A body that is shorter than its Content-Length is how every client learns that it has no entry.
        if request.transport:
            request.transport.abort()
    return response


async def _stream(request: web.Request, response: web.StreamResponse, reader: "_Reader", start: int, end: int) -> None:
    job, coming, held = reader.job, deque(reader.between(start, end)), b""
    ahead: deque[tuple[int, Chunk, asyncio.Task[tuple[BinaryIO, str]]]] = deque()

    def open_more() -> None:
        while coming and (not ahead or (len(ahead) < READ_AHEAD and job.reading_ahead < JOB_READ_AHEAD)):
            at, chunk = coming.popleft()
            ahead.append((at, chunk, asyncio.create_task(reader.open(at, chunk))))
            job.reading_ahead += 1

    try:
        open_more()
        while ahead:
            at, chunk, opening = ahead[0]
            while held and not (await asyncio.wait([opening], timeout=TRICKLE_INTERVAL))[0]:
                await response.write(held[:1])
                held = held[1:]
            file, source = await opening
            ahead.popleft()
            job.reading_ahead -= 1
            with file:
                open_more()
                # The headers wait for the first chunk, since Node is more patient until it has them.
                await response.prepare(request)
                await response.write(held)
                if not request.transport or request.transport.is_closing():
                    raise ConnectionResetError
                offset, stop = max(0, start - at), min(chunk.size, end - at)
                kept = min(HELD_BACK, stop - offset - 1) if ahead and not ahead[0][2].done() else 0
                held = os.pread(file.fileno(), kept, stop - kept)
                await asyncio.get_running_loop().sendfile(request.transport, file, offset, stop - kept - offset)
                job.count(source, stop - offset)
    finally:
        job.reading_ahead -= len(ahead)
        for _, _, opening in ahead:
            if not opening.cancel() and not opening.cancelled() and not opening.exception():
                opening.result()[0].close()


class _Reader:
    """Opens the chunks of one entry."""

    def __init__(self, job: Job, grant: Grant, entry: Entry) -> None:
        self.job, self._entry = job, entry
        self._writable = scope_of(entry.name) == grant.writes

    def between(self, start: int, end: int) -> Iterator[tuple[int, Chunk]]:
        at = 0
        for chunk in self._entry.manifest.chunks:
            if chunk.size and start < at + chunk.size and at < end:
                yield at, chunk
            at += chunk.size

    async def open(self, at: int, chunk: Chunk) -> tuple[BinaryIO, str]:
        """Returns a chunk that has been checked, and the name of the count of bytes from where it was found."""
        job, name = self.job, data_prefix(self._entry.name) + chunk.name
        async with _locks.setdefault(name, asyncio.Lock()):
            with contextlib.ExitStack() as stack:
                if file := job.files.open(name):
                    stack.enter_context(file)
                    if await chunks.is_intact(file, name, chunk.size):
                        stack.pop_all()
                        return file, "host_bytes"
                    job.files.remove(name)
            try:
                async with job.downloading:
                    source = await self._fetch(name, at, chunk.size)
            except OSError as error:
                job.problem("disk", error.strerror or type(error).__name__)
                raise
            if source and (file := job.files.open(name)):
                return file, source
            raise Unavailable

    async def _fetch(self, name: str, at: int, size: int) -> str | None:
        job, original = self.job, self._entry.original
        # A copy that was laid out just now has nothing in the bucket.
        worth_asking = not original or (job.bucket_works and self._entry.manifest.saved_at)
        if worth_asking and await self._from_bucket(name, size):
            return "bucket_bytes"
        for _ in range(ATTEMPTS if original else 0):
            assert original
            with contextlib.suppress(*github.FAILURES):
                async with job.github.reading(original, at, size) as content:
                    if content and await chunks.download(job, name, content, size, has_checksum=False):
                        if self._writable:
                            job.in_background(chunks.copy_to_bucket(job, name))
                        return "github_bytes"
        return None

    async def _from_bucket(self, name: str, size: int) -> bool:
        job, failure = self.job, None
        for _ in range(1 if self._entry.original else ATTEMPTS):
            try:
                async with job.bucket.reading(name) as content:
                    if content and await chunks.download(job, name, content, size, has_checksum=True):
                        return True
            except BucketError as error:
                failure = error
        if failure:
            job.bucket_failed(failure)
        elif not self._entry.original:
            job.found_damaged(self._entry.name)
        return False
