"""Queues workflow runs from several repositories and events, and checks how their jobs ended and were re-run."""

import itertools
from collections import defaultdict
from collections.abc import Callable

from runyard_local.standins.github import Job, Trigger
from runyard_local.world.checks.invariants import Violation
from runyard_local.world.faults.settings import Settings
from runyard_local.world.host.runners import FAILS, FAILS_BUT_PRINTS_SUCCESS
from runyard_local.world.world import World

MAX_ATTEMPTS = 4
NAMES = ("build", "test", "lint", "docs")

_USUAL_WORKFLOW = "ci"
_OTHER_TRIGGERS = [
    Trigger.parse("schedule"),
    Trigger.parse("workflow_dispatch"),
    Trigger.parse(ref="feature"),
    Trigger.parse(ref="feature"),
    Trigger.parse(ref="refs/tags/main"),
    Trigger.parse("pull_request", "feature"),
    Trigger.parse(ref="main", fork=True),
    Trigger.parse("pull_request_target", fork=True),
    Trigger.parse("issue_comment"),
]


class Workflows:
    """Repeats a few jobs' names, so that later jobs meet the caches and the disks of earlier ones."""

    def __init__(self, world: World, settings: Settings) -> None:
        self.cancelled: set[Job] = set()
        self._world = world
        self._random = world.network.random
        self._settings = settings
        self._runs = itertools.count(1)

    def queue(self, scale_set: str, seconds: float, count: int = 1, **env: str) -> list[Job]:
        """Queues one run with that many jobs, of which a few fail by themselves."""
        random, run = self._random, next(self._runs)
        whose = {
            "repository": random.choice(["acme/app"] * 5 + ["acme/lib"]),
            "trigger": Trigger() if random.random() < 0.55 else random.choice(_OTHER_TRIGGERS),
            # A run is not re-run once its workflow has a newer one.
            "workflow": f"flow-{run}" if self._settings.retrying and random.random() < 0.7 else _USUAL_WORKFLOW,
        }
        scripts = (f"sleep {seconds}{random.choice([''] * 10 + [FAILS, FAILS_BUT_PRINTS_SUCCESS])}" for _ in NAMES)
        return [
            self._world.github.queue_job(scale_set, script, name=name, run_id=run, env=env, **whose)
            for name, script in zip(NAMES[:count], scripts, strict=False)
        ]

    def queue_first(self) -> Job:
        """Queues a short job on the default branch, which leaves a cache entry and a disk for those to come."""
        return self._world.github.queue_job("small", "sleep 5", name=NAMES[0], run_id=next(self._runs))

    def cancel(self, job: Job) -> None:
        self.cancelled.add(job)
        self._world.github.cancel_job(job, silently=job.state != "running" and self._random.random() < 0.3)

    def check(self, disturbed: Callable[[Job], bool], unreported: set[str]) -> None:
        """Checks every job.

        `disturbed` says whether a fault may have cost a job its runner. Runyard may not know how the `unreported`
        runners ended, so it may take their jobs for lost.
        """
        runs: dict[int, list[Job]] = defaultdict(list)
        for job in self._world.github.jobs():
            if not job.id.endswith("+"):  # That is only a result, which a re-run has carried over.
                runs[job.run_id].append(job)
        for jobs in runs.values():
            for job in jobs:
                expected = "failed" if job.script.endswith(FAILS) else "succeeded"
                if job.runs > 1 or (job.result != expected and not (job in self.cancelled or disturbed(job))):
                    problem = f"ran {job.runs} times, and ended {job.result}: {job.reason}"
                    raise Violation(f"{job.name} on {job.runner_name} {problem}")
                self._check_rerun(job, jobs, lambda each: each.runner_name in unreported or disturbed(each))

    def _check_rerun(self, job: Job, run: list[Job], disturbed: Callable[[Job], bool]) -> None:
        again = next((each for each in run if each.name == job.name and each.attempt > job.attempt), None)
        retries, what = job.labels[0] in self._settings.retrying, f"{job.name} on {job.runner_name}"
        if again:
            self._world.environment.counts["re-run: job repeated"] += 1
            # GitHub does not say who cancelled a job, so one beside a lost job passes for a victim of fail-fast.
            lost = any(map(disturbed, run)) if job in self.cancelled else disturbed(job)
            if not (retries and lost) or job.result == "succeeded" or again.attempt > MAX_ATTEMPTS:
                raise Violation(f"{what} was re-run although it {job.result}, as attempt {again.attempt}")
        elif retries and job.reason == "lost communication" and self._nothing_forbids_a_rerun(run):
            raise Violation(f"{what} was lost, and never re-run")

    def _nothing_forbids_a_rerun(self, run: list[Job]) -> bool:
        expired = self._world.invariants.expired()
        return (
            run[0].workflow != _USUAL_WORKFLOW
            and not self._settings.has_standby  # The installation that lost the job may no longer hear from GitHub.
            and all(
                each.attempt < MAX_ATTEMPTS and each not in self.cancelled and each.runner_name not in expired
                for each in run
            )
        )
