"""Boots the test image as a host, in a network namespace that holds only the `Cloud`."""

import asyncio
import contextlib
import hashlib
import socket
import subprocess
from pathlib import Path

import pytest
from aiohttp import web

from runyard.config import Provider
from runyard.config.units import GIB
from runyard_infra.boot import user_data
from runyard_infra.packaging import Packages
from runyard_local.stack.hosts.namespaces import Namespace
from tests.infra.boot.cloud import PORT, REGION, URL, Cloud

DISK = 2 * GIB
_NOT_NEEDED = ("docker.service", "docker.socket", "containerd.service", "systemd-binfmt.service")
_UNIT = "[Service]\nExecStart=/bin/sh /obey.sh\nKillMode=process\n"


@pytest.fixture(scope="session")
def ami(guest_builds, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ami")
    for name in ("kernel", "initrd", "disk"):
        guest_builds.image.unpack(name, directory / name)
    (directory / "obey.service").write_text(_UNIT)
    edits = (
        f"write {Path(__file__).with_name('obey.sh')} obey.sh\ncd /etc/systemd/system\nwrite obey.service obey.service"
    )
    for command in (["resize2fs", "-f", "disk", "2G"], ["tune2fs", "-L", "root", "disk"], ["debugfs", "-wf-", "disk"]):
        subprocess.run(command, cwd=directory, input=edits, text=True, check=True, capture_output=True)
    yield directory
    (directory / "disk").unlink()


@pytest.fixture(scope="session")
def real_agent():
    packages = Packages()  # Its files last only as long as it does.
    return packages.agent("x86_64").read_bytes()


class Host:
    def __init__(self, cloud, qemu, directory, namespace):
        self.cloud, self.qemu, self.directory, self.namespace = cloud, qemu, directory, namespace

    def user_data(self, isolation="vm", **changes):
        arguments = {
            "installation": "test",
            "provider": Provider(name="hosts", isolation=isolation),
            "region": REGION,
            "agent_bucket": "assets",
            "agent_key": "agent.zip",
            "agent_sha256": hashlib.sha256(self.cloud.agent).hexdigest(),
            "join_url": f"{URL}/join",
            "socket_url": f"{URL.replace('http', 'ws')}/socket",
            "metadata_url": URL,
            "bucket_url": URL + "/{bucket}",
        }
        return user_data(**arguments | changes)

    async def run(self, script):
        """Runs a script on the host, and returns what it printed."""
        self.cloud.commands.put_nowait(script)
        code, output = await self.unless_off(self.cloud.results.get())
        assert code == 0, output
        return output.strip()

    async def status(self, condition):
        return await self.unless_off(self.cloud.status(condition))

    async def powers_off_after(self, script):
        self.cloud.commands.put_nowait(script)
        assert await self.qemu.wait() == 0
        assert "Power down" in self.console

    async def unless_off(self, work):
        tasks = [asyncio.ensure_future(work), asyncio.ensure_future(self.qemu.wait())]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        assert tasks[0] in done, f"the host is off:\n{self.console[-3000:]}"
        return tasks[0].result()

    @property
    def console(self):
        return (self.directory / "console").read_text(errors="replace")


def _disk_options(ami, directory, disks, size):
    for index, kind in enumerate(disks):
        if kind == "root":
            drive = f"file={ami / 'disk'},snapshot=on"
        else:
            with (directory / f"{kind}{index}").open("wb") as file:
                file.truncate(size)
            drive = f"file={file.name},cache=unsafe"
        serial = f"{'AWS' if kind == 'store' else 'vol'}{index}"
        yield from (
            "-drive",
            f"{drive},format=raw,if=none,id=d{index}",
            "-device",
            f"nvme,drive=d{index},serial={serial}",
        )


@pytest.fixture
async def boot(ami, guest_builds, tmp_path):
    """Takes the disks in bus order: `root`, `store` for instance store, `ebs` for another volume."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(disks, memory="1G", cpu="qemu64", more=(), disk=DISK, masked=_NOT_NEEDED, kernel_options=""):
            namespace = stack.enter_context(contextlib.closing(Namespace()))
            with namespace.entered():
                listener = socket.create_server(("127.0.0.1", PORT))
            cloud = Cloud(guest_builds)
            server = web.AppRunner(cloud.app, access_log=None, shutdown_timeout=0.1)
            await server.setup()
            stack.push_async_callback(server.cleanup)
            await web.SockSite(server, listener).start()
            options = (
                "root=LABEL=root rw console=ttyS0 net.ifnames=0 quiet panic=-1 mitigations=off apparmor=0 "
                f"no_timer_check fsck.mode=skip systemd.wants=obey.service {kernel_options} "
                + " ".join(f"systemd.mask={unit}" for unit in masked)
            )
            qemu = await asyncio.create_subprocess_exec(
                *namespace.prefix,
                *("qemu-system-x86_64", "-machine", "q35", "-accel", "tcg", "-cpu", cpu, "-m", memory),
                *("-nodefaults", "-display", "none", "-no-reboot", "-serial", f"file:{tmp_path / 'console'}"),
                *("-kernel", ami / "kernel", "-initrd", ami / "initrd", "-append", options),
                *("-netdev", "user,id=n", "-device", "virtio-net-pci,netdev=n,romfile=", "-device", "virtio-rng-pci"),
                *_disk_options(ami, tmp_path, disks.split(), disk),
                *more,
                stdin=subprocess.DEVNULL,
            )
            stack.push_async_callback(qemu.wait)
            stack.callback(lambda: qemu.returncode is None and qemu.kill())
            return Host(cloud, qemu, tmp_path, namespace)

        yield start
