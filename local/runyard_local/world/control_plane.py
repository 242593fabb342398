"""One deployment: what Lambda, SQS and EventBridge do around the functions' own logic."""

import asyncio
import contextvars
import itertools
import json
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar

import httpx

from runyard.config import Config
from runyard.deployment import Deployment
from runyard.github.client import GitHub as GitHubClients
from runyard.github.transport import Transport
from runyard.hosting import Refused
from runyard.hosting.admission import Admission
from runyard.hosting.identity import IdentityCheck
from runyard.hosting.inbox import Inbox
from runyard.hosting.notices import take_announcement
from runyard.hosting.proof import admit
from runyard.hosting.volumes import Volumes
from runyard.journal import Journal
from runyard.listening import Services, listen
from runyard.protocol.joining import PROOF_HEADER, JoinRequest
from runyard.protocol.messages import FROM_HOST
from runyard.reconciling import Caller, Recollection, Reconciler
from runyard.records import Event
from runyard.store import Conflict
from runyard.webhooks import queued_for
from runyard_local.autoscaling import AutoScaling
from runyard_local.github import GitHub
from runyard_local.memory_store import MemoryStore
from runyard_local.world.network import INVOCATION, Invocation, Network, Throttled
from runyard_local.world.services import GitHubTransport, Pulse, RemoteFleet, RemoteStore
from runyard_local.world.sockets import SocketGateway
from runyard_local.world.storage import PlayedBucket

T = TypeVar("T")

TIMEOUTS = {"listen": 900, "reconcile": 30, "hosts": 10, "join": 10, "fleet_events": 10}
VISIBILITY_TIMEOUT = 45
_HOST_ROLE = "arn:aws:iam::000000000000:role/hosts"
_IDENTITY = (
    '<GetCallerIdentityResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><GetCallerIdentityResult>'
    "<Arn>arn:aws:sts::000000000000:assumed-role/hosts/{}</Arn></GetCallerIdentityResult></GetCallerIdentityResponse>"
)

logger = logging.getLogger(__name__)


class ControlPlane:
    def __init__(
        self,
        config: Config,
        deployment: Deployment,
        *,
        clock: Callable[[], float],
        network: Network,
        github: GitHub,
        aws: AutoScaling,
        pulse: Pulse,
        bucket: PlayedBucket,
    ) -> None:
        self.config = config
        self.deployment = deployment
        self.clock = clock
        self.network = network
        self.table = MemoryStore()
        self.sockets = SocketGateway(network, self._connect, self._message)
        self.bucket = bucket
        self.announcements: list[tuple[str, str]] = []
        self.events: list[Event] = []
        self.crashes: list[BaseException] = []
        """What functions raised, other than the faults that were put in their way."""
        self.running: list[Invocation] = []
        self.seconds = dict.fromkeys(TIMEOUTS, 0.0)
        self.up = True
        self.recollection = Recollection()
        self.reaches_github = True
        self.credentials: str | None = json.dumps({"token": github.pat})
        self._store = RemoteStore(network, self.table)
        self._fleet = RemoteFleet(network, aws, deployment.stack_id)
        self._http = httpx.AsyncClient(
            transport=GitHubTransport(network, github, pulse, lambda: self.reaches_github), trust_env=False
        )
        self._clients: dict[str, GitHubClients] = {}
        self._wakes = asyncio.Event()
        self._numbers = itertools.count(1)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._spawn(self._serve_queue())
        self._spawn(self._schedule())

    def _spawn(self, work: Any) -> asyncio.Task[Any]:
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def invoke(self, function: str, handler: Callable[[], Awaitable[T]]) -> asyncio.Task[T | None]:
        """The task gives None if the function failed."""
        invocation = Invocation(function)

        async def run() -> T | None:
            if not self.up:
                return None
            INVOCATION.set(invocation)
            began, timeout = self.clock(), asyncio.get_running_loop().call_later(TIMEOUTS[function], invocation.kill)
            invocation.task = asyncio.current_task()
            self.running.append(invocation)
            try:
                return await handler()
            except asyncio.CancelledError:
                self._clients.pop(function, None)
            except (TimeoutError, Throttled, Conflict, Refused):
                logger.debug("%s failed", function, exc_info=True)
            except Exception as error:
                self.crashes.append(error)
            finally:
                invocation.dead = True
                timeout.cancel()
                self.running.remove(invocation)
                self.seconds[function] += self.clock() - began
            return None

        return self._spawn(run())

    def kill(self, function: str | None = None) -> None:
        for invocation in self.running:
            if function in (None, invocation.function):
                invocation.kill()

    def _github(self, function: str, patience: float) -> GitHubClients:
        async def read_secret(reference: str) -> str | None:
            return self.credentials

        if function not in self._clients:
            self._clients[function] = GitHubClients(
                Transport(self._http, self.clock, patience), self._store, read_secret
            )
        return self._clients[function]

    async def _announce(self, title: str, message: str, attributes: object) -> None:
        self.announcements.append((title, message))

    def _journal(self) -> Journal:
        return Journal(self._store, self.config.history, self.events.extend)

    async def wake_reconcile(self, *, routine: bool = False) -> None:
        async def send() -> None:
            self.network.post("queue", self._wakes.set)

        await self.network.call("queue.send", send)

    async def _serve_queue(self) -> None:
        async def reconcile() -> object:
            parts = (
                self._store,
                self._github("reconcile", 1),
                self._fleet,
                self.sockets,
                self.bucket,
                self._announce,
                self.clock,
            )
            caller = Caller(self.config, self.deployment, *parts)
            return await Reconciler(caller, self._journal(), self.recollection).run()

        while await self._wakes.wait():
            self._wakes.clear()
            await asyncio.wait([made := self.invoke("reconcile", reconcile)])
            if made.cancelled() or made.result() is None:
                await asyncio.sleep(VISIBILITY_TIMEOUT)
                self._wakes.set()

    async def _schedule(self) -> None:
        """A rule fires anywhere within its minute, mostly at the same second."""
        second = self.network.random.uniform(0, 5)
        for minute in itertools.count():
            if self.network.loss_rate and self.network.random.random() < self.network.loss_rate:
                second = self.network.random.uniform(0, 60)
            start = asyncio.get_running_loop().time() // 60 * 60
            await asyncio.sleep(start + second + (60 if minute else 0) - asyncio.get_running_loop().time())
            self.listen()
            self._wakes.set()

    def listen(self, queued: Collection[str] = ()) -> None:
        parts = (self._store, self._github("listen", 15), self._journal(), self.wake_reconcile, self.clock)
        services, name = Services(self.config, self.deployment, *parts), f"invocation-{next(self._numbers)}"
        self.invoke(
            "listen",
            lambda: listen(services, invocation=name, timeout_at=self.clock() + TIMEOUTS["listen"], queued=queued),
        )

    def webhook(self, body: bytes) -> None:
        if queued := queued_for(self.config.model_dump(mode="json", include={"scale_sets"}), json.loads(body)):
            self.listen(queued)

    def announce(self, event: dict[str, Any]) -> None:
        async def handle() -> None:
            if await take_announcement(self._store, event["detail-type"], event["detail"], self.clock()):
                await self.wake_reconcile()

        self.invoke("fleet_events", handle)

    async def join(self, body: bytes) -> httpx.Response:
        sts = httpx.MockTransport(
            lambda request: httpx.Response(200, text=_IDENTITY.format(request.headers["x-amz-security-token"]))
        )
        identity = IdentityCheck(httpx.AsyncClient(transport=sts, trust_env=False), "http://sts.invalid", _HOST_ROLE)
        parts = (self._store, self._journal(), identity, self._fleet.provider_of, self.clock)

        async def handle() -> httpx.Response:
            try:
                await Admission(self.config, self.deployment.build, *parts).join(JoinRequest.model_validate_json(body))
            except Refused as refusal:
                return httpx.Response(refusal.status, text=str(refusal))
            return httpx.Response(201)

        return await asyncio.shield(self.invoke("join", handle)) or httpx.Response(500)

    async def _connect(self, connection: str, headers: dict[str, str]) -> bool:
        async def handle() -> bool:
            await admit(self._store, self.config.name, headers[PROOF_HEADER], connection, self.clock())
            return True

        return bool(await asyncio.shield(self.invoke("hosts", handle)))

    def _message(self, connection: str, text: str) -> None:
        volumes = Volumes(self._store, self.bucket.grant, self.wake_reconcile, self.clock)
        inbox = Inbox(self._store, self.sockets, str, volumes, self.wake_reconcile, self.clock)
        self.invoke("hosts", lambda: inbox.receive(FROM_HOST.validate_json(text), connection))
