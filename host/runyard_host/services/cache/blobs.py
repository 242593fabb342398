"""Speaks the part of Azure's blob protocol that the cache's clients use. A blob's URL is its only authority."""

import html
import re
import uuid

from aiohttp import web

from runyard.config.units import MIB
from runyard.protocol.cache import short_hash
from runyard_host.services.bucket import BucketError
from runyard_host.services.cache import downloads
from runyard_host.services.cache.session import Session
from runyard_host.services.cache.uploads import MAX_BLOCKS, Upload, as_listed

MAX_PUT_BYTES = 5000 * MIB
"""Azure has the same limit."""
MAX_BLOCK_ID = 1000
"""Azure allows 64 bytes, which are 88 characters in base64 and may be escaped."""

_WHOLE = "whole"
_APPENDING = ("appendblock", "seal")
_LISTED = re.compile(r"<(Latest|Uncommitted|Committed)>([^<]*)</")


async def answer(request: web.Request, session: Session) -> web.StreamResponse:
    job = session.job
    if not (grant := await job.grant()):
        raise web.HTTPServiceUnavailable(text="The host cannot tell yet what this job may do.")
    ticket = job.unseal(grant, request.query.get("sig", ""))
    if request.method == "PUT" and "put" in ticket:
        upload = session.upload(grant, ticket["put"], ticket["id"], is_copy=bool(ticket["github"]))
        return await _put(request, session, upload, ticket["github"])
    if request.method not in ("GET", "HEAD") or "get" not in ticket:
        raise web.HTTPForbidden(text="The URL is not signed for this job and this method.")
    try:
        entry = await session.entry_of(ticket)
    except BucketError as error:
        job.bucket_failed(error)
        raise web.HTTPServiceUnavailable(text="The bucket cannot be read.") from None
    if not entry:
        raise web.HTTPNotFound(text="The entry is gone.")
    return await downloads.send(request, job, grant, entry)


async def _put(request: web.Request, session: Session, upload: Upload, github_url: str | None) -> web.Response:
    job, kind, size = session.job, request.query.get("comp"), request.content_length
    if size is None or size > MAX_PUT_BYTES or kind not in (None, "block", "blocklist", *_APPENDING):
        raise web.HTTPBadRequest(text=f"Send a blob, a block or a block list, with a length of up to {MAX_PUT_BYTES}.")
    # BuildKit crashes if the request id is missing.
    response = web.Response(status=201, headers={"x-ms-request-id": str(uuid.uuid4()), "ETag": f'"{upload.id}"'})
    if kind in _APPENDING or (not kind and request.headers.get("x-ms-blob-type") == "AppendBlob"):
        githubs = await _append(request, session, upload, github_url)
        return response if githubs is None else githubs
    if kind == "blocklist":
        body = await request.read()
        listed = _LISTED.findall(body.decode(errors="replace"))
        if len(listed) > MAX_BLOCKS or any(len(name) > MAX_BLOCK_ID for _, name in listed):
            raise web.HTTPBadRequest(
                text=f"A blob may have {MAX_BLOCKS} blocks, with ids of {MAX_BLOCK_ID} characters."
            )
        # No block is ever committed twice here, so a list that asks for one cannot be followed.
        upload.failed |= any(state == "Committed" for state, _ in listed)
        blocks = [short_hash(html.unescape(name)) for _, name in listed]
        # No client repeats a block. A list that did could describe millions of chunks without sending any.
        upload.failed |= len(set(blocks)) < len(blocks)
        if github_url:
            response = await job.github.upload(request, github_url, body)
    else:
        blocks = [short_hash(request.query.get("blockid", "")) if kind else _WHOLE]
        pieces = upload.receive(blocks[0], request.content, size)
        if github_url:
            response = await job.github.upload(request, github_url, pieces if size else b"")
            job.count("github_sent_bytes", request.content.total_bytes)
        else:
            async for _ in pieces:
                pass
    if response.status != 201:
        for block in blocks:
            upload.blocks.pop(block, None)
    elif kind != "block" and not github_url:
        session.saved.remember(upload.name, await upload.commit(as_listed(blocks)))
    elif kind != "block" and (etag := response.headers.get("ETag")):
        await upload.commit(as_listed(blocks), etag)
    return response


async def _append(
    request: web.Request, session: Session, upload: Upload, github_url: str | None
) -> web.Response | None:
    """Takes a blob that is created empty, appended to and then sealed, as Nix's magic-nix-cache makes it.

    Returns GitHub's answer if the blob goes there, in which case only its first restore makes a copy.
    """
    size = request.content_length or 0
    if github_url:
        session.job.count("github_sent_bytes", size)
        return await session.job.github.upload(request, github_url, request.content.iter_any() if size else b"")
    if not (kind := request.query.get("comp")):
        upload.appended = []
    elif upload.appended is None or len(upload.appended) >= MAX_BLOCKS:
        # An appended block does not say where it belongs, so no other host or process can take the upload over.
        upload.failed = True
    elif kind == "appendblock":
        upload.appended.append(block := str(len(upload.appended)))
        async for _ in upload.receive(block, request.content, size):
            pass
    if kind == "seal":
        session.saved.remember(upload.name, await upload.commit(as_listed(upload.appended or [])))
    return None
