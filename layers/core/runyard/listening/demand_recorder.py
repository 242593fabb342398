"""Passes what a poller learns about its scale set on to the table, the journal and the planner."""

import asyncio
from typing import Any

from runyard.config import ScaleSet
from runyard.github import wire
from runyard.listening import messages
from runyard.listening.dependencies import ListenerDependencies
from runyard.listening.job_identities import JobIdentities
from runyard.planning.machines.reruns import CHECK_INTERVAL, new_lost_run
from runyard.planning.model import names
from runyard.records import Demand, Event, Job, LostRun, RunnerJob


class DemandRecorder:
    """Keeps one scale set's `Demand` record, writes its events, and wakes `reconcile` when it changes."""

    def __init__(self, dependencies: ListenerDependencies, scale_set: ScaleSet, stored: Demand | None) -> None:
        identity: dict[str, Any] = {
            "name": scale_set.name,
            "runner_group": scale_set.runner_group,
            "place": scale_set.place,
        }
        self.demand = stored.but(**identity) if stored else Demand(key=scale_set.key, **identity)
        """The scale set's record, which is ahead of the table until the next `save`."""
        self.name = dependencies.config.set_names[scale_set.key]
        """The set's name in events, which tells it from any other set."""
        self.changed_at = 0.0
        """This is when something was last recorded that the planner should act on."""
        self.identities = JobIdentities(dependencies, scale_set)
        self._scale_set = scale_set
        self._dependencies = dependencies
        self._clock = dependencies.clock
        self._stored = stored

    def change(self, **changes: Any) -> None:
        self.demand = self.demand.but(**changes)

    def forget_jobs(self, **changes: Any) -> None:
        self.change(assigned=0, unstarted={}, **changes)

    def count(self, statistics: wire.Statistics | None) -> None:
        self.demand = messages.counted(self.demand, statistics, (), self._clock())

    async def record(self, statistics: wire.Statistics | None, jobs: list[wire.JobMessage]) -> None:
        """Records an envelope's count and job messages.

        The count goes first, because a job that showed as completed but was still counted would get a second runner.
        """
        dependencies, now, assigned = self._dependencies, self._clock(), self.demand.assigned
        self.demand, jobs = messages.from_first_assignment(self.demand, jobs, now)
        self.demand = messages.counted(self.demand, statistics, jobs, now)
        await self.save()
        bindings = messages.bindings(self.demand.key, jobs, now)
        tag = dependencies.deployment.tag
        ours = [each for each in bindings if names.is_ours(each.key, dependencies.config.name, tag)]
        await asyncio.gather(self.identities.record(ours), *map(self._bind, ours))
        for job in messages.failed_without_a_runner(jobs) if self._scale_set.retry_lost_jobs else ():
            await self._note_loss(job, now)
        # A job's start needs no pass from here, because its host reports that too.
        kinds = {job.message_type for job in jobs}
        if kinds != {"JobStarted"} or self.demand.assigned != assigned:
            await self._wake(routine=kinds <= {"JobStarted", "JobCompleted"} and self.demand.assigned <= assigned)
        if events := messages.events(self.name, jobs, now):
            await self._write(*events)

    async def set_status(self, status: str, detail: str = "") -> None:
        before = self._stored
        self.change(status=status, detail=detail)
        await self.save()
        if not before or before.status != status:
            await self.write_event(status, f"{self.name}: {detail or status}")
        if not before or (before.status, before.assigned) != (status, self.demand.assigned):
            await self._wake()

    async def write_event(self, action: str, message: str) -> None:
        name = self.name
        event = Event(at=self._clock(), kind="scale_set", name=name, scale_set=name, action=action, message=message)
        await self._write(event)

    async def _write(self, *events: Event) -> None:
        await self._dependencies.journal.write(*(event.but(set_key=self.demand.key) for event in events))

    async def save(self) -> None:
        if self.demand == self._stored:
            return
        store = self._dependencies.store
        try:
            self._stored = self.demand = await store.put(self.demand)
        except Exception:
            # The write may have happened all the same, and the next must not trip over it.
            current = await store.get(Demand, self.demand.key)
            self.change(revision=current.revision if current else 0)
            raise

    async def _bind(self, binding: RunnerJob) -> None:
        await self._dependencies.store.update(RunnerJob, binding.key, lambda _: binding)

    async def _note_loss(self, job: Job, now: float) -> None:
        blank = new_lost_run(self._scale_set, job)

        def add(stored: LostRun | None) -> LostRun:
            run = stored or blank
            return run.but(unstarted=run.unstarted | {job.name: now}, check_at=now + CHECK_INTERVAL)

        await self._dependencies.store.update(LostRun, blank.key, add)

    async def _wake(self, *, routine: bool = False) -> None:
        self.changed_at = self._clock()
        await self._dependencies.wake_reconcile(routine=routine)
