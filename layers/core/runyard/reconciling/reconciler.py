"""Runs one pass. It reads, plans, writes the intent, calls and writes the outcome, until nothing is left to do."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from runyard.journal import Journal
from runyard.planning import GroupState, Plan, State, settle
from runyard.planning.model import actions as a
from runyard.planning.unreadable import plan_around_unreadable
from runyard.reconciling.calls import CallExecutor
from runyard.reconciling.pass_cache import STARTING_AGE, PassCache
from runyard.records import Demand, Event, Host, LastPass, Record, Runner, RunnerJob, Volume, WorkspaceStatus
from runyard.store import Conflict, Store

WORK_TIME = 10.0
"""A pass starts nothing more after this many seconds."""
MAX_ROUNDS = 50
PARALLEL_CALLS = 32
MANY_EVENTS = 200
"""This many events are stored before the next round, since a pass that runs out of time would lose them."""
_URGENT = (a.LaunchHosts, a.Register)
_SHRINKING = (a.Terminate, a.CompleteHook, a.Resize)

logger = logging.getLogger("runyard")


async def read_state(store: Store) -> State:
    """Reads all the live records. The state has no groups yet."""
    control, rest = await asyncio.gather(store.partition("control"), store.partitions("fleet", "links"))
    state = State(chain(control, rest))
    # The listener may have written between the reads. Its older count has a job as waiting that is running or over.
    heard_at = {demand.key: demand.heard_at for demand in state.all(Demand)}
    if any(runner_job.at > heard_at.get(runner_job.set_key, runner_job.at) for runner_job in state.all(RunnerJob)):
        return State(chain(await store.partition("control"), rest))
    return state


def _hosts_of(state: State, keys: Iterable[tuple[type[Record], str]]) -> set[tuple[type[Record], str]]:
    """Returns the hosts of the machines among these records.

    A host forgets how a machine ended as soon as its orders leave that machine out. So it must hear nothing from a
    plan whose change to one of its machines was not stored.
    """
    records = (state.get(kind, key) for kind, key in keys)
    return {(Host, each.on.host) for each in records if isinstance(each, Runner | WorkspaceStatus) and each.on}


@dataclass(frozen=True)
class Reconciler:
    """Carries out plans against the table and the outside world."""

    executor: CallExecutor
    journal: Journal
    cache: PassCache = field(default_factory=PassCache)

    async def run(self) -> State:
        """Runs one pass, and returns the state that it leaves."""
        executor, events, eventful = self.executor, list[Event](), False
        began = executor.clock()
        state = await read_state(executor.store)
        try:
            await self._refresh_groups(state, events, until=began + WORK_TIME)
            for _ in range(MAX_ROUNDS):
                step = plan_around_unreadable(executor.config, executor.deployment, state, now := executor.clock())
                progress = await self._carry_out(step, state, events, until=began + WORK_TIME)
                if len(events) >= MANY_EVENTS:
                    await self.journal.write(*events)
                    events, eventful = [], True
                unfinished = progress or (step.next_deadline is not None and step.next_deadline <= now)
                if not unfinished or executor.clock() >= began + WORK_TIME:
                    break
        finally:
            await self.journal.write(*events)
        deferred = self.cache.defer_routine_wakes(state, executor.clock(), eventful=eventful or bool(events))
        deadline = executor.clock() if unfinished else min(filter(None, (step.next_deadline, deferred)), default=None)
        last = state.get(LastPass, "last") or LastPass()
        self.cache.last = await executor.store.put(last.but(at=began, next_deadline=deadline, active=step.active))
        state.put(self.cache.last)
        return state

    async def _refresh_groups(self, state: State, events: list[Event], until: float) -> None:
        """Puts a recent answer from Auto Scaling in the state. Runners for hosts that are up are started first."""
        executor, cache = self.executor, self.cache
        age, asked_at = cache.age(state, executor.clock()), cache.asked_at
        cache.last, state.groups = None, cache.groups
        if age < cache.lifetime(state):
            return
        if age < STARTING_AGE:
            step = plan_around_unreadable(executor.config, executor.deployment, state, executor.clock())
            kinds = {type(call) for call in step.calls}
            if a.Register in kinds and kinds.isdisjoint(_SHRINKING):
                await self._carry_out(step, state, events, until)
        if cache.asked_at == asked_at:
            state.groups = await self._groups()

    async def _groups(self) -> list[GroupState] | None:
        cache = self.cache
        cache.groups, cache.asked_at = None, self.executor.clock()
        try:
            cache.groups = await self.executor.fleet.groups()
        except Exception:
            logger.exception("Could not read the groups; this pass buys and releases no hosts")
        return cache.groups

    async def _carry_out(self, step: Plan, state: State, events: list[Event], until: float) -> bool:
        """Makes the plan's writes and calls, and returns whether anything happened that calls for another plan."""
        # A host may commit at any moment, and the rest of the plan holds only if none has.
        fences = [write for write in step.writes if isinstance(write.record, Volume)]
        if unwritten := await self._write(fences, state, events):
            return await self._start_over(state, unwritten.values())
        unwritten = await self._write(
            [write for write in step.writes if not isinstance(write.record, Volume)], state, events
        )
        slots = asyncio.Semaphore(PARALLEL_CALLS)
        outcomes: list[tuple[a.Call, a.Outcome]] = []

        async def make(call: a.Call) -> None:
            async with slots:
                # A call that is left out is planned again when its intent's deadline passes.
                if isinstance(call, _URGENT) or self.executor.clock() < until:
                    outcomes.append((call, await self.executor.make(call)))

        held_back = unwritten.keys() | _hosts_of(state, unwritten)
        calls = [call for call in step.calls if (type(call.subject), call.subject.key) not in held_back]
        await asyncio.gather(*map(make, sorted(calls, key=lambda call: not isinstance(call, _URGENT))))
        settled = settle(self.executor.config, state, outcomes, self.executor.clock())
        unwritten |= await self._write(settled.writes, state, events)
        if unwritten:
            return await self._start_over(state, unwritten.values())
        if any(isinstance(call, (a.LaunchHosts, *_SHRINKING)) for call in calls):
            state.groups = await self._groups()
        return bool(calls and (step.writes or settled.writes))

    async def _start_over(self, state: State, errors: Iterable[Exception]) -> bool:
        for error in errors:
            if not isinstance(error, Conflict):
                raise error
        state.replace(await read_state(self.executor.store))
        state.groups = await self._groups()
        return True

    async def _write(
        self, writes: list[a.Write], state: State, events: list[Event]
    ) -> dict[tuple[type[Record], str], Exception]:
        """Makes the writes and applies them to the state. Returns the errors, by record."""
        failures: dict[tuple[type[Record], str], Exception] = {}

        async def write(change: a.Write) -> None:
            record = change.record
            try:
                if change.delete:
                    await self._delete(record, state)
                else:
                    state.put(await self.executor.store.put(record))
                events.extend(change.reasons)
            except Exception as error:
                failures[type(record), record.key] = error

        # What replaces a record is written before that record goes.
        for deleting in (False, True):
            if not failures:
                await asyncio.gather(*(write(change) for change in writes if change.delete == deleting))
        return failures

    async def _delete(self, record: Record, state: State) -> None:
        try:
            await self.executor.store.delete(record)
        except Conflict:
            logger.debug("Its writer has changed it, and has asked for another pass", extra={"subject": record.key})
        state.drop(record)
