"""Follows each runner through its host's reports, and removes those that have ended or have run out of time."""

from runyard.config import ScaleSet
from runyard.config.units import format_duration
from runyard.max_age import expiry
from runyard.planning.machines import start_failures
from runyard.planning.machines.moves import follow_move
from runyard.planning.machines.removal import mark_exited, note_job, remove
from runyard.planning.machines.use_history import learn_from
from runyard.planning.model.draft import Draft
from runyard.planning.model.host_view import HostView
from runyard.protocol.messages import Ending, MachineReport
from runyard.records import Runner, RunnerJob, RunnerRemoval, Volume
from runyard.records.fleet import RemovalReason

DELIVERY_TIMEOUT = 30
"""A host has this many seconds from the order to start a runner until it must report the machine."""
PREPARE_TIMEOUT = 600
"""A host has this many seconds to fetch the image and boot it once."""
EXIT_TIMEOUT = 30
"""A runner has this many seconds to exit after GitHub has said that its job has completed."""
PICK_UP_TIMEOUT = 120
"""When GitHub says that a runner has a job, the runner has this many seconds to say so too."""
JOB_LOCK_LIFETIME = 600
"""GitHub fails the job of a runner that has been dead for this many seconds."""
REPORT_LAG = 120
"""A runner reports its result before it exits. A job that GitHub fails this long after the exit was never reported."""

_NOT_START_FAILURES: dict[Ending | None, RemovalReason] = {"job_gone": "unregistered", "updating": "outdated"}
"""A runner that ends in one of these ways without a job has started well, however soon it ends."""


def follow_reports(draft: Draft, hosts: dict[str, HostView]) -> None:
    """Updates each runner's record from its host's last report and from what GitHub has said of its job."""
    for runner in draft.all(Runner):
        if runner.state == "exited":
            _compare_with_github(draft, runner)
            continue
        view = hosts.get(runner.on.host)
        report = view.machines.get(runner.key) if view else None
        report = report if report and report.epoch == runner.epoch else None
        if (volume := draft.get(Volume, runner.key)) and volume.suspended:
            follow_move(draft, runner, volume, view, report)
            continue
        if view is None or view.lost:
            has_job = runner.job_at is not None or draft.get(RunnerJob, runner.key) is not None
            explain = _correct_removal if has_job and _was_taken_for_idle(runner) else remove
            mark_exited(draft, explain(draft, runner, "host_lost", f"its host, {runner.on.host}, is gone"))
            continue
        working = report and report.state == runner.state == "busy" and runner.job_at and runner.connected_at
        if working and not view.silent:
            _remove_if_due(draft, runner, view)
            continue
        runner = _follow_job(draft, runner, report)
        if report and report.state == "exited":
            learn_from(draft, mark_exited(draft, _explain_exit(draft, runner, report, view)))
            # Most jobs end this way, and looking in the bucket after each would be a fifth of the control plane's cost.
            if report.stored_nothing and volume and volume.epoch == 1 and not volume.committed_at:
                draft.delete(volume)
        elif _is_gone(draft, runner, view, report):
            runner = remove(draft, runner, "ended", "its host no longer has it")
            if _died_with_its_host(draft, runner, view):
                runner = _correct_removal(draft, runner, "host_lost", f"its host, {runner.on.host}, has fallen silent")
            mark_exited(draft, runner)
        else:
            runner = _follow_state(draft, runner, report, view)
            _remove_if_due(draft, runner, view)


def _compare_with_github(draft: Draft, runner: Runner) -> None:
    """GitHub has the last word on whether a job was lost, since a job's name can imitate the runner's result line."""
    runner_job, removal = draft.finished.get(runner.key), runner.removal
    if removal and removal.reason == "never_connected" and runner.job_at:
        _correct_removal(draft, runner, "ended", "its job was lost: it ended just as GitHub gave it the job")
    if not (runner_job and removal) or removal.force:
        return
    job = runner_job.job
    if removal.reason == "ended" and job.result == "succeeded":
        _correct_removal(draft, runner, "job_completed", "GitHub says that its job has succeeded")
    elif (
        removal.reason == "job_completed"
        and job.result == "failed"
        and (job.finished_at or 0) > runner.since + REPORT_LAG
    ):
        _correct_removal(draft, runner, "ended", "its job was lost: the runner exited without telling GitHub a result")


def _correct_removal(draft: Draft, runner: Runner, reason: RemovalReason, detail: str) -> Runner:
    assert runner.removal
    return draft.change(runner, removal=runner.removal.but(reason=reason, detail=detail))


def _was_taken_for_idle(runner: Runner) -> bool:
    """Returns whether the runner is being removed as an idle one. GitHub may have given it a job all the same."""
    return runner.removal is not None and runner.removal.yields_to_a_job


def _is_gone(draft: Draft, runner: Runner, view: HostView, report: MachineReport | None) -> bool:
    """Returns whether the runner's machine can be taken to be gone, although no report says that it has exited.

    GitHub has been seen to deregister a busy runner, so the host must have reported since, or be taken for dead.
    """
    removal = runner.removal
    unconfirmed = removal if removal and removal.yields_to_a_job and runner.key not in draft.finished else None
    heard_at = view.session.heard_at if view.session else 0
    if view.silent and runner.deregistered:
        return not unconfirmed or draft.due(max(unconfirmed.at, heard_at) + JOB_LOCK_LIFETIME)
    if report or runner.state != "ordered":
        return not report
    return runner.deregistered and not (unconfirmed and heard_at < unconfirmed.at)


def _died_with_its_host(draft: Draft, runner: Runner, view: HostView) -> bool:
    """Returns whether GitHub failed the job just when its lock would expire, had the host died as it fell silent.

    Nothing else tells of the death of someone's own machine. A job that fails at another time has failed by itself.
    """
    runner_job = draft.finished.get(runner.key)
    if not (view.silent and view.session and runner_job) or (runner.removal and runner.removal.force):
        return False
    job, expires_at = runner_job.job, view.session.heard_at + JOB_LOCK_LIFETIME
    return job.result == "failed" and abs((job.finished_at or runner_job.at) - expires_at) <= REPORT_LAG


def _follow_job(draft: Draft, runner: Runner, report: MachineReport | None) -> Runner:
    runner_job = draft.get(RunnerJob, runner.key)
    if (
        runner.connected_at is None
        and report
        and (report.had_job or report.state == "idle" or report.ending in _NOT_START_FAILURES)
    ):
        took = round(draft.now - runner.created_at, 1)
        event = draft.event(runner, "connected", f"{runner.key} connected after {took:g} s", boot_seconds=took)
        runner = draft.change(runner, event, connected_at=draft.now)
        start_failures.started(draft, runner)
    if report:
        start_failures.clear_early_exits(draft, runner, report)
    if (report and report.had_job) or runner_job:
        return note_job(draft, runner)
    if runner.job_at and report and report.state == "idle" and draft.due(runner.job_at + PICK_UP_TIMEOUT):
        return draft.change(runner, job_at=None)
    return runner


def _follow_state(draft: Draft, runner: Runner, report: MachineReport | None, view: HostView) -> Runner:
    if report is None:
        return runner
    # An older agent reports a runner as starting for good once a few of its polls have failed.
    state = "idle" if report.state == "starting" and runner.connected_at and not report.had_job else report.state
    if state == runner.state:
        return runner
    reasons = []
    if runner.earlier and report.state == "busy":
        message = f"{runner.key} has moved from {runner.earlier[-1].host} to {runner.on.host} with its job"
        reasons.append(draft.event(runner, "moved", message, host=runner.on.host))
    # A machine on its way up asks for no pass, so its report may be some seconds old.
    heard_at = view.session.heard_at if view.session and report.state in ("preparing", "starting") else draft.now
    return draft.change(runner, *reasons, state=state, since=min(draft.now, max(heard_at, runner.since)))


def _explain_exit(draft: Draft, runner: Runner, report: MachineReport, view: HostView) -> Runner:
    if report.had_job and report.ending == "failed" and not (runner.removal and runner.removal.force):
        # When GitHub fails a job under its runner, that news comes first and has already started a removal.
        explain = _correct_removal if runner.removal else remove
        return explain(draft, runner, "ended", f"its job was lost: {report.detail}")
    if runner.job_at and _was_taken_for_idle(runner):
        runner = draft.change(runner, removal=None)
    if runner.removal:
        return runner
    if report.ending in _NOT_START_FAILURES:
        start_failures.note_early_exit(draft, runner, report)
        return remove(draft, runner, _NOT_START_FAILURES[report.ending], report.detail)
    if report.ending == "completed":
        return remove(draft, runner, "job_completed", "its job has ended")
    if report.ending == "expired":
        return remove(draft, runner, "expired", "its host ended it at max_age")
    if report.ending == "interrupted":
        return remove(draft, runner, "host_lost" if report.had_job else "drained", report.detail)
    if report.had_job:
        return remove(draft, runner, "ended", f"it died during its job: {report.detail}")
    if report.ending == "outdated":
        start_failures.refused_version(draft, runner)
        return remove(draft, runner, "never_connected", start_failures.OUTDATED)
    if runner.connected_at is None or draft.now < runner.connected_at + start_failures.EARLY_EXIT:
        start_failures.note_failure(draft, runner, view, report.detail, "guest" if report.guest_failed else "runner")
    if report.ending == "quit":
        return remove(draft, runner, "unregistered", f"it quit without a job: {report.detail}")
    return remove(draft, runner, "ended" if runner.connected_at or runner.job_at else "never_connected", report.detail)


def _remove_if_due(draft: Draft, runner: Runner, view: HostView) -> Runner:
    scale_set = draft.scale_set(runner.set_key)
    request = draft.get(RunnerRemoval, runner.key)
    if scale_set and scale_set.max_age and draft.due(expiry(runner.created_at, scale_set.max_age, runner.job_at)):
        detail = f"it reached max_age, {format_duration(scale_set.max_age)}"
        return remove(draft, runner, "expired", detail, force=runner.job_at is not None)
    if request and (request.force or runner.job_at is None):
        return remove(draft, runner, "requested", f"asked for by {request.by}", force=request.force)
    if runner.removal or not draft.due(runner.retry_at):
        return runner
    if (runner_job := draft.finished.get(runner.key)) and draft.due(runner_job.at + EXIT_TIMEOUT):
        return remove(draft, runner, "job_completed", "GitHub says that its job has ended")
    if runner.state == "ordered" and runner.job_at is None and draft.due(runner.since + DELIVERY_TIMEOUT):
        if view.session and runner.github_id is not None and view.session.heard_at < runner.created_at:
            draft.change(view.host, unreachable_at=view.session.serial)
        return remove(draft, runner, "undelivered", "its host never took the order")
    return runner if runner.job_at else _remove_jobless_if_due(draft, runner, view, scale_set)


def _remove_jobless_if_due(draft: Draft, runner: Runner, view: HostView, scale_set: ScaleSet | None) -> Runner:
    if scale_set is None:
        return remove(draft, runner, "scaled_down", "its scale set is no longer in the configuration")
    if view.silent:
        return remove(draft, runner, "disconnected", "its host has fallen silent")
    if view.host.draining and not view.host.gently:
        return remove(draft, runner, "drained", f"its host takes no more work: {view.host.draining}")
    timeout = {"preparing": PREPARE_TIMEOUT, "starting": scale_set.start_timeout}.get(runner.state)
    if timeout is None or not draft.due(runner.since + timeout):
        return runner
    what = "its image was not ready" if runner.state == "preparing" else "it did not connect"
    detail = f"{what} within {format_duration(timeout)}"
    start_failures.note_failure(draft, runner, view, detail, "timeout")
    return remove(draft, runner, "never_connected", detail)
