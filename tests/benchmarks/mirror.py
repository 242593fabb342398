"""Times skopeo's pulls through a host's mirror of Docker Hub, and straight from `docker-registry` on the same disk."""

import argparse
import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import aiohttp

from runyard.config.sections.network import BUILT_IN_POLICIES
from runyard.config.units import MIB
from runyard.protocol.docker_hub import CONTENT
from runyard.protocol.messages import MachineSpec, Shape
from runyard_host.services.link import Caller
from tests.benchmarks.cache import BUCKET_RATE, peak_mib, settle
from tests.benchmarks.rig import prices
from tests.benchmarks.rig.actions_cache import actions_cache
from tests.benchmarks.rig.capped import capped
from tests.host.services.cache.rig import Host, eventually
from tests.host.services.docker_hub.hub import ControlPlane, Hub, real_registry

SMALL_MIB = 4
SOURCES = ("upstream", "host", "bucket")
_SPEC = MachineSpec(shape=Shape(image=None, vcpus=1, memory=1, disk=1), network=[BUILT_IN_POLICIES["internet"]])


class Run:
    """Times the client with one image, whose only layer does not compress."""

    def __init__(self, site, mib):
        self.site, self.mib, self.repository = site, mib, f"library/image-{mib}"
        self.seconds, self.peaks, self.sizes = defaultdict(list), [], []

    async def push(self):
        files = {"file": os.urandom(self.mib * MIB)}
        image = await self.site.hub.push(self.repository, "latest", files, layers=1, compression=0)
        self.sizes = sorted(map(len, image.values()))

    @contextlib.asynccontextmanager
    async def new_host(self, name):
        """Yields a host with an empty disk and one machine, whose service has started."""
        with tempfile.TemporaryDirectory(dir=self.site.disk) as directory:
            host = Host(self.site.installation, name, Path(directory))
            host.ask, host.callers["127.0.0.1"] = self.site.control_plane.ask, Caller(name=name, spec=_SPEC)
            async with host.as_process():
                (await self.site.http.get(f"{host.url}/v2/", raise_for_status=True)).release()
                yield host
                self.peaks.append(peak_mib(host))

    async def pull(self, name, server):
        """The client checks every digest. It knows only this server, so it fails if the mirror refuses."""
        await asyncio.to_thread(settle, 3 * self.mib * MIB)
        image = f"docker://{server.removeprefix('http://')}/{self.repository}"
        with tempfile.TemporaryDirectory(dir=self.site.memory) as folder:
            command = ["skopeo", "--insecure-policy", "copy", "--quiet", "--src-tls-verify=false", "--src-no-creds"]
            began = time.monotonic()
            skopeo = await asyncio.create_subprocess_exec(*command, image, f"dir:{folder}", env={"PATH": os.defpath})
            assert await skopeo.wait() == 0
            self.seconds[name].append(seconds := time.monotonic() - began)
        print(f"{self.mib:5} MiB from {name:10}{seconds:8.2f} s", file=sys.stderr)

    async def until_shared(self):
        async def shared():
            return len(await self.site.installation.objects(CONTENT)) == len(self.sizes)

        await eventually(shared)

    async def check_fetched(self, host, expected):
        """Checks by the machine's counts that the host has fetched this many bytes from upstream."""

        async def reported():
            report = self.site.control_plane.reports.get(host.name)
            return report if report and report.use.mirror_bytes >= self.sizes[-1] else None

        report = await eventually(reported)
        assert (report.use.docker_hub_bytes, report.problems) == (expected, {}), report

    async def measure(self, rounds):
        await self.push()
        async with self.new_host(f"first-{self.mib}") as host:
            await self.pull("upstream", host.url)
            await self.until_shared()
            for _ in range(rounds):
                await self.pull("floor", self.site.registry)
                await self.pull("host", host.url)
            await self.check_fetched(host, sum(self.sizes))
        async with self.new_host(f"second-{self.mib}") as host:
            await self.pull("bucket", host.url)
            await self.check_fetched(host, 0)
        await self.site.installation.storage.remove_objects(await self.site.installation.objects())
        seconds = {name: statistics.median(times) for name, times in self.seconds.items()}
        ratios = {f"{source}_ratio_to_floor": seconds[source] / seconds["floor"] for source in SOURCES}
        return ratios | {f"{name}_s": value for name, value in seconds.items()} | {"service_peak_mib": max(self.peaks)}


async def measure(disk, memory, options):
    async with contextlib.AsyncExitStack() as stack:
        installation = await stack.enter_async_context(actions_cache(memory))
        installation.endpoint = stack.enter_context(capped(installation.endpoint, BUCKET_RATE, each_connection=True))
        http, registry = (
            await stack.enter_async_context(aiohttp.ClientSession()),
            stack.enter_context(real_registry(disk)),
        )
        # The hosts go straight to the registry, since the front that imitates Docker Hub holds each blob in memory.
        hub = Hub(http, registry)
        hub.url = registry
        control_plane = ControlPlane(None, hub, None, None, None)
        control_plane.access.lend = lambda host: installation.access.lend(host, None)
        servers = {"installation": installation, "registry": registry, "hub": hub, "control_plane": control_plane}
        site = SimpleNamespace(disk=disk, memory=memory, http=http, **servers)
        sizes = {"small": SMALL_MIB, "quarter": options.mib // 4, "large": options.mib}
        return {name: await Run(site, mib).measure(options.rounds) for name, mib in sizes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512, help="the large image's size")
    parser.add_argument("--rounds", type=int, default=3, help="how often the floor and the host's disk are timed")
    options = parser.parse_args()
    if options.mib // 4 <= SMALL_MIB or options.rounds < 1:
        parser.error(f"give --mib at least {4 * (SMALL_MIB + 1)}, and --rounds at least 1")
    # The bucket lies in memory, since S3 does not share the host's disk. So does what the client writes, since its
    # flushes would hide the differences between the servers.
    with tempfile.TemporaryDirectory() as disk, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        measured = asyncio.run(measure(Path(disk), Path(memory), options))
    figures = {image: {name: round(value, 2) for name, value in each.items()} for image, each in measured.items()}
    rows = [[name, *(f"{each[name]:.2f}" for each in figures.values())] for name in figures["large"]]
    prices.show(["Image", *figures], rows)
    prices.conclude(figures)


if __name__ == "__main__":
    main()
