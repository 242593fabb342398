"""Runs one scale set's loop, which confirms the session, polls, records, acknowledges, and backs off on failure."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from runyard.config import ScaleSet
from runyard.github import wire
from runyard.github.errors import GitHubError, RateLimited, ScaleSetGone, SessionConflict, Unanswered
from runyard.listening.backoff import backoff_seconds
from runyard.listening.demand_recorder import DemandRecorder
from runyard.listening.dependencies import ListenerDependencies
from runyard.listening.offers import REPORT_AFTER, Offers
from runyard.listening.sessions import resume_or_open
from runyard.records import Demand

CONFIRM_INTERVAL = 45
"""A session that has lapsed still receives messages, so only a refresh shows that it is ours."""
LEAD_GRACE = 120
"""The lead's session counts as held for this many seconds after GitHub last confirmed it."""
CONFLICT_RETRY = 10
POLL_GRACE = 10
UNANSWERED_GRACE = 100
"""A scale set counts as failing once its polls have failed for `POLL_GRACE` seconds.

Unanswered polls get `UNANSWERED_GRACE`, because GitHub sometimes holds a poll of a healthy queue for too long.
"""
LEAD_CHECK = 0.2
LEAST_EMPTY_POLL = 1.0
"""An empty poll is made to last this long, because GitHub has been seen to answer polls at once with nothing."""

logger = logging.getLogger("runyard")
T = TypeVar("T")


def _pause_after(error: Exception, failures: int) -> float:
    if isinstance(error, Unanswered):  # The poll was already slow, and a pause would let the session lapse.
        return 0
    backoff = backoff_seconds(failures)
    return max(backoff, error.retry_after) if isinstance(error, RateLimited) else backoff


class Poller:
    """Polls one scale set.

    With failover, `lead` is the first set's poller, and this one serves only while that does.
    """

    def __init__(
        self, dependencies: ListenerDependencies, scale_set: ScaleSet, stored: Demand | None, lead: "Poller | None"
    ) -> None:
        self.scale_set = scale_set
        self.recorder = DemandRecorder(dependencies, scale_set, stored)
        self.tried_at: float | None = None
        """This is when the poller first polled, or found that it could not."""
        self._clock = dependencies.clock
        self._client = dependencies.github.at(scale_set.place)
        self._owner = f"runyard:{dependencies.deployment.location}"
        self._lead = lead
        self._session: wire.MessageSession | None = None
        self._confirmed_at = 0.0
        self._polling = False
        self._last_message: int | None = None
        self.capacity = 0
        self._offers = Offers(self._client, self._room)
        self._stopping = False
        self._interrupt = asyncio.Event()

    @property
    def demand(self) -> Demand:
        return self.recorder.demand

    def set_capacity(self, capacity: int) -> None:
        """Sets the capacity to report, and ends the poll in flight if that has changed or the lead has been lost."""
        if capacity != self.capacity or (self._session and self._lead and not self._lead.holds_session):
            self.capacity = capacity
            self._interrupt.set()

    def stop(self) -> None:
        self._stopping = True
        self._offers.stop()
        self._interrupt.set()

    @property
    def holds_session(self) -> bool:
        return self.demand.serving and self._clock() < self._confirmed_at + LEAD_GRACE

    @property
    def is_retrying(self) -> bool:
        """Whether the poll in flight follows one that failed.

        Only its end tells a healthy queue from one that hangs.
        """
        return self._polling and self.demand.polls_failing_since is not None

    async def run(self) -> None:
        relaying = asyncio.create_task(self.recorder.identities.relay_requests(self._poll_again))
        try:
            await self._keep_polling()
            await self.recorder.identities.finish()
        finally:
            relaying.cancel()

    def _poll_again(self) -> None:
        if self._polling:  # A pause after a failure is not cut short.
            self._interrupt.set()

    async def _keep_polling(self) -> None:
        failures = 0
        while not self._stopping:
            self._interrupt.clear()
            try:
                pause = await self._step()
                failures = 0
            except Exception as error:
                if self._stopping:  # The next listener may own the record by now.
                    logger.warning("A poller failed as it stopped: %r", error)
                    return
                self._session, failures = None, failures + 1
                pause = _pause_after(error, failures)
                await self._fail(error, pause, again=failures > 1)
            if pause:
                await self._unless_interrupted(asyncio.sleep(pause))
        # Only the cursor is left to save, and a message that comes again does no harm.
        with suppress(Exception):
            await self.recorder.save()

    async def _step(self) -> float:
        """Polls once, and returns the seconds to pause before the next step."""
        if self._lead and not self._lead.holds_session:
            return await self._stand_by(self._lead)
        try:
            if self._session is None or self._clock() >= self._confirmed_at + CONFIRM_INTERVAL:
                self._session = await self._confirm()
            return await self._try_queue(self._session)
        except SessionConflict as conflict:
            self._offers.stop()
            self.recorder.forget_jobs(serving=False)
            await self._give_up("held", self._holder(conflict))
            return CONFLICT_RETRY

    async def _stand_by(self, lead: "Poller") -> float:
        if lead.tried_at is not None:
            self._session = None
            self._offers.stop()
            if self.demand.scale_set_id is not None and self.demand.session_id:
                await self._client.close_session(self.demand.scale_set_id, self.demand.session_id)
            detail = f"standing by, since the lead, {lead.recorder.name}, is not served here: {lead.demand.detail}"
            self.recorder.forget_jobs(serving=False, session_id=None, polls_failing_since=None)
            await self._give_up("standby", detail)
        return LEAD_CHECK

    def _holder(self, conflict: SessionConflict) -> str:
        if conflict.owner == self._owner:
            return "an earlier session of this deployment has yet to lapse"
        return f"its session is held by {conflict.owner or 'someone whom GitHub does not name'}"

    async def _confirm(self) -> wire.MessageSession:
        try:
            session = await resume_or_open(self._client, self.scale_set, self.recorder, self._owner)
        except Exception:
            self.recorder.change(polls_failing_since=None)  # The fault is no longer the queue's alone.
            raise
        self._confirmed_at = self._clock()
        self._offers.unlisted = bool(session.statistics and session.statistics.total_available_jobs)
        self.recorder.count(session.statistics)
        self.recorder.change(serving=True)
        # A good session mends neither a bad queue nor offers that cannot be taken.
        if self.demand.status == "failing" and (self.demand.polls_failing_since or self._offers.unlisted):
            await self.recorder.set_status("failing", self.demand.detail)
        else:
            await self.recorder.set_status("listening")
        return session

    async def _try_queue(self, session: wire.MessageSession) -> float:
        """Polls, and records since when polls have failed, because one invocation may be too short to make two."""
        self._polling = True
        try:
            pause = await self._poll(session)
        except Exception:
            self.recorder.change(polls_failing_since=self.demand.polls_failing_since or self._clock())
            raise
        finally:
            self._polling = False
        if self.demand.polls_failing_since and not self._interrupt.is_set():
            self.recorder.change(polls_failing_since=None)
            await self.recorder.set_status("listening")
        return pause

    async def _poll(self, session: wire.MessageSession) -> float:
        set_id = self.demand.scale_set_id
        assert set_id is not None
        await self._take_offers(set_id, session)
        began = self._clock()
        self.tried_at = self.tried_at or began
        envelope = await self._unless_interrupted(self._client.poll(session, self.demand.cursor, self.capacity))
        if envelope is None:
            return max(0, began + LEAST_EMPTY_POLL - self._clock()) if not self._interrupt.is_set() else 0
        await self._take(session, envelope)
        if len(self.demand.unstarted) > self.demand.assigned and self._clock() > self._confirmed_at + CONFLICT_RETRY:
            self._session = None  # The count is evidently wrong, and a refresh reads it again.
        return 0

    async def _take_offers(self, set_id: int, session: wire.MessageSession) -> None:
        await self._offers.take(set_id, session)
        if self._offers.failures >= REPORT_AFTER:
            await self.recorder.set_status("failing", self._offers.last_failure)
        elif self.demand.status == "failing" and not (self._offers.failures or self.demand.polls_failing_since):
            await self.recorder.set_status("listening")

    async def _take(self, session: wire.MessageSession, envelope: wire.QueueMessage) -> None:
        jobs = envelope.jobs()
        await self.recorder.record(envelope.statistics, jobs)
        self._offers.add(jobs)
        # A cursor past the queue's end would hide all that follows, so an id unknown to GitHub must come twice.
        if await self._client.acknowledge(session, envelope.message_id) or envelope.message_id == self._last_message:
            self.recorder.change(cursor=envelope.message_id)
        self._last_message = envelope.message_id

    def _room(self) -> int:
        return self.capacity - self.demand.assigned

    async def _fail(self, error: Exception, pause: float, *, again: bool) -> None:
        grace = UNANSWERED_GRACE if isinstance(error, Unanswered) else POLL_GRACE
        if not isinstance(error, GitHubError):
            logger.exception("A scale set's poller failed", extra={"scale_set": self.recorder.name})
        elif (since := self.demand.polls_failing_since) and self._clock() + pause < since + grace:
            logger.warning("Retrying: %s", error)
            return
        elif not again and (error.status == 401 or isinstance(error, ScaleSetGone)) and self._confirmed_at:
            return  # This is routine: the next step refreshes the queue token, or makes the set again.
        try:
            await self._give_up("failing", str(error) if isinstance(error, GitHubError) else "see the listener's log")
        except Exception:
            logger.exception("Could not record the failure")

    async def _give_up(self, status: str, detail: str) -> None:
        """Records why the scale set cannot be polled for now."""
        self.tried_at = self.tried_at or self._clock()
        await self.recorder.set_status(status, detail)

    async def _unless_interrupted(self, work: Coroutine[Any, Any, T]) -> T | None:
        task, interrupt = asyncio.create_task(work), asyncio.create_task(self._interrupt.wait())
        try:
            await asyncio.wait((task, interrupt), return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            interrupt.cancel()
            await asyncio.gather(task, interrupt, return_exceptions=True)
        return None if task.cancelled() else task.result()
