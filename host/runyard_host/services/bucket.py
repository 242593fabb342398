"""Reads and writes the services' objects in S3. It streams bodies, for which botocore would need threads."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

import aiohttp
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from yarl import URL

from runyard.config.units import MIB
from runyard.protocol.storage import Access

RETRY_PAUSES = (0.0, 0.1, 0.5, 2.0)
MAX_PAGES = 60
"""A listing reads at most this many pages of 1,000 names."""
LISTINGS_AT_ONCE = 32
READ_COST = 0.1
"""S3 charges under a tenth as much for reading an object as for a write or a listing."""
MAX_RANGES = 8
MIN_RANGE_BYTES = 16 * MIB

_PIECE = MIB // 2
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=3, sock_read=10)


class BucketError(Exception):
    """The bucket could not be reached, or refused a request."""


class Listed(NamedTuple):
    """An object's name, and the time of its writing in a form that sorts."""

    name: str
    modified: str


class RequestBudget:
    """Limits what one machine's requests add to the bill. It is a token bucket, in units of one write or listing."""

    def __init__(self, burst: float, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._left, self._counted_at = burst, time.monotonic()

    def spend(self, cost: float) -> None:
        """Raises `BucketError` if too little is left."""
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        if self._left < cost:
            raise BucketError("the job has used up its budget of requests")
        self._left -= cost


class Bucket:
    """Makes requests with one job's credentials, and retries those that fail for a passing reason."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        access: Callable[[], Awaitable[Access | None]],
        count: Callable[[str], None],
        budget: RequestBudget,
    ) -> None:
        self._http, self._access, self._count, self._budget = http, access, count, budget
        self._listing = asyncio.Semaphore(LISTINGS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def reading(self, name: str) -> AsyncIterator[aiohttp.StreamReader | None]:
        """Yields the object's content, or None if there is no such object."""
        # S3 answers 403 for a missing object when the caller may list only some prefixes.
        async with self._request("GET", name, expected=(403, 404)) as reply:
            yield reply.content if reply.ok else None

    @contextlib.asynccontextmanager
    async def reading_in_ranges(self, name: str) -> AsyncIterator[tuple[int, dict[int, AsyncIterator[bytes]]] | None]:
        """Yields the object's size and its ranges by their offsets, or None if there is no such object.

        Each range has a connection of its own, since S3 limits the speed of each. Read them side by side.
        """
        async with self._request("GET", name, expected=(403, 404)) as reply, contextlib.AsyncExitStack() as stack:
            if not reply.ok:
                yield None
                return
            size = reply.content_length or 0
            length = max(MIN_RANGE_BYTES, math.ceil(size / MAX_RANGES))
            ranges: dict[int, AsyncIterator[bytes]] = {0: _first_bytes(reply, length)}
            for at in range(length, size, length):
                ranges[at] = await stack.enter_async_context(contextlib.aclosing(self._range(name, at, length)))
            yield size, ranges

    async def _range(self, name: str, at: int, length: int) -> AsyncGenerator[bytes, None]:
        async with self._request("GET", name, headers={"Range": f"bytes={at}-{at + length - 1}"}) as reply:
            async for piece in _first_bytes(reply, length):
                yield piece

    async def get(self, name: str) -> bytes | None:
        async with self.reading(name) as content:
            return await content.read() if content else None

    async def put(self, name: str, size: int, body: Callable[[], Any], *, replace: bool = True) -> None:
        """Writes an object. `body` gives the content anew for each attempt."""
        headers = {"Content-Length": str(size)} | ({} if replace else {"If-None-Match": "*"})
        async with self._request("PUT", name, headers=headers, body=body, expected=() if replace else (412,)):
            pass

    async def starting_with(
        self, prefix: str, *, first_only: bool = False, narrow: Callable[[list[Listed]], list[Listed]] = list
    ) -> list[Listed]:
        """Lists objects in the order of their names. After each page, `narrow` may drop those that are of no use."""
        query, found = {"list-type": "2", "prefix": prefix} | ({"max-keys": "1"} if first_only else {}), []
        async with self._listing:
            for _ in range(MAX_PAGES):
                async with self._request("GET", "", query=query) as reply:
                    page = ElementTree.fromstring(await reply.read())
                for each in page.iterfind("{*}Contents"):
                    found.append(Listed(each.findtext("{*}Key", ""), each.findtext("{*}LastModified", "")))
                found = narrow(found)
                if first_only or not (token := page.findtext("{*}NextContinuationToken")):
                    return found
                query["continuation-token"] = token
        raise BucketError(f"over {MAX_PAGES},000 names begin alike")

    @contextlib.asynccontextmanager
    async def _request(
        self,
        method: str,
        name: str,
        *,
        query: Mapping[str, str] = {},
        headers: Mapping[str, str] = {},
        body: Callable[[], Any] = lambda: None,
        expected: tuple[int, ...] = (),
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        is_read = method == "GET" and bool(name)
        for pause in RETRY_PAUSES:
            await asyncio.sleep(pause)
            self._budget.spend(READ_COST if is_read else 1)
            if not (access := await self._access()):
                raise BucketError("the control plane lends no access to it")
            url = f"{access.endpoint}/{access.bucket}/{name}?{urlencode(query, quote_via=quote)}".rstrip("?")
            request = AWSRequest(method, url, {**headers, "X-Amz-Content-SHA256": "UNSIGNED-PAYLOAD"})
            credentials = Credentials(access.access_key, access.secret_key, access.session_token or None)
            SigV4Auth(credentials, "s3", access.region).add_auth(request)
            self._count("bucket_reads" if is_read else "bucket_writes")
            try:
                reply = await self._http.request(
                    method,
                    URL(url, encoded=True),
                    headers=dict(request.headers.items()),
                    data=body(),
                    allow_redirects=False,
                    timeout=_TIMEOUT,
                )
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = f"it could not be reached: {type(error).__name__}"
                continue
            async with reply:
                if reply.status < 300 or reply.status in expected:
                    try:
                        yield reply
                    except (aiohttp.ClientError, TimeoutError, ElementTree.ParseError) as error:
                        raise BucketError(f"its answer broke off: {type(error).__name__}") from error
                    return
            problem = f"it answered {reply.status}"
            # S3 answers 409 when conditional writes race, and asks for another attempt.
            if reply.status < 500 and reply.status != 409:
                break
        raise BucketError(problem)


async def _first_bytes(reply: aiohttp.ClientResponse, length: int) -> AsyncIterator[bytes]:
    """Yields the body up to this length, and then hangs up on any more of it."""
    while length and (piece := await reply.content.read(min(length, _PIECE))):
        length -= len(piece)
        yield piece
    reply.release()
