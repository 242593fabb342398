"""Decides how many queued jobs should wait for other jobs to end, rather than have hosts bought for them.

Tight packing absorbs the peak of a burst of light jobs. Jobs that use most of their runners cannot be packed, and a
host that is bought for their peak is soon half empty. So the last few of them wait for room that others will free.
"""

from runyard.planning.model.room import Charge

BOOTS_AHEAD = 2
"""The room that jobs are expected to free within this many boots of a host is counted on."""
MOST_WAITING = 0.2
"""At most this share of a scale set's jobs wait in this way, however short they are."""
LONGEST_WAIT = 120
"""Once work has been waiting on a provider for this many seconds, hosts are bought for all of it."""


def jobs_to_wait(charge: Charge, jobs: int) -> int:
    """Returns how many of a set's jobs, which include the running ones, should wait for others to end.

    None waits if the set has no history, or if its jobs use less than half of their CPUs.
    """
    ending = min(MOST_WAITING, BOOTS_AHEAD * charge.boot_ratio)
    heaviness = max(0, 2 * charge.mean_cpus / charge.vcpus - 1)
    return int(jobs * ending * heaviness)
