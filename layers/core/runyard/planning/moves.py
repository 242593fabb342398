"""Follows a runner that is between hosts: from its old host's commit until a new host has claimed that."""

from runyard.config.units import format_duration
from runyard.planning.draft import Draft
from runyard.planning.hosts import HostView
from runyard.planning.removal import remove
from runyard.planning.volumes import detach
from runyard.protocol.messages import MachineReport
from runyard.records import Runner, RunnerRemoval, Volume

MAX_PAUSE = 300
"""GitHub gives up on a job after about nine minutes of silence."""
TAKE_UP_TIMEOUT = 30
"""From the order to resume until the host reports the machine."""
MAX_ATTEMPTS = 3


def follow_move(
    draft: Draft, runner: Runner, volume: Volume, view: HostView | None, report: MachineReport | None
) -> None:
    """The commit is what counts, since the old host may not have lived to report it."""
    request = draft.get(RunnerRemoval, runner.key)
    if request and request.force:
        runner = remove(draft, runner, "requested", f"asked for by {request.by}", force=True)
    if runner.key in draft.finished or (runner.removal and runner.removal.force):
        return lose(draft, runner, "its job ended while it was between hosts")
    if draft.due(volume.committed_at + MAX_PAUSE):
        return lose(draft, runner, f"no host resumed it within {format_duration(MAX_PAUSE)}")
    if runner.state == "suspended":
        detach(draft, volume)  # after an attach whose runner was never written
    elif volume.head_epoch == runner.epoch:
        detach(draft, volume)
        size = volume.head.memory.size if volume.head and volume.head.memory else 0
        event = draft.event(runner, "suspended", f"{runner.key} is saved from {runner.on.host}", memory_bytes=size)
        stays = [*runner.earlier, runner.on]
        draft.change(
            runner, event, state="suspended", since=draft.now, earlier=stays, job_at=runner.job_at or draft.now
        )
    elif (
        view
        and (volume.holder, volume.epoch) == (runner.on.host, runner.epoch)
        and _is_resuming(draft, runner, view, report)
    ):
        view.runners.append(draft.change(runner, state="starting") if report else runner)
    elif report and report.state == "exited" and runner.epoch - volume.head_epoch >= 2 * MAX_ATTEMPTS:
        return lose(draft, runner, f"it would not resume: {report.detail}")
    else:
        detach(draft, volume)
        draft.change(runner, state="suspended", since=draft.now)
    return None


def _is_resuming(draft: Draft, runner: Runner, view: HostView, report: MachineReport | None) -> bool:
    if view.lost or view.silent:
        return False
    if report:
        return report.state != "exited"
    return not (view.host.draining or draft.due(runner.since + TAKE_UP_TIMEOUT))


def lose(draft: Draft, runner: Runner, detail: str) -> None:
    detach(draft, draft.state.table(Volume)[runner.key])
    draft.change(remove(draft, runner, "host_lost", detail), state="exited", since=draft.now)
