"""Exchanges templates through the bucket, so that only the first of a provider's hosts has to boot each."""

import asyncio
import errno
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from runyard.protocol.storage import Access
from runyard.protocol.templates import TemplateRequest
from runyard_host.driver import AskAboutTemplate, GetAccess
from runyard_host.storage.frames import EXTENT_BYTES, Extent
from runyard_host.storage.manifests import TemplateManifest
from runyard_host.storage.tasks import together
from runyard_host.storage.transfers import Transfers
from runyard_host.vm.disk import qcow2
from runyard_host.vm.errors import FAILURES

FETCH_DEADLINE = 60
"""A host that has not got a template after this many seconds boots its own."""
UPLOAD_WAIT = 10
"""A host's first machine waits at most this many seconds for the uploads that are under way."""

log = logging.getLogger(__name__)


class TemplateSharing:
    """Fetches the templates that other hosts have published, and publishes this host's until it is closed."""

    def __init__(self, transfers: Transfers) -> None:
        self.ask: AskAboutTemplate | None = None
        """Nothing is shared without this."""
        self.exchanged = 0
        """This counts the templates that this host has fetched or published."""
        self.problem = ""
        """This says why the last exchange that failed did so."""
        self._transfers = transfers
        self._uploads: list[asyncio.Task[None]] = []
        self._closing: asyncio.Task[None] | None = None

    async def fetch(self, key: str, state: Path, disk: Path, *, image: Path, size: int) -> bool:
        """Writes a published template's two files, and returns whether it could. `disk` lies on top of `image`."""
        if not self.ask:
            return False
        try:
            async with asyncio.timeout(FETCH_DEADLINE):
                found = await self.ask(TemplateRequest(step="find", key=key))
                if found.stored and found.access:
                    access = _constant(found.access)
                    manifest = await self._transfers.get_manifest(access, found.stored, TemplateManifest)
                    await self._download(access, manifest, state, disk, image, size)
                    self.exchanged += 1
                    return True
        except FAILURES as error:
            self._note(f"could not fetch a template, and will boot one instead: {error!r}")
            for file in (state, disk):
                file.unlink(missing_ok=True)
        return False

    def offer(self, key: str, state: Path, disk: Path, *, size: int) -> None:
        """Begins to publish a template that this host has booted, unless that is no longer allowed."""
        if self.ask and not self._closing:
            self._uploads.append(asyncio.create_task(self._publish(self.ask, key, state, disk, size)))

    def close(self) -> asyncio.Future[None]:
        """Gives up the right to publish. No machine may run before this is done, since it might take over the host."""
        self._closing = self._closing or asyncio.create_task(self._close())
        return asyncio.shield(self._closing)

    async def stop(self) -> None:
        """Cancels whatever is under way, when the driver ends."""
        tasks = [*self._uploads, *filter(None, [self._closing])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._uploads, self._closing = [], None

    async def _close(self) -> None:
        if self._uploads:
            for late in (await asyncio.wait(self._uploads, timeout=UPLOAD_WAIT))[1]:
                late.cancel()
        if self.ask:
            await self.ask(TemplateRequest(step="close"))

    async def _download(
        self, access: GetAccess, manifest: TemplateManifest, state: Path, disk: Path, image: Path, size: int
    ) -> None:
        with state.open("wb") as state_file, disk.open("wb") as disk_file:

            def place(extent: Extent) -> None:
                state_file.seek(extent.at)
                state_file.write(extent.data or bytes(extent.length))

            layer = qcow2.Writer(disk_file, size, image, "qcow2")
            async with together() as group:
                group.create_task(self._transfers.download(access, manifest.state, place))
                await self._transfers.download(access, manifest.disk, layer.write)
            layer.finish()

    async def _publish(self, ask: AskAboutTemplate, key: str, state: Path, disk: Path, size: int) -> None:
        try:
            if lent := (await ask(TemplateRequest(step="upload", key=key))).access:
                access, upload = _constant(lent), self._transfers.upload
                async with together() as group:
                    states = group.create_task(upload(access, "state", _without_holes(state)))
                    layer = await upload(access, "layer", qcow2.extents(disk, size))
                manifest = TemplateManifest(state=states.result(), disk=layer)
                stored = await self._transfers.put_manifest(access, manifest)
                await ask(TemplateRequest(step="publish", key=key, stored=stored))
                self.exchanged += 1
        except FAILURES as error:
            self._note(f"could not share a template with other hosts: {error!r}")

    def _note(self, problem: str) -> None:
        log.warning("%s", problem)
        self.problem = problem


def _constant(access: Access) -> GetAccess:
    """A template is sent in seconds, so its credentials need no renewal."""
    return lambda: asyncio.sleep(0, access)


def _without_holes(path: Path) -> Iterator[Extent]:
    """Yields a file's content, apart from its large holes. Those make up nearly all of a large guest's state."""
    with path.open("rb", buffering=0) as file:
        at = 0
        while True:
            try:
                at = file.seek(at, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                raise
            data = file.read(EXTENT_BYTES)
            yield Extent(at, len(data), data)
            at += len(data)
