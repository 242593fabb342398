"""Decides what a guest may pull through the mirror, and where each piece comes from."""

import asyncio
import base64
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial

from runyard.config.reachability import Server
from runyard.config.sections.docker_hub import HUB_URL
from runyard.config.sections.network import NetworkRule
from runyard.config.units import GIB, MIB
from runyard.protocol.docker_hub import SERVICE, FoundManifest, MirrorQuestion, MirrorSettings, WantedManifest
from runyard.protocol.storage import Access
from runyard_host.services.bucket import Bucket, RequestBudget
from runyard_host.services.docker_hub import Degraded, NotServed
from runyard_host.services.docker_hub.content import CHUNK_BYTES, Content, ContentStore
from runyard_host.services.docker_hub.sharing import SharedCopy
from runyard_host.services.docker_hub.upstream import NoAnswer, Upstream, Wanted
from runyard_host.services.link import AgentLink, Caller
from runyard_host.services.recent import Recent
from runyard_host.services.server import Context
from runyard_host.services.usage import Usage

MAX_BYTES = {"manifests": 4 * MIB, "blobs": 5 * GIB}
"""A blob is limited by what S3 takes in one request."""
MAX_FETCHED_BYTES = 20 * GIB
"""Once this much has been fetched from Docker Hub for one machine, it gets only what the host or the bucket has."""
REQUEST_BURST, REQUESTS_PER_SECOND = 20_000, 2
"""Past this budget of requests to S3, a machine gets only what the host or Docker Hub has."""
FETCH_DEADLINE = 900
CONFIRMED_FOR = 60
"""Docker Hub's word that some content is public is good for this many seconds."""
SETTINGS_LIFETIME, SETTINGS_RETRY = 300, 30
"""The credentials in the settings last for three times as long as the settings are used."""
SETTINGS_PATIENCE = 5
MAX_REMEMBERED = 10_000

_HUB_TOKENS = Server("auth.docker.io", 443)


def allows(rules: Sequence[NetworkRule], url: str) -> bool:
    """Whether a machine with these rules could pull from the registry by itself."""
    servers = [Server.of(url), *([_HUB_TOKENS] if url == HUB_URL else [])]
    return all(server.certainly_reachable_under(rules) for server in servers)


class _Puller(Usage):
    """One machine's use of the mirror."""

    def __init__(self, machine: str, agent: AgentLink) -> None:
        super().__init__(machine, agent)
        self.budget = RequestBudget(REQUEST_BURST, REQUESTS_PER_SECOND)
        self.fetched_bytes = 0


class Mirror:
    """Serves public content by digest, and asks Docker Hub about every tag."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._store = ContentStore(context.files)
        self._pullers = Recent[str, _Puller](MAX_REMEMBERED)
        self._settings, self._settings_until, self._asking = MirrorSettings(), 0.0, asyncio.Lock()
        self._answered = False
        self._upstream: Upstream | None = None
        self._confirmed_until = Recent[Wanted, float](MAX_REMEMBERED)
        self._publishing: set[asyncio.Task[None]] = set()

    def usage_of(self, caller: Caller) -> _Puller:
        puller = self._pullers.get(caller.name) or _Puller(caller.name, self._context.agent)
        self._pullers.remember(caller.name, puller)
        return puller

    async def resolve(self, caller: Caller, wanted: Wanted) -> FoundManifest:
        """Returns what a tag stands for. No answer is kept or shared, since it might be older than the request."""
        upstream = await self.admit(caller)
        try:
            return await upstream.resolve(wanted)
        except NoAnswer:
            if found := await self._with_login(caller, wanted):
                return found
            raise

    @contextlib.asynccontextmanager
    async def opened(self, caller: Caller, wanted: Wanted, *, resolved: bool = False) -> AsyncIterator[Content]:
        """Yields the content of a digest. With `resolved`, Docker Hub has just named it as a public tag's."""
        upstream = await self.admit(caller)
        if not resolved and time.monotonic() >= self._confirmed_until.get(wanted, 0):
            # A digest cannot be stale, so what is already here is served while Docker Hub gives no answer.
            with contextlib.suppress(NoAnswer):
                await upstream.confirm(wanted)
                self._confirmed_until.remember(wanted, time.monotonic() + CONFIRMED_FOR)
        async with self._store.opened(wanted.reference, lambda: self._fetch(caller, upstream, wanted)) as content:
            if content.size > MAX_BYTES[wanted.kind]:
                raise NotServed(f"{wanted.reference} is too large for a manifest")
            yield content

    async def admit(self, caller: Caller) -> Upstream:
        """Returns the registry, or raises `NotServed` if this machine may not use the mirror."""
        async with self._asking:
            if time.monotonic() >= self._settings_until:
                await self._renew_settings(caller)
        if not self._answered:
            raise Degraded("the control plane has not answered")
        if not self._upstream:
            raise NotServed("the mirror is turned off")
        if not allows(caller.spec.rules, self._upstream.url):
            raise NotServed("this machine's network policy does not allow Docker Hub")
        return self._upstream

    async def _renew_settings(self, caller: Caller) -> None:
        answer = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SETTINGS_PATIENCE):
                answer = await self._context.agent.ask(caller.name, SERVICE, {})
        self._settings_until = time.monotonic() + (SETTINGS_LIFETIME if answer else SETTINGS_RETRY)
        if answer:
            self._settings, self._answered = MirrorSettings.model_validate(answer), True
            self._upstream = Upstream(self._context.http, self._settings.url) if self._settings.url else None

    async def _access(self) -> Access | None:
        access = self._settings.access
        return access if access and time.time() < access.expires_at else None

    async def _fetch(self, caller: Caller, upstream: Upstream, wanted: Wanted) -> Content:
        digest, limit = wanted.reference, MAX_BYTES[wanted.kind]
        usage = self.usage_of(caller)
        bucket = Bucket(self._context.http, self._access, usage.count, usage.budget)
        shared, content = SharedCopy(bucket, digest, usage), None
        try:
            async with asyncio.timeout(FETCH_DEADLINE):
                if found := await shared.read_or_claim(partial(self._store.save, digest, limit)):
                    return found
                content = await self._download(caller, upstream, wanted)
                return content
        finally:
            # The job does not wait for the upload, which therefore reads through a descriptor of its own.
            task = asyncio.create_task(_publish(shared, content.duplicate() if content else None))
            self._publishing.add(task)
            task.add_done_callback(self._publishing.discard)

    async def _download(self, caller: Caller, upstream: Upstream, wanted: Wanted) -> Content:
        digest, limit = wanted.reference, MAX_BYTES[wanted.kind]
        # Docker Hub counts only manifests against a limit, so blobs need no login.
        if wanted.kind == "manifests" and (found := await self._with_login(caller, wanted)):
            return await self._store.save(digest, limit, 0, {0: _one_chunk(base64.b64decode(found.content))})
        if (usage := self.usage_of(caller)).fetched_bytes >= MAX_FETCHED_BYTES:
            raise Degraded(f"the mirror has already fetched {MAX_FETCHED_BYTES // GIB}GiB for this machine")

        async def counted() -> AsyncIterator[bytes]:
            async for chunk in reply.content.iter_chunked(CHUNK_BYTES):
                usage.fetched_bytes += len(chunk)
                usage.count("docker_hub_bytes", len(chunk))
                yield chunk

        async with upstream.reading(wanted) as reply:
            return await self._store.save(digest, limit, reply.content_length or 0, {0: counted()})

    async def _with_login(self, caller: Caller, wanted: Wanted) -> FoundManifest | None:
        if not self._settings.has_login:
            return None
        question = MirrorQuestion(manifest=WantedManifest(repository=wanted.repository, reference=wanted.reference))
        answer = await self._context.agent.ask(caller.name, SERVICE, question.model_dump(mode="json"))
        return FoundManifest.model_validate(answer) if answer else None


async def _publish(shared: SharedCopy, content: Content | None) -> None:
    with content.file if content else contextlib.nullcontext():
        async with asyncio.timeout(FETCH_DEADLINE):
            await shared.publish(content)


async def _one_chunk(content: bytes) -> AsyncIterator[bytes]:
    yield content
