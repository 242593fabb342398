"""Adds the cache to the host's services."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from runyard_host.services.cache import blobs, protocol_v1, protocol_v2
from runyard_host.services.cache.github import TENANT
from runyard_host.services.cache.job import Job
from runyard_host.services.cache.session import BLOB_PATH, REMEMBERED, Session
from runyard_host.services.recent import Recent
from runyard_host.services.server import CALLER, Context


def add_routes(app: web.Application, context: Context) -> None:
    sessions = Recent[str, Session](REMEMBERED)

    def for_job(answer: Callable[[web.Request, Session], Awaitable[web.StreamResponse]]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            caller = request[CALLER]
            if not caller.spec.cache:
                raise web.HTTPForbidden(text="This machine uses GitHub's cache.")
            session = sessions.get(caller.name) or Session(Job(caller.name, caller.spec.cache, context))
            return await answer(request, sessions.remember(caller.name, session))

        return handle

    v1 = protocol_v1.PATH + "{tenant:" + TENANT + "}/_apis/artifactcache/{call:cache|caches|caches/[0-9]{1,18}}"
    app.router.add_get("/cache/environment", for_job(_environment))
    app.router.add_post(r"/twirp/{service:[A-Za-z][A-Za-z0-9._]*}/{method:[A-Za-z0-9]+}", for_job(protocol_v2.answer))
    app.router.add_route("*", v1, for_job(protocol_v1.answer))
    app.router.add_route("*", BLOB_PATH, for_job(blobs.answer))


async def _environment(request: web.Request, session: Session) -> web.Response:
    """Tells the launcher which variables to change.

    The host forwards only to the addresses that it knows to be GitHub's, so it stands in for no other.
    """
    github, origin, lines = session.job.github, f"http://{request.host}", []
    results_url, cache_url = (request.headers.get(name, "") for name in ("X-Results-Url", "X-Cache-Url"))
    if results_url.rstrip("/") == github.results_url.rstrip("/"):
        lines.append(f"ACTIONS_RESULTS_URL={origin}/\n")
    if tenant := github.tenant_in(cache_url):
        lines.append(f"ACTIONS_CACHE_URL={origin}{protocol_v1.PATH}{tenant}/\n")
    if not lines:
        session.job.problem("address", "GitHub gave the job another address for its cache than Runyard expects")
    return web.Response(text="".join(lines))
