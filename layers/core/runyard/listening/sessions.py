"""Gets a scale set's session, and first the set itself, which is adopted or created."""

from contextlib import suppress

from runyard.config import ScaleSet
from runyard.github import wire
from runyard.github.client import ScaleSetClient
from runyard.github.errors import GitHubError, ScaleSetGone, SessionGone
from runyard.listening.ledger import Ledger


async def resume_or_open(client: ScaleSetClient, scale_set: ScaleSet, ledger: Ledger, owner: str) -> wire.Session:
    """Raises `SessionConflict` if someone else has it."""
    demand, session = ledger.demand, None
    if demand.scale_set_id is not None and demand.session_id:
        with suppress(SessionGone, ScaleSetGone):
            session = await client.refresh_session(demand.scale_set_id, demand.session_id)
    if session is None or demand.wanted_labels != scale_set.labels:
        ledger.change(session_id=session.session_id if session else None)
        await _adopt(client, scale_set, ledger)
    set_id = ledger.demand.scale_set_id
    assert set_id is not None
    if session is None:
        session = await client.open_session(set_id, owner)
        ledger.change(session_id=session.session_id, cursor=0)
    if not (session.message_queue_url and session.message_queue_access_token):
        await client.close_session(set_id, session.session_id)
        raise GitHubError("GitHub gave a session that has no queue")
    return session


async def _adopt(client: ScaleSetClient, scale_set: ScaleSet, ledger: Ledger) -> None:
    """By name each time that a session is opened: GitHub deletes scale sets, and reuses their ids."""
    before = ledger.demand
    group_id = await client.group_id(scale_set.runner_group)
    found = await client.find_scale_set(group_id, scale_set.name)
    remote = found or await client.create_scale_set(group_id, scale_set.name, scale_set.labels)
    labels = [label.name for label in remote.labels]
    ledger.change(labels=labels, wanted_labels=scale_set.labels)
    if not found or remote.id != before.scale_set_id:
        ledger.forget_jobs(scale_set_id=remote.id)
        action = "adopted" if found else "created"
        await ledger.tell(action, f"{scale_set.name} is {action} on {scale_set.place.url}")
    if ledger.demand.labels_differ and (labels, scale_set.labels) != (before.labels, before.wanted_labels):
        await ledger.tell(
            "labels_differ",
            f"{scale_set.name} has the labels {', '.join(labels)} on GitHub, not {', '.join(scale_set.labels)}; "
            "GitHub keeps those that a set was created with, so delete it there to change them",
        )
