"""Records in DynamoDB. A damaged item counts as lost, which the next pass makes up for wherever that is safe."""

import asyncio
import json
import logging
import secrets
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from runyard.records.base import Partition, Record
from runyard.store.base import Conflict, Damaged, R, Store
from runyard.store.items import Item, decode, encode, key_of

if TYPE_CHECKING:
    from mypy_boto3_dynamodb import DynamoDBClient

_BATCH = 25
_BATCH_PAUSES = (0.05, 0.2, 0.8, 2.0)

_OF_A_DISK = {"workspace", "seat", "volume"}
"""Kinds that share a machine's key. The planner would take the loss of one for the end of its disk."""
_OF_A_HOLDER = {"link", "name"}
"""Kinds whose loss would free a host's id or a workspace's name for someone else."""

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
        record = self._read(reply["Item"], needed=_OF_A_DISK | _OF_A_HOLDER) if "Item" in reply else None
        return record if isinstance(record, kind) else None

    async def partition(self, partition: Partition) -> list[Record]:
        return await asyncio.to_thread(self._records, self._query("pk = :pk", {":pk": partition}))

    async def partitions(self, *partitions: Partition) -> list[Record]:
        queries = (asyncio.to_thread(list, self._query("pk = :pk", {":pk": each})) for each in partitions)
        records, set_aside = [], set()
        for item in chain(*await asyncio.gather(*queries)):
            kind, _, key = item["sk"]["S"].partition("#")
            if record := self._read(item, needed=set()):
                records.append(record)
            elif kind in _OF_A_DISK:
                set_aside.add(key)
        return [each for each in records if not (each.key in set_aside and each.kind in {*_OF_A_DISK, "runner"})]

    async def scan(self, kind: type[R], *, after: str = "", limit: int | None = None, reverse: bool = False) -> list[R]:
        # A space sorts before every character of a key, and "$" just after "#".
        values = {":pk": kind.partition, ":first": f"{kind.kind}#{after} ", ":last": f"{kind.kind}$"}
        items = self._query("pk = :pk AND sk BETWEEN :first AND :last", values, limit, reverse)
        return [record for record in await asyncio.to_thread(self._records, items, limit) if isinstance(record, kind)]

    def _records(self, items: Iterator[Item], limit: int | None = None) -> list[Record]:
        return list(islice(filter(None, (self._read(item, needed=_OF_A_DISK) for item in items)), limit))

    def _read(self, item: Item, needed: set[str]) -> Record | None:
        """None for a damaged item, unless its kind is `needed`."""
        try:
            return decode(item)
        except Damaged as damage:
            name = item["sk"]["S"]
            if (kind := name.partition("#")[0]) in needed:
                raise
            logger.error("Left out: %s", damage)
            if (
                kind not in _OF_A_DISK | _OF_A_HOLDER
                and (revision := item.get("revision", {}).get("N", "")).isdecimal()
            ):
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
