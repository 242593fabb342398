"""Items as releases have stored them. Add samples here; never change one that has been released."""

import json
from pathlib import Path
from types import NoneType
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from runyard.records.base import KINDS
from runyard.store import Damaged, NewerFormat
from runyard.store.items import decode, encode
from tests.bad_input import seeded, spoilt

SAMPLES = sorted((Path(__file__).parent / "samples").glob("items-*.jsonl"))
ITEMS = [json.loads(line) for path in SAMPLES for line in path.read_text().splitlines()]


def kind(item):
    return item["sk"]["S"].partition("#")[0]


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_each_kind_of_item_has_a_sample():
    assert set(map(kind, ITEMS)) == KINDS.keys()


@pytest.mark.parametrize("item", ITEMS, ids=kind)
def test_a_stored_item_opens_whole(item):
    again = encode(decode(item))

    assert (again["pk"], again["sk"]) == (item["pk"], item["sk"])
    assert holds(json.loads(again["data"]["S"]), json.loads(item["data"]["S"]))


@pytest.mark.parametrize("item", ITEMS, ids=kind)
def test_an_item_in_a_later_format_is_refused_as_that_whatever_it_holds(item):
    with pytest.raises(NewerFormat):
        decode(item | {"format": {"N": "2"}, "data": {"B": b""}})


@seeded
@given(st.sampled_from(ITEMS), st.data())
def test_any_item_is_damaged_or_a_record_of_its_kind(item, data):
    text = data.draw(spoilt(json.loads(item["data"]["S"]))).decode(errors="replace")
    try:
        record = decode(item | {"data": {"S": text}})
    except Damaged:
        return
    assert record.kind == kind(item)


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        annotation = [field.annotation for field in annotation.model_fields.values()]
    for inner in annotation if isinstance(annotation, list) else get_args(annotation):
        yield from models_in(inner)


def test_a_field_that_may_be_none_is_so_by_default_since_none_is_not_stored():
    fields = [
        (model, name, field) for model in models_in([*KINDS.values()]) for name, field in model.model_fields.items()
    ]

    nullable = [(model, name, field) for model, name, field in fields if NoneType in get_args(field.annotation)]

    assert len(nullable) > 30
    assert [(model, name) for model, name, field in nullable if field.default is not None] == []
