"""Defines the writes and calls that a plan asks for, and the outcomes that the calls can have."""

from dataclasses import dataclass, field
from typing import Literal

from runyard.config import GitHubScope
from runyard.protocol.messages import MachineSpec, Orders, Resume
from runyard.records import (
    Demand,
    Event,
    Host,
    HostSession,
    JobRecord,
    Launch,
    LostRun,
    ProviderStatus,
    Record,
    Runner,
    RunnerJob,
    ScaleSetStatus,
    ScopeStatus,
    Volume,
    WorkspaceStatus,
)


@dataclass(frozen=True)
class Write:
    """Stores or deletes one record. The events in `reasons` are logged once that has succeeded."""

    record: Record
    delete: bool = False
    reasons: tuple[Event, ...] = ()


@dataclass(frozen=True)
class Register:
    """Gets a JIT config from GitHub and sends it to the host."""

    subject: Runner
    place: GitHubScope
    scale_set_id: int
    spec: MachineSpec
    session: HostSession
    serial: int


@dataclass(frozen=True)
class Deregister:
    """Removes a runner's registration from GitHub, which refuses if the runner has a job."""

    subject: Runner
    place: GitHubScope


@dataclass(frozen=True)
class Archive:
    """Copies what is known of a runner and its job into the history, before their live records are deleted."""

    subject: Runner | RunnerJob
    runner_job: RunnerJob | None


@dataclass(frozen=True)
class Audit:
    """Lists GitHub's registrations, and removes this deployment's that are not `known`."""

    subject: ScopeStatus
    place: GitHubScope
    known: frozenset[str]
    expected: dict[str, int | None] = field(default_factory=dict)
    """These are GitHub's ids of the runners that should be listed, by name. A missing one is looked up by itself."""


@dataclass(frozen=True)
class CreateScaleSet:
    """Creates a self-test's throwaway scale set. The listener creates the configured ones."""

    subject: Demand


@dataclass(frozen=True)
class DeleteScaleSet:
    """Deletes a scale set from GitHub."""

    subject: ScaleSetStatus
    demand: Demand


@dataclass(frozen=True)
class SendOrders:
    """Sends a host the list of all that it should run."""

    subject: Host
    session: HostSession
    orders: Orders


@dataclass(frozen=True)
class SendResume:
    """Tells a host to resume a saved job, or to start or resume a workspace."""

    subject: Runner | WorkspaceStatus
    session: HostSession
    order: Resume


@dataclass(frozen=True)
class Sweep:
    """Deletes a machine's spent objects, and all that are older than `older_than` and not in `keep`."""

    subject: Volume
    keep: frozenset[str]
    older_than: float
    at: float


@dataclass(frozen=True)
class Notify:
    """Publishes a message about a stranded workspace to the installation's topic."""

    subject: WorkspaceStatus
    title: str
    message: str
    attributes: dict[str, str]


@dataclass(frozen=True)
class Rerun:
    """Reads a workflow run, and if it has ended, re-runs what `reruns.decide` says."""

    subject: LostRun
    place: GitHubScope


@dataclass(frozen=True)
class Disconnect:
    """Closes the connections of a host that has been revoked."""

    subject: Host
    session: HostSession


@dataclass(frozen=True)
class LaunchHosts:
    """Asks Auto Scaling to launch instances in a group."""

    subject: Launch


@dataclass(frozen=True)
class Terminate:
    """Terminates an instance by its id, and lowers its group's desired capacity by one."""

    subject: Host


@dataclass(frozen=True)
class CompleteHook:
    """Lets a group go on terminating an instance that its lifecycle hook is holding."""

    subject: Host


@dataclass(frozen=True)
class Resize:
    """Sets a group's desired capacity."""

    subject: ProviderStatus
    group: str
    desired: int


Call = (
    Register
    | Deregister
    | Archive
    | Audit
    | CreateScaleSet
    | DeleteScaleSet
    | SendOrders
    | SendResume
    | Sweep
    | Notify
    | Rerun
    | Disconnect
    | LaunchHosts
    | Terminate
    | CompleteHook
    | Resize
)
"""A call acts outside the table. It is made only once the plan's write to its `subject`, the intent, has succeeded."""


@dataclass
class Plan:
    """Holds the writes and calls of one step, and the time by which the next plan must be made."""

    writes: list[Write] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    next_deadline: float | None = None
    active: bool = False
    """This says whether any runner, paid host or demand exists."""


@dataclass(frozen=True)
class Failed:
    """The call raised an error or ran out of time."""

    message: str
    retry_after: float = 0
    no_effect: bool = False
    """This says whether it is certain that the call changed nothing."""


@dataclass(frozen=True)
class Registered:
    """GitHub registered the runner. `delivered` is false if the host certainly did not get the order to start it."""

    github_id: int
    delivered: bool


@dataclass(frozen=True)
class ScaleSetCreated:
    """GitHub has the scale set, under this id."""

    id: int


@dataclass(frozen=True)
class Busy:
    """GitHub kept the registration, because the runner has a job."""


@dataclass(frozen=True)
class Undelivered:
    """The host's connection is gone."""


@dataclass(frozen=True)
class Listed:
    """The audit has read GitHub's registrations, and has removed those named in `orphans`."""

    gone: frozenset[str]
    """GitHub no longer has these expected runners, according to both its list and a look-up of each."""
    orphans: tuple[str, ...]


@dataclass(frozen=True)
class Launched:
    """Auto Scaling has answered a launch. The error says why, if it launched fewer instances than were asked for."""

    instances: dict[str, str]
    """These are the instance types, by instance id."""
    error_code: str = ""
    error: str = ""


@dataclass(frozen=True)
class RerunDecision:
    """Says what is done about a run that lost jobs. "nothing" without a reason means that all have been run again."""

    do: Literal["failed jobs", "one job", "nothing"]
    why: str
    job_id: int = 0
    absent: bool = False
    """This says whether the decision rests on something missing from GitHub's answer, which one read cannot prove."""


@dataclass(frozen=True)
class Archived:
    """Holds the job's history, which still says how its runner ended after the runner's own record is gone."""

    record: JobRecord


Outcome = (
    Archived | Busy | Failed | Launched | Listed | Registered | RerunDecision | ScaleSetCreated | Undelivered | None
)
"""An outcome of None means that the call succeeded and has nothing to report."""
