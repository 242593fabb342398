"""Runs each runner in a guest of its own."""

import asyncio
import base64
import contextlib
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Collection, Sequence
from pathlib import Path

from runyard import speed
from runyard.protocol.disks import ATTACH_DEADLINE
from runyard.protocol.inspection import Facility, Inspection
from runyard.protocol.messages import DiskUse, MachineSpec, Setup, Shape
from runyard.protocol.storage import Commit
from runyard.protocol.timings import Timings
from runyard.protocol.usage import Pressure
from runyard.resources import Resources
from runyard_host.driver import (
    AskAboutTemplate,
    FetchFailed,
    GetAccess,
    HostFault,
    Machine,
    Presign,
    StartFailed,
    runner_controls,
)
from runyard_host.images.programs import RUNNER_DIRECTORY
from runyard_host.services import PORT as SERVICES_PORT
from runyard_host.services.file_store import usage_without_services
from runyard_host.settings import Settings
from runyard_host.storage.transfers import Transfers
from runyard_host.vm import inspection
from runyard_host.vm.artifacts import Artifacts
from runyard_host.vm.blocks.store import BlockStore
from runyard_host.vm.disk.sizes import uncounted
from runyard_host.vm.disk.space import DiskSpace
from runyard_host.vm.errors import FAILURES, FETCH_FAILURES
from runyard_host.vm.files import flush, remove_tree
from runyard_host.vm.keeping import KeepingGuest
from runyard_host.vm.kept.states import KeptStates
from runyard_host.vm.machine import Vm
from runyard_host.vm.machines import Machines
from runyard_host.vm.memory.swap import swap_bytes
from runyard_host.vm.memory.trimming import Trimmer
from runyard_host.vm.network import forwarding
from runyard_host.vm.network.bandwidth import Bandwidth
from runyard_host.vm.pressure import host_pressure
from runyard_host.vm.qemu import checks, io_weights
from runyard_host.vm.qemu.hardware import DISK, Hardware
from runyard_host.vm.records import Layer
from runyard_host.vm.snapshots import identity
from runyard_host.vm.snapshots.movable import MovableGuest
from runyard_host.vm.snapshots.restore import Restorer
from runyard_host.vm.snapshots.sharing import TemplateSharing
from runyard_host.vm.snapshots.templates import RUNNER_USER, Platform, Template, Templates
from runyard_host.waiting import wait_at_most
from runyard_host.work_folder import WORK_FOLDER, with_work_folder

RUNNER_COMMAND = (f"{RUNNER_DIRECTORY}/bin/Runner.Listener", "run")
SETUP_DEADLINE = 120
CLONE_DEADLINE = 60
EVICTION_INTERVAL = 60
"""Templates and images that nothing uses any more are looked for once in this many seconds."""
SAVE_RATE_PER_CPU = 1.875e9 / 8 / 4
"""The least baseline bandwidth for each vCPU among the default host types, counting on no compression."""
MOST_CPUS_THAT_SAVE = 32
"""A host with more CPUs than this saves no faster, because it opens no more connections."""

log = logging.getLogger(__name__)


class VmDriver:
    """Implements `MovingDriver` with QEMU. It clones each guest from a template, or restores it from the bucket."""

    def __init__(self, settings: Settings, presign: Presign, command: Sequence[str] = RUNNER_COMMAND) -> None:
        self._settings = settings
        self._command = list(command)
        self._data_dir = settings.data_dir.resolve()
        self._blocks = BlockStore(self._data_dir / "blocks", presign, confine=settings.confine)
        self._artifacts = Artifacts(self._data_dir / "artifacts", presign, self._blocks)
        self._machines = Machines(settings, self._artifacts)
        self._transfers = Transfers()
        self._sharing = TemplateSharing(self._transfers)
        self._templates = Templates(self._data_dir / "templates", self._artifacts, self._machines, self._sharing)
        self._kept_states = KeptStates(self._blocks, self._machines, presign)
        self._space = DiskSpace(self._data_dir, self._machines)
        self._trimmer = Trimmer(self._machines)
        self._bandwidth = Bandwidth(
            self._machines.owner, lambda: [vm.record for vm in self._machines], self.save_rate()
        )
        self._platform: Platform | None = None
        self._setup: Setup | None = None
        self._set_up = asyncio.Event()
        self._evicting: asyncio.Task[None] | None = None
        self._wanted: Counter[str] = Counter()
        """Counts the starts that are waiting for each template."""

    def share_templates(self, ask: AskAboutTemplate) -> None:
        self._sharing.ask = ask
        self._artifacts.boot_orders.expects_boots = False

    async def adopt(self) -> dict[str, Machine]:
        await self._machines.recover()
        return {vm.record.name: self._running(vm, adopted=True) for vm in self._machines}

    async def set_up(self, setup: Setup) -> None:
        checks.check_machine(self._settings)
        checks.check_disk(self._data_dir, [self._machines.directory, self._templates.directory])
        if self._settings.confine:
            io_weights.enable(self._data_dir)
        self._setup = setup
        for image in {shape.image for shape in setup.shapes if shape.image}:
            # These download beside the bundle. A failure shows when the template is made.
            _in_background(self._artifacts.image(image), level=logging.DEBUG)
        try:
            hardware = await Hardware.of(await self._artifacts.bundle(setup.bundle), self._settings.accelerator)
            platform = Platform(hardware.avoiding(setup.avoid), setup.bundle, setup.guest_network)
            for shape in setup.shapes:
                # Only machines have to wait for the trial guest.
                _in_background(self._templates.request(platform, shape), level=logging.WARNING)
            if not (self._platform and self._platform.bundle == setup.bundle):
                owner, confine = self._machines.owner, self._settings.confine
                await checks.check_guests(hardware, setup.guest_network, owner, self._data_dir, confine=confine)
            await forwarding.allow(hardware.bundle, self._machines.owner)
            self._platform = platform
            self._set_up.set()
            self._evicting = self._evicting or asyncio.create_task(self._evict_regularly())
            await self._evict()
        except FAILURES as error:
            raise HostFault(str(error), "fetch" if isinstance(error, FETCH_FAILURES) else "guests") from error

    async def prepare(self, shape: Shape) -> None:
        async with self._template(shape):
            pass

    async def start(self, name: str, spec: MachineSpec, jit_config: str) -> Machine:
        async with self._cloned(name, spec) as vm:
            if spec.cache and (launcher := (await self._ready()).hardware.bundle.launcher()):
                services = f"{vm.record.link.gateway}:{SERVICES_PORT}"
                program = base64.b64encode(launcher).decode()
                vm.channel.send("install_launcher", program=program, directory=RUNNER_DIRECTORY, services=services)
            await vm.channel.call(
                "run",
                identity=identity.fresh(name, vm.record.link),
                argv=self._command,
                user=RUNNER_USER,
                directory=RUNNER_DIRECTORY,
                disks={part.name: part.size for part in spec.disks},
                disk_deadline=ATTACH_DEADLINE,
                # The guest expands variables in these values, and takes `$$` for a dollar sign.
                env=spec.env | runner_controls(with_work_folder(jit_config, WORK_FOLDER).replace("$", "$$")),
            )
            vm.check_resolver()
            vm.record.started = True
            vm.save()
        return self._running(vm)

    async def restore(self, name: str, spec: MachineSpec, commit: Commit | None, access: GetAccess) -> MovableGuest:
        if commit is None:
            return await self._create_workspace(name, spec)
        await self._sharing.close()
        restorer = Restorer(
            commit, access, self._transfers, self._artifacts, self._settings.resolv_conf, self._kept_states
        )
        try:
            return self._running(await restorer.restore(self._machines, await self._ready(), name, spec))
        except FAILURES as error:
            raise StartFailed(str(error)) from error

    async def measure(self) -> Timings:
        return Timings(**await asyncio.to_thread(speed.measure, str(self._data_dir)))

    def lacking(self) -> list[Facility]:
        return inspection.lacking(self._data_dir)

    async def inspect(self) -> Inspection | None:
        for record in (vm.record for vm in self._machines if vm.record.started):
            try:
                assert record.shape.image
                return await inspection.inspect(record, await self._artifacts.image(record.shape.image), self._sharing)
            except FAILURES as error:
                log.warning("could not inspect %s: %s", record.name, error)
        return None

    def offers(self) -> list[str]:
        return self._platform.hardware.offers if self._platform else []

    def needs(self) -> list[str]:
        return sorted({trait for vm in self._machines for trait in vm.record.needs})

    async def wait_until_warm(self) -> None:
        await self._templates.settled()

    async def next_boot_order(self) -> tuple[str, list[int]]:
        return await self._artifacts.boot_orders.unsent.get()

    def save_rate(self) -> float:
        return SAVE_RATE_PER_CPU * min(len(os.sched_getaffinity(0)), MOST_CPUS_THAT_SAVE)

    def saves_at_once(self) -> int:
        return max(2, min(len(os.sched_getaffinity(0)), MOST_CPUS_THAT_SAVE) // 8)

    def usable(self) -> Resources:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Resources(len(os.sched_getaffinity(0)), memory, sum(self._disk()))

    def pressure(self) -> Pressure:
        return host_pressure()

    def swap(self) -> int:
        return swap_bytes(self._data_dir)

    def disk_used_percent(self) -> int:
        used, free = self._disk()
        return 100 * used // (used + free)

    def disk_use(self, movable: Collection[str]) -> DiskUse:
        use = self._space.use(movable)
        return use.model_copy(update={"shared": max(0, use.shared - self.swap())})

    async def wait_for_disk_change(self) -> None:
        await self._space.changed.wait()
        self._space.changed.clear()

    async def close(self) -> None:
        """Removes all guests, templates and network rules. Downloads stay for the next agent."""
        if self._evicting:
            self._evicting.cancel()
        await self._templates.close()
        await self._sharing.stop()
        for vm in self._machines:
            await vm.destroy()
        await self._artifacts.close()
        await self._blocks.close()
        await self._bandwidth.close()
        if self._platform:
            await forwarding.withdraw(self._platform.hardware.bundle, self._machines.owner)
        for directory in (self._machines.directory, self._templates.directory):
            await remove_tree(directory)

    async def _create_workspace(self, name: str, spec: MachineSpec) -> MovableGuest:
        async with self._cloned(name, spec) as vm:
            await vm.channel.call("assume", identity=identity.fresh(name, vm.record.link))
            await asyncio.to_thread(flush, Path(vm.record.layers[0].file))
            await vm.finish_start_paused()
        return self._running(vm)

    def _running(self, vm: Vm, *, adopted: bool = False) -> MovableGuest:
        machine = KeepingGuest(vm, self._transfers, self._kept_states, adopted=adopted)
        self._space.watch(machine)
        self._trimmer.watch(machine)
        self._bandwidth.watch()
        if image := vm.record.shape.image:
            _in_background(self._artifacts.fill(image), level=logging.WARNING)
        return machine

    @contextlib.asynccontextmanager
    async def _cloned(self, name: str, spec: MachineSpec) -> AsyncIterator[Vm]:
        async with (
            self._template(spec.shape) as (platform, template),
            self._machines.starting(
                name, template.shape, template.directory.name, platform.bundle, platform.network
            ) as vm,
            asyncio.timeout(CLONE_DEADLINE),
        ):
            vm.record.kind, vm.record.needs = spec.kind, platform.hardware.needs
            vm.record.reserved = spec.dedicated
            vm.record.uncounted_disk = uncounted(spec.shape, template.shape)
            vm.record.keeps = sum(part.size for part in spec.disks)
            vm.record.layers = [Layer(file=str(template.disk)), Layer(file=DISK)]
            # A clone runs nothing but its image until it is given a command, so the two can overlap.
            closing = self._sharing.close()
            await self._clone(vm, platform.hardware, template, spec)
            await closing
            yield vm

    async def _clone(self, vm: Vm, hardware: Hardware, template: Template, spec: MachineSpec) -> None:
        async def restore() -> None:
            await vm.attach()
            await vm.monitor.load_from(template.state)

        arguments = hardware.receiving(spec.shape)
        vm.spawn_qemu(hardware, arguments, [template.overlay(vm.directory)])
        network = vm.connect_network(spec.rules, self._settings.resolv_conf, {})
        # Both must have finished before the clean-up after a failure of either can begin.
        for outcome in await asyncio.gather(network, restore(), return_exceptions=True):
            if outcome:
                raise outcome
        await vm.resume()

    async def _ready(self) -> Platform:
        # An order may reach a restarted agent before it has finished setting up.
        await wait_at_most(self._set_up, SETUP_DEADLINE)
        if not self._platform:
            raise StartFailed("the host is not set up")
        return self._platform

    @contextlib.asynccontextmanager
    async def _template(self, shape: Shape) -> AsyncIterator[tuple[Platform, Template]]:
        """Yields the shape's template, and protects it from eviction for the length of the block."""
        platform = await self._ready()
        wanted = Counter([platform.template_key(shape)])
        self._wanted += wanted
        try:
            yield platform, await self._templates.request(platform, shape, urgent=True)
        except FETCH_FAILURES as error:
            raise FetchFailed(str(error)) from error
        except FAILURES as error:
            raise StartFailed(str(error)) from error
        finally:
            self._wanted -= wanted

    async def _evict_regularly(self) -> None:
        while True:
            await asyncio.sleep(EVICTION_INTERVAL)
            try:
                await self._evict()
            except FAILURES as error:
                log.warning("could not remove unused templates and images: %s", error)

    async def _evict(self) -> None:
        assert self._platform and self._setup
        platform, shapes = self._platform, self._setup.shapes
        in_use = {vm.record.template for vm in self._machines}
        await self._templates.retain({*map(platform.template_key, shapes), *self._wanted, *in_use})
        digests = {digest for vm in self._machines for digest in (vm.record.shape.image, vm.record.bundle)}
        # A new setup may have come meanwhile, and may still be waiting for its platform.
        digests |= {self._platform.bundle, self._setup.bundle, *(shape.image for shape in self._setup.shapes)}
        digests |= self._templates.digests()
        await self._artifacts.retain({digest for digest in digests if digest})
        await self._kept_states.evict()

    def _disk(self) -> tuple[int, int]:
        """Returns the used and free bytes, leaving out swap. It works even before the data directory exists."""
        usage = usage_without_services(
            next(path for path in (self._data_dir, *self._data_dir.parents) if path.exists())
        )
        return usage.used - self.swap(), usage.free


def _in_background(work: Awaitable[object], level: int) -> None:
    def report(future: asyncio.Future[object]) -> None:
        if not future.cancelled() and (error := future.exception()):
            log.log(level, "could not get a shape ready: %s", error)

    asyncio.ensure_future(work).add_done_callback(report)
