"""Runs in a guest, and fills it as a build would. Each SIGINT has it do so afresh; the first time, only by a quarter.

It repeats samples, since an emulated CPU would take long to make so much. Each is far longer than the codec's window.
"""

import itertools
import json
import os
import signal
from pathlib import Path

SHARES = {"heap": 0.3, "incompressible": 0.1, "written": 0.15, "read": 0.15}
"""Of the guest's memory. The last two are page cache."""
MEMORY = int(os.environ["MEMORY"])
LUMPED = os.environ["LUMPED"] == "True"
"""Whether all that is incompressible is allocated last, and not along with the heap."""
SAMPLE = 16 << 20


def anonymous_mappings():
    return {line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if len(line.split()) == 5}


def real_heap():
    """The pages of this process that hold a parsed document."""
    before = anonymous_mappings()
    rows = [
        {"id": n * 7919, "path": f"src/{n % 97}/file{n}.c", "size": n * 0.37, "tags": [n, str(n)]}
        for n in range(20_000)
    ]
    _parsed = json.loads(json.dumps(rows))
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        spans = [[int(end, 16) for end in span.split("-")] for span in anonymous_mappings() - before]
        pages = [os.pread(memory.fileno(), 4096, at) for start, end in spans for at in range(start, end, 4096)]
    return b"".join(page for page in pages if page != bytes(4096))[:SAMPLE]


def real_files():
    """The start of each of the image's programs and libraries."""
    sample = bytearray()
    for path in itertools.chain(Path("/usr/bin").iterdir(), Path("/usr/lib/x86_64-linux-gnu").iterdir()):
        if len(sample) < SAMPLE and path.is_file():
            with path.open("rb") as file:
                sample += file.read(1 << 19)
    return sample


def copies(sample, kind, scale):
    wanted = int(SHARES[kind] * MEMORY * scale)
    return (memoryview(sample)[: wanted - at] for at in range(0, wanted, len(sample)))


def allocate(scale):
    kinds = [list(copies(heap, "heap", scale)), list(copies(noise, "incompressible", scale))]
    pieces = [(0 if LUMPED else at / len(kind), piece) for kind in kinds for at, piece in enumerate(kind)]
    return [bytes(piece) for _, piece in sorted(pieces, key=lambda each: each[0])]


def write(name, scale):
    with Path(name).open("r+b" if Path(name).exists() else "wb") as file:
        file.writelines(copies(files, name, scale))


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
heap, files, noise = real_heap(), real_files(), os.urandom(SAMPLE // 4)
write("read", 1)
held = {}
for scale in itertools.chain([0.25], itertools.repeat(1)):
    os.sync()
    print("waiting", flush=True)
    signal.sigwait([signal.SIGINT])
    held = {scale: held.get(scale) or allocate(scale)}
    with Path("read").open("rb") as source:
        for piece in copies(files, "read", scale):
            source.read(len(piece))
    write("written", scale)
