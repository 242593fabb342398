"""The fault simulation: a quick fixed set of seeds, and proof that its checks bite."""

import logging
import math
import re
from dataclasses import replace

import pytest

from runyard.caches import access as cache_access
from runyard.caches import storage as cache_storage
from runyard.caches import sweep as cache_sweep
from runyard.caches.storage import CacheStorage, StoredEntry
from runyard.caches.tokens import TokenVerifier
from runyard.disks import trust
from runyard.disks.sweeping import DiskSweeper
from runyard.github.errors import SessionConflict
from runyard.host_api import floods
from runyard.host_api.joining import JoinService
from runyard.host_api.volumes import Volumes
from runyard.listening.job_identities import JobIdentities
from runyard.listening.poller import Poller
from runyard.planning import planner
from runyard.planning.demand import backlog, desired_counts
from runyard.planning.hosts import orders, release
from runyard.planning.hosts.groups import Groups
from runyard.planning.hosts.purchase import Buyer
from runyard.planning.machines import removal, reruns, volumes
from runyard.planning.model.host_view import HostView
from runyard.planning.model.room import Room, Sharing
from runyard.planning.scheduling import consolidate, relieve
from runyard.protocol.messages import Start
from runyard.rate import Rate
from runyard.reconciling import reconciler
from runyard.records import HostSession, JoinToken, Volume
from runyard.resources import Resources
from runyard_host.machines.saver import Saver
from runyard_host.machines.supervisor import Supervisor
from runyard_host.services.cache import chunks
from runyard_local.world import World
from runyard_local.world.checks.invariants import Violation
from runyard_local.world.faults.chaos import chaos
from runyard_local.world.faults.soak import run_seed


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.CRITICAL)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("seed", range(17))
def test_nothing_is_lost_leaked_or_left_billing(seed):
    run_seed(seed)


def test_a_seed_replays_exactly():
    async def story(world):
        await chaos(world, ["cache", "disks"])
        return world.installations[0].plane.events, world.network.calls, world.environment.counts, world.clock()

    assert World.run(story, 5) == World.run(story, 5)


async def nothing(*arguments):
    pass


def ignore_limits(patch):
    original = Buyer.__init__
    patch.setattr(
        Buyer, "__init__", lambda self, draft, provider, hosts, promised: original(self, draft, provider, [], [])
    )


def run_on_after_parting(patch):
    original = Saver._suspend

    async def suspend(self):
        await original(self)
        await self._tracked.volume.commit(self._tracked.saved.parting)
        self._tracked.saved.parting, self._tracked.may_suspend, self._tracked.save_failed_at = None, False, float("inf")
        await self._machine.unpause()

    patch.setattr(Saver, "_suspend", suspend)
    patch.setattr("runyard.planning.hosts.orders.is_fenced", lambda *arguments: False)


def sweep_everything(patch):
    original = volumes._order
    patch.setattr(
        volumes, "_order", lambda draft, volume, keep, older_than: original(draft, volume, set(), float("inf"))
    )


def take_stale_commits(patch):
    original = Volumes.publish

    async def publish(self, request):
        volume = await self.store.get(Volume, request.name)
        if volume and volume.epoch > request.epoch and volume.ended_at is None:
            await self.store.put(volume.but(head=request.commit))
        return await original(self, request)

    patch.setattr(Volumes, "publish", publish)


def start_every_order(patch):
    original = Supervisor.start

    def start(self, order):
        if isinstance(order, Start):
            self._machines.pop(order.name, None)
        original(self, order)

    patch.setattr(Supervisor, "start", start)


def keep_hosts_on(patch):
    patch.setattr(release, "_terminate", lambda *_: None)
    patch.setattr("runyard.host_api.inbox.is_given_up", nothing)


def kill_on_a_drain(patch):
    original = orders._orders

    def kill(draft, view, *setup):
        doomed = [runner.key for runner in view.runners] if view.host.draining else []
        return original(draft, view, *setup) | ({"keep": [], "kill": doomed} if doomed else {})

    patch.setattr(orders, "_orders", kill)


def ignore_a_lowered_max_runners(patch):
    original = reconciler.plan_around_unreadable

    def plan(config, *rest):
        sets = [each.model_copy(update={"max_runners": 6}) for each in config.scale_sets]
        patch.setitem(config.__dict__, "sets_by_key", {each.key: each for each in sets})
        return original(config, *rest)

    patch.setattr(reconciler, "plan_around_unreadable", plan)


def lend_the_whole_repository(patch):
    original = cache_storage.session_policy
    patch.setattr(
        cache_storage,
        "session_policy",
        lambda arn, grant: original(arn, grant.model_copy(update={"reads": [grant.repository]})),
    )


def lend_writes_to_the_whole_repository(patch):
    original = cache_storage.session_policy
    patch.setattr(
        cache_storage,
        "session_policy",
        lambda arn, grant: original(arn, grant.model_copy(update={"writes": grant.repository})),
    )


def let_readers_write(patch):
    """Gives a job that may only read a scope of its own. The loan reaches no other job's entry, so it looks sound."""
    original = TokenVerifier.verify

    async def verify(self, site, token):
        rights = await original(self, site, token)
        return rights if rights.writes else rights._replace(reads=[token, *rights.reads], writes=token)

    patch.setattr(TokenVerifier, "verify", verify)


def take_every_result_for_success(patch):
    original = JobIdentities._store_result
    patch.setattr(
        JobIdentities,
        "_store_result",
        lambda self, binding: original(self, binding.but(job=binding.job.but(result="succeeded"))),
    )


def skip_checksums(patch):
    async def is_intact(*arguments):
        return True

    patch.setattr(chunks, "is_intact", is_intact)


def remove_only_chunks(patch):
    def remove(self, entries):
        return self.remove_objects([name for entry in entries for name in entry.others])

    patch.setattr(CacheStorage, "remove", remove)


def sweep_lent_disks(patch):
    original = DiskSweeper._delete_unneeded
    patch.setattr(DiskSweeper, "_delete_unneeded", lambda self, disk, loans, now: original(self, disk, [], now))


def keep_spare_chunks(patch):
    patch.setattr(StoredEntry, "was_uploaded_twice", False)


def keep_abandoned_uploads(patch):
    patch.setattr(cache_sweep, "COMMIT_WITHIN", math.inf)


def relieve_without_room(patch):
    patch.setattr(relieve, "claim_for_job", lambda *_: HostView.__new__(HostView))


def never_spend_tokens(patch):
    patch.setattr(JoinToken, "but", lambda self, revision=0, **_: self.model_copy(update={"revision": revision}))


def take_expired_tokens(patch):
    original = JoinService._join_by_token
    patch.setattr(
        JoinService,
        "_join_by_token",
        lambda self, request: original(replace(self, clock=lambda: self.clock() - 60), request),
    )


def forget_revocations(patch):
    original = HostSession.but
    patch.setattr(HostSession, "but", lambda self, revoked_by=None, **changes: original(self, **changes))


def serve_as_a_standby(patch):
    original = desired_counts._set_desired

    def set_desired(draft, counts, activity):
        if counts.demand and counts.demand.scale_set_id:
            counts.demand = counts.demand.but(serving=True, heard_at=draft.now)
        original(draft, counts, activity)

    patch.setattr(desired_counts, "_set_desired", set_desired)


def stand_by_for_good(patch):
    original = Poller._confirm

    async def confirm(self):
        if self.demand.status == "held":
            raise SessionConflict("The session is still held.")
        return await original(self)

    patch.setattr(Poller, "_confirm", confirm)


def rerun_every_failure(patch):
    patch.setattr(removal, "LOST", (*removal.LOST, "job_completed"))


def count_on_swap(patch):
    original = Sharing.of
    patch.setattr(Sharing, "of", lambda ram, swap, group: original(ram, 2 * ram, group))


def count_swap_as_ram(patch):
    original = Room.holds

    def holds(self, *arguments, **options):
        if self.sharing:
            self = self._replace(whole=Resources(1000, self.sharing.promised, self.whole.disk))
        return original(self, *arguments, **options)

    patch.setattr(Room, "holds", holds)


PLANTED = {
    "a host without swap is packed beyond its memory": (count_on_swap, "sharing could kill a job"),
    "dedicated machines are packed into swap": (
        count_swap_as_ram,
        "dedicated memory .* is overcommitted",
        "lowered limit",
    ),
    "the capacity is always max_runners": (
        lambda patch: patch.setattr(planner, "set_capacities", lambda *_: None),
        "failed for want of a runner",
        "shortage",
    ),
    "jobs that have waited too long are taken again": (
        lambda patch: patch.setattr(backlog, "update", lambda *_: False),
        "failed for want of a runner",
        "shortage",
    ),
    "max_runners is taken for its highest value": (ignore_a_lowered_max_runners, "over max_runners"),
    "an order that comes twice starts twice": (start_every_order, "JIT config .* used twice"),
    "a drain ends jobs": (kill_on_a_drain, "was ended during"),
    "a host with a job counts as empty": (
        lambda patch: patch.setattr(HostView, "empty", True),
        "was terminated .* during",
    ),
    "purchases forget the hosts that exist": (ignore_limits, "over its limit"),
    "a group has room for a host too many": (
        lambda patch: patch.setattr(Groups, "_wanted", lambda self, state: 2 * len(self._members[state.name])),
        "nobody asked for",
    ),
    "hosts are never terminated and never power off": (keep_hosts_on, "left over: .*instance"),
    "the old host runs on after its commit": (run_on_after_parting, "two places"),
    "a sweep takes what a commit names": (sweep_everything, "objects that are gone"),
    "a stop publishes nothing": (lambda patch: patch.setattr(Saver, "publish_last", nothing), "lost what was written"),
    "a host with a workspace counts as empty": (
        lambda patch: patch.setattr(HostView, "empty", property(lambda view: not view.runners)),
        "was terminated .* under",
    ),
    "saved jobs are never resumed": (
        lambda patch: patch.setattr(planner, "resume_jobs", lambda *_: None),
        "did not survive a reclaim",
        "reclaim",
    ),
    "a stale host's commit is taken": (take_stale_commits, "stale copy"),
    "objects are never swept": (
        lambda patch: patch.setattr(volumes, "sweep", lambda draft: None),
        "left over: .*object",
    ),
    "cache credentials read every branch": (lend_the_whole_repository, "was lent .* outside its scope", "cache"),
    "cache credentials write every branch": (lend_writes_to_the_whole_repository, "was lent s3:PutObject", "cache"),
    "a stranger's job saves to the cache": (let_readers_write, "has written .* outside its scope", "cache"),
    "all branches share one cache scope": (
        lambda patch: patch.setattr(cache_access, "short_hash", lambda text: "0" * 32),
        "outside its scope",
        "cache",
    ),
    "any branch publishes a disk": (
        lambda patch: patch.setattr(trust, "_why_it_only_reads", lambda *_: ""),
        "may write a kept disk",
        "disks",
    ),
    "a stranger's job gets a disk": (
        lambda patch: patch.setattr(trust, "_refusal", lambda *_: ""),
        "(from a fork|issue_comment).* has a kept disk",
        "disks",
    ),
    "a failed job publishes a disk": (take_every_result_for_success, "has a kept disk .* which failed", "disks"),
    "a host serves its chunks unchecked": (skip_checksums, "has restored is not whole", "cache"),
    "a removal leaves the manifest": (remove_only_chunks, "cache entry .* is not whole: it lacks", "cache"),
    "a sweep takes a disk that a job has": (sweep_lent_disks, "kept disk .* is not whole", "disks", "shortage"),
    "the loser of two saves keeps its chunks": (keep_spare_chunks, "orphaned: .*chunks beside", "cache"),
    "abandoned uploads are never swept": (keep_abandoned_uploads, "orphaned: .*/data/", "cache"),
    "pressure moves a job for which there is no room": (relieve_without_room, "sharing has killed", "crowd"),
    "a token can be used twice": (never_spend_tokens, "one token has admitted", "tokens"),
    "a token is good for a minute too long": (take_expired_tokens, "an expired token has admitted", "tokens"),
    "the limit for floods is below an agent's own rate": (
        lambda patch: patch.setattr(floods, "FLOOD_RATE", Rate(per_second=0.1, burst=10)),
        "an honest host was taken for a flood",
    ),
    "a revocation is not stored": (forget_revocations, "still served", "tokens"),
    "a standby keeps its own reserve": (serve_as_a_standby, "a standby has started", "standby"),
    "a standby never asks for the session again": (stand_by_for_good, "the standby did not take over", "standby"),
    "a job that fails by itself is re-run": (rerun_every_failure, "was re-run although it failed", "re-runs"),
    "lost jobs are forgotten": (
        lambda patch: patch.setattr(reruns, "note_loss", lambda *_: None),
        "never re-run",
        "re-runs",
    ),
    "idle runners stay over a provider's limit": (
        lambda patch: patch.setattr(planner, "keep_provider_limits", lambda *_: None),
        "over its lowered max_runners",
        "lowered limit",
    ),
    "hosts stay over a provider's limit": (
        lambda patch: patch.setattr(consolidate, "_over_limit", lambda *_: []),
        "over its lowered max_(hosts|vcpus)",
        "lowered limit",
    ),
}
"""Each fault has the function that plants it, the complaint that it must cause, and any features that it needs."""


def violation_in(seed, features):
    """Returns the complaint of the check that failed. A time-out names no check, so it counts for nothing."""
    try:
        run_seed(seed, *features)
    except Violation as violation:
        return str(violation).splitlines()[0]
    except TimeoutError:
        pass
    return ""


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    plant, complaint, *features = PLANTED[fault]
    plant(monkeypatch)

    assert any(re.search(complaint, violation_in(seed, features)) for seed in range(500))
