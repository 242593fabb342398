"""Reads the Actions runner's state from what it prints."""

import re
from dataclasses import dataclass

from runyard.protocol.messages import MAX_DETAIL, Ending, MachineState

_VERSION_REFUSED = 7
# Anchored, since a job's name is part of some lines.
_STAMPED = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\dZ: (.*)")


def printable(text: str) -> str:
    """At most `MAX_DETAIL` bytes even as JSON, so that no guests' words can make a report too large to send."""
    text = re.sub(r"[^ -~]+", " ", text).strip()[:MAX_DETAIL]
    escaped = text.count('"') + text.count("\\")
    return text[: MAX_DETAIL - min(escaped, MAX_DETAIL // 2)]


@dataclass
class RunnerLog:
    state: MachineState = "starting"
    listened: bool = False
    job_ended: bool = False
    outdated: bool = False
    last_line: str = ""

    def read(self, line: str) -> None:
        said = stamped[1] if (stamped := _STAMPED.search(line)) else ""
        self.last_line = printable(said or line) or self.last_line
        if said.startswith("Running job: "):
            self.state = "busy"
        elif self.state == "busy":  # for good: an ephemeral runner takes no second job
            self.job_ended |= said.startswith("Job ") and " completed with result: " in said
        elif said.startswith(("Listening for Jobs", "Runner reconnected")):
            self.state, self.listened = "idle", True
        elif said.startswith("Runner connect error"):
            self.state = "starting"
        elif "is deprecated and cannot receive messages" in line:
            self.outdated = True

    def verdict(self, exit_code: int | None, ordered: Ending | None) -> tuple[Ending, str]:
        """How it ended, and the detail. `ordered` is why the agent ended it, if it did."""
        had_job = self.state == "busy"
        ending: Ending
        if ordered:
            ending = ordered
        elif had_job:
            ending = "completed" if self.job_ended or exit_code == 0 else "failed"
        elif self.outdated or exit_code == _VERSION_REFUSED:
            ending = "outdated"
        else:
            ending = "quit" if self.listened and exit_code == 0 else "failed"
        how = "its machine died" if exit_code is None else f"the runner exited with code {exit_code}"
        return ending, "" if ending == "completed" else f"{how}: {self.last_line}" if self.last_line else how
