"""Two real guests share a file system that has room for both of their disks, and for little more."""

import asyncio
import contextlib
import os
import shutil
import subprocess

import pytest

from runyard.config.units import GIB, MIB
from runyard.protocol.messages import MachineSpec
from runyard.resources import guest_swap
from runyard_host.driver import SaveFailed, StartFailed
from tests.host.storage.bucket import open_bucket
from tests.host.vm.conftest import Host
from tests.host.vm.rig import host_directory, rigged

pytestmark = [pytest.mark.guest, pytest.mark.full, pytest.mark.timeout(1500)]

DISK = 2 * GIB
PROLOGUE = """exec python3 -u - <<'END'
import itertools, mmap, os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
file = os.open(os.path.expanduser("~/file"), os.O_RDWR | os.O_CREAT | os.O_DIRECT)
block, places = mmap.mmap(-1, 4 << 20), range(0, 1080 << 20, 4 << 20)

def write(byte, places):
    block[:] = bytes([byte]) * len(block)
    try:
        print("written" if all(os.pwrite(file, block, at) == len(block) for at in places) else "cut short")
    except OSError as error:
        print(error)

def check(byte, places):
    edges = {os.preadv(file, [block], at) and bytes(block[::4096]) for at in places}
    print("intact" if edges == {bytes([byte]) * 1024} else "damaged")
"""
REWRITER = f"""{PROLOGUE}
for round in itertools.count(1):
    write(round, places)
    if signal.sigtimedwait([signal.SIGINT], 0):
        check(round, places)
        break
END"""
NEIGHBOUR = f"""{PROLOGUE}
print("ready")
signal.sigwait([signal.SIGINT])
write(7, places)
check(7, places)
END"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A host's directory, with a small file system of its own for the data."""
    (volume := tmp_path_factory.mktemp("full") / "volume").touch()
    os.truncate(volume, 6 * GIB)
    subprocess.run(["mkfs.ext4", "-q", "-m", "0", "-O", "^has_journal", volume], check=True)
    with host_directory() as directory:
        (directory / "data").mkdir()
        subprocess.run(["mount", "-o", "loop,nobarrier", volume, directory / "data"], check=True)
        volume.unlink()
        yield directory
        subprocess.run(["umount", "--lazy", directory / "data"], check=True)


@pytest.fixture
async def host(guest_builds, directory):
    async with rigged(guest_builds, directory) as rig:
        rig.shape = rig.shape.model_copy(update={"disk": DISK - guest_swap(rig.shape.memory)})
        host = Host(rig)
        await host.driver.set_up(rig.setup.model_copy(update={"shapes": []}))
        await host.driver.prepare(rig.shape)
        yield host
        # This keeps the template for the next test, which `close` would not.
        for vm in host.driver._machines:
            await vm.destroy()
        (rig.settings.data_dir / "filler").unlink(missing_ok=True)


def leave_free(host, free):
    """Fills the rest of the host's file system with a file that is no guest's."""
    data = host.rig.settings.data_dir
    with (data / "filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(data).free - free)
    return data / "filler"


def taken(machine):
    with contextlib.suppress(FileNotFoundError):
        return sum(file.stat().st_blocks * 512 for file in machine.vm.directory.glob("*.qcow2"))
    return 0


async def test_a_guest_that_rewrites_its_disk_without_end_fails_no_write_of_its_neighbour(host):
    leave_free(host, 2 * DISK)
    neighbour, rewriter = await host.start(NEIGHBOUR), await host.start(REWRITER)
    heard, rounds, peak = neighbour.output(), [], 0
    assert await anext(heard) == "ready"

    async def publish_after_each_round(bucket):
        async for line in rewriter.output():
            rounds.append(line)
            with contextlib.suppress(SaveFailed):
                await rewriter.published(await rewriter.seal(bucket.access))

    with open_bucket() as bucket:
        publishing = asyncio.create_task(publish_after_each_round(bucket))
        # The neighbour starts at the worst moment, which is when the rewriter has taken the most that it can.
        while len(rounds) < 4 and peak < 1.7 * DISK:
            peak = max(peak, taken(rewriter))
            await asyncio.sleep(0.05)
        await neighbour.interrupt()
        assert [line async for line in heard] == ["written", "intact"]
        await rewriter.interrupt()
        await publishing

    assert rounds == ["written"] * (len(rounds) - 1) + ["intact"]
    assert peak > DISK


async def test_a_guest_waits_while_the_disk_is_full_and_is_then_offered_for_a_move(host, monkeypatch):
    monkeypatch.setattr("runyard_host.vm.disk.space.MOVE_AFTER", 1)
    guest = await host.start(NEIGHBOUR)
    name, heard = guest.vm.record.name, guest.output()
    assert await anext(heard) == "ready"
    filler = leave_free(host, 100 * MIB)

    await guest.interrupt()
    await asyncio.wait_for(host.driver.wait_for_disk_change(), 120)

    assert (host.driver.disk_use([name]).to_move, host.driver.disk_use([]).to_move) == (name, None)
    assert host.driver.disk_use([]).shared > filler.stat().st_size
    with open_bucket() as bucket:
        commit = await guest.suspend(bucket.access)
        await guest.destroy()
        filler.unlink()
        moved = await host.driver.restore(name, MachineSpec(shape=host.rig.shape), commit, bucket.access)
    filler = leave_free(host, 100 * MIB)
    waking = asyncio.create_task(moved.unpause())
    while moved.vm.status != "io-error" or shutil.disk_usage(filler).free > 16 * MIB:
        await asyncio.sleep(0.1)
    filler.unlink()
    await waking

    assert [line async for line in moved.output()] == ["ready", "written", "intact"]


async def test_a_boot_that_finds_the_disk_full_fails_at_once_and_says_so(host):
    # No set-up names the image or its template, so eviction would remove the first as it fills, or make room.
    host.driver._evicting.cancel()
    await (await host.driver._artifacts.image(host.rig.shape.image)).blocks.fill()
    leave_free(host, MIB)

    with pytest.raises(StartFailed, match="the host's disk is full"):
        await host.driver.prepare(host.rig.shape.model_copy(update={"memory": GIB}))

    assert host.holdings() == []


async def test_a_new_agent_continues_a_guest_that_the_last_one_left_paused(host):
    guest = await host.start(NEIGHBOUR)
    assert await anext(guest.output()) == "ready"
    await guest.interrupt()
    # This is all that is left of an agent that is killed while a guest waits.
    host.driver._space._watching.cancel()
    await guest.vm.monitor.execute("stop")
    guest._listening.cancel()
    guest.vm.unwatch()
    await guest.vm._held.aclose()

    adopted = await host.new_driver().adopt()

    assert [line async for line in adopted[guest.vm.record.name].output()] == ["ready", "written", "intact"]
    await adopted[guest.vm.record.name].destroy()
