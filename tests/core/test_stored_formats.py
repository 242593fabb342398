"""Items as releases have stored them. Add samples here; never change one that has been released."""

import json
from pathlib import Path
from types import NoneType
from typing import get_args, get_type_hints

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


def declared_fields(annotation):
    """Yields the name of each field that a value of this type can store, at any depth."""
    if not isinstance(annotation, type):
        fields = {}
    elif issubclass(annotation, BaseModel):
        fields = {name: field.annotation for name, field in annotation.model_fields.items() if not field.exclude}
    else:
        fields = get_type_hints(annotation) if hasattr(annotation, "_fields") else {}
    yield from (f"{annotation.__name__}.{name}" for name in fields)
    for each in (*get_args(annotation), *fields.values()):
        yield from declared_fields(each)


def stored_fields(value, stored):
    """Yields the name of each field of the value that its stored JSON holds, and so that no default has filled in."""
    if hasattr(value, "_fields"):  # A named tuple is stored as a list, which may lack the later fields.
        stored = dict(zip(value._fields, stored, strict=False))
    if isinstance(value, BaseModel) or hasattr(value, "_fields"):
        for name, inner in stored.items():
            if inner is not None:
                yield f"{type(value).__name__}.{name}"
                yield from stored_fields(getattr(value, name), inner)
    elif isinstance(stored, dict):
        yield from stored_fields([*value.values()], [*stored.values()])
    elif isinstance(stored, list):
        for pair in zip(value, stored, strict=True):
            yield from stored_fields(*pair)


def test_each_kind_of_item_has_a_sample():
    assert set(map(kind, ITEMS)) == KINDS.keys()


@pytest.mark.parametrize("name", KINDS)
def test_each_field_of_each_kind_is_in_a_sample(name):
    items = [item for item in ITEMS if kind(item) == name]

    sampled = {field for item in items for field in stored_fields(decode(item), json.loads(item["data"]["S"]))}

    assert set(declared_fields(KINDS[name])) - sampled == set(), "add an item with these fields in a new sample file"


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
