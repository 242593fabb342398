"""Keeps manifests and blobs on the host's disk by digest. Nothing is served until all of it has been checked."""

import asyncio
import contextlib
import hashlib
import logging
import os
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import BinaryIO

from runyard.config.units import MIB
from runyard_host.services.docker_hub import Degraded
from runyard_host.services.file_store import FileStore
from runyard_host.storage.tasks import together

CHUNK_BYTES = MIB

Ranges = Mapping[int, AsyncIterable[bytes]]
"""Content arrives as streams, each of which begins at the offset that is its key."""

logger = logging.getLogger("runyard")


class Damaged(Degraded):
    """Content does not match its digest."""


@dataclass(frozen=True)
class Content:
    """An open file that matches its digest. Several requests share it, so each must read by offset."""

    file: BinaryIO
    size: int

    def duplicate(self) -> "Content":
        """Returns the same content with a file that stays open until it is closed itself."""
        return Content(os.fdopen(os.dup(self.file.fileno()), "rb", buffering=0), self.size)

    async def chunks(self) -> AsyncIterator[bytes]:
        for offset in range(0, self.size, CHUNK_BYTES):
            yield await asyncio.to_thread(os.pread, self.file.fileno(), CHUNK_BYTES, offset)


class _Writer:
    """Writes chunks from several threads, and hashes at once those that come in order."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._lock = file, threading.Lock()
        self._checksum, self._hashed = hashlib.sha256(), 0

    def write(self, at: int, chunk: bytes) -> None:
        with self._lock:
            self._file.seek(at)
            self._file.write(chunk)
            if at == self._hashed:
                self._checksum.update(chunk)
                self._hashed += len(chunk)

    def digest(self) -> str:
        self._file.seek(self._hashed)
        while chunk := self._file.read(CHUNK_BYTES):
            self._checksum.update(chunk)
        return f"sha256:{self._checksum.hexdigest()}"


@dataclass
class _InUse:
    task: asyncio.Task[Content]
    users: int = 0


class ContentStore:
    """Lets all the requests for one digest share one check, one download and one open file."""

    def __init__(self, files: FileStore) -> None:
        self._files = files
        self._in_use: dict[str, _InUse] = {}
        self._held: dict[str, int] = {}
        """The sizes of the files that are open, whose space no eviction can free."""

    @contextlib.asynccontextmanager
    async def opened(self, digest: str, fetch: Callable[[], Awaitable[Content]]) -> AsyncIterator[Content]:
        """Yields the content. If the host has no sound copy, it calls `fetch`, which should `save` one."""
        if digest not in self._in_use:
            self._in_use[digest] = _InUse(asyncio.create_task(self._open_or_fetch(digest, fetch)))
        entry = self._in_use[digest]
        entry.users += 1
        try:
            yield await asyncio.shield(entry.task)
        finally:
            entry.users -= 1
            if not entry.users:
                del self._in_use[digest]
                self._held.pop(digest, None)
                entry.task.cancel()
                entry.task.add_done_callback(_close)

    async def save(self, digest: str, limit: int, expected: int, ranges: Ranges) -> Content:
        """Stores and opens content of up to `limit` bytes. An expected size lets it refuse before it has read any."""
        self._hold(digest, expected, limit)
        size = 0
        with self._files.create(_name(digest)) as file:
            writer = _Writer(file)

            async def copy(at: int, chunks: AsyncIterable[bytes]) -> None:
                nonlocal size
                async for chunk in chunks:
                    size += len(chunk)
                    self._hold(digest, max(size, expected), limit)
                    await asyncio.to_thread(writer.write, at, chunk)
                    at += len(chunk)

            async with together() as group:
                for at, chunks in ranges.items():
                    group.create_task(copy(at, chunks))
            if await asyncio.to_thread(writer.digest) != digest:
                raise Damaged(f"what was read does not match {digest}")
        saved = self._files.open(_name(digest))
        assert saved
        return Content(saved, size)

    def _hold(self, digest: str, size: int, limit: int) -> None:
        if size > limit:
            raise Degraded(f"{digest} is over the limit of {limit} bytes")
        if sum(self._held.values()) - self._held.get(digest, 0) + size > self._files.room():
            raise Degraded("the host's disk has no room")
        self._held[digest] = size

    async def _open_or_fetch(self, digest: str, fetch: Callable[[], Awaitable[Content]]) -> Content:
        if file := self._files.open(_name(digest)):
            with contextlib.ExitStack() as stack:
                stack.enter_context(file)
                checksum = await asyncio.to_thread(hashlib.file_digest, file, "sha256")  # type: ignore[arg-type]
                if f"sha256:{checksum.hexdigest()}" == digest:
                    stack.pop_all()
                    self._held[digest] = file.tell()
                    return Content(file, file.tell())
            logger.warning("The host's copy of %s is damaged, and will be fetched again", digest)
            self._files.remove(_name(digest))
        return await fetch()


def _close(task: asyncio.Task[Content]) -> None:
    if not task.cancelled() and not task.exception():
        task.result().file.close()


def _name(digest: str) -> str:
    return f"docker-hub/{digest}"
