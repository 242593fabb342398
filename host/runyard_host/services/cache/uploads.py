"""Takes an entry's blocks from a guest, and stores them as chunks while they arrive."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import aiohttp

from runyard.protocol.cache import Chunk, Grant, Manifest, UploadedChunk, data_prefix
from runyard_host.services.bucket import BucketError
from runyard_host.services.cache import chunks, entries
from runyard_host.services.cache.chunks import CHUNK_BYTES, ChunkWriter
from runyard_host.services.cache.job import Job

MAX_BLOCKS = 50_000
"""Azure's storage, which GitHub uses, has the same limit."""
LEAST_CHARGE = 256 << 10
"""A block counts at least this many bytes towards a job's limit, which bounds the number of its requests to S3."""
RECOVERY_PAUSES = (0, 1, 3)
"""After a move, the earlier host may still be uploading the last blocks that it took."""

Blocks = dict[str, list[Chunk]]


@dataclass
class Upload:
    """One attempt to save an entry. A failure is remembered and not raised, since it would fail a Docker build."""

    job: Job
    grant: Grant
    name: str
    id: str
    is_copy: bool
    """Whether the bytes also go to GitHub, which then has whatever the bucket lacks."""
    blocks: Blocks = field(default_factory=dict)
    appended: list[str] | None = None
    """For an append blob, these are the names of its blocks."""
    failed: bool = False
    _sending: set[asyncio.Task[None]] = field(default_factory=set)

    async def receive(self, block: str, content: aiohttp.StreamReader, size: int) -> AsyncIterator[bytes]:
        """Stores a block, and yields its pieces."""
        job, attempt, count = self.job, secrets.token_hex(4), -(-size // CHUNK_BYTES) or 1
        self.blocks.pop(block, None)
        job.received += max(size, LEAST_CHARGE)
        if job.received > self.grant.max_bytes or len(self.blocks) >= MAX_BLOCKS:
            job.problem("limit", f"a job may save {self.grant.max_bytes} bytes, and an entry have {MAX_BLOCKS} blocks")
            self.failed = True
        stored = []
        for index in range(count):
            left = min(CHUNK_BYTES, size - index * CHUNK_BYTES)
            stored.append(chunk := UploadedChunk(self.id, block, attempt, count, index, left).chunk)
            async with contextlib.aclosing(self._receive_chunk(chunk, content)) as pieces:
                async for piece in pieces:
                    if piece is not None:
                        yield piece
                    elif len(stored) == count and not self.failed:
                        self.blocks[block] = stored

    async def _receive_chunk(self, chunk: Chunk, content: aiohttp.StreamReader) -> AsyncGenerator[bytes | None, None]:
        """Yields the chunk's pieces, and None once it is stored. That comes before the last piece.

        GitHub may answer as soon as it has that piece, and nothing asks for more after its answer.
        """
        name, left, piece = data_prefix(self.name) + chunk.name, chunk.size, b""
        with contextlib.ExitStack() as stack:
            with self._disk_may_fail():
                writer = None if self.failed else ChunkWriter(stack.enter_context(self.job.files.create(name)), name)
            while left:
                if not (piece := await content.read(min(left, chunks.READ_BYTES))):
                    raise ConnectionResetError("the block is shorter than announced")
                with self._disk_may_fail():
                    if not self.failed and writer:
                        await writer.add(piece)
                if left := left - len(piece):
                    yield piece
            if not self.is_copy:
                await self._wait_for_the_bucket()
            with self._disk_may_fail():
                if not self.failed and writer:
                    writer.finish()
                stack.close()
        self._send(name)
        yield None
        yield piece

    @contextlib.contextmanager
    def _disk_may_fail(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.job.problem("disk", error.strerror or type(error).__name__)
            self.failed = True

    async def _wait_for_the_bucket(self) -> None:
        """Slows the guest down to the bucket's pace, which bounds the chunks that only this host has."""
        async with self.job.uploading:
            pass

    def _send(self, name: str) -> None:
        async def send(file: BinaryIO) -> None:
            try:
                with file:
                    async with self.job.uploading:
                        if not self.failed:
                            await chunks.upload(self.job, name, file)
            except BucketError as error:
                self.job.bucket_failed(error)
                self.failed = True

        if self.failed:
            self.job.files.remove(name)
        elif self.is_copy:
            self.job.in_background(chunks.copy_to_bucket(self.job, name))
        elif file := self.job.files.open(name):
            self._sending.add(task := asyncio.create_task(send(file)))
            task.add_done_callback(self._sending.discard)
        else:
            self.failed = True

    async def commit(self, assemble: Callable[[Blocks], list[Chunk] | None], etag: str = "") -> bool:
        """Makes the entry visible, and returns whether it is. `assemble` gives None while blocks are missing."""
        try:
            await asyncio.gather(*self._sending)
            for pause in RECOVERY_PAUSES:
                if self.failed or self.is_copy or assemble(self.blocks) is not None:
                    break
                await asyncio.sleep(pause)
                self.blocks = await self._blocks_in_bucket() | self.blocks
            if self.failed or (in_order := assemble(self.blocks)) is None:
                return False
            manifest = Manifest(saved_at=time.time(), etag=etag, chunks=in_order)
            if manifest.size > self.grant.max_bytes or (self.is_copy and not self.job.bucket_works):
                return False
            await entries.publish(self.job, self.name, manifest)
        except BucketError as error:
            self.job.bucket_failed(error)
            return False
        self.job.count("saved_bytes", manifest.size)
        self.job.count("saves")
        return True

    async def _blocks_in_bucket(self) -> Blocks:
        prefix = data_prefix(self.name)
        attempts: dict[tuple[str, str, int], dict[int, Chunk]] = defaultdict(dict)
        for each in sorted(await self.job.bucket.starting_with(f"{prefix}{self.id}-"), key=lambda each: each.modified):
            parsed = UploadedChunk.parse(each.name.removeprefix(prefix))
            attempts[parsed.block, parsed.attempt, parsed.count][parsed.index] = parsed.chunk
        return {
            block: [found[index] for index in range(count)]
            for (block, _, count), found in attempts.items()
            if len(found) == count
        }


def as_listed(names: list[str]) -> Callable[[Blocks], list[Chunk] | None]:
    """Assembles the named blocks in that order, as Azure's protocol has it."""

    def assemble(blocks: Blocks) -> list[Chunk] | None:
        return [chunk for name in names for chunk in blocks[name]] if blocks.keys() >= set(names) else None

    return assemble


def by_offset(size: int) -> Callable[[Blocks], list[Chunk] | None]:
    """Assembles blocks that are named for their offsets into `size` bytes, as protocol v1 has it."""

    def assemble(blocks: Blocks) -> list[Chunk] | None:
        at, in_order = 0, []
        while at < size and (block := blocks.get(str(at))):
            in_order += block
            at += sum(chunk.size for chunk in block)
        return in_order if at == size else None

    return assemble
