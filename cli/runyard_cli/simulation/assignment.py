"""Models how GitHub hands jobs to one scale set, and when it gives up on them.

GitHub keeps jobs in its own queue for up to a day, and assigns them oldest first while the set has fewer than the
capacity that it reports. It takes a job back after five minutes without a runner, and assigns it again up to three
times. What follows is not established, so the model takes the worse case, in which the job fails.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from runyard.planning.demand.backlog import QUEUE_TIMEOUT
from runyard_cli.simulation.results import SimulatedJob

ASSIGNMENT_TIMEOUT = 300
"""GitHub takes an assigned job back if no runner has taken it after this many seconds."""
REASSIGNMENT_DELAYS = (1, 2, 4)
"""A job that was taken back is queued again after each of these pauses in turn. The next time, it fails."""


class _Waiting(NamedTuple):
    """Holds a job that has not started, and counts how often GitHub has taken it back."""

    number: int
    """Jobs sort by this, their place in the history.

    If their durations broke ties, jobs of like length would share a host, which lowers the cost as GitHub never would.
    """
    job: SimulatedJob
    times_taken_back: int = 0


class Assignments:
    """Tracks one scale set's jobs from GitHub's queue until they start or are given up."""

    def __init__(self, give_up: Callable[[SimulatedJob], None]) -> None:
        self.running = 0
        self.last_assigned_at = 0.0
        self.taken_back_at = 0.0
        self._give_up = give_up
        self._numbers = itertools.count()
        self._queued: list[_Waiting] = []
        """This is a heap, whose first job is the oldest."""
        self._assigned: deque[tuple[float, _Waiting]] = deque()
        """Each job comes with the time at which GitHub will take it back."""
        self._taken_back: list[tuple[float, _Waiting]] = []
        """This is a heap, in which each job comes with the time at which it is queued again."""

    @property
    def waiting(self) -> int:
        """Counts the jobs that have not started, whether or not they are assigned."""
        return len(self._queued) + len(self._assigned) + len(self._taken_back)

    @property
    def assigned(self) -> int:
        """This is the count that GitHub tells the scale set, which includes the jobs that run."""
        return len(self._assigned) + self.running

    @property
    def next_deadline(self) -> float:
        return min(
            self._queued[0].job.at + QUEUE_TIMEOUT if self._queued else math.inf,
            self._assigned[0][0] if self._assigned else math.inf,
            self._taken_back[0][0] if self._taken_back else math.inf,
        )

    def queue(self, job: SimulatedJob) -> None:
        heapq.heappush(self._queued, _Waiting(next(self._numbers), job))

    def expire(self, now: float) -> None:
        """Takes back or gives up on the jobs whose time is up."""
        while self._assigned and self._assigned[0][0] <= now:
            _, (number, job, times) = self._assigned.popleft()
            self.taken_back_at = now
            if times < len(REASSIGNMENT_DELAYS):
                heapq.heappush(self._taken_back, (now + REASSIGNMENT_DELAYS[times], _Waiting(number, job, times + 1)))
            else:
                self._give_up(job)
        while self._taken_back and self._taken_back[0][0] <= now:
            heapq.heappush(self._queued, heapq.heappop(self._taken_back)[1])
        while self._queued and self._queued[0].job.at + QUEUE_TIMEOUT <= now:
            self._give_up(heapq.heappop(self._queued).job)

    def assign(self, capacity: Callable[[], int], now: float) -> bool:
        """Assigns queued jobs up to the capacity, and returns whether there was any to assign."""
        count = min(len(self._queued), capacity() - self.assigned) if self._queued else 0
        for _ in range(count):
            self._assigned.append((now + ASSIGNMENT_TIMEOUT, heapq.heappop(self._queued)))
            self.last_assigned_at = now
        return count > 0

    def start(self) -> SimulatedJob | None:
        """Gives a runner the job that has been assigned for longest, if there is one."""
        if not self._assigned:
            return None
        self.running += 1
        return self._assigned.popleft()[1].job
