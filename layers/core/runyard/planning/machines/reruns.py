"""Decides which jobs to re-run for `retry_lost_jobs`. Each decision starts afresh from GitHub's list of jobs."""

from dataclasses import dataclass

from runyard.config import Config, ScaleSet
from runyard.planning.model.actions import Outcome, Rerun, RerunDecision
from runyard.planning.model.draft import Draft
from runyard.records import Job, JobRecord, LostRun

CHECK_INTERVAL = 60
CHECKS_PER_INTERVAL = 20
GIVE_UP_AFTER = 24 * 3600
MAX_ATTEMPTS = 4
MAX_ABSENCES = 5
"""A run is given up once GitHub has lacked it, or its lost jobs, in this many reads."""
SIGNAL_WINDOW = 90
"""A job that shows as cancelled counts as lost if it ended within this many seconds of the loss."""
FAIL_FAST_WINDOW = 330
"""After a job fails, its siblings are cancelled within this time."""

_PASSED = ("success", "skipped", "neutral")


@dataclass(frozen=True)
class RunJob:
    """Describes one job in one attempt of a workflow run, as GitHub lists it."""

    id: int
    attempt: int
    name: str
    labels: tuple[str, ...]
    runner: str
    conclusion: str
    started_at: float
    completed_at: float

    @property
    def execution(self) -> tuple[str, str, float]:
        """Identifies one execution of the job. It is the same in each later attempt that carried the result over."""
        return self.name, self.conclusion, self.completed_at


@dataclass(frozen=True)
class FinishedRun:
    """Describes a workflow run that has ended."""

    attempt: int
    conclusion: str
    superseded: bool
    """This says whether a newer run of the same workflow exists for the same branch."""
    jobs: list[RunJob]
    """These are the jobs of all attempts."""


def new_lost_run(scale_set: ScaleSet, job: Job) -> LostRun:
    """Returns a record for the job's run, with no losses in it yet."""
    key = f"{scale_set.place.key}#{job.run_id}"
    return LostRun(key=key, set_key=scale_set.key, repository=job.repository, run_id=job.run_id, runners={}, check_at=0)


def note_loss(draft: Draft, record: JobRecord) -> None:
    """Adds a lost job to its run's record, if its scale set re-runs lost jobs."""
    scale_set, job, removal = draft.config.sets_by_key.get(record.set_key), record.job, record.removal
    if not (scale_set and scale_set.retry_lost_jobs and job and removal):
        return
    # Runyard itself cancels a job only when its host is going. Any other cancellation is a person's or a workflow's.
    if job.result != "succeeded" and (job.result != "canceled" or removal.reason == "host_lost"):
        blank = new_lost_run(scale_set, job)
        run = draft.get(LostRun, blank.key) or blank
        if record.runner not in run.runners:
            draft.save(run.but(runners=run.runners | {record.runner: removal.at}, check_at=draft.now + CHECK_INTERVAL))


def check_runs(draft: Draft) -> None:
    """Asks GitHub about each run with lost jobs that is due. It sets no deadline, as each minute has a pass."""
    # The checks share GitHub's hourly limit with the tokens that all scale sets need, so many runs take turns.
    runs = draft.all(LostRun)
    interval = CHECK_INTERVAL * max(1, len(runs) / CHECKS_PER_INTERVAL)
    for run in runs:
        last_loss = max((*run.runners.values(), *run.unstarted.values()))
        scale_set = draft.config.sets_by_key.get(run.set_key)
        if not (scale_set and scale_set.retry_lost_jobs) or draft.now > last_loss + GIVE_UP_AFTER:
            _record_decision(
                draft, run, RerunDecision("nothing", "it has not ended in a day, or re-runs have been turned off")
            )
        elif draft.now >= run.check_at:
            draft.calls.append(Rerun(draft.change(run, check_at=draft.now + interval - 5), scale_set.place))


def _record_decision(draft: Draft, run: LostRun, decision: RerunDecision) -> None:
    if decision.absent and run.absences + 1 < MAX_ABSENCES:
        draft.change(run, absences=run.absences + 1)
        return
    action = "not_rerun" if decision.do == "nothing" else "rerun"
    message = f"run {run.run_id} of {run.repository} is {'not ' * (decision.do == 'nothing')}re-run: {decision.why}"
    event = draft.event(run, action, message, repository=run.repository, run_id=run.run_id)
    event = event.but(name=draft.set_name(run.set_key), scale_set=draft.set_name(run.set_key))
    if decision.do == "nothing":
        draft.delete(run, *([event] if decision.why else []))
    else:
        draft.change(run, event)


def decide(config: Config, lost_run: LostRun, run: FinishedRun) -> RerunDecision:
    """Decides whether to re-run a finished run's failed jobs, one of its jobs, or nothing."""
    latest = {job.execution: job for job in run.jobs if job.attempt == run.attempt}
    first_seen = {job.runner: job for job in sorted(run.jobs, key=lambda job: -job.attempt)}
    unstarted = [job for job in run.jobs if _found_no_runner(lost_run, job)]
    if not (unstarted or lost_run.runners.keys() & first_seen.keys()):
        return RerunDecision("nothing", "GitHub does not list the jobs that were lost", absent=True)
    lost = [job for name, job in first_seen.items() if name in lost_run.runners and job.conclusion not in _PASSED]
    lost += {job.execution: job for job in sorted(unstarted, key=lambda job: -job.attempt)}.values()
    beside = [job for job in run.jobs if job.attempt in {each.attempt for each in lost} and job not in lost]
    siblings = [job for job in beside if job.conclusion == "cancelled" and _cancelled_by_fail_fast(job, lost, run)]
    to_rerun = [
        latest[job.execution]
        for job in (*lost, *siblings)
        if job.execution in latest and not _forbids(config, lost_run, job)
    ]
    if not to_rerun:
        return RerunDecision("nothing", "")
    if obstacle := _obstacle(config, lost_run, run, lost, [job for job in beside if job not in siblings]):
        return RerunDecision("nothing", obstacle)
    if all(job in to_rerun for job in latest.values() if job.conclusion not in _PASSED):
        return RerunDecision("failed jobs", f"{len(to_rerun)} of its jobs were lost, or cancelled for that")
    # GitHub re-runs all failed jobs or one, and some of these failed by themselves or must not be repeated.
    return RerunDecision("one job", f"its job {to_rerun[0].name} was lost, or cancelled for that", to_rerun[0].id)


def _found_no_runner(lost_run: LostRun, job: RunJob) -> bool:
    return job.name in lost_run.unstarted and not job.runner and job.conclusion == "failure"


def _cancelled_by_fail_fast(job: RunJob, lost: list[RunJob], run: FinishedRun) -> bool:
    """Returns whether a lost job made GitHub cancel this one. In a cancelled run, only a job of its matrix counts."""
    return any(
        -5 <= job.completed_at - each.completed_at <= FAIL_FAST_WINDOW
        and (run.conclusion != "cancelled" or job.name.partition(" (")[0] == each.name.partition(" (")[0])
        for each in lost
    )


def _obstacle(
    config: Config, lost_run: LostRun, run: FinishedRun, lost: list[RunJob], others: list[RunJob]
) -> str | None:
    if run.superseded:
        return "a newer run has replaced it"
    by_hand = any(
        job.conclusion == "cancelled" and abs(job.completed_at - lost_run.runners[job.runner]) > SIGNAL_WINDOW
        for job in lost
    )
    if by_hand or (run.conclusion == "cancelled" and any(job.conclusion == "cancelled" for job in others)):
        return "someone cancelled it"
    if run.attempt >= MAX_ATTEMPTS:
        return f"it has had {run.attempt} attempts"
    # A re-run repeats dependents too, and GitHub does not say which those are.
    first_loss = min(job.completed_at for job in lost)
    for job in others:
        if job.runner and job.started_at >= first_loss and _forbids(config, lost_run, job):
            return f"that might repeat {job.name}, whose scale set has retry_lost_jobs off"
    return None


def _forbids(config: Config, lost_run: LostRun, job: RunJob) -> bool:
    """Returns whether a set that has re-runs off may have run the job."""

    def could_run(scale_set: ScaleSet) -> bool:
        return {label.lower() for label in job.labels} <= {label.lower() for label in scale_set.labels}

    was_lost = job.runner in lost_run.runners or _found_no_runner(lost_run, job)
    return not was_lost and any(could_run(each) for each in config.scale_sets if not each.retry_lost_jobs)


def settle_rerun(draft: Draft, call: Rerun, outcome: Outcome) -> None:
    if isinstance(outcome, RerunDecision):
        _record_decision(draft, call.subject, outcome)
