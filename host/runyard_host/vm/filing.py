"""How the driver makes, keeps and removes files."""

import asyncio
import contextlib
import os
import shutil
from pathlib import Path

BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
"""A file that was written under another, and not flushed, may not be whole."""


def private(path: str, flags: int) -> int:
    """An `opener` for files that only the agent may read."""
    return os.open(path, flags, 0o600)


def flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


async def remove_tree(directory: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        await asyncio.to_thread(shutil.rmtree, directory)
