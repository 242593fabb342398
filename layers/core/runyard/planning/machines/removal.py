"""Removes runners in three steps: GitHub deregisters one, its host stops it, and its records are archived."""

from runyard.planning.machines import reruns
from runyard.planning.model.actions import Archive, Archived, Busy, Deregister, Failed, Outcome
from runyard.planning.model.deadlines import CALL_TIMEOUT
from runyard.planning.model.draft import Draft
from runyard.protocol.disks import PUBLISH_DEADLINE
from runyard.records import Demand, Event, Job, Runner, RunnerJob
from runyard.records.fleet import Removal, RemovalReason

COMPLETION_TIMEOUT = 30
"""GitHub gets this many seconds after a runner's exit to report the end of its job."""
LINGER_TIMEOUT = 300
"""A runner that stays up this many seconds after GitHub has completed its job is stopped by force."""
DEREGISTER_TIMEOUT = 1800
"""A dead or idle runner's registration is left to the audit after this many seconds of failures to remove it."""
BUSY_RETRY = 60
"""When GitHub refuses to deregister a runner because it has a job, the next try waits this long."""
LOST = ("ended", "host_lost")


def remove(draft: Draft, runner: Runner, reason: RemovalReason, detail: str, *, force: bool = False) -> Runner:
    """Starts the runner's removal. If one is under way, its reason stands, unless only this one is forced."""
    runner = draft.get(Runner, runner.key) or runner
    if runner.removal and (runner.removal.force or not force):
        return runner
    return draft.change(runner, removal=Removal(reason=reason, detail=detail, at=draft.now, force=force), retry_at=0)


def mark_exited(draft: Draft, runner: Runner) -> Runner:
    """Records that the runner's machine is gone, or was never started."""
    if runner.removal and runner.removal.force:
        # GitHub may have refused to deregister it during its job, and that pause has no purpose once the job is over.
        draft.change(runner, retry_at=0)
    return draft.change(runner, state="exited", since=draft.now)


def is_lost(runner: Runner) -> bool:
    """Returns whether the runner's machine has gone during a job. GitHub takes about ten minutes to notice that."""
    cut_off = runner.removal is not None and runner.removal.reason != "job_completed"
    return cut_off and runner.state == "exited" and runner.job_at is not None


def gone_event(draft: Draft, runner: Runner, job: Job | None) -> Event:
    """Returns the event that tells users why a runner is gone and what became of its job."""
    assert runner.removal
    used = runner.consumption
    return draft.event(
        runner,
        "lost" if runner.removal.reason in LOST else "removed",
        f"{runner.key} is gone: {runner.removal.detail}",
        reason=runner.removal.reason,
        host=runner.on.host,
        had_job=int(runner.job_at is not None),
        job_id=job.id if job else None,
        repository=job.repository if job else None,
        run_id=job.run_id if job else None,
        result=job.result if job else None,
        wait_seconds=round(job.started_at - job.assigned_at, 1) if job and job.started_at and job.assigned_at else None,
        lost_percent=round(100 * used.lost_seconds / used.seconds, 1) if used and used.seconds else None,
    )


def advance_removals(draft: Draft) -> None:
    """Takes the next step in each runner's removal, and archives the jobs whose runners have no record."""
    for runner in draft.all(Runner):
        if runner.removal:
            _advance(draft, runner, runner.removal)
    runners = draft.state.table(Runner)
    draft.calls += [Archive(each, each) for key, each in draft.state.table(RunnerJob).items() if key not in runners]


def _advance(draft: Draft, runner: Runner, removal: Removal) -> None:
    finished = draft.finished.get(runner.key)
    if runner.state != "exited":
        if not runner.deregistered and _deregistration_keeps_failing(draft, runner, removal):
            # Orders now leave it out. Its host stops it only if it has no job, so none is ended by this.
            detail = f"{removal.detail}; it could not be deregistered, so a later audit removes its registration"
            draft.change(runner, deregistered=True, removal=removal.but(detail=detail))
        elif not runner.deregistered:
            _deregister(draft, runner)
        elif finished and draft.due(finished.at + _time_to_linger(draft, runner)):
            remove(draft, runner, "job_completed", "it stayed up after its job had ended", force=True)
        return
    if is_lost(runner) and not (finished or runner.announced):
        runner_job = draft.get(RunnerJob, runner.key)
        event = gone_event(draft, runner, runner_job.job if runner_job else None)
        runner = draft.change(runner, event, announced=removal.reason)
    if removal.reason == "job_completed":
        if finished:  # GitHub drops the registration with the job.
            runner = draft.change(runner, deregistered=True)
        elif not draft.due(runner.since + COMPLETION_TIMEOUT):
            return
    if not runner.deregistered and draft.now < runner.since + DEREGISTER_TIMEOUT:
        _deregister(draft, runner)
    elif runner.job_at is None or finished or draft.due(runner.since + COMPLETION_TIMEOUT):
        draft.calls.append(Archive(runner, draft.get(RunnerJob, runner.key)))


def _deregistration_keeps_failing(draft: Draft, runner: Runner, removal: Removal) -> bool:
    """Returns whether an idle runner has been tried for too long. Each try moves `retry_at`, so the last is recent."""
    return runner.job_at is None and removal.at + DEREGISTER_TIMEOUT <= runner.retry_at <= draft.now


def _time_to_linger(draft: Draft, runner: Runner) -> float:
    scale_set = draft.scale_set(runner.set_key)
    return LINGER_TIMEOUT + (PUBLISH_DEADLINE if scale_set and scale_set.disks else 0)


def _deregister(draft: Draft, runner: Runner) -> None:
    demand = draft.get(Demand, runner.set_key)
    if demand is None:  # The scale set has been deleted, and its registrations with it.
        draft.change(runner, deregistered=True)
        draft.wake_at(draft.now)
    elif draft.due(runner.retry_at):
        draft.calls.append(Deregister(draft.change(runner, retry_at=draft.now + CALL_TIMEOUT), demand.place))


def settle_deregistration(draft: Draft, runner: Runner, outcome: Outcome) -> None:
    """Records that GitHub has let the runner go, or calls the removal off if the runner has just been given a job."""
    if outcome is None:
        draft.change(runner, deregistered=True)
    elif isinstance(outcome, Busy):
        stands = runner.state == "exited" or (runner.removal and runner.removal.force)
        draft.change(
            note_job(draft, runner), removal=runner.removal if stands else None, retry_at=draft.now + BUSY_RETRY
        )
    elif isinstance(outcome, Failed) and outcome.retry_after:
        draft.change(runner, retry_at=draft.now + outcome.retry_after)


def note_job(draft: Draft, runner: Runner) -> Runner:
    """Records that the runner has a job, and calls off a removal that was meant for an idle runner."""
    if runner.job_at is not None:
        return runner
    # GitHub should refuse to deregister a runner that has a job, but has been seen not to.
    removal = runner.removal
    if removal and removal.yields_to_a_job and not runner.deregistered:
        removal = None
    event = draft.event(runner, "job_started", f"{runner.key} has a job")
    return draft.change(runner, event, job_at=draft.now, removal=removal)


def settle_archive(draft: Draft, call: Archive, outcome: Outcome) -> None:
    """Deletes the live records of a runner and its job, now that the history has them."""
    if isinstance(outcome, Failed):
        return
    runner, job = call.subject, call.runner_job.job if call.runner_job else None
    draft.delete(call.runner_job)
    # GitHub may name a lost runner's job only after the runner's record is gone, so the history says what was lost.
    if isinstance(outcome, Archived) and outcome.record.removal and outcome.record.removal.reason in LOST:
        reruns.note_loss(draft, outcome.record)
    if isinstance(runner, Runner) and runner.removal:
        reasons = [] if runner.announced == runner.removal.reason else [gone_event(draft, runner, job)]
        draft.delete(draft.get(Runner, runner.key), *reasons)
