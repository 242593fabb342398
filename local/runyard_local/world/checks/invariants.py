"""Checks what must always hold, and what must hold once all is quiet."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from runyard.planning.hosts.launches import LAUNCH_TIMEOUT
from runyard.protocol.storage import prefix
from runyard.records import (
    Host,
    HostDrain,
    HostSession,
    KeptDisk,
    Launch,
    Runner,
    RunnerJob,
    RunnerRemoval,
    SpotNotice,
    Volume,
    Workspace,
    WorkspaceStatus,
)
from runyard_local.standins.autoscaling import Instance
from runyard_local.standins.github.state import ScaleSet
from runyard_local.world.checks import stored_data
from runyard_local.world.host.machines import FakeMachine, MachineEnvironment
from runyard_local.world.installation import Installation
from runyard_local.world.scopes import CACHES, DISKS

_ORDER_DELAY = 120
"""Scenarios put at most this many seconds between an order and its machine."""
_LONGEST_PASS = 40
"""A function that read the table before a change may act on what it read for this many seconds."""


class Violation(AssertionError):
    """An invariant does not hold."""


class Invariants:
    """Checks the invariants against the state of the stand-ins, and not against Runyard's own records."""

    def __init__(
        self, environment: MachineEnvironment, installations: Sequence[Installation], step: Callable[[], float]
    ) -> None:
        self.excused: set[str] = set()
        """An operator has ended these runners and hosts by force, so their jobs may fail."""
        self.jobs_must_get_runners = False
        """If True, it is a violation that GitHub fails a job because none of its assignments found a runner."""
        self._environment = environment
        self._installations = installations
        self._step = step
        self._seen: set[str] = set()
        self._machines = 0
        self._heads: dict[str, tuple[str | None, int]] = {}
        """This holds each volume's manifest and epoch at the last check."""
        self._bucket_changes: dict[Installation, int] = {}
        self._jit_configs: set[str | None] = set()
        self._limits: dict[tuple[Installation, str, str], list[tuple[float, int]]] = defaultdict(list)
        """This holds each value that a limit has had, and the time from which it applied."""

    def check(self) -> None:
        """Raises `Violation` if anything that has happened since the last check breaks an invariant."""
        for violation in self._environment.violations:
            raise Violation(violation)
        for installation in self._installations:
            self._note_limits(installation)
        self._check_machines()
        if self.jobs_must_get_runners:
            self._check_jobs()
        for installation in self._installations:
            self._check_volumes(installation)
            self._check_stored_data(installation)
            self._check_revoked(installation)
            for instance in installation.aws.model.instances.values():
                if instance.id not in self._seen:
                    self._seen.add(instance.id)
                    self._check_launch(installation, instance)
                    self._check_replacement(installation, instance)
                if instance.terminated_by in ("request", "scale-in") and instance.off_at is None:
                    self._check_termination(installation, instance)

    def _check_jobs(self) -> None:
        """By its last assignment Runyard has seen the job find no runner three times, so it cannot be surprised."""
        for job in self._environment.github.model.jobs.all.values():
            if job.result == "failed" and not job.runs:
                raise Violation(f"{job.name} failed for want of a runner, after {job.assignments} assignments")

    def _check_machines(self) -> None:
        started = self._environment.started
        for machine in started[self._machines :]:
            if machine.jit_config and machine.jit_config in self._jit_configs:
                raise Violation(f"the JIT config of {machine.name} was used twice")
            self._jit_configs.add(machine.jit_config)
            self._check_start(machine)
        self._machines = len(started)
        for machine in started:
            if machine.cut_short and not (self.outlived(machine) or self._is_excused(machine.name, machine.host)):
                raise Violation(f"{machine.name} was ended during {machine.cut_short.name}")
        jobs = [machine.name for machine in started if machine.running and machine.spec.kind == "runner"]
        if len(jobs) != len(set(jobs)):
            raise Violation(f"a job runs in two places: {sorted(jobs)}")

    def outlived(self, machine: FakeMachine) -> bool:
        """Returns whether the machine lasted from its order until `max_age`, as ordered or as deployed since."""
        end, lives = machine.ended_at or self._environment.clock(), [(machine.made_at, machine.spec.max_age)]
        if machine.runner:
            # A moved job's order says what is left of its time, but a deployed age counts from its first machine.
            born_at = next(each.made_at for each in self._environment.started if each.name == machine.name)
            for each in self._installations:
                key = each, machine.runner.scale_set.name, "age"
                lives += [(born_at, age) for age in self._in_force(key, end - _ORDER_DELAY, end + self._step())]
        return any(age and end >= start + age - _ORDER_DELAY for start, age in lives)

    def expired(self) -> set[str]:
        """Returns the names of the machines that have lasted until `max_age`."""
        return {each.name for each in self._environment.started if self.outlived(each)}

    def _is_excused(self, name: str, host: str) -> bool:
        instances = (each.aws.model.instances.get(host) for each in self._installations)
        revoked = any(host in each.revoked for each in self._installations)
        return bool({name, host} & self.excused) or revoked or any(each and each.reclaim_at for each in instances)

    def _check_revoked(self, installation: Installation) -> None:
        for key, revoked_at in installation.revoked.items():
            if (host := installation.hosts.get(key)) and (host.served_at or 0) > revoked_at + _LONGEST_PASS:
                raise Violation(f"{key} is still served, although it was revoked")

    def _check_stored_data(self, installation: Installation) -> None:
        bucket = installation.bucket
        if bucket.changes != self._bucket_changes.get(installation, 0):
            self._bucket_changes[installation] = bucket.changes
            machines = self._machines_of(installation)
            for problem in stored_data.broken(bucket, installation.all(KeptDisk), machines):
                raise Violation(problem)

    def _machines_of(self, installation: Installation) -> list[FakeMachine]:
        """Lists the living machines, except those of revoked hosts, over which Runyard has no more say."""
        hosts = installation.hosts.keys() - installation.revoked.keys()
        return [each for each in self._environment.alive if each.host in hosts]

    def _check_volumes(self, installation: Installation) -> None:
        stored = installation.bucket.stored
        for volume in installation.all(Volume):
            where = prefix(volume.of, volume.key)
            if volume.head and (missing := [name for name in volume.head.names if where + name not in stored]):
                raise Violation(f"the last commit of {volume.key} names objects that are gone: {missing}")
            # A host's credentials write only under its epoch. A claim repeats the last commit's disk.
            manifest = volume.head.disk.manifest if volume.head else None
            known, epoch = self._heads.get(volume.key, (None, 0))
            if manifest and manifest != known and int(manifest.partition("/")[0]) < epoch:
                raise Violation(f"a stale copy of {volume.key} has published")
            self._heads[volume.key] = manifest, volume.epoch

    def _note_limits(self, installation: Installation) -> None:
        config = installation.config
        limits = [(each.name, "runners", each.max_runners) for each in config.scale_sets]
        limits += [(each.name, "age", each.max_age or sys.maxsize) for each in config.scale_sets]
        for provider in config.providers:
            limits += [
                (provider.name, "hosts", provider.max_hosts),
                (provider.name, "vcpus", config.vcpu_limit(provider)),
                (provider.name, "machines", provider.max_runners or sys.maxsize),
            ]
        for name, kind, limit in limits:
            history = self._limits[installation, name, kind]
            if not history or history[-1][1] != limit:
                history.append((self._environment.clock(), limit))

    def _in_force(self, key: tuple[Installation, str, str], since: float, until: float) -> list[int]:
        history = self._limits[key]
        ends = [*(at for at, _ in history[1:]), math.inf]
        return [limit for (at, limit), end in zip(history, ends, strict=False) if at <= until and end >= since]

    def _limit(self, installation: Installation, name: str, kind: str, within: float = math.inf) -> int:
        """Returns the limit's highest value in the last `within` seconds, since lowering a limit ends nothing."""
        now = self._environment.clock()
        return max(self._in_force((installation, name, kind), now - within, now), default=sys.maxsize)

    def _check_start(self, new: FakeMachine) -> None:
        installation = next(each for each in self._installations if new.host in each.hosts)
        # A machine whose order came after it was given up has no registration, and is about to exit.
        registered = {runner.name: runner.scale_set for runner in self._environment.github.runners()}
        self._check_room(installation, new, registered)
        self._check_counts(installation, new, registered)
        if new.jit_config and installation.config.failover and not self._has_led(installation):
            raise Violation(f"a standby has started {new.name}")

    def _has_led(self, installation: Installation) -> bool:
        first = self._environment.github.scale_set(installation.config.scale_sets[0].name)
        return any(installation.plane.deployment.location in each.owner for each in first.sessions.values())

    def _check_room(self, installation: Installation, new: FakeMachine, registered: dict[str, ScaleSet]) -> None:
        driver = installation.hosts[new.host].driver
        held = [
            each
            for each in driver.machines.values()
            if each.alive and (each.name in registered or each.spec.kind == "workspace")
        ]
        counts = self._environment.counts
        counts["sharing: CPUs overcommitted"] += sum(each.spec.shape.vcpus for each in held) > driver.usable().vcpus
        counts["sharing: memory overcommitted"] += sum(each.spec.shape.memory for each in held) > driver.usable().memory
        # Any job may come to fill its memory, and a host that then ran out would have to kill one.
        if sum(each.spec.shape.memory for each in held) > driver.usable().memory + driver.swap():
            raise Violation(f"the memory that {new.host} has promised is not backed, so sharing could kill a job")
        dedicated = (each.spec.shape for each in held if each.spec.dedicated or each.spec.kind == "workspace")
        if sum(shape.memory for shape in dedicated) > driver.usable().memory:
            raise Violation(f"the dedicated memory of {new.host} is overcommitted")
        if (
            any(not each.spec.shape.image for each in held)
            and sum(each.host == new.host for each in self._environment.started) > 1
        ):
            raise Violation(f"{new.host} ran a job directly, and was given another")

    def _check_counts(self, installation: Installation, new: FakeMachine, registered: dict[str, ScaleSet]) -> None:
        runners = {each.name: each.host for each in self._machines_of(installation) if each.name in registered}
        if new.jit_config and (scale_set := registered.get(new.name)):
            count = sum(registered[name] is scale_set for name in runners)
            if count > self._limit(installation, scale_set.name, "runners", within=_ORDER_DELAY):
                raise Violation(f"{new.name} brought {scale_set.name} to {count} runners, over max_runners")
        for provider, count in Counter(map(installation.provider_of, runners.values())).items():
            # A lowered limit ends no runner and stops no move, but it does stop new runners.
            grows = new.jit_config and new.name in runners and provider == installation.provider_of(new.host)
            if count > self._limit(installation, provider, "machines", within=_ORDER_DELAY if grows else math.inf):
                raise Violation(f"provider {provider} has {count} runners, over its limit")

    def _check_launch(self, installation: Installation, new: Instance) -> None:
        provider = new.group.spec.tags["runyard:provider"]
        on = [
            each
            for each in installation.aws.model.instances.values()
            if each.group.spec.tags["runyard:provider"] == provider
            and each.off_at is None
            and each.state != "Terminated"
            # A group may launch a replacement and withdraw it again before any description shows it.
            and not (each.terminated_by == "scale-in" and each.in_service_at is None)
        ]
        # A request from before a limit was lowered may still be repeated, and a group replaces a dead host regardless.
        within = LAUNCH_TIMEOUT + _LONGEST_PASS if new.synchronous else math.inf
        for kind, count in (("hosts", len(on)), ("vcpus", sum(each.vcpus for each in on))):
            if count > self._limit(installation, provider, kind, within):
                raise Violation(f"{new.id} brought provider {provider} to {count} {kind}, over its limit")

    def _check_replacement(self, installation: Installation, new: Instance) -> None:
        """A group launches by itself only in place of an instance that it found dead, or that an operator ended."""
        all_of_group = [each for each in installation.aws.model.instances.values() if each.group is new.group]
        unasked = sum(not each.synchronous for each in all_of_group)
        if unasked > sum(each.terminated_by == "health-check" or each.id in self.excused for each in all_of_group):
            raise Violation(f"{new.group.name} launched {new.id}, which nobody asked for and which replaces nothing")

    def _check_termination(self, installation: Installation, instance: Instance) -> None:
        host = installation.hosts.get(instance.id)
        given_up = instance.id in self.excused or instance.id in installation.revoked
        for machine in host.driver.machines.values() if host and not given_up else ():
            if machine.job:
                raise Violation(f"{instance.id} was terminated ({instance.terminated_by}) during {machine.job.name}")
            if machine.running and machine.spec.kind == "workspace" and self._is_held(installation, machine):
                raise Violation(f"{instance.id} was terminated ({instance.terminated_by}) under {machine.name}")

    def _is_held(self, installation: Installation, machine: FakeMachine) -> bool:
        """Returns whether this is the workspace's current copy, and not one that was deleted or recovered from."""
        return any((each.key, each.holder) == (machine.name, machine.host) for each in installation.all(Volume))

    def leftovers(self, *, kept: bool = True) -> list[str]:
        """Lists everything that an installation with no jobs and no reserve should not have.

        `kept` says whether to count the objects of caches and kept disks, which outlast their jobs.
        """
        github = self._environment.github
        found = [f"job {job.name} is {job.state}" for job in github.jobs() if job.state != "completed"]
        found += [f"registration {runner.name}" for runner in github.runners()]
        found += [f"machine {machine.name}" for machine in self._environment.alive]
        for each in self._installations:
            found += [f"object {key}" for key in each.bucket.stored if kept or not key.startswith((CACHES, DISKS))]
            found += [f"instance {instance.id}" for instance in each.aws.instances()]
            found += [f"desired capacity in {group.name}" for group in each.aws.groups() if group.desired]
            kinds = (
                Runner,
                RunnerJob,
                Host,
                HostSession,
                Launch,
                SpotNotice,
                HostDrain,
                RunnerRemoval,
                WorkspaceStatus,
                Workspace,
            )
            found += [f"record {record.kind} {record.key}" for kind in kinds for record in each.all(kind)]
        return found
