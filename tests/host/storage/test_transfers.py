import asyncio
import itertools
import json
import threading
from random import Random

import pytest
from botocore.exceptions import ClientError, ConnectionClosedError

from runyard.config.units import MIB
from runyard_host.storage import frames, objects
from runyard_host.storage import transfers as module
from runyard_host.storage.errors import CorruptData, StorageError
from runyard_host.storage.frames import Extent
from runyard_host.storage.manifests import DiskManifest, MemoryManifest

IMAGE = "a" * 64


def noise(count, seed=0):
    random = Random(seed)
    return [Extent(number * MIB, MIB, random.randbytes(MIB)) for number in range(count)]


async def fetched(transfers, bucket, blob):
    found = []
    await transfers.download(bucket.access, blob, found.append)
    return found


def on_each(bucket, call, action):
    objects._client(bucket.details).meta.events.register(f"before-call.s3.{call}", lambda **_: action())


@pytest.mark.parametrize(("count", "parts"), [(0, []), (1, [1]), (18, [3])])
async def test_what_goes_up_comes_back_in_order(transfers, bucket, count, parts):
    extents = noise(count) + [Extent(99 * MIB, MIB, None), Extent(100 * MIB, 3, b"end")] * bool(count)

    blob = await transfers.upload(bucket.access, "layer", iter(extents))

    assert [len(each) for each in blob.objects.values()] == parts
    assert bucket.names() == set(blob.objects)
    assert all(name.startswith("1/layer-") for name in blob.objects)
    assert await fetched(transfers, bucket, blob) == extents


@pytest.mark.parametrize(("streams", "level"), [(1, frames.LEVEL), (3, frames.FAST_LEVEL)])
async def test_compression_is_lighter_only_while_batches_wait_for_a_core(bucket, monkeypatch, streams, level):
    transfers, pack, levels, queued = module.Transfers(cores=2), frames.pack, [], threading.Event()
    extents = [Extent(number * MIB, MIB, b"text" * (MIB // 4)) for number in range(8)]
    monkeypatch.setattr(frames, "pack", lambda *given: queued.wait(60) and (levels.append(given[1]) or pack(*given)))

    uploads = asyncio.gather(*(transfers.upload(bucket.access, "layer", iter(extents)) for _ in range(streams)))
    while len(transfers._compressing) < 2 * streams:
        await asyncio.sleep(0.001)
    queued.set()

    assert [await fetched(transfers, bucket, blob) for blob in await uploads] == [extents] * streams
    assert min(levels) == level


async def test_more_parts_than_an_object_takes_go_into_another(transfers, bucket, monkeypatch):
    monkeypatch.setattr(module, "MAX_PARTS", 2)
    blob = await transfers.upload(bucket.access, "layer", iter(noise(17)))
    assert [len(each) for each in blob.objects.values()] == [2, 1]
    assert await fetched(transfers, bucket, blob) == noise(17)


@pytest.mark.parametrize("harm", ["flipped", "truncated", "swapped", "deleted"])
async def test_nothing_of_a_harmed_part_is_passed_on(transfers, bucket, harm):
    blob = await transfers.upload(bucket.access, "layer", iter(noise(7)))
    (name,) = blob.objects
    whole = bucket.read(name)
    if harm == "swapped":
        (other,) = (await transfers.upload(bucket.access, "layer", iter(noise(7, seed=1)))).objects
        bucket.write(name, bucket.read(other))
    elif harm == "deleted":
        bucket.keep_only([])
    else:
        bucket.write(name, whole[:-1] + (bytes([whole[-1] ^ 1]) if harm == "flipped" else b""))

    found = []
    with pytest.raises(StorageError, match="NoSuchKey" if harm == "deleted" else "is damaged"):
        await transfers.download(bucket.access, blob, found.append)
    assert len(found) < 7
    assert found == noise(7)[: len(found)]
    assert transfers._parts._value == 8


@pytest.mark.parametrize("call", ["CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload", "GetObject"])
async def test_a_call_is_tried_again(transfers, bucket, call):
    failures = [ConnectionClosedError(endpoint_url=""), ClientError({"Error": {"Code": "SlowDown"}}, call)]

    def fail():
        if failures:
            raise failures.pop()

    on_each(bucket, call, fail)
    blob = await transfers.upload(bucket.access, "layer", iter(noise(7)))
    assert await fetched(transfers, bucket, blob) == noise(7)
    assert not failures


async def test_a_refused_upload_is_not_tried_again_and_leaves_nothing(transfers, bucket):
    calls = itertools.count()

    def refuse():
        next(calls)
        raise ClientError({"Error": {"Code": "AccessDenied"}}, "UploadPart")

    on_each(bucket, "UploadPart", refuse)
    with pytest.raises(StorageError, match="the bucket answered AccessDenied"):
        await transfers.upload(bucket.access, "layer", iter(noise(6)))
    assert (next(calls), bucket.names(), bucket.unfinished()) == (1, set(), [])


async def test_reading_waits_for_a_stalled_bucket_and_cancelling_frees_all(transfers, bucket, monkeypatch):
    read, stalled, (sample,) = itertools.count(), asyncio.Semaphore(0), noise(1)

    async def stall(*_):
        stalled.release()
        await asyncio.Event().wait()

    monkeypatch.setattr(objects.Objects, "put_part", stall)
    endless = (sample for _ in read)
    upload = asyncio.create_task(transfers.upload(bucket.access, "memory", endless))
    for _ in range(8):
        await stalled.acquire()
    while not transfers._parts._waiters:
        await asyncio.sleep(0.01)
    upload.cancel()
    await asyncio.wait([upload])

    assert next(read) <= 9 * 8 + 2 * 4
    assert (transfers._parts._value, transfers._streams._value, bucket.unfinished()) == (8, 4, [])


async def test_a_manifest_is_taken_only_if_it_is_the_one_that_was_committed(transfers, bucket):
    blob = await transfers.upload(bucket.access, "layer", iter(noise(1)))
    manifest = DiskManifest(image=IMAGE, size=MIB, layers=[blob])
    stored = await transfers.put_manifest(bucket.access, manifest)

    assert (stored.names, stored.size) == (bucket.names(), blob.stored_bytes)
    assert await transfers.get_manifest(bucket.access, stored, DiskManifest) == manifest
    with pytest.raises(StorageError, match="not valid: kind"):
        await transfers.get_manifest(bucket.access, stored, MemoryManifest)
    bucket.write(stored.manifest, json.dumps(manifest.model_dump() | {"layers": []}))
    with pytest.raises(CorruptData):
        await transfers.get_manifest(bucket.access, stored, DiskManifest)
