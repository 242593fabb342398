"""Lists and removes the Actions cache's entries, and reports what the cache has done."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from pydantic import Field

from runyard.operator_api import Declined, Unknown
from runyard.operator_api.requests import Period, Request
from runyard.operator_api.views import ChangeResult, Page
from runyard.protocol.cache import CacheUse, repository_of, scope_of, unescape_key
from runyard.records import CacheScope, CacheSession, CacheSize, CacheUsage
from runyard.records.base import FrozenModel
from runyard.records.history import time_key
from runyard.store import Store

if TYPE_CHECKING:  # The command imports this module, and has no need of boto3.
    from runyard.caches.storage import CacheStorage, StoredEntry

MAX_LISTED = 2000
MAX_READ = 5000
PATIENCE = 22
"""A call begins no request to S3 after this many seconds, so that its last can end within the gateway's 29."""
KEPT_FOR_REMOVAL = 7
"""A call that removes entries must finish listing them while this many of its seconds are left."""


class EntryQuery(Request):
    """Chooses a repository's entries by the beginning of their keys, and by their ref."""

    repository: Annotated[str, Field(min_length=3, max_length=150)]
    key: Annotated[str, Field(max_length=512)] = ""
    ref: Annotated[str, Field(max_length=300)] = ""


class EntryView(FrozenModel):
    """One entry in the bucket."""

    key: str
    ref: str
    kind: Literal["entry", "copy"]
    """A copy is of an entry that GitHub has."""
    size: int
    saved_at: datetime
    used_at: datetime


class EntryList(FrozenModel):
    """The most recently used of the entries that were asked for, with the number and the size of them all."""

    entries: list[EntryView]
    count: int
    size: int


class CacheSummary(FrozenModel):
    """What the cache did for some jobs."""

    use: CacheUse = CacheUse()
    byte_hours: float = 0
    """This adds up the bytes in the bucket at each hourly sweep."""


class _Match(NamedTuple):
    entry: "StoredEntry"
    key: str
    ref: str
    is_copy: bool

    def view(self) -> EntryView:
        return EntryView(
            key=self.key,
            ref=self.ref,
            kind="copy" if self.is_copy else "entry",
            size=self.entry.size,
            saved_at=self.entry.saved_at,
            used_at=self.entry.used_at,
        )


async def _matching(store: Store, storage: "CacheStorage", query: EntryQuery) -> list[_Match]:
    scopes = await store.scan(CacheScope)
    refs = {scope.key: scope.ref for scope in scopes}
    prefixes = {repository_of(each.key) for each in scopes if each.repository.lower() == query.repository.lower()}
    if not prefixes:
        raise Unknown(f"no job of {query.repository} has used the cache here; name a repository as OWNER/NAME")
    found = []
    for prefix in prefixes:
        try:
            stored = await storage.entries(prefix)
        except TimeoutError as error:
            remedy = "use `aws s3` on that prefix, or lower `caches.max_unused` so that the hourly sweep removes more"
            raise Declined(f"{error}; {remedy}") from None
        for entry in stored:
            if name := entry.manifest:
                scope, key = scope_of(name), unescape_key(name.rpartition("/")[2])
                ref = refs.get(scope, "")
                if key.startswith(query.key) and query.ref in ("", ref, ref.removeprefix("refs/heads/")):
                    found.append(_Match(entry, key, ref, is_copy=not name.startswith(f"{scope}entries/")))
    return found


async def entries(store: Store, storage: "CacheStorage", query: EntryQuery) -> EntryList:
    found = await _matching(store, storage, query)
    views = [each.view() for each in found[:MAX_LISTED]]
    return EntryList(entries=views, count=len(found), size=sum(each.entry.size for each in found))


async def remove(store: Store, storage: "CacheStorage", query: EntryQuery, now: float) -> ChangeResult:
    found = [each.entry for each in await _matching(store, storage, query)]
    removed = await storage.remove_in_time(found)
    rest = "; run this again for the rest" if removed < len(found) else ""
    message = f"Removed {removed} of the {len(found)} matching entries of {query.repository}{rest}."
    return ChangeResult(name=query.repository, changed=bool(removed), message=message, at=now)


async def of_runner(store: Store, name: str) -> CacheSummary:
    session = await store.get(CacheSession, name)
    usage = session and await store.get(CacheUsage, session.usage_key)
    return CacheSummary(use=usage.total) if usage else CacheSummary()


async def of_period(store: Store, period: Period, now: float) -> Page[CacheSummary]:
    """Returns one summary on each page. A job counts at the time when it first used the cache."""
    since, until = time_key(period.since), time_key(period.until)
    read = await store.scan(CacheUsage, after=period.after or since, before=until, limit=MAX_READ)
    sizes = [] if period.after else await store.scan(CacheSize, after=since, before=until)
    use = CacheUse()
    for usage in read:
        use = use.plus(usage.total)
    summary = CacheSummary(use=use, byte_hours=sum(each.size for each in sizes))
    return Page(items=[summary], next=read[-1].key if len(read) == MAX_READ else None, now=now)
