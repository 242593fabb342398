"""What hosts have stored of the Actions cache. A sample is never changed; a new layout adds one."""

import asyncio
import json
import time
import zlib

import pytest

from runyard.caches import access
from runyard.caches.sweep import sweep
from runyard.protocol.cache import (
    CHECKSUM_BYTES,
    ROOT,
    Manifest,
    UploadedChunk,
    copy_name,
    data_prefix,
    repository_of,
    short_hash,
)
from runyard_host.services.cache import chunks, protocol_v1
from tests.core.test_stored_formats import holds
from tests.host.test_stored_formats import SAMPLES

FIRST = SAMPLES / "cache-1"
OBJECTS = {f"caches/1/{path.relative_to(FIRST)}": path.read_bytes() for path in FIRST.rglob("*") if path.is_file()}
SCOPE = "caches/1/996e1f71-3908820768/f921bd05e68b03740c450e565e0e6173/"
KEY = "deps/ü ~1"
BLOB = "http://127.0.0.1:39871/_blobs/actions-cache/cbc63e1d-f786-4cd7-96e2-5fca0e65d7b5"
RESERVED_ID = 7864884263777670
(ENTRY,) = (name for name in OBJECTS if "/entries/" in name)


async def store(installation, objects):
    for name, body in objects.items():
        await asyncio.to_thread(installation.s3.put_object, Bucket=installation.bucket, Key=name, Body=body)


@pytest.fixture
async def job(installation, hosts, monkeypatch):
    """A job in the sample's repository, which is on github.com."""
    site = installation.github.url
    monkeypatch.setattr(access, "short_hash", lambda text: short_hash(text.replace(site, "https://github.com")))
    return await installation.job(hosts[0], "runyard")


def test_the_current_layout_has_a_sample():
    assert (SAMPLES / f"cache-{ROOT.split('/')[1]}").is_dir()


async def test_an_entry_is_restored_and_a_reserved_one_is_saved(installation, job):
    await store(installation, OBJECTS)
    url = f"{protocol_v1.PATH}tenant/_apis/artifactcache/caches/{RESERVED_ID}"
    headers = {"Authorization": f"Bearer {job.variables['ACTIONS_RUNTIME_TOKEN']}"}

    await job.request("PATCH", url, content=b"late", headers=headers | {"Content-Range": "bytes 0-3/*"})
    await job.request("POST", url, json={"size": 4}, headers=headers)

    assert (await job.restore(KEY), await job.restore("reserved")) == (b"first second", b"late")


async def test_a_copy_opens_whole(tmp_path):
    stored = OBJECTS[name := copy_name(SCOPE, BLOB, "copied")]
    manifest = Manifest.decode(name, stored)
    (chunk,) = manifest.chunks
    (tmp_path / "chunk").write_bytes(content := OBJECTS[data_prefix(name) + chunk.name])

    assert holds(manifest.model_dump(mode="json"), json.loads(stored[:-CHECKSUM_BYTES]))
    assert (content[: chunk.size], UploadedChunk.parse(chunk.name).chunk) == (b"GitHub has this too", chunk)
    with (tmp_path / "chunk").open("rb") as file:
        assert await chunks.is_intact(file, data_prefix(name) + chunk.name, chunk.size)


async def test_the_sweep_knows_what_each_object_belongs_to_and_leaves_a_later_layout_alone(installation):
    later = {name.replace("caches/1/", "caches/2/"): body for name, body in OBJECTS.items()}
    await store(installation, OBJECTS | later)
    config, (repository,) = installation.config, await installation.storage.folders(ROOT)

    listed = await installation.storage.entries(repository)
    await sweep(installation.storage, installation.store, config, time.time() + config.caches.max_unused + 86_400)

    others = {each.manifest: len(each.others) for each in listed}
    assert (len(listed), others) == (3, {ENTRY: 3, copy_name(SCOPE, BLOB, "copied"): 1, None: 1})
    assert set(await installation.objects()) == later.keys()


async def test_a_manifest_of_a_later_version_is_a_miss(installation, job):
    text = OBJECTS[ENTRY][:-CHECKSUM_BYTES].replace(b'"version":1', b'"version":2')
    await store(installation, OBJECTS | {ENTRY: text + zlib.crc32(ENTRY.encode() + text).to_bytes(CHECKSUM_BYTES)})

    assert await job.restore(KEY) is None


@pytest.mark.parametrize(("damaged", "sizes"), [(False, [3, 1]), (True, [4])])
async def test_only_a_manifest_that_passes_its_checksum_says_which_chunks_are_spare(installation, damaged, sizes):
    spare = data_prefix(ENTRY) + UploadedChunk("1", "block", "attempt", 1, 0, 0).chunk.name
    manifest = OBJECTS[ENTRY].replace(b"f1de5966", b"f1de5967") if damaged else OBJECTS[ENTRY]
    await store(installation, OBJECTS | {spare: b"", ENTRY: manifest})
    (entry,) = (each for each in await installation.storage.entries(repository_of(ENTRY)) if each.manifest == ENTRY)

    assert [len(each.others) for each in await installation.storage.without_spare_chunks(entry)] == sizes
