"""Measures how much a host's machines wait for one another, from the kernel's pressure stall information.

The kernel also counts the stalls of a machine at its own control group's limit, which the host's cache of its disk can
fill. No neighbour causes those, so waits for memory count only while the host itself is short of it.
"""

import contextlib
import re
from pathlib import Path

from runyard.protocol.usage import Pressure
from runyard_host.vm.memory.meminfo import is_short_of_memory
from runyard_host.vm.records import VmRecord

SWAP_IN_SECONDS = 100e-6
"""An estimate of the least time in which an NVMe disk returns a page."""

_HOST = Path("/proc/pressure")


def host_pressure() -> Pressure:
    """Returns the host's pressure. The shares are zero if its kernel does not record stalls."""
    cpu, memory = (min(1, _figure(_HOST / name, r"some .*avg60=(\S+)") / 100) for name in ("cpu", "memory"))
    return Pressure(round(cpu, 3), round(memory, 3) if is_short_of_memory() else 0)


class LostTime:
    """Adds up the time for which one machine has waited for CPUs and memory that its neighbours had."""

    def __init__(self) -> None:
        self._stalled: float | None = None
        """This is all that the machine had waited for memory at the last reading, whatever the cause."""
        self._for_memory = 0.0

    def seconds(self, record: VmRecord) -> float:
        """Takes a reading, and returns the total so far. It is zero without cgroup v2."""
        if not record.confinement:
            return 0
        group = record.confinement.cgroup[0]
        # `full` counts a CPU while the group has a thread waiting for it and none on it, so only other groups cause it.
        cpu = _figure(group / "cpu.pressure", r"full .*total=(\d+)") / 1e6
        memory = _figure(group / "memory.pressure", r"full .*total=(\d+)") / 1e6
        # KVM reads most pages back from swap in a kernel thread, whose stalls are not counted for the machine's group.
        swapping_in = _figure(group / "memory.stat", r"\bpgmajfault (\d+)") * SWAP_IN_SECONDS
        stalled = max(memory, swapping_in)
        if self._stalled is not None and is_short_of_memory():
            self._for_memory += max(0, stalled - self._stalled)
        self._stalled = stalled
        return cpu + self._for_memory


def _figure(file: Path, pattern: str) -> float:
    with contextlib.suppress(OSError):
        if found := re.search(pattern, file.read_text()):
            return float(found[1])
    return 0
