"""Keeps count of one provider's room: on its ready hosts, on those that are booting, and on those that it can buy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from runyard.config import Group, Provider
from runyard.planning.hosts.boot_failures import SLOW_BOOT, boots_slowly
from runyard.planning.hosts.purchase import Buyer, most_machines
from runyard.planning.machines.volumes import is_fenced
from runyard.planning.model.charges import Charges, of_workspace
from runyard.planning.model.draft import Draft
from runyard.planning.model.host_view import HostView
from runyard.planning.model.room import NO_ROOM, Charge, Room, total
from runyard.planning.model.runner_templates import RunnerTemplate
from runyard.planning.scheduling import turnover
from runyard.records import ProviderClosure, ProviderStatus, Runner
from runyard.records.statuses import WaitReason

STOP_TIMEOUT = 30
"""A runner that is being removed counts as room that will soon be free for this many seconds."""
NEARLY_BOOTED = 30
"""A job waits for a host that has been booting for this many seconds, rather than crowd another."""


@dataclass(slots=True)
class Slot:
    """Holds the room that is left on one host in this plan."""

    view: HostView | None
    """This is None for a host that has no id yet."""
    now: Room
    soon: Room
    """This is the room once the host has booted, or once the runners that are ending have gone."""
    machines: int = 0
    uncounted_disk: int = 0
    """This is the disk space that an empty host loses with its first machine."""


class Pool:
    """Hands out one provider's room during a plan, and has its `buyer` buy a host when none is left."""

    def __init__(
        self, draft: Draft, provider: Provider, hosts: list[HostView], promised: list[Group], charges: Charges
    ) -> None:
        self.provider = provider
        self.hosts = hosts
        self.buyer = Buyer(draft, provider, hosts, promised)
        self.waiting = False
        self.runners = 0
        """This many runners count against the provider's `max_runners`, including those between hosts."""
        if provider.max_runners is not None:
            self.runners = sum(not view.is_unreachable_and_unused(each) for view in hosts for each in view.runners)
            self.runners += sum(
                (each.state, each.on.provider) == ("suspended", provider.name) for each in draft.all(Runner)
            )
        self._draft = draft
        self._charges = charges
        self.most_machines = most_machines(provider)
        self.slots = sorted(
            (self._slot(view, room) for view in hosts if view.schedulable and (room := view.empty_room)),
            key=_fill_order,
        )
        self.slots += [Slot(None, NO_ROOM, self.buyer.room_of(group)) for group in promised]
        self._first: dict[tuple[Charge, bool, bool], int] = {}

    def _slot(self, view: HostView, room: Room) -> Slot:
        runners, workspaces = view.runners, view.workspaces
        # A guest alone can harm no other. If large images kept it off an empty host, they would off every new one too.
        uncounted = view.uncounted_disk
        if uncounted and (runners or workspaces):
            room, uncounted = room.less_disk(uncounted), 0
        reports, of_runner = view.machines, self._charges.of_runner
        staying, ending = [of_workspace(each) for each in workspaces], list[Charge]()
        for runner in runners:
            (ending if self.is_ending(runner) else staying).append(of_runner(runner, reports.get(runner.key)))
        soon = room.less(total(staying))
        now = soon.less(total(ending)) if ending else soon
        # A copy that has been saved or given up keeps its memory until its host has ended it.
        cleared = not any(is_fenced(self._draft, view.key, *each) for each in view.machines.items())
        return Slot(view, now if view.ready and cleared else NO_ROOM, soon, len(runners) + len(workspaces), uncounted)

    def charge_of(self, runner: Runner, view: HostView) -> Charge:
        """Returns what the pool has counted for a runner on that host."""
        return self._charges.of_runner(runner, view.machines.get(runner.key))

    def is_ending(self, runner: Runner) -> bool:
        """Returns whether the runner's room can be expected to be free soon."""
        draft = self._draft
        removal, finished = runner.removal, draft.finished.get(runner.key)
        since = removal.at if removal else finished.at if finished else None
        return since is not None and not draft.due(since + STOP_TIMEOUT)

    @property
    def closed(self) -> WaitReason | None:
        closure, name = self._draft.get(ProviderClosure, self.provider.name), self.provider.name
        if not (closure or self.provider.disabled):
            return None
        who = f"by {closure.by}; `runyard providers enable` undoes that" if closure else "in the configuration"
        return WaitReason(cause="provider_closed", detail=f"provider {name} is disabled {who}")

    @property
    def at_max_runners(self) -> bool:
        return self.provider.max_runners is not None and self.runners >= self.provider.max_runners

    @property
    def runner_limit(self) -> WaitReason:
        detail = f"provider {self.provider.name} is at max_runners ({self.provider.max_runners})"
        return WaitReason(cause="provider_full", detail=detail)

    def keep_a_host(self, template: RunnerTemplate) -> bool:
        """Keeps a host that has room for the runner from being released, and returns whether there is one."""
        if (slot := self._find(template.charge, at_once=False)) and slot.view:
            slot.view.decisions.claimed = True
            return True
        return False

    def claim(
        self, template: RunnerTemplate, remaining: int, *, jobs: int = 0, may_wait: bool = False
    ) -> HostView | WaitReason:
        """Takes room for a runner. Gives the host where it can start now, or else what it waits for.

        Room was found, though not yet, if the cause is `host_booting`. `remaining` counts this runner and those like
        it that follow. If the runner is for a queued job, `jobs` is the number that its set has, queued or running.
        Such a runner is packed more tightly if that saves it most of a boot. With `may_wait`, it may also wait for
        another job to end.
        """
        if self.at_max_runners:
            return self.runner_limit
        charge = template.charge
        slot = self._find(charge, at_once=True)
        coming = None if slot else self._find(charge, at_once=False)
        # Hosts that were launched together join seconds apart, and the first must not get the others' work.
        if jobs and charge.is_measured and not (slot or self._is_imminent(coming)):
            slot = self._find(charge, at_once=True, tightly=True)
        if slot and slot.view:
            self.take(slot, charge)
            return slot.view
        to_buy = remaining - (self._jobs_to_wait(charge, jobs) if may_wait and not coming else 0)
        if to_buy > 0:
            return self._claim_coming_room(coming, charge, to_buy)
        self.waiting = True
        self.runners += 1
        all_ready = all(each.view and each.view.ready for each in self.slots)
        return _room_to_come(self.provider.name, "has a job that should soon end" if all_ready else "is booting")

    def _jobs_to_wait(self, charge: Charge, jobs: int) -> int:
        """Returns how many jobs are left to wait for others to end, although hosts could be bought for them."""
        draft, count = self._draft, self.provider.learns and turnover.jobs_to_wait(charge, jobs)
        if not (count and isinstance(self.buyer.choose(charge, count), Group)):
            return 0
        since = draft.get_or_default(ProviderStatus, self.provider.name).waiting_since or draft.now
        return 0 if draft.due(since + turnover.LONGEST_WAIT) else count

    def _is_imminent(self, coming: Slot | None) -> bool:
        """Returns whether the slot's room can be expected within seconds."""
        if not (coming and coming.view):
            return False
        return coming.view.ready or NEARLY_BOOTED <= self._draft.now - coming.view.host.launched_at < SLOW_BOOT

    def claim_among(
        self,
        charge: Charge,
        remaining: int,
        accepts: Callable[[HostView], bool],
        load: Callable[[HostView], int],
        *,
        is_new: bool = False,
        urgent: bool = False,
    ) -> HostView | WaitReason:
        """Takes room as `claim` does, on the host with the least `load` among those that `accepts` allows.

        An `urgent` machine does not wait for a host that is slow to boot, and has another bought.
        """
        if ready := self.ready_slots(charge, accepts):
            slot, view = min(ready, key=lambda each: (_goes_soon(each[1]), load(each[1])))
            self.take(slot, charge, is_new=is_new)
            return view
        fitting = (slot for slot in self._slots_among(accepts) if slot.soon.holds(charge))
        timely = (slot for slot in fitting if not (urgent and slot.view and boots_slowly(self._draft, slot.view)))
        return self._claim_coming_room(next(timely, None), charge, remaining, is_new=is_new, urgent=urgent)

    @property
    def has_slow_boots(self) -> bool:
        return any(boots_slowly(self._draft, view) for view in self.hosts if not view.host.released)

    def ready_slots(self, charge: Charge, accepts: Callable[[HostView], bool]) -> list[tuple[Slot, HostView]]:
        """Returns the hosts that `accepts` allows and that have room now, without taking any of it."""
        return [(slot, slot.view) for slot in self._slots_among(accepts) if slot.view and slot.now.holds(charge)]

    def _slots_among(self, accepts: Callable[[HostView], bool]) -> list[Slot]:
        """Returns the slots that `accepts` allows, and those of hosts that have yet to say what they offer."""
        return [
            slot
            for slot in self.slots
            if slot.machines < self.most_machines and not (slot.view and slot.view.ready and not accepts(slot.view))
        ]

    def _claim_coming_room(
        self, slot: Slot | None, charge: Charge, remaining: int, *, is_new: bool = True, urgent: bool = False
    ) -> WaitReason:
        self.waiting = True
        if not slot:
            group = self.buyer.buy(charge, remaining, urgent=urgent)
            if isinstance(group, WaitReason):
                return group
            self.slots.append(slot := Slot(None, NO_ROOM, self.buyer.room_of(group)))
        self.take(slot, charge, is_new=is_new)
        return _room_to_come(self.provider.name, "is clearing room" if slot.view and slot.view.ready else "is booting")

    def take(self, slot: Slot, charge: Charge, *, is_new: bool = True) -> None:
        """Takes room from the slot. Only a new runner counts towards `max_runners`."""
        if slot.uncounted_disk:
            slot.now, slot.soon = slot.now.less_disk(slot.uncounted_disk), slot.soon.less_disk(slot.uncounted_disk)
            slot.uncounted_disk = 0
        slot.now, slot.soon = slot.now.less(charge), slot.soon.less(charge)
        slot.machines += 1
        self.runners += is_new
        if slot.view:
            slot.view.decisions.claimed = True

    def keep_spare(self, template: RunnerTemplate, *, keep: int, buy: int) -> bool:
        """Sets room aside for `keep` more runners, and buys it for `buy`. Returns whether that holds any host.

        A host is worth having only for more than half of its room.
        """
        charge, found, holds = template.charge, 0, False
        for slot in self.slots:
            if found >= keep:
                break
            fit = min(slot.soon.fits(charge), self.most_machines - slot.machines)
            if slot.view and not slot.machines and not slot.view.decisions.spare:
                if 2 * (keep - found) <= fit or not fit or self._is_on_demand_fallback(slot.view.host.market):
                    continue
                slot.view.decisions.spare = holds = True
            fit = min(fit, keep - found)
            slot.soon = slot.soon.less(charge.times(fit))
            found += fit
        while found < buy and isinstance(group := self.buyer.choose(charge, buy - found), Group):
            fit = self.buyer.fitting_groups(charge)[group]
            if 2 * (buy - found) <= fit or self._is_on_demand_fallback(group.market):
                break
            if isinstance(self.buyer.buy(charge, buy - found, ahead=True), WaitReason):
                break
            found += fit
        return holds

    def _is_on_demand_fallback(self, market: str | None) -> bool:
        return market == "on-demand" and self.provider.spot

    def _find(self, charge: Charge, *, at_once: bool, tightly: bool = False) -> Slot | None:
        # Room only shrinks, so the search for a size goes on from where it last stopped.
        search = charge, at_once, tightly
        for index in range(self._first.get(search, 0), len(self.slots)):
            slot = self.slots[index]
            room = slot.now if at_once else slot.soon
            if slot.machines < self.most_machines and room.holds(charge, tightly=tightly):
                self._first[search] = index
                return slot
        self._first[search] = len(self.slots)
        return None


@cache
def _room_to_come(provider: str, what: str) -> WaitReason:
    return WaitReason(cause="host_booting", detail=f"a host of provider {provider} {what}")


def _goes_soon(view: HostView) -> bool:
    return view.notice is not None or view.host.outdated


def _fill_order(slot: Slot) -> tuple[bool, bool, bool, bool, float, float, str]:
    """Sorts the fullest hosts first, so that the others fall empty, and those that will go or are warming last."""
    assert slot.view
    view, host = slot.view, slot.view.host
    return (
        _goes_soon(view),
        bool(view.status and view.status.warming),
        host.market == "on-demand",
        not slot.machines,
        slot.soon.whole.vcpus - slot.soon.taken.mean_cpus,
        -(host.empty_since or 0),
        host.key,
    )
