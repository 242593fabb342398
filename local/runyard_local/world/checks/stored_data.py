"""Checks that cache entries and kept disks are whole in the bucket, and that no cache object is orphaned."""

from collections import Counter
from collections.abc import Iterable, Iterator

from runyard.protocol.cache import CHECKSUM_BYTES, Manifest, data_prefix, use_marker
from runyard.records import KeptDisk
from runyard_local.world.host.machines import FakeMachine
from runyard_local.world.scopes import CACHES
from runyard_local.world.storage import FakeBucket


def _manifests(bucket: FakeBucket) -> Iterator[tuple[str, Manifest | None]]:
    """Yields each manifest of the cache by its key. One that is damaged is None."""
    for key in bucket.keys(CACHES):
        if "/entries/" in key or "/copies/" in key:
            yield key, Manifest.decode(key, bucket.bytes_of(key))


def _missing(bucket: FakeBucket, prefix: str, names: Iterable[str]) -> list[str]:
    return [key for name in names if (key := prefix + name) not in bucket.stored and key not in bucket.damaged]


def broken(bucket: FakeBucket, disks: list[KeptDisk], machines: list[FakeMachine]) -> Iterator[str]:
    """Describes each cache entry, published disk and attached disk that lacks an object."""
    for key, manifest in _manifests(bucket):
        # A copy gets what it lacks from GitHub. Removing an entry also takes the chunks of a second save that is under
        # way, and the first job to restore that one finds it damaged and misses.
        judged = manifest and "/entries/" in key and key not in bucket.deleted
        if manifest and judged and (gone := _missing(bucket, data_prefix(key), (x.name for x in manifest.chunks))):
            yield f"the cache entry {key} is not whole: it lacks {gone}"
    for disk in disks:
        if disk.head and (gone := _missing(bucket, disk.prefix, disk.head.names)):
            yield f"the kept disk of {disk.owner.job} is not whole: it lacks {gone}"
    for machine in machines:
        kept = machine.contents.kept
        if kept and machine.job and (gone := _missing(bucket, machine.contents.kept_prefix, kept.names)):
            yield f"the kept disk of {machine.name} is not whole: it lacks {gone}"


def orphans(bucket: FakeBucket) -> list[str]:
    """Lists the cache's objects that belong to no entry, and the entries that hold more than their own bytes."""
    manifests, sizes, found = dict(_manifests(bucket)), Counter[str](), []
    owners = {name: key for key in manifests for name in (key, use_marker(key), data_prefix(key))}
    for key in bucket.keys(CACHES):
        if owner := owners.get(key.rpartition("/")[0] + "/"):
            sizes[owner] += len(bucket.bytes_of(key)) - CHECKSUM_BYTES
        elif key not in owners:
            found.append(key)
    for key, manifest in manifests.items():
        # An entry that has lost its own chunks goes at its first restore, and whatever lies beside it goes after that.
        lost = manifest and any(data_prefix(key) + each.name not in bucket.stored for each in manifest.chunks)
        if manifest and sizes[key] > manifest.size and not (lost and "/entries/" in key):
            found.append(f"chunks beside {key}")
    return found
