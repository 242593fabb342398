"""Tells a host all that it should run, whenever its report says otherwise."""

from collections import defaultdict
from typing import Any

from runyard.planning.machines.volumes import is_fenced
from runyard.planning.model.actions import Outcome, SendOrders, Undelivered
from runyard.planning.model.draft import Draft
from runyard.planning.model.host_view import HostView
from runyard.planning.model.runner_templates import RunnerTemplates, fingerprint
from runyard.protocol.messages import HostStatus, Orders, Setup
from runyard.records import Runner

REPEAT_AFTER = 15


def send_orders(draft: Draft, hosts: dict[str, HostView], templates: RunnerTemplates) -> None:
    """Sends orders to each reachable host whose last report differs from what it should be doing."""
    uneven = _uneven_features(hosts)
    for view in hosts.values():
        status, host = view.status, view.host
        if not (status and view.session and view.reachable) or host.released:
            continue
        setup, setup_id = templates.setup(view.provider, uneven.get(host.provider, frozenset()))
        if view.decisions.only_shapes is not None:
            setup = setup.model_copy(update={"shapes": view.decisions.only_shapes})
            setup_id = fingerprint(setup.model_dump_json())
        if status.setup_id == setup_id and _only_runs_jobs(draft, view):
            continue
        orders = _orders(draft, view, setup, setup_id)
        if differences := _differences(status, orders):
            change = fingerprint(f"{differences} {view.session.connection}")
            if change != host.ordered or draft.due(host.ordered_at + REPEAT_AFTER):
                draft.change(host, ordered=change, ordered_at=draft.now)
                draft.calls.append(SendOrders(view.host, view.session, Orders(**orders)))


def _uneven_features(hosts: dict[str, HostView]) -> dict[str, frozenset[str]]:
    """Returns, for each provider, the CPU features that some of its hosts offer and others do not."""
    kinds: dict[str, set[frozenset[str]]] = defaultdict(set)
    for view in hosts.values():
        if view.status and view.status.offers:
            kinds[view.host.provider].add(frozenset(view.status.offers))
    return {name: frozenset.union(*each) - frozenset.intersection(*each) for name, each in kinds.items()}


def _only_runs_jobs(draft: Draft, view: HostView) -> bool:
    """Returns whether the host only runs jobs that are going well. Most hosts do, and they need no orders."""
    decisions, machines, runners = view.decisions, view.machines, view.runners
    if view.workspaces or decisions.to_suspend or view.notice or decisions.deadline or len(machines) != len(runners):
        return False
    for runner in runners:
        name, report = runner.key, machines.get(runner.key)
        working = report and report.had_job and not (report.ending or is_fenced(draft, view.key, name, report))
        if not working or runner.removal:
            return False
    return True


def _orders(draft: Draft, view: HostView, setup: Setup, setup_id: str) -> dict[str, Any]:
    runners, workspaces = view.runners, view.workspaces
    kill = {runner.key for runner in runners if runner.removal and runner.removal.force}
    kill.update(name for name, report in view.machines.items() if is_fenced(draft, view.key, name, report))
    keep = {runner.key for runner in runners if _must_be_kept(runner, view)} | {each.key for each in workspaces}
    return {
        "serial": draft.serial,
        "setup": setup,
        "setup_id": setup_id,
        "keep": sorted(keep - kill),
        "kill": sorted(kill),
        "suspend": view.decisions.to_suspend
        + [workspace.key for workspace in workspaces if workspace.state == "suspending"],
        "shut_down": [workspace.key for workspace in workspaces if workspace.state == "stopping"],
        "at_risk": view.notice is not None or view.decisions.deadline is not None,
        "deadline": view.decisions.deadline,
        "no_room": view.decisions.no_room,
        "measure": view.decisions.to_measure and not (view.status and view.status.timings),
    }


def _must_be_kept(runner: Runner, view: HostView) -> bool:
    """Returns whether the orders list the runner. A host stops an idle one that they omit, and forgets an ended one.

    GitHub has been seen to deregister a busy runner. If the host forgot it, nothing would say how its job ended.
    """
    report = view.machines.get(runner.key)
    return not runner.deregistered or view.silent or (report is not None and report.had_job)


def _differences(status: HostStatus, orders: dict[str, Any]) -> list[object]:
    """Lists what these orders would change on the host."""
    keep = set(orders["keep"])
    found: list[object] = [
        name for name, each in status.machines.items() if name not in keep and (each.ending or not each.had_job)
    ]
    found += [(key, orders[key]) for key in ("kill", "suspend", "shut_down", "no_room", "measure") if orders[key]]
    if status.setup_id != orders["setup_id"]:
        found.append(orders["setup_id"])
    if orders["at_risk"] and (True, orders["deadline"]) != (status.at_risk, status.deadline):
        found.append(("at risk", orders["deadline"]))
    return found


def settle_orders(draft: Draft, call: SendOrders, outcome: Outcome) -> None:
    """Marks a host whose connection is gone as unreachable until its next report."""
    if isinstance(outcome, Undelivered):
        draft.change(call.subject, unreachable_at=call.session.serial)
