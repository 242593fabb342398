"""The API's answers, which are also what `--json` prints. Readers ignore keys that they do not know."""

from datetime import datetime
from typing import Generic, TypeVar

from runyard.alarms import FiringAlarm
from runyard.protocol.messages import BlockedTraffic
from runyard.protocol.relay import RelayCredentials
from runyard.records.base import FrozenModel

T = TypeVar("T", bound=FrozenModel)


class Page(FrozenModel, Generic[T]):
    """One page of a list."""

    items: list[T]
    next: str | None = None
    """If there are more items, this is the value of `after` that returns them."""
    searched_from: datetime | None = None
    """If a search for the newest items gave up before it had enough, this is how far back it looked."""
    now: datetime


class RequestedBy(FrozenModel):
    """Who asked for something, and when."""

    by: str
    at: datetime


class WindowView(FrozenModel):
    """One window of a scale set's schedule."""

    hours: str
    min_runners: int
    in_force: bool


class PlacementView(FrozenModel):
    """The runner that a scale set gets on one provider."""

    provider: str
    vcpus: int
    memory: str
    disk: str
    image: str
    network: list[str]


class SetView(FrozenModel):
    """A scale set's settings, counts and problems."""

    name: str
    """The set's name, with its organisation or more where the name alone is ambiguous."""
    url: str
    runner_group: str
    status: str
    """The status is `listening`, `starting`, `paused`, `failing`, `held`, `standby`, `left over` or `removing`."""
    detail: str = ""
    labels: list[str]
    """The labels that the scale set has on GitHub."""
    heard_at: datetime | None
    paused: RequestedBy | None
    paused_in_file: bool = False
    min_runners: int = 0
    """The number of idle runners to keep now, by the schedule if there is one."""
    max_runners: int = 0
    capacity: int = 0
    assigned: int = 0
    desired: int = 0
    runners: int
    busy: int
    waiting: int = 0
    queued_since: datetime | None = None
    """Further jobs are known to have waited in GitHub's queue since this time. GitHub does not say how many."""
    wait_cause: str | None = None
    wait: str | None = None
    timezone: str | None = None
    windows: list[WindowView] = []
    providers: list[PlacementView] = []
    notes: list[str] = []
    """These remarks explain the counts and need no remedy."""
    problems: list[str]


class SizeView(FrozenModel):
    """One autoscaling group of a provider, with its number of hosts."""

    vcpus: int
    market: str
    instance_types: list[str]
    hosts: int


class ProviderView(FrozenModel):
    """A provider's settings, counts and problems."""

    name: str
    type: str | None = None
    isolation: str | None = None
    scaling: str | None = None
    status: str
    """The status is `ok`, `failing`, `disabled`, `draining`, `drained` or `left over`."""
    disabled: RequestedBy | None
    disabled_in_file: bool = False
    hosts: int
    max_hosts: int | None = None
    vcpus: int
    max_vcpus: int | None = None
    runners: int
    max_runners: int | None = None
    busy: int
    sizes: list[SizeView] = []
    problems: list[str]


class RunnerView(FrozenModel):
    """A runner, with its job if it has one."""

    name: str
    scale_set: str
    provider: str
    host: str
    state: str
    since: datetime
    created_at: datetime
    job: str | None
    repository: str | None
    removal: str | None
    """This says why the runner is being removed, if it is."""


class RecoveryLoss(FrozenModel):
    """The writes that are given up when a stranded workspace is recovered."""

    epoch: int
    bytes: int | None
    """The unpublished bytes in the host's last report, or None if there was no report."""
    since: datetime | None
    """Whatever was written after this time is lost."""


class WorkspaceView(FrozenModel):
    """A workspace's size and state."""

    name: str
    id: str
    owner: str
    team: str
    state: str
    """The state is `waiting`, `starting`, `running`, `stopping`, `suspending`, `stopped`, `suspended`, `stranded` or
    `failed`.
    """
    wish: str | None
    """The state that the workspace is being brought to, or None if it has stopped or suspended by itself."""
    detail: str
    since: datetime
    provider: str
    host: str | None
    vcpus: int
    memory: str
    disk: str
    image: str
    network: list[str]
    created_at: datetime
    published_at: datetime | None
    erase_at: datetime | None
    """This is when a deleted workspace will be erased. It is None unless it is deleted."""
    loss: RecoveryLoss | None


class HostSummary(FrozenModel):
    """A host's size, status and counts."""

    id: str
    hostname: str
    provider: str
    status: str
    """It is `booting`, `active`, `disk full`, `draining`, `silent`, `faulty`, `cut off`, `terminating` or `revoked`."""
    detail: str
    instance_type: str | None
    market: str | None
    """The market is `spot` or `on-demand`, or None for a machine that joined by token."""
    zone: str | None
    vcpus: int | None
    disk_used_percent: int | None
    build: str | None
    outdated: bool
    launched_at: datetime
    heard_at: datetime | None
    drained: RequestedBy | None
    runners: int
    busy: int
    workspaces: int = 0
    lacks: list[str] | None = None
    """This says which of `huge_pages`, `vhost`, `pressure` and `swap` it lacks. It is None if the host has not said."""


class HostDetail(HostSummary):
    """A host with its runners and workspaces."""

    machines: list[RunnerView]
    holds: list[WorkspaceView] = []


class Status(FrozenModel):
    """The answer to `runyard status`."""

    installation: str
    build: str
    config_revision: str
    standby: bool
    last_pass_at: datetime | None
    scale_sets: list[SetView]
    providers: list[ProviderView]
    workspaces: dict[str, int] = {}
    """The number of workspaces in each state."""
    problems: list[str]
    alarms: list[FiringAlarm] | None = None
    """The alarms that are firing, or None if CloudWatch did not answer."""


class LiveStatus(FrozenModel):
    """Everything that the live view shows in one refresh."""

    status: Status
    hosts: list[HostSummary]
    """The busiest hosts."""
    jobs: dict[str, list[str]]
    """The names of the running jobs, by host."""


class Logs(FrozenModel):
    """A runner's console output, and the traffic that its network policy stopped."""

    runner: str
    host: str
    console: str
    refusals: list[BlockedTraffic]


class HostAssignmentView(FrozenModel):
    """One of the hosts that a job ran on."""

    host: str
    provider: str
    instance_type: str | None
    market: str | None
    since: datetime | None = None
    """This is when the job was moved to this host."""


class RunnerSize(FrozenModel):
    """A runner's size as it was configured, with memory and disk in bytes."""

    vcpus: int
    memory: int
    disk: int


class JobUsage(FrozenModel):
    """What a job has used on all of its hosts. `Consumption` and `GuestFindings` explain the figures."""

    seconds: float
    cpu_seconds: float
    mean_cpus: float
    peak_cpus: float
    peak_memory: int
    peak_disk: int
    lost_seconds: float
    saturated_seconds: float
    upper_cpu_seconds: float
    sent_bytes: int | None = None
    received_bytes: int | None = None
    guest_peak_memory: int | None = None
    """This and the fields after it are the guest's own word."""
    guest_peak_disk: int | None = None
    oom_kills: int = 0
    oom_victim: str = ""
    disk_filled: bool = False


class JobView(FrozenModel):
    """A job, with the runner and the hosts that ran it."""

    runner: str
    scale_set: str
    id: str | None = None
    name: str = ""
    repository: str = ""
    workflow: str = ""
    run_id: int = 0
    event: str = ""
    result: str | None = None
    """The job's result as GitHub reported it."""
    assigned_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    created_at: datetime | None = None
    connected_at: datetime | None = None
    ended_at: datetime | None = None
    """`created_at`, `connected_at` and `ended_at` are the times of the job's runner."""
    state: str | None = None
    """The state of the job's runner, while the runner exists."""
    image: str | None
    hosts: list[HostAssignmentView]
    ending: str | None
    """This says why the job's runner was removed."""
    ending_detail: str | None
    size: RunnerSize | None = None
    usage: JobUsage | None = None


class EventView(FrozenModel):
    """One event, with the id by which the list is paged."""

    id: str
    at: datetime
    kind: str
    name: str
    action: str
    message: str
    scale_set: str | None
    provider: str | None
    by: str | None
    attributes: dict[str, str | int | float]


class ChangeResult(FrozenModel):
    """The answer to a request for a change."""

    name: str
    changed: bool
    """This is False if things were already as the request asked."""
    message: str
    at: datetime


class Install(FrozenModel):
    """The command that makes a person's own machine a host."""

    command: str
    """This one line installs the agent and joins."""
    valid_until: datetime
    """This is when the download URL in the command expires."""


class NewToken(FrozenModel):
    """A new registration token, which is shown only this once."""

    token: str
    provider: str
    expires_at: datetime
    install: Install


class SshAccess(FrozenModel):
    """What a client needs to reach a machine's SSH server."""

    relay: RelayCredentials
    host_key: str
    """The public key that the machine's SSH server must prove."""
