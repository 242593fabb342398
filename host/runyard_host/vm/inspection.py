"""Finds out what this host's kernel gives guests, for `runyard doctor` and `runyard selftest`."""

import asyncio
import contextlib
import re
from pathlib import Path

from runyard.protocol.inspection import MAX_PROBLEM, MAX_TOOLS, Facility, Inspection
from runyard_host.vm.artifacts import GuestImage
from runyard_host.vm.memory.swap import swap_bytes
from runyard_host.vm.network.tap import open_vhost
from runyard_host.vm.records import VmRecord
from runyard_host.vm.snapshots.sharing import TemplateSharing

FILL_WAIT = 120
"""An inspection waits this many seconds for the rest of the image, whose download would spoil the host's timings."""

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_PRESSURE = Path("/proc/pressure/cpu")
_CGROUP_V2 = Path("/sys/fs/cgroup/cgroup.controllers")


def lacking(data_dir: Path) -> list[Facility]:
    with open_vhost() as vhost:
        has: dict[Facility, object] = {
            "huge_pages": re.search(r"\[(always|madvise)\]", _text_of(_HUGE_PAGES)),
            "vhost": vhost is not None,
            "pressure": _text_of(_PRESSURE) and _CGROUP_V2.exists(),
            "swap": swap_bytes(data_dir),
        }
    return [facility for facility, present in has.items() if not present]


async def inspect(record: VmRecord, image: GuestImage, sharing: TemplateSharing) -> Inspection:
    """Describes a guest that has started. Raises `OSError` if it has gone, and `StorageError`."""
    assert record.qemu
    blocks, system, process = image.blocks, image.manifest.system, Path(f"/proc/{record.qemu.pid}")
    await asyncio.wait([blocks.fill()], timeout=FILL_WAIT)
    usage = await blocks.usage()
    problem = usage.problem or (f"{usage.failed_reads} reads have failed" if usage.failed_reads else "")
    rollup = await asyncio.to_thread((process / "smaps_rollup").read_text)
    sizes = {name: 1024 * int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", rollup)}
    group = record.confinement.cgroup[0] if record.confinement else None
    return Inspection(
        memory=sizes["Anonymous"],
        huge_memory=sizes.get("AnonHugePages", 0),
        vhost=any(_target_of(link) == "/dev/vhost-net" for link in (process / "fd").iterdir()),
        stalls_counted=group is not None and "full" in _text_of(group / "cpu.pressure"),
        image_blocks=len(blocks.map.chunks),
        blocks_read=len(usage.order),
        image_whole=blocks.whole,
        image_problem=problem[:MAX_PROBLEM],
        templates_exchanged=sharing.exchanged,
        template_problem=sharing.problem[:MAX_PROBLEM],
        tools=[*system.tools][:MAX_TOOLS] if system else [],
        tools_problem=system.problem[:MAX_PROBLEM] if system else "",
    )


def _text_of(file: Path) -> str:
    """A kernel that was booted with `psi=0` may list the files of pressure, and refuse to read them."""
    with contextlib.suppress(OSError):
        return file.read_text()
    return ""


def _target_of(link: Path) -> str:
    with contextlib.suppress(OSError):
        return str(link.readlink())
    return ""
