"""Answers protocol v1, which GitHub Enterprise Server speaks.

A save that goes to GitHub is not copied, since this protocol never says which blob it made. Its first restore is.
"""

import contextlib
import re
from typing import Any

from aiohttp import web
from yarl import URL

from runyard.protocol.cache import Grant, reservations_prefix, scope_of
from runyard_host.services.bucket import BucketError
from runyard_host.services.cache.session import FIRST_UPLOAD_ID, AlreadyExists, Session
from runyard_host.services.cache.twirp import json_object
from runyard_host.services.cache.uploads import Upload, by_offset

PATH = "/cache/v1/"


async def answer(request: web.Request, session: Session) -> web.Response:
    call, response = request.match_info["call"], None
    if grant := await session.job.grant_for(request.headers.get("Authorization", "")):
        number = call.partition("/")[2]
        try:
            if (request.method, call) == ("GET", "cache"):
                response = await _look_up(request, session, grant)
            elif (request.method, call) == ("POST", "caches"):
                response = await _reserve(session, grant, json_object(await request.read()))
            elif number and int(number) >= FIRST_UPLOAD_ID:
                upload = await _reserved(session, grant, number)
                response = await (_receive if request.method == "PATCH" else _commit)(request, upload)
        except ValueError as error:
            raise web.HTTPBadRequest(text=f"The request is malformed: {error}") from None
    return response if response is not None else await _forward(request, session)


async def _forward(request: web.Request, session: Session) -> web.Response:
    github, where = session.job.github, request.match_info
    url = URL(f"{github.v1_url}{where['tenant']}/_apis/artifactcache/{where['call']}").with_query(request.query)
    if request.method != "PATCH":
        return await github.forward(request, url, await request.read())
    response = await github.forward(request, url, request.content.iter_any())
    session.job.count("github_sent_bytes", request.content.total_bytes)
    return response


async def _look_up(request: web.Request, session: Session, grant: Grant) -> web.Response:
    keys, version = request.query.get("keys", "").split(","), request.query.get("version", "")
    if entry := await session.find(grant, keys, version):
        found: dict[str, Any] = {"cacheKey": entry.key, "cacheVersion": version}
        session.job.count("hits")
    else:
        response, found = await _forward(request, session), {}
        with contextlib.suppress(ValueError):
            found = json_object(response.body) if response.status == 200 and isinstance(response.body, bytes) else {}
        key, url = found.get("cacheKey"), found.get("archiveLocation")
        session.job.count("hits" if url else "misses")
        if not (key and url and (entry := await session.find_copy(grant, str(key), str(url)))):
            return response
    return web.json_response(found | {"archiveLocation": session.download_url(f"http://{request.host}", grant, entry)})


async def _reserve(session: Session, grant: Grant, message: dict[str, Any]) -> web.Response | None:
    try:
        if upload := await session.reserve(grant, str(message.get("key") or ""), str(message.get("version"))):
            # Later calls carry only the id, and may reach another host.
            await session.job.bucket.put(_reservation(grant, upload.id), len(upload.name), upload.name.encode)
            return web.json_response({"cacheId": int(upload.id)}, status=201)
    except AlreadyExists:
        error = {"message": "Cache already exists.", "typeKey": "ArtifactCacheItemAlreadyExistsException"}
        return web.json_response(error, status=409)
    except BucketError as failure:
        session.job.bucket_failed(failure)
    return None


def _reservation(grant: Grant, number: str) -> str:
    assert grant.writes
    return reservations_prefix(grant.writes) + number


async def _reserved(session: Session, grant: Grant, number: str) -> Upload:
    if (upload := session.uploads.get(number)) and not upload.is_copy:
        return upload
    try:
        name = (await session.job.bucket.get(_reservation(grant, number)) or b"").decode() if grant.writes else ""
    except BucketError as error:
        session.job.bucket_failed(error)
        raise web.HTTPServiceUnavailable from None
    if scope_of(name) != grant.writes:
        raise web.HTTPNotFound(text="No cache entry is reserved under that id.")
    return session.upload(grant, name, number, is_copy=False)


async def _receive(request: web.Request, upload: Upload) -> web.Response:
    match = re.fullmatch(r"bytes (\d{1,12})-(\d{1,12})/.+", request.headers.get("Content-Range", ""), re.ASCII)
    if not match or not 0 < (size := int(match[2]) + 1 - int(match[1])) <= upload.grant.max_bytes:
        raise ValueError("Content-Range must be `bytes FIRST-LAST/*`, within the cache's quota")
    async for _ in upload.receive(str(int(match[1])), request.content, size):
        pass
    return web.Response(status=204)


async def _commit(request: web.Request, upload: Upload) -> web.Response:
    saved = await upload.commit(by_offset(int(str(json_object(await request.read()).get("size")))))
    # Node only warns about an entry that was not saved. BuildKit would fail its build, so it is not told.
    if saved or not request.headers.get("User-Agent", "").startswith("actions/"):
        return web.Response(status=204)
    return web.json_response({"message": "Runyard could not store the entry."}, status=400)
