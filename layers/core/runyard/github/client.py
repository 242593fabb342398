"""Makes the calls of GitHub's scale-set service, for one repository, organisation or enterprise."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import httpx

from runyard.config import GitHubScope
from runyard.config.sections.scale_set import DEFAULT_GROUP
from runyard.github import wire
from runyard.github.auth import Authenticator, ReadSecret
from runyard.github.errors import GitHubError, RunnerExists, RunnerGone, ScaleSetGone, SessionGone, Unanswered
from runyard.github.runs import RunsClient
from runyard.github.transport import Transport
from runyard.store import Store

MAX_POLL = 55.0
"""GitHub holds a poll for about 50 s, but has held one for 88, and a session lapses after about 70."""

_SETS = "_apis/runtime/runnerscalesets"
_RUNNERS = "_apis/distributedtask/pools/0/agents"
_API_VERSION = {"api-version": "6.0-preview"}
_DEFAULT_GROUP_ID = 1
_NO_SELF_UPDATE = {"RunnerSetting": {"disableUpdate": True}}


T = TypeVar("T")


async def _unless_absent(look_up: Awaitable[T]) -> T | None:
    """Returns None for what does not exist. GitHub's back ends name their errors differently, so any 404 counts."""
    try:
        return await look_up
    except GitHubError as error:
        if error.status == 404 or isinstance(error, ScaleSetGone | RunnerGone):
            return None
        raise


class ScaleSetClient:
    """Manages the scale sets, sessions and runners of one repository, organisation or enterprise."""

    def __init__(self, transport: Transport, authenticator: Authenticator) -> None:
        self._transport = transport
        self._authenticator = authenticator

    def runs(self, repository: str) -> RunsClient:
        return RunsClient(self._transport, self._authenticator.scope.api, repository, self._authenticator.rest_token)

    async def repository_name(self, number: int) -> str:
        """Returns the owner and the name of the repository that has that id."""
        url, token = f"{self._authenticator.scope.api}/repositories/{number}", await self._authenticator.rest_token()
        reply = await self._transport.send("name a repository", "GET", url, f"Bearer {token}")
        found = wire.decode(reply)
        return str(found.get("full_name", "")) if isinstance(found, dict) else ""

    async def _call(
        self, purpose: str, method: str, path: str, *, body: Any = None, bearer: str = "", **query: str | int
    ) -> bytes:
        """Makes a call with `bearer`, or else with the admin token, which is renewed once if GitHub refuses it."""
        refused = None
        while True:
            admin = await self._authenticator.admin(refused)
            url = httpx.URL(f"{admin.service_url.rstrip('/')}/{path}", params=query | _API_VERSION)
            try:
                return await self._transport.send(purpose, method, url, f"Bearer {bearer or admin.token}", body=body)
            except GitHubError as error:
                if error.status != 401 or bearer or refused:
                    raise
                refused = admin

    async def group_id(self, name: str) -> int:
        if name.lower() == DEFAULT_GROUP.lower():
            return _DEFAULT_GROUP_ID
        reply = await self._call("find the runner group", "GET", "_apis/runtime/runnergroups/", groupName=name)
        if not (groups := wire.Listing[wire.Identified].read(reply).value):
            raise GitHubError(f"GitHub has no runner group {name!r}; create it there, or change runner_group", 404)
        return groups[0].id

    async def find_scale_set(self, group_id: int, name: str, last_id: int | None = None) -> wire.RemoteScaleSet | None:
        """Finds a scale set by name.

        A list may wrongly come back empty, so a set that it lacks is also looked up by the id that it last had.
        """
        reply = await self._call("find the scale set", "GET", _SETS, runnerGroupId=group_id, name=name)
        found = wire.Listing[wire.RemoteScaleSet].read(reply).value
        if len(found) > 1:
            raise GitHubError(f"GitHub has {len(found)} scale sets named {name!r} in one group; delete all but one")
        if not found and last_id is not None and (known := await _unless_absent(self.get_scale_set(last_id))):
            # GitHub reuses ids.
            return known if (known.name.lower(), known.runner_group_id) == (name.lower(), group_id) else None
        return found[0] if found else None

    async def get_scale_set(self, set_id: int) -> wire.RemoteScaleSet:
        return wire.RemoteScaleSet.read(await self._call("read the scale set", "GET", f"{_SETS}/{set_id}"))

    async def create_scale_set(self, group_id: int, name: str, labels: Sequence[str]) -> wire.RemoteScaleSet:
        body = {
            "name": name,
            "runnerGroupId": group_id,
            "labels": [{"type": "System", "name": label} for label in labels or [name]],
        } | _NO_SELF_UPDATE
        return wire.RemoteScaleSet.read(await self._call("create the scale set", "POST", _SETS, body=body))

    async def update_scale_set(self, set_id: int, changes: dict[str, Any]) -> wire.RemoteScaleSet:
        reply = await self._call("update the scale set", "PATCH", f"{_SETS}/{set_id}", body=changes)
        return wire.RemoteScaleSet.read(reply)

    async def disable_self_update(self, set_id: int) -> None:
        """Stops the set's runners from updating themselves.

        A runner that updates itself exits first, and its machine is destroyed along with the update.
        """
        await self.update_scale_set(set_id, _NO_SELF_UPDATE)

    async def delete_scale_set(self, set_id: int) -> None:
        with suppress(ScaleSetGone):
            await self._call("delete the scale set", "DELETE", f"{_SETS}/{set_id}")

    async def open_session(self, set_id: int, owner: str) -> wire.MessageSession:
        reply = await self._call("open a session", "POST", f"{_SETS}/{set_id}/sessions", body={"ownerName": owner})
        return wire.MessageSession.read(reply)

    async def refresh_session(self, set_id: int, session_id: str) -> wire.MessageSession:
        """Confirms that the session is still ours, which a poll does not, and gives a new queue token."""
        return wire.MessageSession.read(await self._session_call("refresh the session", "PATCH", set_id, session_id))

    async def close_session(self, set_id: int, session_id: str) -> None:
        with suppress(SessionGone, ScaleSetGone):
            await self._session_call("close the session", "DELETE", set_id, session_id)

    async def _session_call(self, purpose: str, method: str, set_id: int, session_id: str) -> bytes:
        try:
            return await self._call(purpose, method, f"{_SETS}/{set_id}/sessions/{session_id}")
        except GitHubError as error:
            if error.status == 404 and type(error) is GitHubError:
                raise SessionGone(str(error), 404) from None
            raise

    async def poll(self, session: wire.MessageSession, cursor: int, capacity: int) -> wire.QueueMessage | None:
        """Returns the next envelope after `cursor`, or None if none came. `capacity` counts running jobs too.

        It is tried once, since a poll that was still being retried would pass for one that GitHub holds.
        """
        url = httpx.URL(session.message_queue_url).copy_merge_params({"lastMessageId": cursor} if cursor else {})
        headers = {"Accept": "application/json; api-version=6.0-preview", "X-ScaleSetMaxCapacity": str(capacity)}
        bearer = f"Bearer {session.message_queue_access_token}"
        try:
            async with asyncio.timeout(MAX_POLL):
                reply = await replace(self._transport, patience=0).send(
                    "answer a poll", "GET", url, bearer, headers=headers, read_timeout=None
                )
        except TimeoutError:
            raise Unanswered(f"GitHub did not answer a poll within {MAX_POLL:g} s") from None
        return wire.QueueMessage.read(reply) if reply.decode("utf-8-sig", "replace").strip() else None

    async def acknowledge(self, session: wire.MessageSession, message_id: int) -> bool:
        """Deletes a message from the queue, and returns whether GitHub still had it."""
        url = httpx.URL(session.message_queue_url)
        url = url.copy_with(path=f"{url.path.rstrip('/')}/{message_id}")
        try:
            await self._transport.send(
                "delete a message", "DELETE", url, f"Bearer {session.message_queue_access_token}"
            )
        except GitHubError as error:
            if error.status != 404:
                raise
            return False
        return True

    async def offers(self, set_id: int) -> list[wire.JobMessage]:
        reply = await self._call("list the jobs on offer", "GET", f"{_SETS}/{set_id}/acquirablejobs")
        return wire.Listing[wire.JobMessage].read(reply).value if reply else []

    async def acquire(self, set_id: int, session: wire.MessageSession, request_ids: list[int]) -> list[int]:
        """Asks GitHub to assign offered jobs to the scale set, and returns the ids of those that it did."""
        path, bearer = f"{_SETS}/{set_id}/acquirejobs", session.message_queue_access_token
        return (
            wire.Listing[int].read(await self._call("assign jobs", "POST", path, body=request_ids, bearer=bearer)).value
        )

    async def register(self, set_id: int, name: str) -> wire.JitRunner:
        """Registers a runner, and returns the JIT config with which it connects."""
        path, body = f"{_SETS}/{set_id}/generatejitconfig", {"name": name, "workFolder": "_work"}
        try:
            reply = await self._call("register a runner", "POST", path, body=body)
        except RunnerExists:
            # An attempt whose reply was lost has taken the name, and its config cannot be fetched again.
            earlier = await self.find_runner(name)
            if earlier and earlier.runner_scale_set_id == set_id:
                await self.deregister(earlier.id)
            reply = await self._call("register a runner", "POST", path, body=body)
        return wire.JitRunner.read(reply)

    async def get_runner(self, runner_id: int) -> wire.RemoteRunner:
        return wire.RemoteRunner.read(await self._call("read a runner", "GET", f"{_RUNNERS}/{runner_id}"))

    async def find_runner(self, name: str) -> wire.RemoteRunner | None:
        reply = await self._call("find a runner", "GET", _RUNNERS, agentName=name)
        return next((each for each in wire.Listing[wire.RemoteRunner].read(reply).value if each.name == name), None)

    async def is_registered(self, name: str, runner_id: int | None) -> bool:
        """Asks about one runner, by its id if that is known."""
        if runner_id is None:
            return await self.find_runner(name) is not None
        return await _unless_absent(self.get_runner(runner_id)) is not None

    async def list_runners(self) -> list[wire.RemoteRunner]:
        return wire.Listing[wire.RemoteRunner].read(await self._call("list the runners", "GET", _RUNNERS)).value

    async def deregister(self, runner_id: int) -> None:
        """Raises `JobStillRunning` for a runner that has a job, which makes this the race-free test of idleness."""
        with suppress(RunnerGone):
            await self._call("remove a runner", "DELETE", f"{_RUNNERS}/{runner_id}")


class GitHubClients:
    """Keeps one client for each repository, organisation or enterprise, so that tokens and connections are reused."""

    def __init__(self, transport: Transport, store: Store, read_secret: ReadSecret) -> None:
        self._transport = transport
        self._store = store
        self._read_secret = read_secret
        self._clients: dict[str, ScaleSetClient] = {}

    def at(self, place: GitHubScope) -> ScaleSetClient:
        key = f"{place.key} {place.credentials}"
        if key not in self._clients:
            authenticator = Authenticator(place, self._transport, self._store, self._read_secret)
            self._clients[key] = ScaleSetClient(self._transport, authenticator)
        return self._clients[key]
