"""A template passes from the host that booted it to later hosts, through the bucket."""

import asyncio
import hashlib
import os
import random

import pytest

from runyard.config.units import GIB, MIB
from runyard.protocol.messages import MachineSpec
from runyard.protocol.storage import StoredImage
from runyard.protocol.templates import TemplateAnswer
from runyard_host.storage import objects
from runyard_host.storage.frames import Extent
from runyard_host.storage.transfers import Transfers
from runyard_host.vm.disk import qcow2
from runyard_host.vm.driver import VmDriver
from runyard_host.vm.snapshots import sharing, templates
from runyard_host.vm.snapshots.sharing import TemplateSharing
from tests.host.storage.bucket import open_bucket
from tests.host.storage.test_formats import SAMPLES
from tests.host.vm.conftest import SCRIPT_FROM_JIT_CONFIG

KEY = "0" * 64
WRITTEN = [Extent(MIB, qcow2.CLUSTER, b"disk" * (qcow2.CLUSTER // 4))]


class ControlPlane:
    """Keeps what is published, and lists the steps that it has answered."""

    def __init__(self, bucket):
        self.bucket, self.stored, self.steps, self.gates = bucket, {}, [], {}

    async def ask(self, request):
        if gate := self.gates.get(request.step):
            await gate()
        self.steps.append(request.step)
        if request.step == "publish":
            self.stored[request.key] = request.stored
        return TemplateAnswer(stored=self.stored.get(request.key), access=self.bucket.details)

    def new_host(self):
        host = TemplateSharing(Transfers(cores=2))
        host.ask = self.ask
        return host


@pytest.fixture
def plane(monkeypatch):
    monkeypatch.setattr(objects, "RETRY_PAUSES", (0,))
    with open_bucket() as bucket:
        yield ControlPlane(bucket)


@pytest.fixture
def booted(tmp_path):
    """The files of a template. Its state has data at both ends of a hole that would take minutes to read."""
    with (state := tmp_path / "state").open("wb") as file:
        file.write(random.Random(1).randbytes(MIB + 5))
        file.seek(512 * GIB)
        file.write(b"devices")
    with (disk := tmp_path / "disk").open("wb") as file:
        layer = qcow2.Writer(file, GIB, tmp_path / "first-hosts-image", "qcow2")
        layer.write(*WRITTEN)
        layer.finish()
    return state, disk


async def fetch(plane, folder):
    files = folder / "fetched-state", folder / "fetched-disk"
    return await plane.new_host().fetch(KEY, *files, image=folder / "own-image", size=GIB), *files


async def publish(plane, booted):
    (host := plane.new_host()).offer(KEY, *booted, size=GIB)
    await host.close()
    return host


async def test_a_later_host_gets_the_same_template_on_top_of_its_own_image(plane, booted, tmp_path):
    assert not (await fetch(plane, tmp_path))[0]
    assert (await publish(plane, booted)).exchanged == 1

    found, state, disk = await fetch(plane, tmp_path)

    assert found and plane.steps == ["find", "upload", "publish", "close", "find"]
    with state.open("rb") as theirs, booted[0].open("rb") as ours:
        for at in (0, 512 * GIB):
            assert os.pread(theirs.fileno(), 2 * MIB, at) == os.pread(ours.fileno(), 2 * MIB, at)
    assert state.stat().st_blocks * 512 < 4 * MIB
    assert list(qcow2.extents(disk, GIB)) == WRITTEN
    assert b"own-image" in disk.read_bytes()


def store_sample(plane):
    folder = SAMPLES / "template-1"
    stored = plane.stored[KEY] = StoredImage.model_validate_json((folder / "stored.json").read_bytes())
    for name in stored.names:
        plane.bucket.write(name, (folder / name).read_bytes())
    return stored


async def test_a_template_of_the_first_format_opens_whole(plane, tmp_path):
    store_sample(plane)

    found, state, disk = await fetch(plane, tmp_path)

    assert found and state.read_bytes() == b"QEVM\0\0\0\3".ljust(4 * MIB, b"\0") + b"devices"
    assert list(qcow2.extents(disk, GIB)) == WRITTEN


async def test_a_template_of_a_later_format_is_not_used(plane, tmp_path, caplog):
    stored = store_sample(plane)
    later = plane.bucket.read(stored.manifest).replace(b'"format":1', b'"format":2')
    plane.bucket.write(stored.manifest, later)
    plane.stored[KEY] = stored.model_copy(update={"sha256": hashlib.sha256(later).hexdigest()})

    found, *files = await fetch(plane, tmp_path)

    assert not found and not any(file.exists() for file in files)
    assert "saved in format 2" in caplog.text


@pytest.mark.parametrize("kind", ["manifest", "state", "layer"])
async def test_a_template_that_was_changed_after_it_was_published_is_not_used(plane, booted, tmp_path, kind):
    await publish(plane, booted)
    (name,) = (name for name in plane.bucket.names() if kind in name)
    plane.bucket.write(name, plane.bucket.read(name)[:-1] + b"!")

    found, *files = await fetch(plane, tmp_path)

    assert not found and not any(file.exists() for file in files)


async def test_a_host_boots_its_own_template_if_it_gets_no_answer(plane, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "FETCH_DEADLINE", 0)
    plane.gates["find"] = asyncio.Event().wait

    assert not (await fetch(plane, tmp_path))[0]


async def test_a_slow_upload_is_given_up_for_the_first_machine_and_none_begins_later(plane, booted, monkeypatch):
    monkeypatch.setattr(sharing, "UPLOAD_WAIT", 0)
    plane.gates["upload"] = asyncio.Event().wait
    host = await publish(plane, booted)

    host.offer(KEY, *booted, size=GIB)
    await host.close()

    (upload,) = host._uploads
    await asyncio.wait([upload])
    assert upload.cancelled() and plane.steps == ["close"]


@pytest.mark.guest
@pytest.mark.timeout(300, func_only=True)
async def test_a_new_host_runs_a_job_without_a_boot_and_only_after_it_has_closed(host, shared_directory, monkeypatch):
    rig, platform = host.rig, host.driver._platform
    template = await host.driver._templates.request(platform, rig.shape)
    monkeypatch.setattr(sharing, "UPLOAD_WAIT", None)
    monkeypatch.setattr(sharing, "FETCH_DEADLINE", None)
    monkeypatch.setattr(templates, "_boot", lambda *_: pytest.fail("the new host boots a template"))
    folders = {"state_dir": shared_directory / "later-state", "data_dir": shared_directory / "later-data"}
    later = VmDriver(rig.settings.model_copy(update=folders), rig.presign, SCRIPT_FROM_JIT_CONFIG)
    cloned, clone, sent = asyncio.Event(), later._clone, []

    async def clone_and_listen(vm, *arguments):
        await clone(vm, *arguments)
        send = vm.channel.send
        vm.channel.send = lambda op, **more: (sent.append((op, plane.steps[-1])), send(op, **more))
        cloned.set()

    later._clone = clone_and_listen
    with open_bucket() as bucket:
        plane = ControlPlane(bucket)
        first = plane.new_host()
        first.offer(platform.shared_key(template.shape), template.state, template.disk, size=template.shape.disk)
        await first.close()
        plane.gates["close"] = cloned.wait
        later.share_templates(plane.ask)
        try:
            await later.set_up(rig.setup)
            script = "echo 3 | sudo tee /proc/sys/vm/drop_caches; head -c 10 /etc/resolv.conf; echo; uname -n"
            job = await later.start("later", MachineSpec(shape=rig.shape), script)

            assert [line async for line in job.output()] == ["3", "nameserver", "later"]
            assert sent[0] == ("run", "close")
        finally:
            await later.close()
