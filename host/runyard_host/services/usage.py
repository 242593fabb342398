"""Counts what a service does for one machine, and tells the control plane of that and of what goes wrong."""

import asyncio
import logging
import secrets
from collections import Counter

from runyard.protocol.cache import SERVICE, CacheUse, Problem, Report
from runyard_host.services.link import AgentLink, Caller, Question

GATHER_FOR = 0.1
"""Counts are gathered for this many seconds. The agent then holds them, so they outlive this process."""

logger = logging.getLogger("runyard")


def report_of_failure(machine: Caller, cause: str) -> Question | None:
    """Returns what the agent should report for a machine when the services process has failed, if anything."""
    if not machine.spec.cache:
        return None
    report = Report(counter="0" * 8, use=CacheUse(), problems={"service": cause[:200]})
    return Question(number=0, machine=machine.name, service=SERVICE, body=report.model_dump())


class Usage:
    """One machine's counts and problems."""

    def __init__(self, machine: str, agent: AgentLink) -> None:
        self.machine, self._agent = machine, agent
        self._counter, self._use = secrets.token_hex(4), Counter[str]()
        self._problems: dict[Problem, str] = {}
        self._damaged: list[str] = []
        self._unreported = self._urgent = False
        self._reporting: asyncio.Task[None] | None = None

    def count(self, name: str, amount: int = 1) -> None:
        self._use[name] += amount
        self._report_soon()

    def problem(self, kind: Problem, detail: str) -> None:
        if kind not in self._problems:
            logger.warning("Serving %s has met a problem (%s): %s", self.machine, kind, detail)
            self._problems[kind], self._urgent = detail[:200], True
            self._report_soon()

    def found_damaged(self, manifest: str) -> None:
        self.problem("damaged", "an entry in the bucket is incomplete or fails its checksum")
        self._damaged, self._urgent = [*self._damaged[-9:], manifest], True
        self._report_soon()

    def _report_soon(self) -> None:
        self._unreported = True
        if not self._reporting or self._reporting.done():
            self._reporting = asyncio.create_task(self._report())

    async def _report(self) -> None:
        while self._unreported:
            await asyncio.sleep(GATHER_FOR)
            use, urgent = CacheUse.model_validate(self._use), self._urgent
            report = Report(counter=self._counter, use=use, problems=self._problems, damaged=self._damaged)
            self._unreported, self._urgent, self._damaged = False, False, []
            if not urgent or await self._agent.ask(self.machine, SERVICE, report.model_dump()) is None:
                await self._agent.tell(self.machine, SERVICE, self._counter, report.model_dump())
