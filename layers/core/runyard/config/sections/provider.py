"""The `providers` section, and the autoscaling groups that each provider needs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from runyard.config import amis
from runyard.config.base import Invalid, Name, OneOrMore, Section, matching, suggest
from runyard.config.instances import families, guest_families
from runyard.config.sections.aws import SecurityGroupId, SubnetId
from runyard.config.sections.runner import RunnerSpec
from runyard.config.sections.schedule import Hours, TimeZone, days_since_opening, wall_clock
from runyard.config.units import GIB, MIB, Size, between, written
from runyard.resources import (
    GUEST_MEMORY_OVERHEAD,
    KERNEL_MEMORY_SHARE,
    LINK_PER_VCPU,
    SAVING_SECONDS,
    Resources,
    guest_swap,
    resources_for_guests,
    swap_for,
)

Market = Literal["spot", "on-demand"]

_LARGEST_EBS_VOLUME = 16 * 1024 * GIB
_SYSTEM_GIB = 8


@dataclass(frozen=True)
class Group:
    """One autoscaling group, which buys one size of host on one market."""

    provider: str
    vcpus: int
    market: Market
    instance_types: tuple[str, ...]
    room: Resources
    """The resources that the smallest of the group's instance types has for machines."""
    memory: int
    """That type is stated to have this much memory."""
    swap: int = 0
    """It makes this much swap at boot, which `room` leaves out of its disk."""
    shared: bool = False
    """Whether machines are placed on its hosts by their use."""

    @property
    def link(self) -> float:
        """The bytes that a host can send in a second."""
        return self.vcpus * LINK_PER_VCPU

    @property
    def saved_in_a_notice(self) -> float:
        """The bytes of memory that a host can save after a spot notice. An on-demand host has no such limit."""
        return self.link * SAVING_SECONDS if self.market == "spot" else math.inf

    def __hash__(self) -> int:
        return self.vcpus


class Provider(Section):
    """A provider is a pool of hosts."""

    name: Name
    """Scale sets refer to the provider by this name."""
    type: Literal["aws", "token"] = "aws"
    """With `aws`, hosts come from autoscaling groups that Runyard sizes.

    With `token`, they are your own machines, which join with a token.
    """
    serves: OneOrMore[Literal["runners", "workspaces"]] = Field(default=["runners"], min_length=1)
    """The provider's hosts run these kinds of machine."""
    isolation: Literal["vm", "instance"] = "vm"
    """With `vm`, each job runs in a QEMU/KVM guest.

    With `instance`, one job runs directly on a host, which is then terminated.
    """
    instance_families: OneOrMore[str] = Field(default=["m8id", "r8id", "i7i"], min_length=1, max_length=40)
    """Hosts come from these EC2 families, which must share one architecture. On demand, the first is preferred."""
    host_vcpus: OneOrMore[int] = Field(default=[], max_length=12)
    """Hosts are bought in these sizes.

    If none is listed, the sizes are 2, 4, 8, 16 and 32.
    """
    ami: Annotated[str, matching(r"ami-[0-9a-f]+|(/[\w.-]+)+", "use an AMI id or a Parameter Store /path")] | None = (
        None
    )
    """Hosts boot from this AMI, given as an id or as the Parameter Store path of one.

    If it is unset, they use Canonical's current Ubuntu 24.04, or for GPU families AWS's Deep Learning Base AMI of it.
    """
    root_device: Literal["/dev/sda1", "/dev/xvda"] | None = None
    """This names the AMI's root device.

    If it is unset, it is `/dev/xvda` for the public paths of Amazon Linux and Debian, and otherwise `/dev/sda1`.
    """
    root_size: Annotated[Size, between("30GiB", "16TiB")] = written("30GiB")
    """A host's root volume is at least this large. It must hold the AMI."""
    subnets: OneOrMore[SubnetId] = Field(default=[], max_length=6)
    """The provider's hosts run in these subnets of `aws.vpc`, instead of in `aws.subnets`."""
    security_groups: OneOrMore[SecurityGroupId] = Field(default=[], max_length=5)
    """The provider's hosts get these security groups of `aws.vpc`, instead of those that other hosts get."""
    spot: bool = True
    """With `true`, the provider buys spot instances."""
    on_demand_fallback: bool = True
    """With `true`, the provider buys on-demand instances while there is no spot capacity."""
    max_hosts: int = Field(default=200, ge=1, le=5000)
    """The provider has at most this many hosts at once, across all sizes and markets."""
    max_vcpus: int | None = Field(default=None, ge=1, le=1_000_000)
    """The provider's hosts have at most this many vCPUs at once.

    If it is unset, the limit is what the scale sets and 16 workspaces can need, plus one host. Each size of a ladder
    counts as a scale set, up to the provider's `max_runners` in all.
    """
    max_runners: int | None = Field(default=None, ge=0, le=1_000_000)
    """The provider has at most this many runners at once, across all scale sets."""
    cpu_overcommit: float | None = Field(default=None, ge=1, le=16)
    """A host holds this many guest vCPUs for each of its own, and its memory is never overcommitted.

    If it is unset, a host holds as many runners as their measured use allows.
    """
    scaling: Literal["demand", "stepwise"] = "demand"
    """`demand` buys what waiting work needs, at once. `stepwise` adds one large host at a time."""
    host_idle_minutes: float | None = Field(default=None, ge=0, le=10_080)
    """An empty host is kept for this many minutes.

    If it is unset, `demand` keeps a host for guests for 15 s, and also keeps or buys the capacity that recent jobs
    used, and lets the last jobs of a busy burst wait for others to end. Any other host is kept for one minute.
    """
    quiet_hours: Hours | None = None
    """In these hours, such as `22:00-06:00`, empty hosts are released at once."""
    timezone: TimeZone = "UTC"
    """`quiet_hours` follows the clock of this IANA time zone."""
    drain_seconds: int = Field(default=150, ge=30, le=7200)
    """When an autoscaling group removes a host on its own, the host gets this many seconds to drain."""
    weight: float = Field(default=1.0, gt=0, le=1_000_000)
    """The weight sets the provider's share of a scale set's runners under `spread`, and its rank under `pack`."""
    disabled: bool = False
    """With `true`, the provider gets no new runners."""
    runner: RunnerSpec = Field(default_factory=RunnerSpec)
    """These are the defaults for the runners that are placed on this provider."""

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        if not self.runs_guests and "workspaces" in self.serves:
            raise Invalid(f"a workspace needs a guest; remove workspaces, or {self.way_to_guests}", "serves")
        if self.type == "token":
            if not self.runs_guests:
                raise Invalid("your own machines cannot be terminated after one job; use vm", "isolation")
            return self
        self._check_families()
        if amis.is_public(self.host_ami) and (fault := amis.why_unusable(self.host_ami, self.architecture)):
            raise Invalid(fault, "ami")
        offered = {size for name in self.instance_families for size in families()[name].vcpus}
        for index, size in enumerate(self.host_vcpus):
            if size not in offered:
                sizes = ", ".join(map(str, sorted(offered)))
                raise Invalid(f"no listed family has {size} vCPUs; use one of: {sizes}", "host_vcpus", index)
        usual = offered & {2, 4, 8, 16, 32}
        self.host_vcpus = sorted(set(self.host_vcpus) or usual or offered)
        return self

    def _check_families(self) -> None:
        known = families()
        for index, name in enumerate(self.instance_families):
            at = ("instance_families", index)
            if name not in known:
                family = name.partition(".")[0]
                remedy = f"leave out the size: {family}" if family in known else suggest(name, known)
                raise Invalid(f"unknown instance family {name[:40]!r}; {remedy}", *at)
            if self.runs_guests and not known[name].can_run_guests:
                able = ", ".join(guest_families())
                other = "or `isolation: instance`, which has no images, network policies or workspaces"
                raise Invalid(f"{name} lacks nested virtualization or NVMe; use {able}, {other}", *at)
            if known[name].architecture != self.architecture:
                raise Invalid(f"{name} is not {self.architecture}; give each architecture its own provider", *at)

    @property
    def architecture(self) -> str:
        """The hosts' CPU architecture. A machine that joins by token runs guests, and guests are always x86."""
        return "x86_64" if self.type == "token" else families()[self.instance_families[0]].architecture

    @property
    def way_to_guests(self) -> str:
        """The remedy for a setting that needs a guest. It never advises `isolation: vm` for an Arm provider."""
        if self.type == "token" or all(name in guest_families() for name in self.instance_families):
            return f"give {self.name} `isolation: vm`"
        return f"use a provider with `isolation: vm` and only these x86 families: {', '.join(guest_families())}"

    @property
    def host_ami(self) -> str:
        return self.ami or amis.default_ami(self.architecture, gpu=self._needs_gpu_ami)

    @property
    def _needs_gpu_ami(self) -> bool:
        return not self.ami and any(families()[name].has_whole_gpus for name in self.instance_families)

    @property
    def root_device_name(self) -> str:
        return self.root_device or amis.usual_root_device(self.host_ami)

    def root_gib(self, runners: Iterable[RunnerSpec]) -> int:
        """Returns the size of a host's root volume. A job that runs directly on its host has its disk there."""
        system = (amis.DEEP_LEARNING_GIB if self._needs_gpu_ami else _SYSTEM_GIB) * GIB
        disks = [system, *(runner.disk + system for runner in runners if not self.runs_guests)]
        return math.ceil(min(max([self.root_size, *disks]), _LARGEST_EBS_VOLUME) / GIB)

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        """The provider's autoscaling groups, smallest first."""
        if self.type == "token":
            return ()
        markets: list[Market] = ["spot"] if self.spot else []
        if not self.spot or self.on_demand_fallback:
            markets.append("on-demand")
        return tuple(self._group(vcpus, market) for vcpus in self.host_vcpus for market in markets)

    @cached_property
    def groups_by_size(self) -> dict[tuple[int | None, Market | None], Group]:
        return {(group.vcpus, group.market): group for group in self.groups}

    def _group(self, vcpus: int, market: Market) -> Group:
        members = [
            families()[name] for name in dict.fromkeys(self.instance_families) if vcpus in families()[name].vcpus
        ]
        memory = vcpus * min(family.memory_mib_per_vcpu for family in members) * MIB
        types = tuple(family.instance_type(vcpus) for family in members)
        if not self.runs_guests:
            return Group(self.name, vcpus, market, types, Resources(vcpus, memory, _LARGEST_EBS_VOLUME), memory)
        usable = int(memory * (1 - KERNEL_MEMORY_SHARE))
        disk = vcpus * min(family.nvme_gb_per_vcpu for family in members) * 10**9
        swap = swap_for(usable, disk)
        room = resources_for_guests(Resources(vcpus, usable, disk - swap), self.vcpus_per_cpu)
        return Group(self.name, vcpus, market, types, room, memory, swap, self.shared)

    def need(self, runner: RunnerSpec) -> Resources:
        """Returns the resources that one such runner takes on a host at its full size."""
        if not self.runs_guests:
            return Resources(runner.vcpus, runner.memory, runner.disk)
        return Resources(runner.vcpus, runner.memory + GUEST_MEMORY_OVERHEAD, runner.disk + guest_swap(runner.memory))

    def largest_machine(self, group: Group, *, dedicated: bool) -> Resources:
        """Returns the most that one machine may need. Swap backs a shared runner up to the host's stated memory."""
        if dedicated or not group.shared:
            return group.room
        return group.room._replace(memory=group.memory + GUEST_MEMORY_OVERHEAD)

    def runners_per_host(self, group: Group, runner: RunnerSpec, *, dedicated: bool = False) -> int:
        """Returns how many such runners a host holds at their full size."""
        need = self.need(runner)
        count = group.room.fits(need) or int(self.largest_machine(group, dedicated=dedicated).holds(need))
        return count if self.runs_guests else min(count, 1)

    @cached_property
    def shared(self) -> bool:
        """Whether runners are placed on the provider's hosts by what they use, and not by their size."""
        return self.runs_guests and self.cpu_overcommit is None

    @property
    def vcpus_per_cpu(self) -> float:
        """The number of guest vCPUs at full size that a host holds for each of its own."""
        return self.cpu_overcommit or 1

    @property
    def runs_guests(self) -> bool:
        """Whether each job runs in a guest. Otherwise a job has a whole instance, which then ends."""
        return self.isolation == "vm"

    @cached_property
    def learns(self) -> bool:
        """Whether the provider sizes its spare capacity by how jobs have been arriving."""
        return (self.host_idle_minutes, self.type, self.scaling, self.isolation) == (None, "aws", "demand", "vm")

    @cached_property
    def idle_minutes(self) -> float:
        """The number of minutes for which any empty host is kept."""
        if self.host_idle_minutes is None:
            return 0.25 if self.learns else 1
        return self.host_idle_minutes

    def is_quiet(self, now: float) -> bool:
        """Whether the time is within the provider's `quiet_hours`."""
        hours = self.quiet_hours
        return hours is not None and days_since_opening(hours, wall_clock(now, self.timezone)) is not None
