"""Runs the production planner over a history of jobs, with simulated demand, hosts and groups.

The planner is level-triggered, so news that starts no runner waits for the next pass: that a runner has taken its
job, or that a job has ended while none waits and its host stays in use. That saves most passes. It can keep a spare
host a little longer than an installation would, so it errs towards a higher cost and a shorter wait.
"""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, Literal

from runyard.config import Config
from runyard.planning import Plan, plan, settle
from runyard.planning.demand.backlog import QUEUE_TIMEOUT
from runyard.planning.demand.desired_counts import capacity
from runyard.planning.model import actions as a
from runyard.planning.preview import OFFLINE, deployed
from runyard.planning.scheduling.headroom import LULL
from runyard.planning.scheduling.place import MAX_STARTS
from runyard.protocol.messages import SPOT_NOTICE, MachineReport, MachineSpec, Orders
from runyard.protocol.storage import Commit, StoredImage
from runyard.records import Demand, Host, Job, RunnerJob, SpotNotice, Volume
from runyard_cli.simulation.assignment import Assignments
from runyard_cli.simulation.assumptions import Assumptions
from runyard_cli.simulation.contention import Contention, RunningJob
from runyard_cli.simulation.fleet import NEVER, ReplayedHost, SimulatedFleet
from runyard_cli.simulation.results import Result, SimulatedJob, Span, Use

MINUTE = 60
MOMENT = 0.002
"""Runners' names depend on the time, so the pass after a full plan comes this many seconds later."""

_STARTING = MachineReport(state="starting")
_IDLE = MachineReport(state="idle")
_BUSY = MachineReport(state="busy", had_job=True)
_COMPLETED = MachineReport(state="exited", had_job=True, ending="completed")
_STOPPED = MachineReport(state="exited", ending="stopped")
_STARTED, _SUCCEEDED, _FAILED = (Job(id="job", result=result) for result in (None, "succeeded", "failed"))
_STORED = StoredImage(manifest="1/manifest", sha256="0" * 64, objects=[], size=0)
_SAVED = Commit(image="0" * 64, disk=_STORED, memory=_STORED)


@dataclass(slots=True, eq=False)
class _Runner:
    """Holds the state of one simulated runner."""

    name: str
    scale_set: str
    host: ReplayedHost
    spec: MachineSpec
    job_since: float | None = None
    undisturbed: float = 0
    """Its job would take this many seconds with no neighbours."""
    job: RunningJob | None = None
    """This is None where the job has a whole instance."""
    epoch: int = 1
    moving: Literal["saving", "saved", "restoring"] | None = None

    @property
    def vcpus(self) -> int:
        return self.spec.shape.vcpus


def replay(jobs: list[SimulatedJob], config: Config, assumed: Assumptions, *, every_pass: bool = False) -> Result:
    """Replays the jobs through the planner. With `every_pass`, every change gets a pass at once."""
    return _Replay(jobs, config, assumed, every_pass).run()


class _Replay:
    """Steps from one arrival, timer or deadline to the next, and carries out the planner's calls on the models."""

    def __init__(self, jobs: list[SimulatedJob], config: Config, assumed: Assumptions, every_pass: bool) -> None:
        self._config = config
        self._assumed = assumed
        self._every_pass = every_pass
        self._now = jobs[0].at
        random = Random(0)
        self._arrivals = deque(job._replace(use=job.use or Use(*assumed.draw_use(random))) for job in jobs)
        self._contention = Contention(assumed.paging)
        self._watching = False
        self._result = Result()
        self._state = deployed(config, self._now, {})
        self._fleet = SimulatedFleet(config, assumed, self._state, self._result)
        self._timers: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()
        self._github = {key: Assignments(self._give_up) for key in config.sets_by_key}
        self._idle: dict[str, dict[str, _Runner]] = {key: {} for key in config.sets_by_key}
        self._runners: dict[str, _Runner] = {}
        self._starting: Counter[str] = Counter()
        self._needs_pass = True
        self._deadline = self._now
        # What depends on the time of day, a reserve or an age needs the minute's pass.
        self._by_the_minute = any(
            each.min_runners or each.schedule or each.max_age for each in config.scale_sets
        ) or any(each.quiet_hours or not each.runs_guests for each in config.providers)

    def run(self) -> Result:
        while self._jobs_remain():
            self._advance(NEVER)
        longest_idle = max(each.idle_minutes * MINUTE + LULL * each.learns for each in self._config.providers)
        end = self._now + longest_idle + MINUTE  # By then a pass has seen that the idle time is over.
        while self._now < end and self._fleet.has_unused_hosts():
            self._advance(end)
        self._fleet.close(self._now)
        return self._result

    def _advance(self, latest: float) -> None:
        arrivals, timers = self._arrivals, self._timers
        expiry = min(each.next_deadline for each in self._github.values())
        soonest = min(arrivals[0].at if arrivals else NEVER, timers[0][0] if timers else NEVER, expiry)
        reached, ended = self._contention.run_until(max(self._now, min(soonest, self._deadline, latest)))
        # Adding up a job's spells leaves an error in the last digits of the time.
        self._now = now = max(self._now, round(reached, 4) if ended else reached)
        if ended:
            ended.on_end()
            self._needs_pass |= self._every_pass
        while timers and timers[0][0] <= now:
            _, _, callback, subject = heapq.heappop(timers)
            callback(subject)
            self._needs_pass |= self._every_pass
        while arrivals and arrivals[0].at <= now:
            job = arrivals.popleft()
            self._github[job.scale_set].queue(job)
        if expiry <= now:
            for each in self._github.values():
                each.expire(now)
            self._needs_pass = True
        self._assign()
        if self._needs_pass or now >= self._deadline:
            self._pass()
            if self._assign():  # The pass has raised a capacity.
                self._deadline = min(self._deadline, now + MOMENT)

    def _assign(self) -> bool:
        """Has GitHub fill the capacity that the listener would report now. Returns whether it assigned any job."""
        assigned = False
        for key, github in self._github.items():
            if github.assign(partial(capacity, self._config.sets_by_key[key], self._state), self._now):
                assigned = self._needs_pass = True
                idle = self._idle[key]
                while idle and (job := github.start()):
                    self._take(idle.pop(next(iter(idle))), job)
        return assigned

    def _give_up(self, job: SimulatedJob) -> None:
        vcpus = self._config.sets_by_key[job.scale_set].providers[0].runner.vcpus
        self._result.queued.append(Span(job.at, self._now, vcpus))
        self._result.never_started += 1

    def _jobs_remain(self) -> bool:
        return bool(self._arrivals) or any(each.waiting or each.running for each in self._github.values())

    def _jobs_lack_runners(self) -> bool:
        return any(each.waiting > self._starting[key] for key, each in self._github.items())

    def _after(self, seconds: float, callback: Callable[[Any], None], subject: object) -> None:
        heapq.heappush(self._timers, (self._now + seconds, next(self._order), callback, subject))

    def _pass(self) -> None:
        config, state, now = self._config, self._state, self._now
        self._result.passes += 1
        self._needs_pass = False
        self._record_demand()
        self._fleet.report(now)
        step = plan(config, OFFLINE, state, now)
        self._write(step)
        if step.calls:
            self._write(settle(config, state, [(call, self._make(call)) for call in step.calls], now))
        routine = (now // MINUTE + 1) * MINUTE if self._by_the_minute else now + QUEUE_TIMEOUT
        self._deadline = min(routine, math.ceil(step.next_deadline or NEVER))
        if self._has_room_for_more(step):
            self._deadline = now + MOMENT
        elif step.calls and (self._every_pass or self._needs_pass):
            self._deadline = now

    def _has_room_for_more(self, step: Plan) -> bool:
        """One plan starts only so many runners."""
        return self._jobs_lack_runners() and sum(type(call) is a.Register for call in step.calls) >= MAX_STARTS

    def _write(self, step: Plan) -> None:
        for write in step.writes:
            if write.record.partition != "jobs":  # That partition holds history, which no pass reads.
                (self._state.drop if write.delete else self._state.put)(write.record)

    def _record_demand(self) -> None:
        for demand in self._state.all(Demand):
            github = self._github[demand.key]
            self._state.put(
                demand.but(
                    assigned=github.assigned,
                    heard_at=self._now,
                    last_assigned_at=github.last_assigned_at,
                    taken_back_at=github.taken_back_at,
                )
            )

    def _make(self, call: a.Call) -> a.Outcome:
        if type(call) is a.Register:
            return self._register(call)
        if type(call) is a.SendOrders:
            self._apply_orders(call.subject.key, call.orders)
        elif type(call) is a.SendResume:
            self._restore(call.subject.key, self._fleet.hosts[call.session.key], call.order.epoch)
        elif type(call) is a.LaunchHosts:
            return a.Launched({host.id: host.instance.type for host in self._launch(call)})
        elif type(call) is a.Terminate:
            self._fleet.end(call.subject.key, self._now)
        elif type(call) is a.Deregister:
            return self._deregister(call.subject.key)
        return None

    def _launch(self, call: a.LaunchHosts) -> list[ReplayedHost]:
        hosts = self._fleet.launch(call.subject, self._now)
        for host in hosts:
            self._after(self._assumed.boot if host.guests else self._assumed.instance_boot, self._booted, host)
            if host.notice_after is not None:
                self._after(host.notice_after, self._warned, host)
        return hosts

    def _booted(self, host: ReplayedHost) -> None:
        self._fleet.join(host, self._now)
        self._needs_pass = True

    def _warned(self, host: ReplayedHost) -> None:
        if host.up:
            self._state.put(SpotNotice(key=host.id, notice="spot", at=self._now))
            self._after(SPOT_NOTICE, self._reclaimed, host)
            self._needs_pass = True

    def _reclaimed(self, host: ReplayedHost) -> None:
        if host.up:
            for name, report in list(host.machines.items()):
                if report.ending != "suspended":
                    self._stop(name)
            self._fleet.end(host.id, self._now)
            self._needs_pass = True

    def _register(self, call: a.Register) -> a.Registered:
        record = call.subject
        host = self._fleet.hosts[record.on.host]
        runner = self._runners[record.key] = _Runner(record.key, record.set_key, host, call.spec)
        self._starting[runner.scale_set] += 1
        self._fleet.set_report(host, runner.name, _STARTING)
        self._after(self._assumed.pickup + (self._assumed.clone if host.guests else 0), self._connected, runner)
        return a.Registered(github_id=1, delivered=True)

    def _deregister(self, name: str) -> a.Busy | None:
        runner = self._runners.get(name)
        if runner and runner.job_since is not None and runner.moving != "saved":
            return a.Busy()
        self._stop(name)
        self._needs_pass = True
        return None

    def _apply_orders(self, key: str, orders: Orders) -> None:
        host = self._fleet.hosts[key]
        for name in orders.kill:
            self._stop(name)
            self._needs_pass = True
        for name in () if orders.at_risk else orders.suspend:
            self._save(name, host)
        self._fleet.take_orders(host, orders)

    def _save(self, name: str, host: ReplayedHost) -> None:
        """Pauses a job for as long as its memory takes to cross its host's link."""
        runner = self._runners.get(name)
        if runner and runner.job and runner.host is host and not runner.moving:
            runner.moving = "saving"
            self._contention.stop(runner.job, self._now)
            self._after(runner.job.memory / host.group.link, self._saved, runner)

    def _saved(self, runner: _Runner) -> None:
        if runner.name in self._runners:
            runner.moving = "saved"
            self._commit(runner, _SAVED)
            self._leave_host(runner, MachineReport(state="exited", had_job=True, ending="suspended"))

    def _restore(self, name: str, host: ReplayedHost, epoch: int) -> None:
        runner = self._runners.get(name)
        if runner and runner.job and runner.moving == "saved":
            runner.moving, runner.host, runner.epoch = "restoring", host, epoch
            self._fleet.set_report(host, name, MachineReport(state="starting", had_job=True, epoch=epoch))
            self._after(runner.job.memory / host.group.link, self._restored, runner)

    def _restored(self, runner: _Runner) -> None:
        if runner.name in self._runners:
            runner.moving = None
            self._result.moves += 1
            self._commit(runner, _SAVED.without_memory())
            self._run_on_host(runner)

    def _commit(self, runner: _Runner, commit: Commit) -> None:
        volume = Volume(key=runner.name, of="runner", holder=runner.host.id, epoch=runner.epoch)
        self._state.put(volume.but(head=commit, head_epoch=runner.epoch, committed_at=self._now))
        self._needs_pass = True

    def _run_on_host(self, runner: _Runner) -> None:
        assert runner.job
        runner.host.jobs[runner.name] = runner.job
        self._contention.start(runner.job, runner.host.load, self._now)
        busy = _BUSY if runner.epoch == 1 else _BUSY.model_copy(update={"epoch": runner.epoch})
        self._fleet.set_report(runner.host, runner.name, busy)
        if not self._watching:
            self._watch(None)

    def _leave_host(self, runner: _Runner, report: MachineReport) -> None:
        used = None
        if job := runner.host.jobs.pop(runner.name, None):
            self._contention.stop(job, self._now)
            used = job.consumption(self._now)
        report = report.model_copy(update={"epoch": runner.epoch, "consumption": used})
        self._fleet.set_report(runner.host, runner.name, report)

    def _watch(self, _: None) -> None:
        """Stands for the minute's pass, which is made only if it could find that a host's pressure has changed."""
        if self._watching:
            pressed = any(host.pressure_since for host in self._state.all(Host))
            self._needs_pass |= pressed or self._fleet.has_trouble(self._now)
        self._watching = bool(self._runners)
        if self._watching:
            self._after(MINUTE - self._now % MINUTE, self._watch, None)

    def _connected(self, runner: _Runner) -> None:
        if runner.name not in self._runners:
            return
        self._starting[runner.scale_set] -= 1
        if job := self._github[runner.scale_set].start():
            self._take(runner, job)
        else:
            self._idle[runner.scale_set][runner.name] = runner
            self._fleet.set_report(runner.host, runner.name, _IDLE)
            self._needs_pass = True

    def _take(self, runner: _Runner, job: SimulatedJob) -> None:
        runner.job_since = self._now
        self._result.waits.append(self._now - job.at)
        self._result.queued.append(Span(job.at, self._now, runner.vcpus))
        self._bind(runner, _STARTED)
        if not runner.host.guests:
            self._fleet.set_report(runner.host, runner.name, _BUSY)
            self._after(job.duration, self._finished, runner)
            return
        assert job.use
        seconds = runner.undisturbed = job.duration * (1 + self._assumed.slowdown)
        on_end = partial(self._finished, runner)
        runner.job = RunningJob(seconds, runner.spec.shape, job.use, dedicated=runner.spec.dedicated, on_end=on_end)
        self._run_on_host(runner)

    def _bind(self, runner: _Runner, job: Job) -> None:
        self._state.put(RunnerJob(key=runner.name, set_key=runner.scale_set, job=job, at=self._now))

    def _finished(self, runner: _Runner) -> None:
        if self._runners.pop(runner.name, None):
            self._end_job(runner, _SUCCEEDED)
            self._leave_host(runner, _COMPLETED)
            if runner.undisturbed and runner.job_since:
                self._result.slowdowns.append((self._now - runner.job_since) / runner.undisturbed - 1)
            self._needs_pass |= self._jobs_lack_runners() or self._by_the_minute or runner.host.empty

    def _end_job(self, runner: _Runner, job: Job) -> None:
        assert runner.job_since is not None
        self._github[runner.scale_set].running -= 1
        self._result.used.append(Span(runner.job_since, self._now, runner.vcpus))
        self._bind(runner, job)

    def _stop(self, name: str) -> None:
        if runner := self._runners.pop(name, None):
            self._leave_host(runner, _STOPPED)
            if runner.job_since is not None:
                self._end_job(runner, _FAILED)
                self._result.cut_short += 1
            elif not self._idle[runner.scale_set].pop(name, None):
                self._starting[runner.scale_set] -= 1
