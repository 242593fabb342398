"""Presents the catalog of builds, and its problems, for people to read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Self

from runyard.config import Config
from runyard.config.units import format_duration
from runyard.images.decisions import DAY, called, needed_builds, pin_of
from runyard.records import Catalog, ImageHealth
from runyard.records.base import FrozenModel
from runyard.records.catalog import BUNDLE, ImageBuild

if TYPE_CHECKING:  # The command imports this module, and has no need of the planner.
    from runyard.operator_api.snapshot import Snapshot

RUNNER_LIFE = 30 * DAY
"""GitHub accepts older runners for this long after a new release."""
RUNNER_WARNING = DAY
"""A runner that is this far behind is reported, since an image is normally rebuilt within hours of a release."""


class BuildView(FrozenModel):
    """One row of `runyard image ls`."""

    name: str
    """The image's name, or `bundle`."""
    digest: str | None = None
    state: str
    """A build is `current`, `pinned`, `rejected` or `older`.

    A row without a digest is `building`, `failed` or `missing`.
    """
    at: datetime | None = None
    """This is when the build finished, or when it began if it has not."""
    runner_version: str | None = None
    size: int | None = None
    proven: bool = False
    """Whether a runner from this build has connected to GitHub."""


class BuildList(FrozenModel):
    """The answer to `runyard image ls`."""

    builds: list[BuildView]
    newest_runner: str | None
    problems: list[str]


@dataclass(frozen=True)
class CatalogListing:
    """Describes the catalog as it stands at one moment."""

    config: Config
    catalog: Catalog
    verdicts: Mapping[str, ImageHealth]
    now: float

    @classmethod
    def of(cls, snapshot: "Snapshot") -> Self:
        catalog = snapshot.state.get(Catalog, "catalog") or Catalog()
        return cls(snapshot.config, catalog, snapshot.state.table(ImageHealth), snapshot.now)

    def view(self) -> BuildList:
        names = dict.fromkeys([*needed_builds(self.config), BUNDLE, *self.catalog.images])
        return BuildList(
            builds=[row for name in names for row in self._rows(name)],
            newest_runner=self.catalog.runner.version if self.catalog.runner else None,
            problems=list(self.problems()),
        )

    def problems(self) -> Iterator[str]:
        for name in needed_builds(self.config):
            if failure := self.catalog.failures.get(name):
                yield f"{called(name)} failed to build: {failure}; see the log group /runyard/{self.config.name}/builds"
            if (current := self._current(name)) is None:
                yield f"{called(name)} is not built yet, and no host that needs it is launched until it is"
                continue
            best = self.catalog.candidates(name, pin_of(self.config, name))[0]
            if why := self._verdict(best).rejected:
                instead = "there is no other" if current == best else f"{current.digest[:12]} is used instead"
                yield f"build {best.digest[:12]} of {called(name)} is rejected, and {instead}: {why}"
            if current.problem:
                yield f"{called(name)} {current.problem}; it is built again daily, or drop the tool under `tools`"
            yield from self._runner_age(name, current.runner_version)
        for text, tag in self.catalog.tags.items():
            if tag.problem:
                yield f"the last look at {text} failed, so only the weekly build follows it: {tag.problem}"
        if self.catalog.runner_problem:
            yield f"the last look for a new Actions runner failed: {self.catalog.runner_problem}"

    def failed(self) -> list[str]:
        """Returns the names of the needed images whose last build failed or is rejected."""
        needed = needed_builds(self.config)
        best = {name: self.catalog.candidates(name, pin_of(self.config, name))[:1] for name in needed}
        rejected = {name for name, builds in best.items() if any(self._verdict(each).rejected for each in builds)}
        return [name for name in best if name in rejected or name in self.catalog.failures]

    def behind(self) -> float:
        """Returns for how many seconds an image in use may have lacked the newest Actions runner.

        Time in which GitHub could not be asked counts too.
        """
        builds = filter(None, map(self._current, needed_builds(self.config)))
        since = [self.catalog.superseded.get(build.runner_version, self.now) for build in builds]
        return self.now - min([*since, self.catalog.runner_checked_at or self.now])

    def _runner_age(self, name: str, version: str) -> Iterator[str]:
        behind = self.now - self.catalog.superseded.get(version, self.now)
        if behind >= RUNNER_WARNING:
            days = (RUNNER_LIFE - behind) // DAY
            when = f"will refuse within {format_duration((days + 1) * DAY)}" if days >= 0 else "refuses by now"
            remedy = "change its runner_version" if self.config.images[name].runner_version else "it needs a good build"
            yield f"{called(name)} has Actions runner {version}, which GitHub {when}; {remedy}"

    def _rows(self, name: str) -> Iterator[BuildView]:
        needed = name in needed_builds(self.config)
        current = self._current(name) if needed else None
        if attempt := self.catalog.attempts.get(name):
            yield BuildView(name=name, state="failed" if attempt.retry_at else "building", at=attempt.started_at)
        elif needed and not current:
            yield BuildView(name=name, state="missing")
        # An image may be pinned to a build that was made under another name.
        builds = {build.digest: build for build in (*self.catalog.builds(name), current) if build}
        for build in builds.values():
            verdict = self._verdict(build)
            pinned = any(image.digest == build.digest for image in self.config.images.values())
            states = {"rejected": verdict.rejected, "current": build == current, "pinned": pinned, "older": True}
            yield BuildView(
                name=name,
                digest=build.digest,
                state=next(state for state, holds in states.items() if holds),
                at=build.built_at,
                runner_version=build.runner_version or None,
                size=build.size,
                proven=verdict.proven,
            )

    def _current(self, name: str) -> ImageBuild | None:
        builds = self.catalog.candidates(name, pin_of(self.config, name))
        return min(builds, key=lambda build: bool(self._verdict(build).rejected), default=None)

    def _verdict(self, build: ImageBuild) -> ImageHealth:
        return self.verdicts.get(build.digest) or ImageHealth(key=build.digest)
