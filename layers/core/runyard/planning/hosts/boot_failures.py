"""Tells which hosts have failed to start, and backs off from buying more."""

from runyard.planning.model.draft import Draft
from runyard.planning.model.host_view import HostView
from runyard.records import ProviderStatus
from runyard.records.statuses import GUESTS_FAIL

BOOT_TIMEOUT = 600
"""A host has this many seconds from its launch until it must be ready for work."""
SLOW_BOOT = 120
"""A job that is being moved stops counting on a host that has been booting for this many seconds."""
FIRST_BOOT_PAUSE = 30
LONGEST_BOOT_PAUSE = 1800
FIRST_SPOT_PAUSE = 600
LONGEST_SPOT_PAUSE = 6 * 3600


def note_failed_hosts(draft: Draft, hosts: dict[str, HostView]) -> None:
    """Pauses purchases on each provider whose hosts fail. Placement would otherwise replace those hosts at once."""
    for view in hosts.values():
        if view.host.group and not view.host.released and (failure := boot_failure(draft, view)):
            _back_off(draft, view, failure)
            if view.fault_kind == "guests" and view.provider and view.provider.on_demand_fallback:
                _change_market(draft, view, failure)


def boot_failure(draft: Draft, view: HostView) -> str | None:
    """Returns why the host has failed to start or cannot run machines, or None if nothing is wrong so far."""
    if view.fault:
        return view.fault
    if view.booting and draft.due(view.host.launched_at + BOOT_TIMEOUT):
        return f"it {'was not ready' if view.session else 'did not join'} within {BOOT_TIMEOUT // 60} minutes"
    if view.booting and view.notice != "spot" and view.instance and not view.instance.counted:
        return "it stopped before it was ready; see its console output in EC2"
    return None


def boots_slowly(draft: Draft, view: HostView) -> bool:
    return view.booting and draft.due(view.host.launched_at + SLOW_BOOT)


def _change_market(draft: Draft, view: HostView, failure: str) -> None:
    """Has the next host bought in the other market, since spot and on-demand instances may not behave alike."""
    status = draft.get_or_default(ProviderStatus, view.host.provider)
    if view.host.market != "spot":
        draft.change(status, spot_fault=None)
        return
    if status.spot_fault and view.host.launched_at <= status.spot_fault.at:
        return  # Hosts that were launched together fail together, which is one failure.
    detail = f"spot hosts cannot run guests, so on-demand hosts are bought ({view.key}: {failure})"
    backoff = draft.next_backoff(status.spot_fault, detail, first=FIRST_SPOT_PAUSE, most=LONGEST_SPOT_PAUSE)
    pause = backoff.until - draft.now
    event = draft.event(status, "failing", f"{status.key}: {detail}", failures=backoff.failures, skipped_for=pause)
    draft.change(status, event, spot_fault=backoff)


def _back_off(draft: Draft, view: HostView, failure: str) -> None:
    status = draft.get_or_default(ProviderStatus, view.host.provider)
    if status.booting and view.host.launched_at <= status.booting.at:
        return  # Hosts that were launched together fail together, which is one failure.
    detail, subject = f"{view.key}: {failure}", GUESTS_FAIL if view.host.fault else ""
    backoff = draft.next_backoff(
        status.booting, detail, first=FIRST_BOOT_PAUSE, most=LONGEST_BOOT_PAUSE, subject=subject
    )
    message = f"hosts of {status.key} are failing: {backoff.detail}"
    event = draft.event(status, "failing", message, failures=backoff.failures, skipped_for=backoff.until - draft.now)
    draft.change(status, event, booting=backoff)
