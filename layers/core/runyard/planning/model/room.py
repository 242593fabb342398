"""Decides whether a host has room for one more machine.

A machine's size is the hardware that it sees, and its charge is what placement counts. Machines always fit a host if
their full sizes do. A shared host also takes them if their expected use fits with a margin. The margin is a multiple of
the standard deviation of their total use, so it takes a smaller part of a host that has more machines. It shrinks, and
can fall below zero, where slowing the jobs a little takes less of their time than waiting for another host would.
"""

from functools import lru_cache
from math import inf, sqrt
from operator import add, sub
from typing import NamedTuple

from runyard.config import Group
from runyard.resources import GUEST_MEMORY_OVERHEAD, NO_RESOURCES, Resources

CPU_MARGIN = -0.4
SMALL_HOST_MARGIN = 3.5
"""A shared host keeps `CPU_MARGIN + SMALL_HOST_MARGIN / vCPUs` standard deviations of the total use of CPU free.

A small host needs more of them, because the same excess slows each of its few jobs by more.
"""
SAVING_MARGIN = 1.25
"""This many standard deviations of memory are kept within what a spot host can save, since an excess moves jobs."""
SLACK = 2.5
TIGHT_SLACK = 7.5
MAX_SLACK = 2
"""The margin for CPU falls by `SLACK` times the new machine's `boot_ratio`, but by no more than `MAX_SLACK`.

`TIGHT_SLACK` takes the place of `SLACK` for a job that would otherwise wait for a host.
"""
MEMORY_SLACK = 0.5
"""Memory has no margin, and gets only this part of the slack, because swapping slows jobs more than sharing CPUs."""

# Plans do this arithmetic for each runner, and a named tuple's own constructor is slow.
_new = tuple.__new__


class Charge(NamedTuple):
    """Holds the size and the expected use of one machine, or the sums of those for several machines."""

    vcpus: float = 0
    memory: int = 0
    disk: int = 0
    mean_cpus: float = 0
    cpu_variance: float = 0
    mean_memory: float = 0
    memory_variance: float = 0
    used_disk: float = 0
    """This figure includes its own margin."""
    machines: int = 0
    dedicated: int = 0
    """This many of the machines must have all their memory in RAM."""
    slowed: int = 0
    """This many of the machines are of a kind that has lately been losing time."""
    boot_ratio: float = 0
    """A host's boot takes this many times as long as such a machine's mean job. A sum of these means nothing."""

    @classmethod
    def in_full(cls, need: Resources, *, dedicated: bool) -> "Charge":
        """Returns the charge of a machine that is counted as using all that it has."""
        vcpus, memory, disk = need
        return _new(cls, (vcpus, memory, disk, vcpus, 0, memory, 0, disk, 1, int(dedicated), 0, 0))

    @property
    def size(self) -> Resources:
        return Resources(self.vcpus, self.memory, self.disk)

    @property
    def is_measured(self) -> bool:
        """This says whether the charge follows from a history of jobs."""
        return self.boot_ratio > 0

    def times(self, count: int) -> "Charge":
        return _new(Charge, [count * each for each in self])


def total(charges: list[Charge]) -> Charge:
    return _new(Charge, map(sum, zip(*charges, strict=True))) if charges else Charge()


class Sharing(NamedTuple):
    """Holds the limits on memory, in bytes, within which a host takes machines beyond their full sizes."""

    promised: int
    """The machines' sizes may add up to this much, all of which is backed by RAM or swap."""
    savable: float
    """The host could save this much of their memory after a spot notice."""
    largest: int
    """One machine may have this size, which is the host's stated memory."""

    @classmethod
    def of(cls, ram: int, swap: int, group: Group | None) -> "Sharing":
        """Returns the limits of a host that has this much RAM for guests, and this much swap."""
        if group is None:
            return cls(ram + swap, inf, ram)
        return cls(ram + swap, group.saved_in_a_notice, group.memory + GUEST_MEMORY_OVERHEAD)


class Room(NamedTuple):
    """Holds what a host has for machines, and the charges of those that are on it."""

    whole: Resources
    sharing: Sharing | None = None
    """This is None for a host that counts every machine at its full size."""
    taken: Charge = Charge()

    @classmethod
    def of_new_host(cls, group: Group, *, has_swap: bool) -> "Room":
        """Returns the room that a host of the group is expected to have once it has booted."""
        return cls(group.room, Sharing.of(group.room.memory, group.swap * has_swap, group) if group.shared else None)

    @property
    def unpromised(self) -> Resources:
        """This is what the machines' full sizes leave. It is negative where a host is packed beyond them."""
        return self.whole.less(self.taken.size)

    def holds(self, charge: Charge, count: int = 1, *, tightly: bool = False) -> bool:
        """Returns whether that many more machines with this charge fit. `tightly` accepts more contention."""
        (cpus, ram, disk), sharing, taken = self
        vcpus, memory = taken.vcpus + count * charge.vcpus, taken.memory + count * charge.memory
        if vcpus <= cpus and memory <= ram and taken.disk + count * charge.disk <= disk:
            return True
        if sharing is None or memory > sharing.promised or charge.vcpus > cpus or charge.disk > disk:
            return False
        if charge.memory > (ram if charge.dedicated else sharing.largest):
            return False
        if taken.machines + count == 1:
            return True
        slack = min(MAX_SLACK, (TIGHT_SLACK if tightly else SLACK) * charge.boot_ratio)
        margin = CPU_MARGIN + SMALL_HOST_MARGIN / cpus - slack
        if taken.dedicated or charge.dedicated:  # A dedicated machine would leave the whole shortage to the others.
            slack, margin = 0, max(0, margin + slack)
        busy = taken.mean_cpus + count * charge.mean_cpus
        busy += margin * sqrt(max(0, taken.cpu_variance + count * charge.cpu_variance))
        used = taken.mean_memory + count * charge.mean_memory
        deviation = sqrt(max(0, taken.memory_variance + count * charge.memory_variance))
        return (
            min(vcpus, busy) <= cpus
            and used - MEMORY_SLACK * slack * deviation <= ram
            and min(memory, used + SAVING_MARGIN * deviation) <= sharing.savable
            and taken.used_disk + count * charge.used_disk <= disk
        )

    def fits(self, charge: Charge) -> int:
        """Returns how many more machines with this charge fit."""
        count = self.unpromised.fits(charge.size)
        while self.holds(charge, count + 1):
            count += 1
        return count

    def less(self, charge: Charge) -> "Room":
        return _new(Room, (self.whole, self.sharing, _new(Charge, map(add, self.taken, charge))))

    def plus(self, freed: Charge) -> "Room":
        return _new(Room, (self.whole, self.sharing, _new(Charge, map(sub, self.taken, freed))))

    def less_disk(self, size: int) -> "Room":
        return self._replace(whole=self.whole.less(Resources(0, 0, size))) if size else self


NO_ROOM = Room(NO_RESOURCES)


@lru_cache(maxsize=1024)
def fit_on_new_host(room: Room, charge: Charge) -> int:
    """Does the same as `Room.fits`, and remembers the answers, since each plan asks this of each group."""
    return room.fits(charge)
