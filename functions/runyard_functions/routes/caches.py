"""The routes for the Actions cache."""

import time

from runyard.caches.storage import CacheStorage
from runyard.operator_api import caches
from runyard.operator_api.caches import EntryQuery
from runyard.operator_api.requests import Named, Period
from runyard_functions.common.environment import logger
from runyard_functions.routes.call import Call, Reply, new_router, receive

router = new_router()


@router.get("/read/cache-entries")
def list_entries() -> Reply:
    call, query = receive(router, EntryQuery)
    return call.reply(caches.entries(call.store, _storage(call), query))


@router.post("/operate/cache/remove")
def remove_entries() -> Reply:
    call, body = receive(router, EntryQuery)
    logger.info("Removing cache entries", by=call.caller, query=body.model_dump())
    return call.reply(caches.remove(call.store, _storage(call, caches.KEPT_FOR_REMOVAL), body, call.now()))


@router.get("/read/cache-use")
def get_use_by_runner() -> Reply:
    call, query = receive(router, Named)
    return call.reply(caches.of_runner(call.store, query.name))


@router.get("/read/ledger-cache")
def list_use() -> Reply:
    call, query = receive(router, Period)
    return call.reply(caches.of_period(call.store, query, call.now()))


def _storage(call: Call, kept_for_removal: float = 0) -> CacheStorage:
    deadline = time.monotonic() + caches.PATIENCE
    return CacheStorage(call.dependencies.client("s3"), call.dependencies.settings.bucket, deadline, kept_for_removal)
