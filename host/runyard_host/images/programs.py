"""Where the programs of an unpacked bundle and of an image are."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

QEMU = "qemu-system-x86_64"
PROGRAMS = (QEMU, "qemu-img", "nft", "dnsmasq")
ARCHIVE = "bundle.tar"
LOADER = "ld-linux-x86-64.so.2"
RUNNER_DIRECTORY = "/home/runner/actions-runner"
"""In a guest."""


@dataclass(frozen=True)
class Bundle:
    directory: Path | None
    """None stands for this machine's own programs."""

    def command(self, program: str) -> list[str]:
        """The start of its command line. Raises `FileNotFoundError`."""
        if self.directory is None:
            if not (path := shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")):
                raise FileNotFoundError(f"{program} is not installed")
            return [path]
        libraries = self.directory / "lib"
        command = [libraries / LOADER, "--inhibit-cache", "--library-path", libraries, self.directory / "bin" / program]
        return [str(part) for part in (*command, *(("-L", self.directory / "firmware") if program == QEMU else ()))]
