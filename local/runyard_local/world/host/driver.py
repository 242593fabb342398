"""Provides the driver with which a simulated host's agent runs fake machines."""

import asyncio
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from runyard.images.manifest import MANIFEST, object_key
from runyard.protocol.messages import DiskUse, MachineSpec, Setup, Shape
from runyard.protocol.storage import Commit
from runyard.protocol.timings import Timings
from runyard.protocol.usage import Pressure
from runyard.resources import Resources
from runyard_host.driver import FetchFailed, GetAccess, HostFault, Machine, StartFailed
from runyard_local.world.host.kept_disks import HostStorage
from runyard_local.world.host.machines import TRAIT, FakeMachine, MachineEnvironment
from runyard_local.world.host.runners import Contents

SET_UP_TIME = 3.0
CLONE_TIME = 0.5
RESTORE_TIME = 5.0
FIRST_BLOCKS_TIME = 4.0
LINK_TIMEOUT = 30
"""The invariants count on a machine following soon after its order."""


class FakeDriver:
    """Holds one host's fake machines. It outlives the host's agents, as real guests do."""

    def __init__(self, environment: MachineEnvironment, host: str, size: Resources, storage: HostStorage) -> None:
        self.machines: dict[str, FakeMachine] = {}
        self.disk_used = 10
        self.pressed = Pressure()
        self.swap_size = 0
        self.traits = [TRAIT]
        self.avoids: list[str] = []
        self.fault: str | None = None
        """If this is set, the host's own checks fail with this reason."""
        self.guest_fault: str | None = None
        """If this is set, guests die with this reason although the host's checks pass."""
        self._environment = environment
        self._host = host
        self._size = size
        self._storage = storage
        self._images: set[str] = set()
        self._disk = DiskUse()
        self._disk_changed = asyncio.Event()

    async def adopt(self) -> dict[str, Machine]:
        return dict(self.machines)

    async def set_up(self, setup: Setup) -> None:
        await asyncio.sleep(SET_UP_TIME)
        self.avoids = setup.avoid
        if fault := self.fault or self._environment.fault:
            raise HostFault(fault, "guests")

    async def prepare(self, shape: Shape) -> None:
        environment = self._environment
        if not (environment.images_on_demand and shape.image) or shape.image in self._images:
            return
        try:
            await asyncio.wait_for(self._storage.presign(object_key("images", shape.image, MANIFEST)), LINK_TIMEOUT)
        except TimeoutError:
            raise FetchFailed("the control plane gave no link") from None
        await asyncio.sleep(FIRST_BLOCKS_TIME)
        if environment.uploads_fail:
            environment.counts["image: blocks could not be read"] += 1
            raise FetchFailed("the bucket is not answering")
        environment.counts["image: read on demand"] += 1
        self._images.add(shape.image)

    async def start(self, name: str, spec: MachineSpec, jit_config: str) -> Machine:
        await asyncio.sleep(CLONE_TIME)
        return self._make(name, spec, jit_config=jit_config)

    async def restore(self, name: str, spec: MachineSpec, commit: Commit | None, access: GetAccess) -> FakeMachine:
        await asyncio.sleep(RESTORE_TIME)
        if commit is None:
            return self._make(name, spec)
        if self._environment.uploads_fail:
            raise StartFailed("the bucket is not answering")
        contents = self._storage.bucket.read(await access(), (commit.memory or commit.disk).manifest)
        if not isinstance(contents, Contents):
            raise StartFailed("an object is missing or damaged")
        return self._make(name, spec, contents=replace(contents) if commit.memory else Contents(contents.written))

    def _make(self, name: str, spec: MachineSpec, **origin: Any) -> FakeMachine:
        if self.guest_fault:
            raise StartFailed(self.guest_fault)
        if self._environment.behaviour(spec) == "never_boots":
            raise StartFailed("the guest showed no life", console="kernel panic")
        machine = self.machines[name] = FakeMachine(
            self._environment,
            self._host,
            name,
            spec,
            storage=self._storage,
            on_destroy=lambda: self.machines.pop(name, None),
            **origin,
        )
        self._environment.started.append(machine)
        return machine

    def usable(self) -> Resources:
        return self._size

    def disk_used_percent(self) -> int:
        return self.disk_used

    def pressure(self) -> Pressure:
        if not self._environment.pressure_follows_use:
            return self.pressed
        running = [each for each in self.machines.values() if each.running]
        cpus = sum(each.uses.cpu * each.spec.shape.vcpus for each in running) / self._size.vcpus
        memory = sum(each.uses.memory * each.spec.shape.memory for each in running) / self._size.memory
        return self.pressed._replace(cpu=max(self.pressed.cpu, min(1, cpus - 1)), memory=max(0, min(1, memory - 1)))

    def swap(self) -> int:
        return self.swap_size

    def find_on_disk(self, use: DiskUse) -> None:
        """Reports `use` as a new measurement of the host's disk."""
        self._disk = use
        self._disk_changed.set()

    def disk_use(self, movable: Collection[str]) -> DiskUse:
        return self._disk if self._disk.to_move in movable else self._disk.model_copy(update={"to_move": None})

    async def wait_for_disk_change(self) -> None:
        await self._disk_changed.wait()
        self._disk_changed.clear()

    async def measure(self) -> Timings:
        await asyncio.sleep(1)
        return Timings(cpu=0.1, memory=0.05, disk=0.2)

    def offers(self) -> list[str]:
        return self.traits

    def needs(self) -> list[str]:
        return [TRAIT] if self.machines else []

    def save_rate(self) -> float:
        return self._environment.save_rate

    def saves_at_once(self) -> int:
        return max(2, int(self._size.vcpus) // 8)

    async def close(self) -> None:
        pass
