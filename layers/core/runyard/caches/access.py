"""Answers the hosts' cache service. It decides what each job may do, and records what the cache did for it."""

import base64
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from runyard.caches.sweep import MAX_AGE
from runyard.caches.tokens import BadToken, TokenVerifier
from runyard.config import Config, GitHubScope, ScaleSet
from runyard.github.errors import GitHubError
from runyard.journal import Journal
from runyard.protocol.cache import (
    ROOT,
    SELF_TEST_REPOSITORY,
    Authorize,
    Authorized,
    CacheUse,
    Grant,
    Problem,
    Report,
    is_manifest,
    scope_of,
    short_hash,
)
from runyard.protocol.messages import ServiceRequest
from runyard.protocol.storage import Access
from runyard.records import Event, Runner, RunnerJob, SelfTest
from runyard.records.caches import CacheScope, CacheSession, CacheUsage
from runyard.records.selftest import KEY as SELF_TEST
from runyard.store import Store

NAME_LIFETIME = 600
"""A repository's name is looked up again after this many seconds, since the repository may have been transferred."""
MAX_COUNTERS = 50

_EFFECTS: dict[Problem, str] = {
    "address": "it uses GitHub's cache",
    "token": "it uses GitHub's cache, because its token was refused",
    "control_plane": "it used GitHub's cache for a while, because of the control plane",
    "bucket": "it missed, or used GitHub's cache, because of the bucket",
    "disk": "it missed or lost a cache entry, because of the host's disk",
    "damaged": "it missed a cache entry, which is being removed",
    "limit": "a cache entry of its was not kept",
    "service": "it may have missed, or used GitHub's cache and Docker Hub, because of its host's services process",
    "mirror": "it pulled more from Docker Hub than it needed to, because of its host's mirror",
}


@dataclass
class CacheAccess:
    """Lends each job what GitHub's signed token allows it, and nothing that its host or its guest merely claims."""

    config: Config
    store: Store
    journal: Journal
    verifier: TokenVerifier
    repository_name: Callable[[GitHubScope, int], Awaitable[str]]
    lend: Callable[[str, Grant], Awaitable[Access]]
    remove: Callable[[Iterable[str]], Awaitable[None]]
    observe: Callable[[CacheUse], None]
    """This is told of each rise in a job's counts."""
    clock: Callable[[], float]
    _names: dict[tuple[str, int], tuple[float, str]] = field(default_factory=dict)

    async def answer(self, request: ServiceRequest) -> dict[str, Any] | None:
        try:
            question = (Report if request.body.get("type") == "report" else Authorize).model_validate(request.body)
        except ValidationError:
            return None
        runner, session = await self.store.get(Runner, request.name), await self.store.get(CacheSession, request.name)
        if holds := runner is not None and runner.on.host == request.host:
            assert runner
            session = session if session and session.host == request.host else await self._begin(runner)
        if not session or session.host != request.host:
            return None
        if isinstance(question, Report):
            # The last report may come after the runner has gone.
            await self._record(session, question)
            return {}
        scale_set = self.config.sets_by_key.get(session.set_key) or await self._set_of_self_test(session)
        if not (holds and scale_set and scale_set.cache != "github"):
            return Authorized().model_dump()
        grant = session.grant or (await self._grant(session, scale_set, question.token) if question.token else None)
        if not grant or grant.expires_at <= self.clock():
            return Authorized().model_dump()
        return Authorized(grant=grant, access=await self.lend(session.key, grant)).model_dump()

    async def _begin(self, runner: Runner) -> CacheSession | None:
        now, host = self.clock(), runner.on.host
        first = CacheSession(
            key=runner.key, host=host, set_key=runner.set_key, began_at=now, expires_at=now + self.config.history
        )
        return await self.store.update(CacheSession, runner.key, lambda stored: (stored or first).but(host=host))

    async def _set_of_self_test(self, session: CacheSession) -> ScaleSet | None:
        test = await self.store.get(SelfTest, SELF_TEST)
        return test.scale_set(self.config) if test and test.set_key == session.set_key else None

    async def _grant(self, session: CacheSession, scale_set: ScaleSet, token: str) -> Grant | None:
        site = scale_set.place.scope.site
        try:
            if session.set_key in self.config.sets_by_key:
                rights = await self.verifier.verify(site, token)
                name = await self._served_repository(session, scale_set.place, rights.repository_id)
            else:
                rights, name = await self.verifier.rights_of_self_test(site), SELF_TEST_REPOSITORY
        except (BadToken, GitHubError) as error:
            await self._tell(session, {"token": str(error)[:200]})
            return None
        repository = f"{ROOT}{short_hash(site)[:8]}-{rights.repository_id}/"
        scopes = {ref: f"{repository}{short_hash(ref)}/" for ref in rights.reads}
        grant = Grant(
            repository=repository,
            reads=list(scopes.values()),
            writes=scopes[rights.writes] if rights.writes else None,
            token_sha256=hashlib.sha256(token.encode()).hexdigest(),
            secret=base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
            max_bytes=self.config.caches.max_size,
            expires_at=rights.expires_at,
        )
        if rights.writes:
            # Rounding to the day leaves the record unchanged, and so unwritten, for most jobs.
            expires_at = (self.clock() // 86_400 + 7) * 86_400 + MAX_AGE
            scope = CacheScope(key=scopes[rights.writes], repository=name, ref=rights.writes, expires_at=expires_at)
            await self.store.update(CacheScope, scope.key, lambda old: scope.but(revision=old.revision if old else 0))
        # A runner has one job, so the first token stands.
        stored = await self.store.update(
            CacheSession,
            session.key,
            lambda now: now.but(grant=grant, repository=name) if now and not now.grant else None,
        )
        return stored.grant if stored else None

    async def _served_repository(self, session: CacheSession, place: GitHubScope, number: int) -> str:
        looked_up_at, name = self._names.get((place.key, number), (0, ""))
        if self.clock() >= looked_up_at + NAME_LIFETIME:
            name = await self.repository_name(place, number)
            self._names[place.key, number] = self.clock(), name
        owner = place.scope.name
        if place.scope.kind == "enterprises":
            # A repository's name does not show its enterprise, so only GitHub's word about this runner's job counts.
            binding = await self.store.get(RunnerJob, session.key)
            owner = binding.job.repository if binding else "/"
        if not f"{name}/".lower().startswith(f"{owner}/".lower()):
            raise BadToken("the scale set is not known to serve its repository")
        return name

    async def _record(self, session: CacheSession, report: Report) -> None:
        key, rise = session.usage_key, CacheUse()

        def count(stored: CacheUsage | None) -> CacheUsage | None:
            nonlocal rise
            usage = stored or CacheUsage(key=key, expires_at=session.expires_at)
            before = usage.counters.get(report.counter, CacheUse())
            rise = report.use.plus(before, times=-1) if len(usage.counters) < MAX_COUNTERS else CacheUse()
            counters = usage.counters | {report.counter: before.plus(rise)}
            return usage.but(repository=session.repository, counters=counters) if rise != CacheUse() else None

        await self.store.update(CacheUsage, key, count)
        self.observe(rise)
        if session.grant and self.clock() < session.grant.expires_at and report.damaged:
            await self.remove([name for name in report.damaged if _is_manifest_in(name, session.grant.reads)])
        await self._tell(session, report.problems)

    async def _tell(self, session: CacheSession, problems: dict[Problem, str]) -> None:
        """Writes an event for each kind of problem, once for each job."""
        if not (new := [kind for kind in problems if kind not in session.problems]):
            return
        await self.store.update(CacheSession, session.key, lambda now: now and now.but(problems=[*now.problems, *new]))
        events = (
            Event(
                at=self.clock(),
                kind="runner",
                name=session.key,
                action="cache_degraded",
                message=f"{session.key}: {_EFFECTS[kind]}: {''.join(filter(str.isprintable, problems[kind]))}",
                scale_set=self.config.set_names.get(session.set_key),
                set_key=session.set_key,
                attributes={"host": session.host, "problem": kind},
            )
            for kind in new
        )
        await self.journal.write(*events)


def _is_manifest_in(name: str, scopes: list[str]) -> bool:
    return scope_of(name) in scopes and is_manifest(name)
