"""An entry is stored in chunks, which are alike on the host and in the bucket.

A chunk ends in a CRC-32 of its name and its content, so each can be checked on its own before any of it is served.
"""

import asyncio
import os
import zlib
from collections.abc import AsyncIterator
from typing import BinaryIO

import aiohttp

from runyard.config.units import MIB
from runyard.protocol.cache import CHECKSUM_BYTES
from runyard_host.services.cache.job import Job

CHUNK_BYTES = 8 * MIB
READ_BYTES = MIB // 2
"""A body is read in pieces of this size, because aiohttp buffers twice as much as is asked for."""

_PIECE = MIB
_SENT_PIECE = MIB // 4
"""An upload holds a few copies of its piece while the bucket is slow to take it."""
_WORTH_A_THREAD = MIB // 4


class ChunkWriter:
    """Writes a chunk's pieces in batches, in a thread, so that a slow disk holds up no other request."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._checksum = file, zlib.crc32(name.encode())
        self._pieces: list[bytes] = []
        self._held = 0

    async def add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._held += len(piece)
        if self._held >= _PIECE:
            await asyncio.to_thread(self._write)

    def finish(self) -> None:
        self._write()
        self._file.write(self._checksum.to_bytes(CHECKSUM_BYTES))

    def _write(self) -> None:
        for piece in self._pieces:
            self._checksum = zlib.crc32(piece, self._checksum)
            self._file.write(piece)
        self._pieces, self._held = [], 0


async def download(job: Job, name: str, content: aiohttp.StreamReader, size: int, *, has_checksum: bool) -> bool:
    """Stores a chunk on the host. Returns whether it came whole, and with the right checksum if it has one."""
    left = size
    with job.files.create(name) as file:
        writer = ChunkWriter(file, name)
        while left and (piece := await content.read(min(left, READ_BYTES))):
            left -= len(piece)
            await writer.add(piece)
        rest = await content.read()
        writer.finish()
        file.seek(-CHECKSUM_BYTES, os.SEEK_END)
        whole = not left and rest == (file.read() if has_checksum else b"")
    if not whole:
        job.files.remove(name)
    return whole


async def is_intact(file: BinaryIO, name: str, size: int) -> bool:
    def check() -> bool:
        checksum = zlib.crc32(name.encode())
        for at in range(0, size, _PIECE):
            checksum = zlib.crc32(os.pread(file.fileno(), min(_PIECE, size - at), at), checksum)
        return os.pread(file.fileno(), CHECKSUM_BYTES + 1, size) == checksum.to_bytes(CHECKSUM_BYTES)

    try:
        return check() if size < _WORTH_A_THREAD else await asyncio.to_thread(check)
    except OSError:
        return False


async def upload(job: Job, name: str, file: BinaryIO) -> None:
    size = os.fstat(file.fileno()).st_size

    async def pieces() -> AsyncIterator[bytes]:
        for at in range(0, size, _SENT_PIECE):
            yield os.pread(file.fileno(), _SENT_PIECE, at)

    await job.bucket.put(name, size, pieces)


async def copy_to_bucket(job: Job, name: str) -> None:
    """Uploads a chunk of a copy, unless it has been evicted. A reader that misses it gets it from GitHub."""
    async with job.uploading:
        if job.bucket_works and (file := job.files.open(name)):
            with file:
                await upload(job, name, file)
