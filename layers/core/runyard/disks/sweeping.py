"""Removes the disks that have expired or exceed the total, and deletes the objects that nothing needs."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from runyard.aws.bucket import Bucket
from runyard.config import Config
from runyard.config.sections.disks import KeptDisks
from runyard.planning import State
from runyard.records import Runner, Unreadable
from runyard.records.disks import DiskLoan, DiskSweep, KeptDisk
from runyard.store import Conflict, Store

SWEEP_INTERVAL = 300
SWEEP_TIME = 3
"""A sweep holds up the next pass, so it leaves what it has not done in this many seconds to the next sweep."""
AT_ONCE = 16

logger = logging.getLogger("runyard")


def to_remove(disks: Sequence[KeptDisk], bounds: KeptDisks, now: float) -> Iterator[KeptDisk]:
    """Yields the disks that have expired, and those least recently used until the rest fit the total."""
    total = 0
    for disk in sorted(disks, key=lambda disk: -disk.used_at):
        total += disk.head.size if disk.head else 0
        if disk.head and (total > bounds.total or now >= disk.used_at + bounds.expire_after):
            yield disk


@dataclass(frozen=True)
class DiskSweeper:
    """Sweeps now and then, after a pass. An installation that has no disks makes no call for it."""

    config: Config
    store: Store
    bucket: Bucket
    clock: Callable[[], float]

    async def run_if_due(self, state: State) -> None:
        last, now = state.get(DiskSweep, "disks"), self.clock()
        wanted = any(scale_set.disks for scale_set in self.config.scale_sets)
        if now < last.at + SWEEP_INTERVAL if last else not wanted:
            return
        try:
            last = await self.store.put((last or DiskSweep(at=now)).but(at=now))
            async with asyncio.timeout(SWEEP_TIME):
                if not await self._sweep(state, now) and not wanted:
                    await self.store.delete(last)
        except Exception as error:
            logger.warning("The sweep of kept disks did not finish, and the next one goes on: %r", error)

    async def _sweep(self, state: State, now: float) -> bool:
        """Returns whether there were any disks or loans."""
        records = await self.store.partition("disks")
        disks = {each.key: each for each in records if isinstance(each, KeptDisk)}
        loans = [each for each in records if isinstance(each, DiskLoan)]
        # An item that cannot be read may be a runner that still has its disk, or that runner's loan.
        unreadable = [each for each in (*records, *state.all(Unreadable)) if isinstance(each, Unreadable)]
        held = {each.item_key for each in unreadable} | {runner.key for runner in state.all(Runner)}
        knows_all_loans = not any(each.item_kind == DiskLoan.kind for each in unreadable)
        loans_of: dict[str, list[DiskLoan]] = defaultdict(list)
        for loan in loans:
            if loan.rights:
                loans_of[loan.rights.disk].append(loan)
        slots = asyncio.Semaphore(AT_ONCE)

        async def tidy(disk: KeptDisk, *, remove: bool) -> None:
            async with slots:
                try:
                    # Unlike `runyard disks rm`, this does not stop a running job from publishing its copy.
                    disk = await self.store.put(disk.but(head=None, unswept=True)) if remove else disk
                    if disk.unswept and knows_all_loans:
                        await self._delete_unneeded(disk, loans_of[disk.key], now)
                except Conflict:
                    logger.debug("A job has used the disk %s meanwhile", disk.key)

        attached = {loan.rights.disk for loan in loans if loan.rights and loan.state and loan.key in held}
        by_use = [disk.but(used_at=now) if key in attached else disk for key, disk in disks.items()]
        removed = {disk.key for disk in to_remove(by_use, self.config.kept_disks, now)}
        await asyncio.gather(
            *(self.store.delete(loan) for loan in loans if loan.key not in held),
            *(tidy(disk, remove=key in removed) for key, disk in disks.items() if disk.unswept or key in removed),
        )
        return bool(disks or loans)

    async def _delete_unneeded(self, disk: KeptDisk, loans: list[DiskLoan], now: float) -> None:
        """Deletes what two sweeps in a row find unneeded. One alone could miss a loan that is just being written."""
        head = disk.head.names if disk.head else set()
        lent = {name for loan in loans if loan.state for name in loan.state.names}
        uploading = tuple(f"{loan.epoch}/" for loan in loans)
        others = (await self.bucket.objects(disk.prefix)).keys() - head
        unneeded = {name for name in others - lent if not name.startswith(uploading)}
        if doomed := unneeded.intersection(disk.unneeded):
            await self.bucket.delete(disk.prefix, doomed)
        unswept = bool(others - doomed or loans) or now < disk.uploads_until
        if disk.head or unswept:
            await self.store.put(disk.but(unswept=unswept, unneeded=sorted(unneeded - doomed)[:1000]))
        else:
            await self.store.delete(disk)
