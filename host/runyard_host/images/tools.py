"""Installs an image's tools. One that cannot be fetched or installed is left out, and the build goes on."""

import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runyard.config.sections.disks import TOOL_CACHE
from runyard.config.sections.tools import Tool
from runyard_host.images.commands import BuildError, run_inside
from runyard_host.images.tool_downloads import Downloaded, check_budget, download, fill
from runyard_host.vm.guest import environment

PARALLEL_DOWNLOADS = 8
MAX_CAUSE = 300
BUDGET = 3600
"""All the tools together may take this many seconds, which is half of the time that CodeBuild gives a build."""

_DOWNLOAD = "/var/tmp/runyard-tool"
_LOGIN = {"HOME": "/home/runner", "USER": "runner", "LOGNAME": "runner"}
_SCRIPT = Path(__file__).with_name("install_tool.sh")
_REPAIR = Path(__file__).with_name("repair_packages.sh")


def install_tools(tools: Mapping[str, Tool], root: Path, mirror: str | None) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the version of each tool that was installed, and the cause for each that was not."""
    installed, missing = {}, {}
    budget_ends = time.monotonic() + BUDGET
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch, ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        downloads = {
            name: pool.submit(download, tool, Path(tempfile.mkdtemp(dir=scratch)), mirror, budget_ends)
            for name, tool in tools.items()
        }
        for name, tool in tools.items():
            try:
                downloaded = downloads[name].result()
                _install(name, tool, downloaded, root, budget_ends)
                installed[name] = downloaded.version
            except BuildError as error:
                print(f"The image will lack {name}: {error}", file=sys.stderr)
                missing[name] = str(error)[:MAX_CAUSE]
    return installed, missing


def _install(name: str, tool: Tool, downloaded: Downloaded, root: Path, budget_ends: float) -> None:
    check_budget(budget_ends)
    # setup-java looks for a version with a hyphen in place of its plus sign.
    cached = f"{TOOL_CACHE}/{tool.cache}/{downloaded.version.replace('+', '-')}/x64"
    folder = cached if tool.cache else f"/opt/tools/{name}"
    if downloaded.file:
        shutil.move(downloaded.file, root / _DOWNLOAD.removeprefix("/"))
    commands = " ".join(["bin/*", name] if tool.commands is None else tool.commands)
    arguments = (folder, name, _DOWNLOAD, " ".join(tool.packages), tool.run or ":", commands)
    deadline = round(time.time() + budget_ends - time.monotonic())
    try:
        run_inside(f"install {name}", root, _SCRIPT, *arguments, str(deadline))
    except BuildError:
        _repair_packages(root)
        raise
    values = {"folder": folder, "version": downloaded.version}
    _add_variables({key: fill(value, values) for key, value in tool.env.items()}, root / "etc/environment")


def _repair_packages(root: Path) -> None:
    """This is a step of its own, because only the end of the failed step kills a dpkg that still holds the lock."""
    try:
        run_inside("repair the packages", root, _REPAIR)
    except BuildError as error:
        print(f"apt may not work in the image: {error}", file=sys.stderr)


def _add_variables(env: Mapping[str, str], path: Path) -> None:
    """Values such as `/opt/x:$PATH` are expanded here, since PAM also reads this file and expands nothing."""
    expanded = environment.expand(env, environment.read(path, _LOGIN))
    with path.open("a", encoding="utf-8", errors="surrogateescape") as file:
        file.writelines(f"{key}={shlex.quote(expanded[key])}\n" for key in env)
