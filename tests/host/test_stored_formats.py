"""What agents leave for their successors, and builds for hosts. A sample is never changed; a new format adds one."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from pydantic import ValidationError

from runyard.images.aws import BuildStore
from runyard.images.manifest import MANIFEST, MAX_CHUNK, BootOrder, BuildManifest, Receipt, digest_of, receipt_key
from runyard.protocol.traffic import Traffic
from runyard_host.control.identity import Identity
from runyard_host.driver import StartFailed
from runyard_host.files import FORMAT, Folder, NewerFileFormat
from runyard_host.images.packing import BuildOutput
from runyard_host.instance import InstanceDriver
from runyard_host.machines.state import SavedMachine
from runyard_host.machines.traffic import HostMeter
from runyard_host.services.docker_hub.sharing import Claim
from runyard_host.settings import Settings
from runyard_host.vm.artifacts import ArtifactError, Artifacts
from runyard_host.vm.blocks.store import BlockStore
from runyard_host.vm.records import VmRecord, VmRecords
from tests.bad_input import seeded, spoilt
from tests.core.test_stored_formats import holds

SAMPLES = Path(__file__).with_name("samples")
FIRST = SAMPLES / "format-1"


@pytest.fixture
def settings(tmp_path):
    state = shutil.copytree(FIRST, tmp_path / "state")
    return Settings(installation="t", join_url="", socket_url="", state_dir=state, data_dir=tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def later(path):
    return json.dumps(json.loads(path.read_bytes()) | {"version": 2}).encode()


def test_the_current_format_has_a_sample():
    assert (SAMPLES / f"format-{FORMAT}").is_dir()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (SavedMachine, "format-1/agent/desk.machine"),
        (VmRecord, "format-1/guests/desk.json"),
        (BuildManifest, "format-1/image/manifest.json"),
        (Receipt, "format-1/image/receipt.json"),
        (BootOrder, "boot-order-1/boot-order.json"),
        (Claim, "docker-hub-1/claim.json"),
    ],
)
def test_a_stored_file_opens_whole(kind, name):
    stored = (SAMPLES / name).read_bytes()

    assert holds(kind.model_validate_json(stored).model_dump(mode="json"), json.loads(stored))


async def test_a_successor_is_the_same_host_has_joined_and_takes_no_second_job(settings):
    identity = Identity(settings, SimpleNamespace(files=Folder(settings.state_dir / "agent")))

    await identity.join()

    assert identity.host == "m-b810ba18645071a0"
    with pytest.raises(StartFailed, match="has had its job"):
        await InstanceDriver(settings).start("second", None, "")


def test_a_successor_knows_the_traffic_of_former_guests(tmp_path):
    files = Folder(shutil.copytree(SAMPLES / "traffic-1", tmp_path / "agent"))

    assert HostMeter(files, lambda: Traffic(101, 2002)).own_traffic([]) == Traffic(1, 2)


def test_a_later_boot_order_is_refused():
    with pytest.raises(ValidationError, match="version"):
        BootOrder.model_validate_json(later(SAMPLES / "boot-order-1/boot-order.json"))


def test_a_later_agents_folder_is_refused_and_left_as_it_is(settings):
    (settings.state_dir / "agent/.format").write_text(str(FORMAT + 1))
    before = contents(settings.state_dir)

    with pytest.raises(NewerFileFormat, match="later release"):
        Folder(settings.state_dir / "agent")
    assert contents(settings.state_dir) == before


def test_a_later_agents_record_of_a_guest_is_refused_and_left_as_it_is(settings):
    path = settings.state_dir / "guests/desk.json"
    path.write_bytes(stored := later(path))

    with pytest.raises(NewerFileFormat):
        VmRecords(path.parent).load()
    assert path.read_bytes() == stored


def test_an_image_unpacks_and_is_the_one_that_its_receipt_names(tmp_path):
    built = BuildOutput.read(FIRST / "image")

    built.unpack("disk", tmp_path / "disk")

    assert (tmp_path / "disk").read_bytes() == b"boot".ljust(2 * MAX_CHUNK, b"\0") + b"end"
    assert Receipt.model_validate_json((FIRST / "image/receipt.json").read_bytes()).build == built.manifest.listed(
        built.digest
    )


async def test_a_later_image_is_refused_and_a_later_receipt_is_left_for_the_release_that_wrote_it(moto, tmp_path):
    s3, manifest = moto.client("s3"), later(FIRST / "image" / MANIFEST)
    s3.create_bucket(Bucket="later")
    s3.put_object(Bucket="later", Key=f"images/{digest_of(manifest)}/{MANIFEST}", Body=manifest)
    s3.put_object(Bucket="later", Key=receipt_key("later"), Body=later(FIRST / "image/receipt.json"))
    s3.put_object(Bucket="later", Key=receipt_key("ours"), Body=(FIRST / "image/receipt.json").read_bytes())

    async def presign(key):
        return s3.generate_presigned_url("get_object", {"Bucket": "later", "Key": key})

    blocks = BlockStore(tmp_path / "blocks", presign, confine=False)
    with pytest.raises(ArtifactError, match="install the current agent"):
        await Artifacts(tmp_path / "artifacts", presign, blocks).image(digest_of(manifest))
    await blocks.close()
    assert BuildStore(s3, "later").receipts().keys() == {"ours"}


@seeded
@given(spoilt(json.loads((FIRST / "image" / MANIFEST).read_bytes())))
def test_any_image_manifest_is_refused_or_names_only_plain_files_and_can_be_listed(stored):
    try:
        manifest = BuildManifest.model_validate_json(stored)
    except ValidationError:
        return
    assert BuildManifest.model_validate_json(manifest.model_dump_json()) == manifest
    assert all(Path(name).name == name and name != ".." for name in manifest.files)
    assert manifest.listed(digest_of(stored)).size == sum(
        each.length for file in manifest.fetched.values() for each in file.chunks
    )
