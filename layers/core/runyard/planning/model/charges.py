"""Works out a machine's charge from what it uses now, and from what its scale set's jobs have used before."""

from math import sqrt

from runyard.planning.model.draft import Draft
from runyard.planning.model.room import Charge
from runyard.protocol.messages import MachineReport
from runyard.protocol.usage import Consumption, Load
from runyard.records import Runner, ScaleSetStatus, WorkspaceStatus
from runyard.records.statuses import UseHistory
from runyard.resources import NO_RESOURCES, Resources

HALF_KNOWN_AFTER = 90
"""After this many seconds, a job's own use counts as much as its scale set's history."""
RECENT_WEIGHT = 0.25
"""A job's latest use of CPU has this weight, and its mean since it began has the rest."""
LEAST_BUSY = 0.1
"""No job is counted as keeping a smaller share of its vCPUs busy."""
DISK_DEVIATIONS = 2
DISK_GROWTH = 1.25
"""A job's disk counts this many standard deviations above the mean, or at its present use, and then times this."""
BOOT_SECONDS = 45
"""A job that needs a new host is taken to wait this long for it."""
NOTICEABLE_LOSS = 0.015
TOLERATED_LOSS = 0.08
FULL_SIZE_AT_LOSS = 0.2
"""As the share of time that a set's jobs lose rises from the first figure to this, their charge rises to full size."""


def size_key(need: Resources) -> str:
    """Returns the key under which `ScaleSetStatus.use` holds the history of runners of this size."""
    return f"{need.vcpus:g}/{need.memory}"


def busy_share(used: Consumption, vcpus: float) -> float:
    """Returns the share of its vCPUs' time that a job wanted, which includes the time that it waited for them."""
    return min(1, (used.cpu_seconds / vcpus + used.lost_seconds) / used.seconds)


def of_workspace(status: WorkspaceStatus) -> Charge:
    return Charge.in_full(status.need or NO_RESOURCES, dedicated=True)


class Charges:
    """Gives the charges of one plan's runners."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._known: dict[tuple[str, Resources], tuple[Charge, UseHistory | None]] = {}

    def of_new_runner(self, set_key: str, need: Resources) -> Charge:
        return self._look_up(set_key, need)[0]

    def of_runner(self, runner: Runner, report: MachineReport | None = None) -> Charge:
        """Returns the charge of a runner that exists. `report` is the last one of the host that it is on."""
        usual, history = self._look_up(runner.set_key, runner.need)
        if history is None:
            return usual
        used = report.consumption if report else runner.consumption
        if not (used and used.seconds):
            return usual
        return _measured(runner.need, history, used, report.load if report else None)

    def _look_up(self, set_key: str, need: Resources) -> tuple[Charge, UseHistory | None]:
        if (known := self._known.get((set_key, need))) is None:
            scale_set = self._draft.scale_set(set_key)
            dedicated = scale_set is None or scale_set.dedicated
            history = None if dedicated else self._draft.get_or_default(ScaleSetStatus, set_key).use.get(size_key(need))
            charge = _expected(need, history) if history else Charge.in_full(need, dedicated=dedicated)
            known = self._known[set_key, need] = charge, history
        return known


def _expected(need: Resources, history: UseHistory) -> Charge:
    return _charge(need, history, history.busy, history.memory, history.memory_variance, 0)


def _measured(need: Resources, history: UseHistory, used: Consumption, load: Load | None) -> Charge:
    """Mixes what the job has used with its set's history, which counts for less the longer the job has run."""
    unknown = HALF_KNOWN_AFTER / (HALF_KNOWN_AFTER + used.seconds)
    busy, memory, disk = busy_share(used, need.vcpus), float(used.peak_memory), used.peak_disk
    if load:
        busy += RECENT_WEIGHT * (min(1, load.cpus / need.vcpus + load.lost) - busy)
        # Memory that a job has given back since its peak may be wanted again.
        memory, disk = max(load.memory, (load.memory + memory) / 2), load.disk
    memory /= need.memory
    return _charge(
        need,
        history,
        busy + unknown * (history.busy - busy),
        memory + unknown * max(0, history.memory - memory),
        unknown * history.memory_variance,
        disk / need.disk,
    )


def _charge(need: Resources, history: UseHistory, busy: float, memory: float, variance: float, disk: float) -> Charge:
    """Turns shares of a runner's size into a charge, which is higher if the set's jobs have been losing time."""
    vcpus, size, disk_size = need
    if history.lost > TOLERATED_LOSS:
        caution = min(1, (history.lost - TOLERATED_LOSS) / (FULL_SIZE_AT_LOSS - TOLERATED_LOSS))
        busy, memory = busy + caution * (1 - busy), memory + caution * (1 - memory)
    busy = max(LEAST_BUSY, busy)
    disk = DISK_GROWTH * max(disk, history.disk + DISK_DEVIATIONS * sqrt(history.disk_variance))
    # A job that uses either all of its vCPUs or none has the highest variance that its mean allows.
    cpu_variance = vcpus * vcpus * busy * (1 - busy)
    use = vcpus * busy, cpu_variance, size * min(1, memory), size * size * variance, disk_size * min(1, disk)
    boot_ratio = BOOT_SECONDS * history.jobs / history.seconds
    return Charge(vcpus, size, disk_size, *use, 1, 0, int(history.lost > NOTICEABLE_LOSS), boot_ratio)
