"""Decides what to build and what to delete, as a pure function of the configuration, the state and the time."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from runyard.config import Config
from runyard.config.oci_reference import OciReference
from runyard.config.units import format_duration
from runyard.images.manifest import Receipt
from runyard.images.runner import ActionsRunner, runner_for, version_order
from runyard.protocol.base import Digest, Message
from runyard.records import Catalog, Event, ImageHealth
from runyard.records.catalog import BUNDLE, BuildAttempt, ImageBuild, TagState

DAY = 86_400
REBUILD_AFTER = 7 * DAY
REBUILD_FAULTY_AFTER = DAY
BUILD_TIMEOUT = 2 * 3600
QUEUE_TIMEOUT = 4 * 3600
"""A build may be queued for this long, since an account may be limited to one build at a time."""
FIRST_RETRY = 300
LAST_RETRY = DAY // 2
GRACE = 14 * DAY
"""A build that nothing needs is kept for this long, so that it can still be pinned."""
MAX_FAILURE = 1000


class BuildOrder(Message):
    """The instructions for one run of CodeBuild."""

    token: str
    name: str
    runner: ActionsRunner | None = None
    """The Actions runner to put in the image. This is None for the bundle."""
    previous: Digest | None = None
    """This is the build that runners use now, whose tools the new one must not lose."""


class Deployed(Message):
    """The hashes of the build's inputs, which only the machine that deployed could read."""

    builder: str
    recipes: dict[str, str]
    """The hash of each image's recipe, by the image's name."""


@dataclass(frozen=True)
class Observed:
    """The state that a decision about builds starts from."""

    catalog: Catalog
    receipts: Mapping[str, Receipt] = field(default_factory=dict)
    """The receipts in the bucket, by their builds' tokens."""
    ended: Mapping[str, str] = field(default_factory=dict)
    """This is what CodeBuild says of each finished build, by token. Such a build has failed unless it has a receipt."""
    verdicts: Mapping[str, ImageHealth] = field(default_factory=dict)
    in_use: Collection[str] = ()


@dataclass(frozen=True)
class Decision:
    """The new catalog, the builds to start and the events to write."""

    catalog: Catalog
    """The new catalog, which must be stored before any build is started."""
    orders: list[BuildOrder]
    events: list[Event]


def needed_builds(config: Config) -> list[str]:
    """Returns `BUNDLE` and the names of the images that guests start from, or nothing if no provider has guests."""
    names: dict[str, None] = {}
    for provider in config.providers:
        if provider.runs_guests:
            runners = [runner for _, runner in config.runners_on(provider)] or [provider.runner]
            names |= dict.fromkeys([BUNDLE, *(runner.image for runner in runners)])
            names |= dict.fromkeys(config.images if "workspaces" in provider.serves else [])
    return list(names)


def called(name: str) -> str:
    """Returns what messages call an image or the bundle."""
    return "the hosts' bundle" if name == BUNDLE else f"image {name}"


def pin_of(config: Config, name: str) -> str | None:
    """Returns the digest of the build that the image is pinned to, if it is pinned."""
    return None if name == BUNDLE else config.images[name].digest


def followed_tag(config: Config, name: str) -> str | None:
    """Returns the image's `oci` if it names a tag, and the image is not pinned."""
    text = None if name == BUNDLE or pin_of(config, name) else config.images[name].oci
    return text if text and not OciReference.parse(text).digest else None


def with_build(catalog: Catalog, name: str, build: ImageBuild) -> Catalog:
    builds = [build, *(other for other in catalog.builds(name) if other.digest != build.digest)]
    return _with_builds(catalog, name, sorted(builds, key=lambda each: -each.built_at))


def decide(config: Config, deployed: Deployed, observed: Observed, now: float) -> Decision:
    return _Pass(config, deployed, observed, now).run()


class _Pass:
    """The working state of one decision."""

    def __init__(self, config: Config, deployed: Deployed, observed: Observed, now: float) -> None:
        self.config, self.deployed, self.observed, self.now = config, deployed, observed, now
        self.catalog = observed.catalog
        self.attempts = dict(self.catalog.attempts)
        self.failures = {name: why for name, why in self.catalog.failures.items() if name in self.attempts}
        self.orders: list[BuildOrder] = []
        self.events: list[Event] = []

    def run(self) -> Decision:
        for receipt in self.observed.receipts.values():
            self._record_receipt(receipt)
        for name, attempt in list(self.attempts.items()):
            if attempt.retry_at is None:
                self._follow(name, attempt)
        needed = needed_builds(self.config)
        for name in needed:
            self._keep_current(name)
        for name in [name for name in self.attempts if name not in needed]:
            self._forget(name)
        self._age_builds(needed)
        return Decision(self.catalog.but(attempts=self.attempts, failures=self.failures), self.orders, self.events)

    def _record_receipt(self, receipt: Receipt) -> None:
        name, build = receipt.name, receipt.build
        if build and all(build.digest != known.digest for known in self.catalog.builds(name)):
            self.catalog = with_build(self.catalog, name, build)
            runner = f", with Actions runner {build.runner_version}" if build.runner_version else ""
            problem = f", but {build.problem}" if build.problem else ""
            message = f"{called(name)} is built as {build.digest[:12]}{runner}{problem}"
            self._add_event(name, "built", message, digest=build.digest)

    def _follow(self, name: str, attempt: BuildAttempt) -> None:
        receipt = self.observed.receipts.get(attempt.token)
        problem = receipt.error if receipt else self.observed.ended.get(attempt.token)
        if problem is None and self.now - attempt.started_at > QUEUE_TIMEOUT + BUILD_TIMEOUT:
            problem = "CodeBuild never reported its end"
        if problem is None:
            return
        # A success is paused too, or one that somehow leaves its goal unmet would be repeated without end.
        pause = min(FIRST_RETRY << attempt.failures, LAST_RETRY)
        self.attempts[name] = attempt.but(failures=attempt.failures + 1, retry_at=self.now + pause)
        if receipt and receipt.build:
            self.failures.pop(name, None)
        else:
            why = self.failures[name] = problem[:MAX_FAILURE]
            message = f"{called(name)} failed to build, and is tried again in {format_duration(pause)}: {why}"
            self._add_event(name, "build_failed", message)

    def _keep_current(self, name: str) -> None:
        runner = None if name == BUNDLE else runner_for(self.config.images[name], self.catalog.runner)
        if name != BUNDLE and runner is None:
            self.failures[name] = f"the newest Actions runner is not known: {self.catalog.runner_problem}"
            return
        parts = (name, self.deployed.builder, self.deployed.recipes.get(name), runner and runner.model_dump_json())
        goal, attempt = _hash(*parts, *filter(None, [self._tag(name).digest])), self.attempts.get(name)
        previous = next((build.digest for build in self.catalog.builds(name) if not self._rejected(build)), None)
        if attempt and attempt.retry_at is None:
            if attempt.build_id is None:  # The pass that recorded it may have died before starting it.
                self.orders.append(BuildOrder(token=attempt.token, name=name, runner=runner, previous=previous))
            return
        if not (reason := self._why_build(name, runner)):
            self._forget(name)
            return
        if attempt and attempt.goal == goal and self.now < (attempt.retry_at or 0):
            return
        failures = attempt.failures if attempt and attempt.goal == goal else 0
        token = _hash(goal, self.now)
        self.attempts[name] = BuildAttempt(token=token, goal=goal, started_at=self.now, failures=failures)
        self.orders.append(BuildOrder(token=token, name=name, runner=runner, previous=previous))
        self._add_event(name, "building", f"{called(name)} is being built: {reason}")

    def _why_build(self, name: str, runner: ActionsRunner | None) -> str | None:
        pin = pin_of(self.config, name)
        newest = next(iter(self.catalog.candidates(name, pin)), None)
        if newest is None:
            return "there is no build yet"
        if not pin and newest.recipe != self.deployed.recipes.get(name, ""):
            return "its configuration has changed"
        if newest.builder != self.deployed.builder:
            return "this release of Runyard builds it differently"
        if runner and runner.version != newest.runner_version:
            fixed = self.config.images[name].runner_version
            if fixed or version_order(runner.version) > version_order(newest.runner_version):
                return f"it needs Actions runner {runner.version}"
        if pin:
            return None
        tag, may_repeat = self._tag(name), self.now - newest.built_at >= REBUILD_FAULTY_AFTER
        # A build that ended after the move was seen may have begun before it. It may also be unable to follow the tag.
        if tag.digest not in (None, newest.oci_digest) and (tag.seen_since > newest.built_at or may_repeat):
            return f"{self.config.images[name].oci} has moved"
        if self._rejected(newest) and may_repeat:
            return "the runners of its newest build did not connect"
        if newest.problem and may_repeat:
            return "its newest build could not install every tool"
        return "it is a week old" if self.now - newest.built_at >= REBUILD_AFTER else None

    def _tag(self, name: str) -> TagState:
        return self.catalog.tags.get(followed_tag(self.config, name) or "") or TagState(checked_at=0)

    def _age_builds(self, needed: list[str]) -> None:
        keep = {*self.observed.in_use, *(image.digest for image in self.config.images.values())}
        for name in needed:
            builds = self.catalog.candidates(name, pin_of(self.config, name))
            usable = [build for build in builds if not self._rejected(build)]
            proven = [b for b in usable if (verdict := self.observed.verdicts.get(b.digest)) and verdict.proven]
            keep |= {build.digest for build in (*builds[:1], *usable[:1], *proven[:1])}
        for name in (BUNDLE, *self.catalog.images):
            left = []
            for build in self.catalog.builds(name):
                since = None if build.digest in keep else build.unneeded_since or self.now
                if since is None or self.now - since < GRACE:
                    left.append(build.but(unneeded_since=since))
                else:
                    message = f"build {build.digest[:12]} of {called(name)} is deleted, since nothing needs it"
                    self._add_event(name, "deleted", message, digest=build.digest)
            self.catalog = _with_builds(self.catalog, name, left)

    def _rejected(self, build: ImageBuild) -> bool:
        return bool((verdict := self.observed.verdicts.get(build.digest)) and verdict.rejected)

    def _forget(self, name: str) -> None:
        self.attempts.pop(name, None)
        self.failures.pop(name, None)

    def _add_event(self, name: str, action: str, message: str, **attributes: str | int | float) -> None:
        event = Event(at=self.now, kind="image", name=name, action=action, message=message, attributes=attributes)
        self.events.append(event)


def _with_builds(catalog: Catalog, name: str, builds: list[ImageBuild]) -> Catalog:
    if name == BUNDLE:
        return catalog.but(bundles=builds, bundle=builds[0].digest if builds else None)
    return catalog.but(images={key: each for key, each in (catalog.images | {name: builds}).items() if each})


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
