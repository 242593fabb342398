"""Lists and removes the Actions cache's entries through the `api` handler, with moto as the bucket."""

import json
import time
import uuid
from types import SimpleNamespace

import pytest

from runyard.caches import storage
from runyard.protocol.cache import ROOT, data_prefix, escape_key
from runyard.records import CacheScope
from runyard_functions import api
from runyard_functions.common.listings import parse_objects
from runyard_functions.routes import caches as routes
from tests.functions.deployed import sample

MAIN, BRANCH = f"{ROOT}1/main/", f"{ROOT}1/branch/"


@pytest.fixture
def bucket(site, monkeypatch):
    monkeypatch.setenv("RUNYARD_BUCKET", name := uuid.uuid4().hex)
    s3 = site.moto.client("s3")
    s3.create_bucket(Bucket=name)
    site.put(CacheScope(key=MAIN, repository="acme/app", ref="refs/heads/main", expires_at=1e10))
    site.put(CacheScope(key=BRANCH, repository="acme/app", ref="refs/heads/fix", expires_at=1e10))
    for folder, key in ((f"{MAIN}entries/v", "npm-a b"), (f"{MAIN}copies/b", "pip"), (f"{BRANCH}entries/v", "npm-c")):
        s3.put_object(Bucket=name, Key=(manifest := f"{folder}/{escape_key(key)}"), Body=b"m")
        s3.put_object(Bucket=name, Key=f"{data_prefix(manifest)}chunk", Body=b"content")
    return name


@pytest.fixture
def slow_s3(site, bucket, monkeypatch):
    """Returns a function that makes each request of one kind take so many seconds on the call's clock."""
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    for module in (storage, routes):
        monkeypatch.setattr(module, "time", clock)

    def slow(operation, seconds):
        def wait(**_):
            clock.now += seconds

        site.dependencies.client("s3").meta.events.register(f"after-call.s3.{operation}", wait)

    return slow


def ask(site, method, path, **values):
    event = sample("api-pause") | {"rawPath": path, "queryStringParameters": values, "body": json.dumps(values)}
    event["requestContext"]["http"] |= {"method": method, "path": path}
    reply = site.invoke(api, event)
    return reply["statusCode"], json.loads(reply["body"])


def listed(site, **query):
    status, answer = ask(site, "GET", "/read/cache-entries", repository="Acme/App", **query)
    assert (status, answer["count"], answer["size"]) == (200, len(answer["entries"]), 8 * len(answer["entries"]))
    return {(each["key"], each["ref"], each["kind"]) for each in answer["entries"]}


def test_entries_are_listed_and_removed_by_key_and_ref(site, bucket):
    on_branch, copy = ("npm-c", "refs/heads/fix", "entry"), ("pip", "refs/heads/main", "copy")
    assert listed(site, key="npm-") == {("npm-a b", "refs/heads/main", "entry"), on_branch}

    assert ask(site, "POST", "/operate/cache/remove", repository="acme/app", key="npm-", ref="main")[1]["changed"]

    assert listed(site) == {on_branch, copy}
    assert site.moto.client("s3").list_objects_v2(Bucket=bucket)["KeyCount"] == 4


def test_a_repository_that_has_not_used_the_cache_is_not_found(site):
    status, answer = ask(site, "GET", "/read/cache-entries", repository="acme/other")

    assert status == 404
    assert answer["error"].startswith("no job of acme/other has used the cache")


def test_a_listing_that_runs_out_of_time_removes_nothing_and_names_the_prefix(site, bucket, slow_s3):
    slow_s3("ListObjectsV2", 16)
    events = site.dependencies.client("s3").meta.events
    events.register("provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=3))

    status, answer = ask(site, "POST", "/operate/cache/remove", repository="acme/app")

    assert status == 409
    assert answer["error"].startswith(f"s3://{bucket}/{ROOT}1/ has too many objects to list in time; use ")
    assert site.moto.client("s3").list_objects_v2(Bucket=bucket)["KeyCount"] == 6
    assert len(listed(site)) == 3, "A call that only lists keeps no time for removals."


def test_the_prefixes_of_a_repository_that_was_made_again_share_one_deadline(site, slow_s3):
    for number in (2, 3):
        site.put(CacheScope(key=f"{ROOT}{number}/main/", repository="acme/app", ref="refs/heads/main", expires_at=1e10))
    slow_s3("ListObjectsV2", 12)

    assert ask(site, "GET", "/read/cache-entries", repository="acme/app")[0] == 409


@pytest.mark.parametrize(("seconds", "removed", "objects_left"), [(2.5, 2, 2), (4, 1, 4), (9, 1, 5)])
def test_a_removal_gets_the_time_that_its_listing_left_and_says_what_remains(
    site, bucket, slow_s3, monkeypatch, seconds, removed, objects_left
):
    monkeypatch.setattr(storage, "REMOVAL_BATCH", 1)
    slow_s3("ListObjectsV2", 14)
    slow_s3("DeleteObjects", seconds)

    _, answer = ask(site, "POST", "/operate/cache/remove", repository="acme/app")

    assert answer["message"] == f"Removed {removed} of the 3 matching entries of acme/app; run this again for the rest."
    assert site.moto.client("s3").list_objects_v2(Bucket=bucket)["KeyCount"] == objects_left
    assert len(listed(site)) == 3 - removed


def test_the_functions_read_the_same_listing_as_botocore(site, bucket):
    site.moto.client("s3").put_object(Bucket=bucket, Key="odd/a b+c%2F&<é", Body=b"")

    def objects(s3):
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, PaginationConfig={"PageSize": 3})
        return [each for page in pages for each in page["Contents"]]

    whole = objects(site.moto.client("s3"))

    assert len(whole) == 7
    assert objects(site.dependencies.client("s3")) == [
        {name: each[name] for name in ("Key", "LastModified", "Size")} for each in whole
    ]


@pytest.mark.parametrize("body", [b"", b"<ListBucketResult><Cont", b"<Error><Code>SlowDown</Code></Error>"])
def test_an_answer_that_is_no_listing_is_left_to_botocore(body):
    response, parsed = {"status_code": 200, "body": body}, {}

    parse_objects(response, parsed)

    assert (response["body"], parsed) == (body, {})
