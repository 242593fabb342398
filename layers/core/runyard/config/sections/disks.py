"""A scale set's `disks`, and the `kept_disks` section that bounds them all."""

from itertools import permutations
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from runyard.config.base import OneOrMore, Section, matching
from runyard.config.units import Duration, Size, between, written

BUILT_IN = ("docker", "git", "tools")
MAX_DISKS = 16
TOOL_CACHE = "/opt/hostedtoolcache"

_SYSTEM = (
    *("/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/var/run"),
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/sbin", "/usr/local/bin"),
)
_NEVER_KEPT = {
    **dict.fromkeys(_SYSTEM, "belongs to the system"),
    "/usr/local/lib/runyard": "holds Runyard's own programs",
    "/home/runner/actions-runner": "holds the runner and its credentials",
    "/home/runner/work": "is emptied by actions/checkout, so have the tool write its cache somewhere else",
    "/var/lib/docker": "is kept by writing `docker`",
    "/var/lib/containerd": "holds Docker's containers",
}


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.removesuffix("/") + "/")


def _keepable(name: str) -> str:
    if name in BUILT_IN:
        return name
    parts = [part for part in name.replace("~", "/home/runner").split("/") if part not in ("", ".")]
    path = "/" + "/".join(parts)
    if ".." in parts:
        raise ValueError(f"{name} has `..` in it; write the folder's own path")
    for folder, reason in _NEVER_KEPT.items():
        if _is_within(path, folder) or _is_within(folder, path):
            raise ValueError(f"{name} cannot be kept, since {folder} {reason}")
    return path


class Disk(Section):
    """Each entry is something that is kept between jobs. Its bare name is enough."""

    name: Annotated[
        str,
        matching(
            r"docker|git|tools|~?/[A-Za-z0-9_.+@/ -]{0,200}",
            "use docker, git, tools, or a folder's path such as /home/runner/.gradle",
        ),
        AfterValidator(_keepable),
    ]
    """This is `docker`, `git`, `tools`, or the path of a folder, which then belongs to `runner`."""
    size: Annotated[Size, between("1MiB", "200GiB")] = written("20GiB")
    """No more than this is kept. A job may write more, which is pruned after it."""


def _disk(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _separate(disks: list[Disk]) -> list[Disk]:
    paths = [TOOL_CACHE if disk.name == "tools" else disk.name for disk in disks]
    for inner, outer in permutations(paths, 2):
        if _is_within(inner, outer):
            raise ValueError(f"{inner} is already kept with {outer}; remove one of them")
    return disks


Disks = Annotated[
    OneOrMore[Annotated[Disk, BeforeValidator(_disk, json_schema_input_type=Disk | str)]],
    Field(max_length=MAX_DISKS),
    AfterValidator(_separate),
]


class KeptDisks(Section):
    """This section bounds what all scale sets' `disks` store in the bucket."""

    total: Annotated[Size, between("1MiB", "1024TiB")] = written("500GiB")
    """When the disks take more than this, those that have gone unused for longest are removed."""
    expire_after: Annotated[Duration, between("1h", "365d")] = written("7d")
    """A disk is removed when no job has used it for this long."""
