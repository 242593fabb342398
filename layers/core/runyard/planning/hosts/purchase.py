"""Decides which hosts a provider buys."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

from runyard.config import Group, Provider
from runyard.planning.hosts.boot_failures import boots_slowly
from runyard.planning.model import names
from runyard.planning.model.actions import LaunchHosts
from runyard.planning.model.deadlines import CALL_TIMEOUT
from runyard.planning.model.draft import Draft
from runyard.planning.model.host_view import HostView
from runyard.planning.model.room import Charge, Room, fit_on_new_host
from runyard.planning.model.state import GroupState
from runyard.protocol.messages import MAX_MACHINES
from runyard.records import Launch, Lease, ProviderStatus
from runyard.records.statuses import RETRY_GRACE, Backoff, WaitReason

MAX_LAUNCH = 100
"""One call launches at most this many instances."""
GROWTH = 3
"""Hosts are large enough that the fleet could grow this many times within `max_hosts`."""
SPARE_HOSTS = 12
"""The last hosts that `max_hosts` allows, this many of them, are counted on to be of the largest size."""
HOST_SHARE_DIVISOR = 24
"""A host that the waiting work fills may always be as large as one part in this many of the fleet."""
HOST_OVERHEAD = 0.37
"""A host's address and root volume cost as much as this many spot vCPUs."""
LIFETIME_EXPONENT = 0.25
"""A host stays until its last job ends, so its lifetime is taken to grow with this power of its number of jobs."""
EXPECTED_GROWTH = 0.05
"""A new host is chosen for the waiting work, and for this share of the fleet's runners more."""
STEP_WAIT = 180
"""Under `stepwise`, work waits this many seconds before a host is added. A host starts in much less time."""
OUTAGE_MEMORY = 3600
"""After a refusal, jobs are left in GitHub's queue until a launch succeeds, but for at most this many seconds.

The limit is for a job whose webhook is lost, since nothing else would prompt a launch for it.
"""
ANY_ZONE = "*"


def refusal_key(market: str, vcpus: int, zone: str) -> str:
    """Returns the key under which `ProviderStatus.refusals` holds a launch that AWS refused."""
    return f"{market}/{vcpus}/{zone}"


def most_runners(provider: Provider, groups: Iterable[Group], charge: Charge, hosts: int, vcpus: int) -> int:
    """Returns how many such runners fit on new hosts of those groups, within that many hosts and vCPUs."""
    sizes = {(group.vcpus, _fit(provider, Room.of_new_host(group, has_swap=True), charge)) for group in groups}
    return _pack(tuple(sorted(sizes)), hosts, vcpus)


def _fit(provider: Provider, room: Room, charge: Charge) -> int:
    return min(fit_on_new_host(room, charge), most_machines(provider))


def most_machines(provider: Provider) -> int:
    """Returns how many machines a host may run, given that its reports must also list those that have ended."""
    return MAX_MACHINES // 2 if provider.runs_guests else 1


@lru_cache(maxsize=4096)
def _pack(sizes: tuple[tuple[int, int], ...], hosts: int, vcpus: int) -> int:
    """Returns how many runners fit within the limits. Each size is a host's vCPUs and the runners that it holds."""
    best = 0
    for index, (size, fit) in enumerate(sizes):
        if fit and (count := min(hosts, vcpus // size)) > 0:
            best = max(best, count * fit + _pack(sizes[:index], hosts - count, vcpus - count * size))
    return best


class Buyer:
    """Buys hosts for one provider in one plan, within its limits and its back-offs.

    Scheduling calls `buy` for each host that it lacks, and `order` then turns the purchases into launch requests.
    """

    def __init__(self, draft: Draft, provider: Provider, hosts: list[HostView], promised: list[Group]) -> None:
        """`promised` are hosts that were asked for or that a group is replacing, but that have no id yet."""
        self._draft = draft
        self._provider = provider
        self._status = draft.get_or_default(ProviderStatus, provider.name)
        self._limit = draft.config.vcpu_limit(provider)
        self._hosts = len(hosts) + len(promised)
        self._vcpus = sum(view.host.vcpus or 0 for view in hosts) + sum(group.vcpus for group in promised)
        self._booting = [view for view in hosts if view.booting and view.schedulable]
        self._ordered = len(promised)
        self._staying = sum(not (view.host.draining or view.host.released) for view in hosts) + len(promised)
        self._states = {
            (state.vcpus, state.market): state
            for state in draft.state.groups or ()
            if state.provider == provider.name and not state.superseded
        }
        self._fitting: dict[Charge, dict[Group, int]] = {}
        self._used = Counter(instance.zone for each in self._states.values() for instance in each.instances)
        self._zones: dict[Group, str | None] = {}
        self._bought: Counter[tuple[Group, bool]] = Counter()
        self._reserved: WaitReason | None = None

    def reserve_for(self, scale_set: str) -> None:
        """Stops all purchases in this plan, so that what is left under the limits can add up to a host for that set."""
        detail = f"provider {self._provider.name} is at its limits, and is making room for {scale_set}"
        self._reserved = self._reserved or WaitReason(cause="provider_full", detail=detail)

    def buy(self, charge: Charge, count: int, *, ahead: bool = False, urgent: bool = False) -> Group | WaitReason:
        """Buys one host towards `count` such runners and returns its group, or returns why it cannot.

        `ahead` says that the host is for jobs that are only expected, and `urgent` that it is for a job that is moving.
        """
        choice = self._reserved or self._reason_to_wait(urgent=urgent) or self.choose(charge, count)
        if isinstance(choice, Group):
            self._bought[choice, ahead] += 1
            self._hosts += 1
            self._vcpus += choice.vcpus
            self._ordered += 1
            self._staying += 1
        return choice

    def choose(self, charge: Charge, count: int, *, without: Sequence[HostView] = ()) -> Group | WaitReason:
        """Returns the group that `buy` would choose if the hosts in `without` were gone, or why there is none."""
        provider = self._provider
        hosts, vcpus = self._hosts - len(without), self._vcpus - sum(view.host.vcpus or 0 for view in without)
        fitting = self.fitting_groups(charge)
        allowed = [group for group in fitting if vcpus + group.vcpus <= self._limit]
        if not fitting and self._draft.now < self._status.no_swap_until:
            return self._no_swap()
        if hosts >= provider.max_hosts or not allowed:
            return self._at_limit(hosts)
        if (fault := self._status.spot_fault) and provider.on_demand_fallback and not self._draft.due(fault.until):
            allowed = [group for group in allowed if group.market != "spot"]
        available = [group for group in allowed if self._zone(group)]
        if not available:
            return self._no_capacity(allowed)
        offers = [group for group in available if group.market == "spot"] or available
        if not provider.runs_guests:
            return offers[0]
        if provider.scaling == "stepwise":
            return offers[-1]
        return self._best_size({group: fitting[group] for group in offers}, charge, count, hosts, vcpus)

    def _best_size(self, offers: dict[Group, int], charge: Charge, count: int, hosts: int, vcpus: int) -> Group:
        """Chooses a size for a fleet of that many hosts and vCPUs. `offers` says how many runners each size holds."""
        # Only a lone runner gets a size on which such jobs are known to swap, and only until they have lost time.
        if charge.slowed or (charge.is_measured and count > 1):
            offers = {group: fit for group, fit in offers.items() if charge.mean_memory <= group.room.memory} or offers
        share = min(group.vcpus / fit for group, fit in offers.items())
        least = self._least_vcpus(count * share, hosts, vcpus)
        sizes = [group for group in offers if group.vcpus >= least] or [*offers][-1:]
        # Each host has its own address, disk, download and launch, so one that the work fills may as well be large.
        filled = min(count * share, (vcpus + count * share) / HOST_SHARE_DIVISOR)
        least = max((group.vcpus for group in sizes if group.vcpus <= filled), default=0)
        sizes = [group for group in sizes if group.vcpus >= least]
        expected = count + EXPECTED_GROWTH * vcpus / share

        def cost_of_a_runner(group: Group) -> float:
            runners = min(offers[group], expected)
            return float((group.vcpus + HOST_OVERHEAD) * runners ** (LIFETIME_EXPONENT - 1))

        return min(sizes, key=cost_of_a_runner)

    def _least_vcpus(self, wanted: float, hosts: int, vcpus: int) -> float:
        """Returns the smallest size of host that leaves the fleet room to grow within `max_hosts`."""
        provider, largest = self._provider, max(self._provider.host_vcpus)
        usable = self._limit - (largest if provider.max_vcpus is None else 0)
        growth, left = min(usable, max(GROWTH * (vcpus + wanted), largest)) - vcpus, provider.max_hosts - hosts
        # While many hosts are left, the later ones can be the large ones, and most fleets never need those.
        if left > SPARE_HOSTS:
            return (growth - SPARE_HOSTS * largest) / (left - SPARE_HOSTS)
        return growth / left

    def room_of(self, group: Group) -> Room:
        """Returns the room that a new host of the group is expected to have."""
        return Room.of_new_host(group, has_swap=self._draft.now >= self._status.no_swap_until)

    def fitting_groups(self, charge: Charge) -> dict[Group, int]:
        """Returns the groups whose hosts hold a machine with that charge, with how many each holds."""
        if charge not in self._fitting:
            counts = ((group, _fit(self._provider, self.room_of(group), charge)) for group in self._provider.groups)
            self._fitting[charge] = {group: each for group, each in counts if each}
        return self._fitting[charge]

    def _at_limit(self, hosts: int) -> WaitReason:
        provider = self._provider
        limit = f"max_hosts ({provider.max_hosts})" if hosts >= provider.max_hosts else f"max_vcpus ({self._limit})"
        return WaitReason(cause="provider_full", detail=f"provider {provider.name} is at {limit}")

    @cached_property
    def hosts_failing(self) -> bool:
        backoff = self._status.booting
        return backoff is not None and backoff.failures > 1 and not self._draft.due(backoff.until + RETRY_GRACE)

    @cached_property
    def _launchable_groups(self) -> set[Group]:
        """These are the groups that can be expected to launch a host that works."""

        def launches(group: Group) -> bool:
            state = self._state(group)
            return any(
                all(self._draft.due(self._doubted_until(refusal)) for refusal in self._refusals(group, zone))
                for zone in (state.zones if state else ())
            )

        # One unanswered request for the groups says little about the next.
        unknown = self._draft.state.groups is None
        return {group for group in self._provider.groups if not self.hosts_failing and (unknown or launches(group))}

    def _doubted_until(self, refusal: Backoff) -> float:
        """Returns until when a refusal lowers the capacity that is reported to GitHub.

        With no capacity, only a webhook shows that a job is waiting. An installation that gets none must therefore
        take jobs again soon, and find out by launching hosts for them.
        """
        draft = self._draft
        gets_webhooks = draft.config.github.webhook and draft.get_or_default(Lease, "listen").newest
        none_since = refusal.at > self._status.added_at
        return refusal.until + (OUTAGE_MEMORY if gets_webhooks and none_since else RETRY_GRACE)

    def can_buy(self, charge: Charge) -> bool:
        """Returns whether a host for such a runner could be had, if the provider's limits allowed it."""
        return not self._launchable_groups.isdisjoint(self.fitting_groups(charge))

    def forecast(self, charge: Charge, kept: Sequence[HostView]) -> tuple[int, WaitReason]:
        """Returns how many such runners fit on hosts that can be bought beside those in `kept`, and why no more."""
        provider, fitting = self._provider, self.fitting_groups(charge)
        if provider.type == "token":
            return 0, self._no_room()
        hosts, vcpus = provider.max_hosts - len(kept), self._limit - sum(view.host.vcpus or 0 for view in kept)
        allowed = [group for group in fitting if hosts > 0 and group.vcpus <= vcpus]
        if not fitting and self._draft.now < self._status.no_swap_until:
            return 0, self._no_swap()
        if self._status.booting and self.hosts_failing:
            return 0, self._failed_hosts(self._status.booting)
        if allowed and self._launchable_groups.isdisjoint(allowed):
            return 0, self._no_capacity(allowed)
        sizes = tuple(sorted({(group.vcpus, fitting[group]) for group in allowed if group in self._launchable_groups}))
        if provider.scaling == "stepwise" and _pack(sizes, 1, vcpus) < _pack(sizes, hosts, vcpus):
            return _pack(sizes, 1, vcpus), self._next_step()
        short_of_hosts = hosts <= 0 or _pack(sizes, hosts + 1, vcpus) > _pack(sizes, hosts, vcpus)
        return _pack(sizes, hosts, vcpus), self._at_limit(provider.max_hosts if short_of_hosts else 0)

    def _no_swap(self) -> WaitReason:
        fault = f"the hosts of provider {self._provider.name} report no swap, and none holds the runner without it"
        return WaitReason(cause="provider_full", detail=f"{fault}; add a larger size to its host_vcpus")

    def _no_room(self) -> WaitReason:
        return WaitReason(cause="provider_full", detail=f"no host of provider {self._provider.name} has room")

    def _failed_hosts(self, backoff: Backoff) -> WaitReason:
        detail = f"hosts of provider {self._provider.name} are failing: {backoff.detail}"
        return WaitReason(cause="failed_hosts", detail=detail)

    def _next_step(self) -> WaitReason:
        detail = f"provider {self._provider.name} adds a host after {STEP_WAIT // 60} minutes"
        return WaitReason(cause="provider_full", detail=detail)

    def _reason_to_wait(self, *, urgent: bool) -> WaitReason | None:
        """Returns what holds back the next purchase, whatever its size."""
        draft, status = self._draft, self._status
        if self._provider.type == "token":
            return self._no_room()
        backoff = status.booting
        if backoff and (not draft.due(backoff.until) or (backoff.failures > 1 and self._awaits_a_boot(urgent=urgent))):
            return self._failed_hosts(backoff)
        if self._provider.scaling == "stepwise" and self._staying:
            waited = max(status.waiting_since or draft.now, status.added_at) + STEP_WAIT
            if self._bought or not draft.due(waited):
                return self._next_step()
        return None

    def _awaits_a_boot(self, *, urgent: bool) -> bool:
        """Returns whether a host is on its way. A job that is moving would not last until a slow one is given up."""
        return self._ordered > 0 or any(not (urgent and boots_slowly(self._draft, view)) for view in self._booting)

    def _state(self, group: Group) -> GroupState | None:
        return self._states.get((group.vcpus, group.market))

    def _refusals(self, group: Group, zone: str) -> list[Backoff]:
        if not self._status.refusals:
            return []
        keys = (refusal_key(group.market, group.vcpus, where) for where in (zone, ANY_ZONE))
        return [refusal for key in keys if (refusal := self._status.refusals.get(key))]

    def _zone(self, group: Group) -> str | None:
        """Returns the least used of the zones that have not just refused. Zones fail alone, so hosts are spread."""
        if group not in self._zones:
            state = self._state(group)
            zones = [
                zone
                for zone in (state.zones if state else ())
                if all(self._draft.due(refusal.until) for refusal in self._refusals(group, zone))
            ]
            self._zones[group] = min(
                zones, key=lambda zone: (len(self._refusals(group, zone)), self._used[zone]), default=None
            )
        return self._zones[group]

    def _no_capacity(self, groups: list[Group]) -> WaitReason:
        refusals = [
            refusal
            for group in groups
            if (state := self._state(group))
            for zone in state.zones
            for refusal in self._refusals(group, zone)
        ]
        if refusals:
            cause = max(refusals, key=lambda refusal: (refusal.subject == "quota", refusal.at)).detail
        else:
            cause = (
                "Auto Scaling is not answering" if self._draft.state.groups is None else "its groups are not deployed"
            )
        return WaitReason(cause="no_capacity", detail=f"provider {self._provider.name} can launch no host: {cause}")

    def order(self, waiting: bool) -> None:
        """Asks Auto Scaling for the hosts that were bought. `waiting` says whether any work is waiting for a host."""
        draft, status = self._draft, self._status
        draft.change(status, waiting_since=(status.waiting_since or draft.now) if waiting else None)
        for (group, ahead), total in self._bought.items():
            state, zone = self._state(group), self._zone(group)
            assert state and zone
            for done in range(0, total, MAX_LAUNCH):
                launch = Launch(
                    key=f"{draft.config.name}-{names.stamp(draft.now, len(draft.state.table(Launch)))}",
                    provider=group.provider,
                    group=state.name,
                    vcpus=group.vcpus,
                    market=group.market,
                    zone=zone,
                    count=min(MAX_LAUNCH, total - done),
                    ahead=ahead,
                    at=draft.now,
                    retry_at=draft.now + CALL_TIMEOUT,
                )
                draft.calls.append(LaunchHosts(draft.save(launch)))
