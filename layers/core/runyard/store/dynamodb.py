"""Records in DynamoDB. A damaged item counts as lost where that is safe, and otherwise stops its reader."""

import asyncio
import json
import logging
import secrets
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from runyard.records.base import Partition, Record
from runyard.store.base import Conflict, Damaged, R, Store
from runyard.store.items import Item, decode, encode, key_of

if TYPE_CHECKING:
    from mypy_boto3_dynamodb import DynamoDBClient

_BATCH = 25
_BATCH_PAUSES = (0.05, 0.2, 0.8, 2.0)

_EXPENDABLE = {
    *("lease", "demand", "set", "provider", "scope", "pass", "admin", "group-news", "notice"),  # worked out again
    *("event", "job", "usage", "life", "notes", "meeting", "token"),  # nothing that runs depends on them
}
"""Kinds of which a damaged item counts as lost. Without any other, a job could look ended or a disk unowned."""

logger = logging.getLogger("runyard")


def _revised(record: R) -> R:
    # Random, not counted: an item that was deleted and made again never matches an old reader's revision.
    return record.but(revision=secrets.randbits(62) + 1)


def _parse_page(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: object) -> None:
    """Items of strings and numbers need none of botocore's walk through their shapes, which is most of a pass."""
    if response_dict["status_code"] == 200:
        customized_response_dict.update(json.loads(response_dict["body"]))
        response_dict["body"] = b"{}"


class DynamoStore(Store):
    def __init__(self, client: "DynamoDBClient", table: str) -> None:
        client.meta.events.register("before-parse.dynamodb.Query", _parse_page, unique_id="runyard-pages")
        self._client = client
        self._table = table
        self._damaged: dict[str, int] = {}
        """By sort key, the revisions of damaged items that a new record may replace."""

    async def get(self, kind: type[R], key: str) -> R | None:
        reply = await asyncio.to_thread(
            self._client.get_item, TableName=self._table, Key=key_of(kind, key), ConsistentRead=True
        )
        record = self._read(reply["Item"]) if "Item" in reply else None
        return record if isinstance(record, kind) else None

    async def partition(self, partition: Partition) -> list[Record]:
        return await asyncio.to_thread(self._records, self._query("pk = :pk", {":pk": partition}))

    async def scan(self, kind: type[R], *, after: str = "", limit: int | None = None, reverse: bool = False) -> list[R]:
        # A space sorts before every character of a key, and "$" just after "#".
        values = {":pk": kind.partition, ":first": f"{kind.kind}#{after} ", ":last": f"{kind.kind}$"}
        items = self._query("pk = :pk AND sk BETWEEN :first AND :last", values, limit, reverse)
        return [record for record in await asyncio.to_thread(self._records, items, limit) if isinstance(record, kind)]

    def _records(self, items: Iterator[Item], limit: int | None = None) -> list[Record]:
        return list(islice(filter(None, map(self._read, items)), limit))

    def _read(self, item: Item) -> Record | None:
        try:
            return decode(item)
        except Damaged as damage:
            name = item["sk"]["S"]
            if name.partition("#")[0] not in _EXPENDABLE:
                raise
            logger.error("Left out: %s", damage)
            if (revision := item.get("revision", {}).get("N", "")).isdecimal():
                self._damaged[name] = int(revision)
            return None

    def _query(
        self, condition: str, values: dict[str, str], page_size: int | None = None, reverse: bool = False
    ) -> Iterator[Item]:
        pages = self._client.get_paginator("query").paginate(
            TableName=self._table,
            KeyConditionExpression=condition,
            ExpressionAttributeValues={name: {"S": value} for name, value in values.items()},
            ConsistentRead=True,
            ScanIndexForward=not reverse,
            PaginationConfig={"PageSize": page_size} if page_size else {},
        )
        for page in pages:
            yield from page["Items"]

    async def put(self, record: R) -> R:
        stored = _revised(record)
        # The new revision passes too, since the SDK repeats a write whose reply was lost.
        over = "revision = :old" if record.revision else "attribute_not_exists(pk) OR revision = :old"
        revisions = {
            ":new": stored.revision,
            ":old": record.revision or self._damaged.get(f"{record.kind}#{record.key}", -1),
        }
        await self._write(self._client.put_item, record, f"{over} OR revision = :new", revisions, Item=encode(stored))
        return stored

    async def delete(self, record: Record) -> None:
        condition = "attribute_not_exists(pk) OR revision = :old"
        key = key_of(type(record), record.key)
        await self._write(self._client.delete_item, record, condition, {":old": record.revision}, Key=key)

    async def _write(self, call: Any, record: Record, condition: str, revisions: dict[str, int], **item: Any) -> None:
        try:
            await asyncio.to_thread(
                call,
                TableName=self._table,
                ConditionExpression=condition,
                ExpressionAttributeValues={name: {"N": str(value)} for name, value in revisions.items()},
                **item,
            )
        except self._client.exceptions.ConditionalCheckFailedException:
            raise Conflict(f"{record.kind} {record.key} has changed") from None

    async def append(self, records: Sequence[Record]) -> None:
        requests = [{"PutRequest": {"Item": encode(_revised(record))}} for record in records]
        await asyncio.gather(*(self._batch(requests[at : at + _BATCH]) for at in range(0, len(requests), _BATCH)))

    async def _batch(self, requests: list[Any]) -> None:
        pending: Any = {self._table: requests}
        for pause in _BATCH_PAUSES:
            reply = await asyncio.to_thread(self._client.batch_write_item, RequestItems=pending)
            if not (pending := reply.get("UnprocessedItems")):
                return
            await asyncio.sleep(pause)
        raise TimeoutError("DynamoDB keeps throttling a batch of writes")
