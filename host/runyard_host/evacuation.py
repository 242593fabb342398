"""Decides which machines are saved, and in what order, so that some are saved whole and not all in part."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress

from runyard_host.driver import Driver, MovingDriver
from runyard_host.entry import Entry

AT_ONCE = max(2, (os.cpu_count() or 1) // 8)
SLACK = 60
"""Saving starts this long before twice the time that it should take. Until then, jobs may finish where they are."""
GIVE_UP_MARGIN = 30
"""Before the deadline: a job that is not being saved is stopped. The runner takes up to 26 s to tell GitHub."""
LAST_MARGIN = 5
"""And so is one whose save has not finished."""
CHECK_INTERVAL = 1.0
PACE_WINDOW = 10
"""Seconds over which the speed of saving is judged."""
HOPE = 2
"""A save goes on past the first margin unless it would need this many times that speed. Its size is only a guess."""


class Evacuation:
    def __init__(self, driver: Driver, entries: Callable[[], Collection[Entry]], clock: Callable[[], float]) -> None:
        self.deadline: float | None = None
        self.at_risk = False
        self.nudge = asyncio.Event()
        self._driver = driver
        self._entries = entries
        self._clock = clock
        self._begun = False
        self._sizes: dict[str, int] = {}
        self._saved = 0
        self._progress: deque[tuple[float, int]] = deque()
        """Times, and the bytes saved by then, since saving last paused."""

    def warn(self, deadline: float | None = None) -> None:
        self.at_risk = True
        self.deadline = min(filter(None, (deadline, self.deadline)), default=None)
        self.nudge.set()
        for entry in self._entries():
            entry.nudge.set()

    def uploads_ahead(self, entry: Entry) -> bool:
        """Once saving has begun the network is for that, bar the disks of workspaces."""
        return self.at_risk and (entry.is_workspace or not self._begun)

    async def run(self) -> None:
        while True:
            self.nudge.clear()
            pending = self.deadline is not None or any(entry.ordered_to_suspend for entry in self._entries())
            if pending:
                await self._step()
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_INTERVAL if pending else None):
                    await self.nudge.wait()

    async def _step(self) -> None:
        saving = sorted((each for each in self._entries() if each.may_suspend and each.state != "exited"), key=_rank)
        uploading = [entry for entry in saving if not entry.saved.parting]
        if self.deadline is not None:
            await self._note_progress(uploading)
        for entry in (await self._queue())[: max(0, AT_ONCE - len(saving))]:
            entry.may_suspend = True
            entry.nudge.set()
        if self.deadline is None:
            return
        hopeless = self._hopeless(uploading, self.deadline)
        for entry in self._entries():
            margin = LAST_MARGIN if entry.may_suspend and entry not in hopeless else GIVE_UP_MARGIN
            if self._clock() >= self.deadline - margin and not (entry.is_workspace or entry.saved.parting):
                entry.end("interrupted")

    async def _note_progress(self, uploading: list[Entry]) -> None:
        before = {entry.name: self._sizes.get(entry.name, 0) for entry in uploading}
        await self._measure(uploading)
        self._saved += sum(max(0, size - self._sizes[name]) for name, size in before.items())
        if not uploading:
            self._progress.clear()
        self._progress.append((now := self._clock(), self._saved))
        while len(self._progress) > 1 and self._progress[1][0] <= now - PACE_WINDOW:
            self._progress.popleft()

    def _hopeless(self, uploading: list[Entry], deadline: float) -> list[Entry]:
        """Those whose saves are going too slowly to end in time, were the earlier ones to have the network first."""
        since, saved = self._progress[0] if self._progress else (self._clock(), 0)
        if (span := self._clock() - since) < PACE_WINDOW:
            return []
        return self._beyond(uploading, HOPE * (self._saved - saved) / span * (deadline - self._clock()))

    def _beyond(self, entries: list[Entry], budget: float) -> list[Entry]:
        """Those that are left over when each in turn takes its bytes from the budget."""
        left_over = []
        for entry in entries:
            if (size := max(1, self._sizes.get(entry.name, 0))) <= budget:
                budget -= size
            else:
                left_over.append(entry)
        return left_over

    async def _queue(self) -> list[Entry]:
        """By rank, but any that would not fit comes after all that would."""
        waiting = [each for each in self._entries() if each.movable and not each.may_suspend and not each.ending]
        waiting.sort(key=_rank)
        if self.deadline is not None and isinstance(self._driver, MovingDriver):
            await self._measure(waiting)
            budget = (self.deadline - self._clock()) * (rate := self._driver.save_rate())
            self._begun |= budget < 2 * sum(self._sizes[entry.name] for entry in waiting) + SLACK * rate
            under_way = (each for each in self._entries() if each.may_suspend and not each.saved.parting)
            budget -= sum(max(0, self._sizes.get(each.name, 0)) for each in under_way if each.machine)
            late = self._beyond(waiting, budget - LAST_MARGIN * rate)
            waiting = [entry for entry in waiting if entry not in late] + late
        ready = (entry for entry in waiting if self._clock() >= entry.suspend_after)
        return [entry for entry in ready if self._begun or entry.ordered_to_suspend]

    async def _measure(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._sizes.setdefault(entry.name, 0)
            with suppress(Exception):  # it may have ended just now
                if machine := entry.movable:
                    self._sizes[entry.name] = await machine.bytes_to_save()


def _rank(entry: Entry) -> tuple[bool, float]:
    """Workspaces first, then the jobs with the most work done."""
    return not entry.is_workspace, entry.saved.busy_since or 0
