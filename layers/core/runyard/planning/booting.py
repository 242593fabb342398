"""Tells which hosts have failed to start, and backs off from buying more."""

from runyard.planning.draft import Draft
from runyard.planning.hosts import HostView
from runyard.records import ProviderMemory

BOOT_TIMEOUT = 600
"""From the launch until the host takes work."""
FIRST_BOOT_PAUSE = 30
LONGEST_BOOT_PAUSE = 1800


def note_failed_hosts(draft: Draft, hosts: dict[str, HostView]) -> None:
    """Comes before placement, which would otherwise buy their replacements without a pause."""
    for view in hosts.values():
        if view.host.group and not view.host.released and (failure := boot_failure(draft, view)):
            _back_off(draft, view, failure)


def boot_failure(draft: Draft, view: HostView) -> str | None:
    status = view.status
    if status and status.state == "faulty":
        return f"it cannot run machines: {status.detail}"
    if view.booting and draft.due(view.host.launched_at + BOOT_TIMEOUT):
        return f"it {'was not ready' if view.link else 'did not join'} within {BOOT_TIMEOUT // 60} minutes"
    if view.booting and view.notice != "spot" and view.instance and not view.instance.counted:
        return "it stopped before it was ready; see its console output in EC2"
    return None


def _back_off(draft: Draft, view: HostView, failure: str) -> None:
    memory = draft.memory(ProviderMemory, view.host.provider)
    if memory.booting and view.host.launched_at <= memory.booting.at:
        return  # hosts that were launched together fail together, which is one failure
    setback = draft.setback(
        memory.booting, f"{view.host.key}: {failure}", first=FIRST_BOOT_PAUSE, most=LONGEST_BOOT_PAUSE
    )
    message = f"hosts of {memory.key} are failing: {setback.detail}"
    event = draft.event(memory, "failing", message, failures=setback.failures, skipped_for=setback.until - draft.now)
    draft.change(memory, event, booting=setback)
