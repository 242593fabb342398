"""What a machine uses of its host, and how hard pressed the host is.

These are tuples, because every report carries them and DynamoDB charges by the kilobyte. Add a field only at the end,
and with a default.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

LOAD_WINDOW = 30
"""A machine's use of CPU is averaged over this many seconds."""
MAX_PROCESS_NAME = 15
"""Linux keeps this many bytes of a process's name."""

_Bytes = Annotated[int, Field(ge=0, lt=2**63)]
_Amount = Annotated[float, Field(ge=0, lt=1e15)]
_Share = Annotated[float, Field(ge=0, le=1)]

Shortage = Literal["out_of_memory", "disk_full"]


class Load(NamedTuple):
    """What a machine uses now, as its host measures it."""

    cpus: _Amount = 0
    """The mean number of CPUs that it kept busy during the last `LOAD_WINDOW`."""
    memory: _Bytes = 0
    """The host's memory and swap that it holds. This includes the guest's page cache."""
    disk: _Bytes = 0
    """The space that its own layers take on the host."""
    swapped: _Bytes = 0
    """The part of `memory` that is in the host's swap."""
    lost: _Share = 0
    """The share of the last `LOAD_WINDOW` in which it waited for CPUs or memory that its neighbours had."""


class GuestFindings(NamedTuple):
    """What only the guest knows, since its runner started. A job can forge all of it, so it decides no placement."""

    peak_memory: _Bytes = 0
    """The most memory that it needed, with its own swap and without its page cache."""
    peak_disk: _Bytes = 0
    """The most by which the use of its file system had grown."""
    oom_kills: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """The number of processes that its kernel killed for lack of memory."""
    disk_filled: bool = False
    oom_victim: Annotated[str, Field(max_length=MAX_PROCESS_NAME, pattern=r"^[A-Za-z0-9 ._:/+-]*$")] = ""
    """The name of the first process that was killed, if it is known."""

    @property
    def shortages(self) -> list[Shortage]:
        found: dict[Shortage, object] = {"out_of_memory": self.oom_kills, "disk_full": self.disk_filled}
        return [shortage for shortage, happened in found.items() if happened]


class Consumption(NamedTuple):
    """What a job has used on one host, or on all of its hosts. The time before the job began is left out."""

    seconds: _Amount = 0
    """The length of time that these figures cover."""
    cpu_seconds: _Amount = 0
    peak_cpus: _Amount = 0
    """`peak_cpus`, `peak_memory` and `peak_disk` are the highest values that its `Load` had."""
    peak_memory: _Bytes = 0
    peak_disk: _Bytes = 0
    lost_seconds: _Amount = 0
    """The time in which it waited for CPUs or memory that its neighbours had."""
    saturated_seconds: _Amount = 0
    """The time in which it kept all of its vCPUs busy."""
    upper_cpu_seconds: _Amount = 0
    """The part of `cpu_seconds` that half of its vCPUs could not have supplied at the time."""
    guest: GuestFindings | None = None
    """This is None if the guest has said nothing, as one that release 0.1 started never does."""

    @property
    def mean_cpus(self) -> float:
        return self.cpu_seconds / self.seconds if self.seconds else 0


class Pressure(NamedTuple):
    """The shares of the last minute in which some task of a host waited for a CPU, and for memory."""

    cpu: _Share = 0
    memory: _Share = 0


def total_consumption(parts: Iterable[Consumption | None]) -> Consumption | None:
    """Adds up what a job used on each of its hosts, which come in order. Returns None if none of them measured it."""
    known = [each for each in parts if each]
    if not known:
        return None
    return Consumption(
        seconds=round(sum(each.seconds for each in known), 1),
        cpu_seconds=round(sum(each.cpu_seconds for each in known), 1),
        peak_cpus=max(each.peak_cpus for each in known),
        peak_memory=max(each.peak_memory for each in known),
        peak_disk=max(each.peak_disk for each in known),
        lost_seconds=round(sum(each.lost_seconds for each in known), 1),
        saturated_seconds=round(sum(each.saturated_seconds for each in known), 1),
        upper_cpu_seconds=round(sum(each.upper_cpu_seconds for each in known), 1),
        # A guest's findings move with its memory, so the last ones include the earlier ones.
        guest=next((each.guest for each in reversed(known) if each.guest), None),
    )
