"""Checks what makes jobs quick and cheap. When one of these fails, jobs usually still run, so nothing else tells."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from runyard.config.sections.docker_hub import HUB_URL
from runyard.config.units import GIB, MIB
from runyard.operator_api.selftest.views import Quote
from runyard.operator_api.views import EventView
from runyard.protocol.cache import SELF_TEST_REPOSITORY, results_url_of
from runyard.protocol.inspection import Inspection
from runyard.records.selftest import HostFacts
from runyard_cli.api.client import Api
from runyard_cli.commands.doctor.features import CACHE_REMEDIES, FACILITIES, SAMPLE_IMAGE
from runyard_cli.commands.selftest import feature_probe, probe
from runyard_cli.commands.selftest.guest import Guest, NotChecked, ProbeFailed
from runyard_cli.commands.selftest.run import POLL_INTERVAL
from runyard_cli.errors import Failure
from runyard_host.images.programs import RUNNER_DIRECTORY
from runyard_host.services import PORT as SERVICES_PORT

EVENT_WAIT = 20
"""A host tells the control plane of a problem with the cache within this many seconds."""

REMEDIES = {
    "blocks": "check that nothing between the hosts and S3, such as a proxy, refuses or slows requests for ranges",
    "templates": "allow the bucket's templates/ in any permissions boundary, service control policy and S3 endpoint",
    "huge_pages": FACILITIES["huge_pages"].remedy,
    "vhost": FACILITIES["vhost"].remedy,
    "usage": "give the provider the default `ami`, or one whose kernel shows a process's memory and swap in /proc",
    "swap": FACILITIES["swap"].remedy,
    "sharing": FACILITIES["pressure"].remedy,
    "system": "check what the image's `script` or `oci` changes, and see `runyard runners logs {runner}`",
    "tools": "see the log group /runyard/{name}/builds; set the image's `tools_mirror`, or drop the tool under `tools`",
    "mirror": "check `docker_hub.url` and that hosts reach it, and see the log group /runyard/{name}/hosts",
    "cache": "see `runyard events --runner {runner}`, and check that the hosts reach the bucket and GitHub",
    "kept_disks": "have the image's `script` leave the kernel and Docker's storage as they are, or remove `disks`",
}


@dataclass(frozen=True)
class Features:
    """Each check returns what it has found, or raises `ProbeFailed` or `NotChecked`."""

    api: Api
    quote: Quote
    host: HostFacts
    guest: Guest
    runner: str

    def checks(self) -> dict[str, Callable[[], str]]:
        return {name: getattr(self, f"_{name}") for name in REMEDIES}

    @property
    def _inspection(self) -> Inspection:
        if not self.host.inspection:
            raise NotChecked("the host did not describe its guest")
        return self.host.inspection

    def _host_fault(self, cause: str) -> Exception:
        """The local stack runs on a person's own computer, whose kernel and swap it must leave as they are."""
        return NotChecked(f"{cause} on this computer") if self.api.target.local else ProbeFailed(cause)

    def _blocks(self) -> str:
        seen = self._inspection
        if seen.image_problem:
            raise ProbeFailed(f"the image's blocks do not arrive: {seen.image_problem}")
        if not seen.image_whole:
            raise ProbeFailed("the rest of the image had not arrived two minutes after the runner had connected")
        return (
            f"the guest started on {seen.blocks_read:,} of the image's {seen.image_blocks:,} blocks, "
            "and the rest has arrived since"
        )

    def _templates(self) -> str:
        seen = self._inspection
        if seen.template_problem:
            raise ProbeFailed(f"the host {seen.template_problem}")
        if not seen.templates_exchanged:
            raise NotChecked("the host found no template, and had not published its own when the guest started")
        return "a template has passed between the host and the bucket, so later hosts need not boot one"

    def _huge_pages(self) -> str:
        seen = self._inspection
        found = f"{seen.huge_memory // MIB:,} of the guest's {seen.memory // MIB:,} MiB are on huge pages"
        if seen.huge_memory < seen.memory / 2:
            raise self._host_fault(f"only {found}")
        return found

    def _vhost(self) -> str:
        if not self._inspection.vhost:
            raise self._host_fault("there is no /dev/vhost-net, so QEMU copies each packet itself")
        return "the host's kernel moves the guest's packets"

    def _usage(self) -> str:
        if not (load := self.host.load):
            raise ProbeFailed("the host reports nothing of what its guest uses, so each job counts at its full size")
        needed = self.guest.call(feature_probe, "memory")["in_use"]
        found = f"the host counts {load.memory // MIB:,} MiB for the guest, which itself counts {needed // MIB:,} MiB"
        if load.memory < needed / 2:
            raise ProbeFailed(f"{found}, so hosts would take more jobs than they can hold")
        return f"{found} without its page cache"

    def _swap(self) -> str:
        swap, planned = self.host.swap or 0, self.host.planned_swap
        if not planned:
            raise NotChecked("the provider sets `cpu_overcommit`, so its hosts are not shared by use")
        if swap < planned / 2:
            raise self._host_fault(f"there are {swap / GIB:.0f} GiB of swap in place of {planned / GIB:.0f} GiB")
        return f"{swap / GIB:.0f} GiB of swap back the guests' memory"

    def _sharing(self) -> str:
        if not self.guest.call(feature_probe, "memory")["reports_free_pages"]:
            cause = "the guest does not give the memory that it frees back to the host"
            raise ProbeFailed(cause, "use an image whose kernel is Linux 5.7 or later, and has virtio_balloon")
        if not self._inspection.stalls_counted:
            raise self._host_fault("the time that a guest loses to its neighbours is not counted")
        return "the guest gives back the memory that it frees, and the host counts the time that it loses to others"

    def _system(self) -> str:
        found = self.guest.call(feature_probe, "system")
        failed = f"; these units have failed: {', '.join(units)}" if (units := found["failed_units"]) else ""
        return ", ".join(found["true"]) + failed

    def _tools(self) -> str:
        seen = self._inspection
        if seen.tools_problem:
            raise ProbeFailed(f"the image {seen.tools_problem}")
        if not (names := self.guest.call(feature_probe, "tools", *seen.tools)["names"]):
            raise NotChecked("the image has none of the built-in tools")
        return f"the image has all of its tools, and a step finds {', '.join(names)}"

    def _mirror(self) -> str:
        if not self.quote.mirror:
            raise NotChecked("the mirror of Docker Hub is turned off")
        mirrors = self.guest.call(feature_probe, "docker_mirrors")["mirrors"]
        if not mirrors:
            cause = "the guest's Docker does not know of the host's mirror"
            raise ProbeFailed(cause, "have the image's `script` give dockerd no flag for registries or mirrors")
        if not mirrors[0].endswith(f":{SERVICES_PORT}/"):
            raise NotChecked("the image has mirrors of its own")
        if self.api.target.local and self.quote.mirror == HUB_URL:
            raise NotChecked("Docker knows of the mirror, but the local stack has no stand-in for Docker Hub")
        try:
            size = self.guest.call(feature_probe, "pull", mirrors[0], SAMPLE_IMAGE)["bytes"]
        except ProbeFailed as failure:
            if "network policy" in failure.cause:
                raise NotChecked("the runner's network policy does not allow Docker Hub") from None
            raise
        return f"Docker knows of the mirror, which served the {size:,} bytes of {SAMPLE_IMAGE}"

    def _cache(self) -> str:
        if not self.quote.cache_site:
            raise NotChecked("the scale set has `cache: github`")
        # A guest knows the stand-in for GitHub by another address than this computer does.
        site = self.guest.call(probe, "connect")["server"] if self.api.target.local else self.quote.cache_site
        if not (found := self.guest.call(feature_probe, "cache_address", RUNNER_DIRECTORY, results_url_of(site))):
            raise NotChecked("the runner has a proxy, so its actions use GitHub's cache")
        try:
            size = self.guest.call(feature_probe, "use_cache", found["address"], self.runner)["bytes"]
        except ProbeFailed as failure:
            raise self._explained(failure) from None
        finally:
            # If no entry was begun, the API refuses this. One that is left expires as any other does.
            with suppress(Failure):
                self.api.change("operate/cache/remove", repository=SELF_TEST_REPOSITORY)
        return (
            f"the runner's Node finds the host's cache, {size // MIB} MiB went to the bucket and came back, "
            "and GitHub's cache and its keys for tokens can be reached"
        )

    def _explained(self, failure: ProbeFailed) -> ProbeFailed:
        """The host hides its problems from a job, and tells the control plane of them."""
        deadline = time.monotonic() + EVENT_WAIT
        while True:
            for event in self.api.page("events", EventView, runner=self.runner).items:
                if event.action == "cache_degraded":
                    remedy = CACHE_REMEDIES.get(str(event.attributes.get("problem")))
                    return ProbeFailed(f"{failure.cause}: {event.message.partition(': ')[2]}", remedy)
            if time.monotonic() >= deadline:
                return failure
            time.sleep(POLL_INTERVAL)

    def _kept_disks(self) -> str:
        try:
            self.guest.call(feature_probe, "kept_disks", *(self.quote.disks or ["docker"]))
        except ProbeFailed as failure:
            if not self.quote.disks:
                raise NotChecked(f"the scale set has no `disks`, and {failure.cause}") from None
            raise
        return "the guest has all that a kept disk needs; none was attached, since that takes a job"
