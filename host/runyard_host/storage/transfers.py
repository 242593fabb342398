"""A host's uploads and downloads. Reading, compressing and sending overlap, and all share one bound on memory."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from runyard.config.units import MIB
from runyard.protocol.storage import StoredImage
from runyard_host.driver import GetAccess
from runyard_host.storage import frames
from runyard_host.storage.errors import StorageError
from runyard_host.storage.frames import Extent
from runyard_host.storage.manifests import MAX_MANIFEST_BYTES, MAX_PARTS, Blob, BlobPart, Manifest
from runyard_host.storage.objects import MAX_CONNECTIONS, Objects
from runyard_host.storage.tasks import together

M = TypeVar("M", bound=Manifest)
T = TypeVar("T")

PART_BYTES = 6 * MIB
"""A part ends with the batch that takes it past this size. S3 requires at least 5 MiB."""
BATCH_BYTES = 4 * MIB
"""This much is read and compressed in one go, since handing work to a thread takes CPU too."""
CORES_PER_STREAM = 6
PARTS_TO_FILL_A_LINK = 2
"""With fewer parts than this being sent, the link is idle for some of the time."""


class UploadMeter:
    """Counts what has been read for uploading, which is never far ahead of what has been sent."""

    def __init__(self, part_of: "UploadMeter | None" = None) -> None:
        self.total = 0
        self._whole = part_of

    def over(self, extents: Iterator[Extent]) -> Iterator[Extent]:
        for extent in extents:
            length = len(extent.data or b"")
            self.total += length
            if self._whole:
                self._whole.total += length
            yield extent


class Transfers:
    """The threads and limits that all of a host's uploads and downloads share."""

    def __init__(self, cores: int | None = None) -> None:
        cores = cores or len(os.sched_getaffinity(0))
        connections = max(8, min(2 * cores, MAX_CONNECTIONS))
        self._batches_ahead = max(2, min(cores, CORES_PER_STREAM))
        self._streams = asyncio.Semaphore(connections // 2)
        self.publishing = asyncio.Semaphore(connections // 4)
        """Running guests' disks hold this while they upload, which leaves half of the streams to saves and restores."""
        self._parts = asyncio.Semaphore(connections)
        """One slot is held for each part that is in memory while it is sent or received."""
        self._cores, self._codec = cores, ThreadPoolExecutor(cores, "codec")
        self._compressing: set[asyncio.Future[Any]] = set()
        self._sending: set[asyncio.Future[Any]] = set()
        # There are spare threads, because a cancelled transfer can leave some waiting on a silent connection.
        self._waiting = ThreadPoolExecutor(4 * connections, "transfer")

    async def upload(self, access: GetAccess, label: str, extents: Iterator[Extent]) -> Blob:
        """Compresses and uploads the extents. The iterator is read in a thread, so it may block."""
        objects = Objects(access, self._waiting)
        uploads: list[_Upload] = []
        async with self._streams:
            try:
                async with together() as group, contextlib.aclosing(self._packed(extents)) as parts:
                    async for body in parts:
                        if not uploads or uploads[-1].full:
                            uploads.append(_Upload(objects, await objects.new_name(label)))
                        await self._parts.acquire()
                        sent = _count_in(self._sending, uploads[-1].add(body, group))
                        sent.add_done_callback(lambda _: self._parts.release())
                return Blob(objects={upload.name: await upload.finish() for upload in uploads})
            except BaseException:
                await asyncio.gather(*(upload.abort() for upload in uploads))
                raise

    async def download(self, access: GetAccess, blob: Blob, write: Callable[[Extent], object]) -> None:
        """Calls `write` in a thread, in order, and only with what has passed its checksum."""
        objects = Objects(access, self._waiting)
        fetches: deque[asyncio.Task[bytes]] = deque()
        begun = asyncio.Semaphore(0)

        async def fetch_ahead() -> None:
            for name, parts in blob.objects.items():
                at = 0
                for part in parts:
                    await self._parts.acquire()
                    fetches.append(group.create_task(objects.get(name, at, part.length, part.sha256)))
                    begun.release()
                    at += part.length

        def unpack(body: bytes) -> None:
            for extent in frames.unpack(body):
                write(extent)

        try:
            async with self._streams, together() as group:
                group.create_task(fetch_ahead())
                for _ in range(sum(map(len, blob.objects.values()))):
                    await begun.acquire()
                    await asyncio.get_running_loop().run_in_executor(self._waiting, unpack, await fetches[0])
                    fetches.popleft()
                    self._parts.release()
        finally:
            for _ in range(len(fetches)):
                self._parts.release()

    async def put_manifest(self, access: GetAccess, manifest: Manifest) -> StoredImage:
        objects, body = Objects(access, self._waiting), manifest.model_dump_json().encode()
        if len(body) > MAX_MANIFEST_BYTES:
            raise StorageError("it is too large to be stored")
        name = await objects.new_name("manifest")
        return StoredImage(
            manifest=name,
            sha256=(await objects.put(name, body)).sha256,
            objects=[name for blob in manifest.blobs for name in blob.objects],
            size=sum(blob.stored_bytes for blob in manifest.blobs),
        )

    async def get_manifest(self, access: GetAccess, stored: StoredImage, kind: type[M]) -> M:
        objects = Objects(access, self._waiting)
        return kind.parse(await objects.get(stored.manifest, 0, MAX_MANIFEST_BYTES, stored.sha256))

    async def _packed(self, extents: Iterator[Extent]) -> AsyncGenerator[bytes]:
        """Compresses the extents, and yields the body of each part."""
        loop = asyncio.get_running_loop()
        packing: deque[asyncio.Future[list[bytes]]] = deque()
        body: list[bytes] = []
        length, more = 0, True
        while more or packing:
            if more and (batch := await loop.run_in_executor(self._waiting, _batch, extents)):
                packing.append(_count_in(self._compressing, loop.run_in_executor(self._codec, self._pack, batch)))
            else:
                more = False
            if packing and (not more or len(packing) >= self._batches_ahead):
                body += (pieces := await packing.popleft())
                length += sum(map(len, pieces))
            if length >= PART_BYTES or (body and not more and not packing):
                yield b"".join(body)
                body, length = [], 0

    def _pack(self, batch: list[Extent]) -> list[bytes]:
        return [frames.pack(extent, self._level()) for extent in batch]

    def _level(self) -> int:
        """Trades size for speed while batches wait for a core and the link waits for them."""
        starved = len(self._compressing) > self._cores and len(self._sending) < PARTS_TO_FILL_A_LINK
        return frames.FAST_LEVEL if starved else frames.LEVEL


def _count_in(under_way: set[asyncio.Future[Any]], work: asyncio.Future[T]) -> asyncio.Future[T]:
    """Keeps the work in that set until it is done."""
    under_way.add(work)
    work.add_done_callback(under_way.discard)
    return work


def _batch(extents: Iterator[Extent]) -> list[Extent]:
    batch, length = [], 0
    while length < BATCH_BYTES and (extent := next(extents, None)):
        batch.append(extent)
        length += len(extent.data) if extent.data else BATCH_BYTES // 1024
    return batch


class _Upload:
    """The upload of one object. A small object takes a single request."""

    def __init__(self, objects: Objects, name: str) -> None:
        self.name = name
        self._objects = objects
        self._id: asyncio.Task[str] | None = None
        self._parts: list[asyncio.Task[tuple[BlobPart, str]]] = []

    @property
    def full(self) -> bool:
        return len(self._parts) == MAX_PARTS

    def add(self, body: bytes, group: asyncio.TaskGroup) -> asyncio.Task[Any]:
        if not self._id and len(body) >= PART_BYTES:
            self._id = group.create_task(self._objects.begin(self.name))
        self._parts.append(group.create_task(self._send(len(self._parts) + 1, body)))
        return self._parts[-1]

    async def finish(self) -> list[BlobPart]:
        sent = [part.result() for part in self._parts]
        if self._id:
            await self._objects.complete(self.name, self._id.result(), sent)
        return [part for part, _ in sent]

    async def abort(self) -> None:
        if self._id and not self._id.cancelled() and not self._id.exception():
            await self._objects.abort(self.name, self._id.result())

    async def _send(self, number: int, body: bytes) -> tuple[BlobPart, str]:
        if self._id:
            return await self._objects.put_part(self.name, await self._id, number, body)
        return await self._objects.put(self.name, body), ""
