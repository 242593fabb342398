"""Answers the Twirp calls of protocol v2, and forwards all others, such as those for artifacts."""

import contextlib
from typing import Any

from aiohttp import web
from yarl import URL

from runyard.protocol.cache import Grant, entry_name
from runyard_host.services.bucket import BucketError
from runyard_host.services.cache import entries, twirp
from runyard_host.services.cache.session import AlreadyExists, Session

SERVICE = "github.actions.results.api.v1.CacheService"


async def answer(request: web.Request, session: Session) -> web.Response:
    call = _Call(request, session, await request.read())
    if request.match_info["service"] == SERVICE and (fields := twirp.REQUESTS.get(call.method)):
        try:
            message = twirp.decode(fields, call.body, request.content_type)
        except ValueError:
            return await call.forward()
        if grant := await session.job.grant_for(request.headers.get("Authorization", "")):
            methods = {"CreateCacheEntry": call.create, "FinalizeCacheEntryUpload": call.finalize}
            return await methods.get(call.method, call.look_up)(grant, **message)
    return await call.forward()


class _Call:
    """One call, with the ways in which it can be answered."""

    def __init__(self, request: web.Request, session: Session, body: bytes) -> None:
        self.body, self.method = body, request.match_info["method"]
        self._request, self._session, self._job = request, session, session.job
        self._origin = f"http://{request.host}"

    async def forward(self) -> web.Response:
        url = f"{self._job.github.results_url}twirp/{self._request.match_info['service']}/{self.method}"
        return await self._job.github.forward(self._request, URL(url), self.body)

    async def look_up(self, grant: Grant, key: str, restore_keys: list[str], version: str) -> web.Response:
        if entry := await self._session.find(grant, [key, *restore_keys], version):
            matched = entry.key
        else:
            response, found = await self._ask_github()
            self._job.count("hits" if found else "misses")
            if not found:
                return response
            matched = found["matched_key"]
            if not (entry := await self._session.find_copy(grant, matched, found["signed_download_url"])):
                return response
        if not entry.original:
            self._job.count("hits")
        url = self._session.download_url(self._origin, grant, entry)
        return self._reply(ok=True, signed_download_url=url, matched_key=matched)

    async def create(self, grant: Grant, key: str, version: str) -> web.Response:
        try:
            upload, github_url = await self._session.reserve(grant, key, version), None
        except AlreadyExists:
            # BuildKit goes on after this error, but fails its build on `ok: false`.
            error = {"code": "already_exists", "msg": "a cache entry with that key and version already exists"}
            return web.json_response(error, status=409)
        if not upload:
            response, created = await self._ask_github()
            github_url = created["signed_upload_url"] if created else ""
            if not (github_url and (upload := self._session.begin_copy(grant, key, github_url))):
                return response
        return self._reply(ok=True, signed_upload_url=self._session.upload_url(self._origin, upload, github_url))

    async def finalize(self, grant: Grant, key: str, version: str) -> web.Response:
        """The entry has existed since its last PUT. This call names no upload, so it can only confirm that."""
        if self._job.mode == "shared" or not (grant.writes and entries.can_store(key)):
            return await self.forward()
        name = entry_name(grant.writes, version, key)
        saved = self._session.saved.pop(name, None)
        if saved is None:
            response, finalized = await self._ask_github()
            if finalized:
                return response
            with contextlib.suppress(BucketError):
                saved = await entries.exists(self._job, name)
        # Node only warns about an entry that was not saved. BuildKit would fail its build, so it is not told.
        if saved or not self._request.headers.get("User-Agent", "").startswith("@actions/"):
            return self._reply(ok=True, entry_id=1)
        return self._reply(ok=False, message="Runyard could not store the entry; `runyard why` has the cause.")

    async def _ask_github(self) -> tuple[web.Response, dict[str, Any] | None]:
        """Returns GitHub's answer, and its fields if it says `ok`."""
        response = await self.forward()
        with contextlib.suppress(ValueError):
            if response.status == 200 and isinstance(response.body, bytes):
                message = twirp.decode(twirp.REPLIES[self.method], response.body, response.content_type)
                return response, message if message["ok"] else None
        return response, None

    def _reply(self, **message: Any) -> web.Response:
        kind = twirp.PROTOBUF if self._request.content_type == twirp.PROTOBUF else "application/json"
        return web.Response(body=twirp.encode(twirp.REPLIES[self.method], message, kind), content_type=kind)
