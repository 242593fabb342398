"""A job on the path that production uses: the real user data, the real unit, cgroup v2 and a confined guest."""

import asyncio
import gzip
import math
import socket

import pytest

from runyard.config.sections.network import DEFAULT_GUEST_NETWORK, NetworkPolicy
from runyard.config.units import GIB, MIB
from runyard.images.manifest import stored_name
from runyard.protocol.messages import MachineSpec, Setup, Shape, Start
from runyard_host.images.packing import BuildOutput, pack
from runyard_local.stack.hosts.guest_image import GuestBuilds
from runyard_local.standins.github import GitHub

pytestmark = [pytest.mark.guest, pytest.mark.full, pytest.mark.timeout(1800)]

# A guest that is emulated inside an emulated host takes minutes just to start its kernel. So the host's emulated CPU
# has AMD's virtualization extensions, and the guest is emulated only once. This machine's own KVM plays no part.
# Every CPU model that the agent offers has `vme`, which TCG lacks and a 64-bit guest never uses.
CPU_WITH_SVM = "qemu64,+svm,+npt,+vme,x-force-features=on"
# The host is told that its CPU runs at 12 GHz, which slows its clock, so the agent's deadlines hold on a busy machine.
# QEMU's `-icount` cannot do this. It delivers a nested guest's interrupts twice, which can deadlock its kernel.
SLOW_CLOCK = "tsc_early_khz=12000000 tsc=reliable"
OUTSIDE = "10.0.2.2"
"""QEMU's user network takes this address to the loopback of the test's namespace."""
INIT = b"""#!/bin/sh -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
mount -t devtmpfs none /dev
modprobe -a virtio_pci virtio_blk
mount -t ext4 -o noinit_itable /dev/vda /root
exec chroot /root sh -ec '
    mount -t devtmpfs none /dev; mount -t proc none /proc; mount -t sysfs none /sys
    modprobe -a virtio_console virtio_net
    exec python3 -I /usr/local/lib/runyard/loader.py'
"""
SCRIPT = 'exec 3<>/dev/tcp/{address}/{port}; id -un >&3; read word <&3; echo "heard $word"'
"""The job calls the test, and holds that connection until it is answered."""


def cpio_entry(name, content=b""):
    """An executable file, in the `newc` format of an initramfs."""
    fields = (0, 0o100755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
    header = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
    return b"".join(part + bytes(-len(part) % 4) for part in (header, content))


@pytest.fixture
def quick_builds(guest_builds, tmp_path):
    """The test image, with an init that starts only the guest's agent. Other tests boot the whole image."""
    image, initrd = guest_builds.image, tmp_path / "initrd"
    image.unpack("initrd", initrd)
    with initrd.open("ab") as archives:
        archives.write(gzip.compress(cpio_entry("init", INIT) + cpio_entry("TRAILER!!!")))
    for name in map(stored_name, ("kernel", "disk")):
        (tmp_path / name).symlink_to(image.directory / name)
    files = image.manifest.files | pack({"initrd": initrd}, tmp_path)
    return GuestBuilds(
        BuildOutput.seal(tmp_path, image.manifest.model_copy(update={"files": files})), guest_builds.bundle
    )


async def job_reaches(host, state):
    """Waits until the host is ready and reports the machine in that state, and fails if either can no longer be."""

    def settled(status):
        machine = status.machines.get("job")
        return status.state == "faulty" or (status.state == "ready" and machine and machine.state in (state, "exited"))

    status = await host.status(settled)
    assert (status.state, status.detail) == ("ready", "")
    assert status.machines["job"].state == state, status.machines["job"].detail
    return status.machines["job"]


async def confined_qemu(host):
    """Checks how the host's one QEMU is confined, and gives its process id."""
    pid = await host.run("pgrep -f '[q]emu-system'")
    arguments = await host.run(f"ps -ww -o args= -p {pid}")
    assert all(each in arguments for each in ("-accel kvm ", ",kvm-pv-unhalt=on,", ",vhost=on,"))
    group = await host.run(f"cut -d: -f3 /proc/{pid}/cgroup")
    assert group.endswith("/machine-job")
    assert "/runyard-agent.service" not in group
    # The kernel's thread that moves the guest's packets is charged to the machine too.
    assert await host.run(f"cut -d: -f3 /proc/$(pgrep -wx vhost-{pid})/cgroup") == group
    assert "max" not in await host.run(f"cd /sys/fs/cgroup{group}; cat memory.max pids.max cpu.max")
    lines = (await host.run(f"cat /proc/{pid}/status")).splitlines()
    facts = dict(line.split(":\t") for line in lines if ":\t" in line)
    assert (facts["Seccomp"], facts["NoNewPrivs"], int(facts["CapEff"], 16)) == ("2", "1", 0)
    assert "0" not in facts["Uid"].split()
    assert await host.run(f"grep -c : /proc/{pid}/net/dev") == "1"
    assert int(await host.run(f"cat /proc/{pid}/oom_score_adj")) >= 0
    return pid


async def test_a_machine_is_confined_under_systemd_and_outlives_its_agent(boot, real_agent, quick_builds, request):
    host = await boot("root store store", memory="3G", cpu=CPU_WITH_SVM, kernel_options=SLOW_CLOCK)
    with host.namespace.entered():
        github, listener = GitHub(assignment_needs_poll=False).__enter__(), socket.create_server(("127.0.0.1", 0))
    request.addfinalizer(github.__exit__)
    request.addfinalizer(listener.close)
    listener.setblocking(False)
    github.knobs.runner_url = github.url.replace("127.0.0.1", OUTSIDE)
    github.knobs.clock_tolerance = math.inf  # The host's clock falls behind this machine's.
    scale_set = github.add_scale_set("small")
    github.open_session(scale_set, capacity=1)
    shape = Shape(image=quick_builds.image.digest, vcpus=1, memory=512 * MIB, disk=2 * GIB)
    policy = NetworkPolicy(rules=[{"allow": [f"{OUTSIDE}/32"], "private": True}])
    host.cloud.agent, host.cloud.builds, host.cloud.keep = real_agent, quick_builds, ["job"]
    host.cloud.setup = Setup(bundle=quick_builds.bundle.digest, guest_network=DEFAULT_GUEST_NETWORK, shapes=[shape])

    await host.run(host.user_data())
    status = await host.status(lambda status: status.state != "preparing")
    assert (status.state, status.detail) == ("ready", "")
    spec, runner = MachineSpec(shape=shape, network=[policy]), github.add_runner(scale_set, "job")
    await host.cloud.send(Start(serial=2**62, name="job", spec=spec, jit_config=runner.jit_config))
    await job_reaches(host, "idle")
    job = github.queue_job("small", SCRIPT.format(address=OUTSIDE, port=listener.getsockname()[1]))
    await job_reaches(host, "busy")
    loop = asyncio.get_running_loop()
    call, _ = await host.unless_off(loop.sock_accept(listener))
    request.addfinalizer(call.close)
    assert await loop.sock_recv(call, 100) == b"runner\n"
    qemu = await confined_qemu(host)

    # A reload makes systemd set up the control groups afresh, and the machine's limits must outlast that too.
    restart = "systemctl daemon-reload && systemctl restart runyard-agent"
    for stop in (restart, "systemctl kill --kill-whom=main --signal=KILL runyard-agent"):
        agent = await host.run("systemctl show -P MainPID runyard-agent")
        await host.run(stop)
        await host.status(lambda status: not status.setup_id)
        await job_reaches(host, "busy")
        assert await host.run("systemctl show -P MainPID runyard-agent") not in (agent, "0")
        assert await confined_qemu(host) == qemu

    await loop.sock_sendall(call, b"enough\n")
    machine = await job_reaches(host, "exited")
    assert (machine.ending, machine.had_job) == ("completed", True)
    assert (job.result, job.output, job.runs) == ("succeeded", "heard enough\n", 1)
    await host.run("while pgrep -f '[q]emu-system' || ls -d /sys/fs/cgroup/*/machine-job; do sleep 1; done")
