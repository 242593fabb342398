"""Finds room for the runners that scale sets lack: queued jobs first, then reserves."""

from collections import Counter

from runyard.planning.demand.desired_counts import RunnerCount
from runyard.planning.demand.registration_limit import RegistrationBudget
from runyard.planning.machines.removal import mark_exited, remove
from runyard.planning.machines.start_failures import failed_starts, repeated_failure
from runyard.planning.model import names
from runyard.planning.model.actions import Failed, Outcome, Register, Registered
from runyard.planning.model.draft import Draft
from runyard.planning.model.host_view import HostView
from runyard.planning.model.runner_templates import RunnerTemplate, RunnerTemplates
from runyard.planning.scheduling.pool import Pool
from runyard.planning.scheduling.preempt import Preemption
from runyard.records import Demand, Host, Runner, ScaleSetStatus
from runyard.records.statuses import WaitReason
from runyard.resources import Resources

MAX_STARTS = 64
"""One plan starts at most this many runners, so that a burst's first runners do not wait for its last."""
FIRST_REGISTER_PAUSE = 5
LONGEST_REGISTER_PAUSE = 120


def start_runner(
    draft: Draft, name: str, demand: Demand, template: RunnerTemplate, view: HostView, purpose: str
) -> Runner:
    """Records a new runner on the host, and asks for it to be registered and started."""
    host = view.host
    assert demand.scale_set_id is not None and view.session
    runner = Runner(
        key=name,
        set_key=demand.key,
        on=view.assignment,
        need=template.need,
        size=Resources(template.runner.vcpus, template.runner.memory, template.runner.disk),
        image=template.image,
        spec_id=template.id,
        created_at=draft.now,
        since=draft.now,
    )
    draft.save(runner, draft.event(runner, "created", f"{name} starts on {host.key} {purpose}", host=host.key))
    draft.change(host, spent=not host.runs_guests)
    draft.calls.append(Register(runner, demand.place, demand.scale_set_id, template.spec, view.session, draft.serial))
    return runner


class RunnerScheduler:
    """Starts the runners that scale sets lack, in order of priority, and records what the others are waiting for."""

    def __init__(
        self,
        draft: Draft,
        tag: str,
        counts_by_set: dict[str, RunnerCount],
        pools: dict[str, Pool],
        templates: RunnerTemplates,
    ) -> None:
        self._draft = draft
        self._tag = tag
        self._counts_by_set = counts_by_set
        self._pools = pools
        self._templates = templates
        self._preemption = Preemption(draft, counts_by_set)
        self._budget = RegistrationBudget(draft)
        self._claimed: Counter[str] = Counter()
        self._spread = Counter(
            (each.set_key, each.on.provider) for counts in counts_by_set.values() for each in counts.serving
        )
        self._unconnected = {
            (each.set_key, each.on.provider)
            for counts in counts_by_set.values()
            for each in counts.serving
            if not each.connected_at
        }
        self._started = 0
        self._served: set[str] = set()
        self._refused: set[str] = set()

    def run(self) -> None:
        counts_by_set = sorted(self._counts_by_set.values(), key=self._rank)
        for counts in counts_by_set:
            self._place_runners(counts, min(counts.desired, counts.jobs), for_jobs=True)
        for counts in counts_by_set:
            if counts.scale_set.key not in self._refused:
                self._place_runners(counts, counts.desired, for_jobs=False)
        for counts in counts_by_set:
            self._relocate(counts)
            self._record_status(counts)

    def _rank(self, counts: RunnerCount) -> tuple[int, float]:
        """Sorts sets by priority. Among equals, the set that has gone longest without room is first."""
        starved_since = self._draft.get_or_default(ScaleSetStatus, counts.scale_set.key).starved_since
        return -counts.scale_set.priority, starved_since or self._draft.now

    def _place_runners(self, counts: RunnerCount, target: int, *, for_jobs: bool) -> None:
        key = counts.scale_set.key
        for remaining in range(target - len(counts.serving) - self._claimed[key], 0, -1):
            template, found = self._claim(counts, remaining, for_jobs=for_jobs)
            if isinstance(found, WaitReason):
                counts.wait = found
            if template is None:
                self._refused.add(key)
                return
            self._budget.reserve(counts)
            self._spread[key, template.provider.name] += 1
            self._unconnected.add((key, template.provider.name))
            within_max = len(counts.serving) + counts.leaving < counts.scale_set.max_runners
            if isinstance(found, HostView) and within_max and self._started < MAX_STARTS:
                self._start(counts, template, found)
            else:
                self._claimed[key] += 1

    def _claim(
        self, counts: RunnerCount, remaining: int, *, for_jobs: bool
    ) -> tuple[RunnerTemplate | None, HostView | WaitReason]:
        """Takes room for one runner on the first provider that has some, now or soon.

        Returns that provider's template, or None if there is no room, and the host or what the runner waits for.
        """
        if held := self._budget.obstacle(counts):
            if for_jobs and self._budget.recent_failure(counts) and not self._budget.is_stale(counts):
                # The next try needs a host, and each pause would otherwise release one and buy another.
                any(self._pools[each.provider.name].keep_a_host(each) for each in self._in_order(counts))
            return None, held
        refusals: list[tuple[RunnerTemplate, WaitReason]] = []
        templates, jobs = self._in_order(counts), min(counts.desired, counts.jobs) if for_jobs else 0
        for template in templates:
            pool = self._pools[template.provider.name]
            found = (
                pool.closed
                or template.missing
                or self._backing_off(counts, template)
                # A job that waited on one provider might leave the room of another idle.
                or pool.claim(template, remaining, jobs=jobs, may_wait=len(templates) == 1)
            )
            if isinstance(found, HostView) or found.cause == "host_booting":
                return template, found
            refusals.append((template, found))
        wait = WaitReason(cause=refusals[0][1].cause, detail="; ".join(refusal.detail for _, refusal in refusals))
        for template, refusal in refusals if for_jobs else ():
            full = refusal.cause in ("provider_full", "no_capacity", "failed_hosts")
            if full and self._preemption.make_room(self._pools[template.provider.name], template, counts, refusal):
                return template, wait
        return None, wait

    def _in_order(self, counts: RunnerCount) -> list[RunnerTemplate]:
        scale_set = counts.scale_set

        def rank(template: RunnerTemplate) -> float:
            if scale_set.placement == "pack":
                return -template.provider.weight
            return self._spread[scale_set.key, template.provider.name] / template.provider.weight

        return sorted(self._templates.of(scale_set).values(), key=rank)

    def _backing_off(self, counts: RunnerCount, template: RunnerTemplate) -> WaitReason | None:
        """Returns why no runner may start. Repeated failures cause a pause, and then runners start one at a time."""
        key, provider = counts.scale_set.key, template.provider.name
        backoff = repeated_failure(self._draft, counts.scale_set, template)
        if backoff is None or (self._draft.due(backoff.until) and (key, provider) not in self._unconnected):
            return None
        return failed_starts(template, backoff)

    def _start(self, counts: RunnerCount, template: RunnerTemplate, view: HostView) -> None:
        assert counts.demand
        while self._draft.get(Runner, name := self._name(counts)):
            self._started += 1
        purpose = "for a queued job" if len(counts.serving) < counts.jobs else "for the reserve"
        counts.serving.append(start_runner(self._draft, name, counts.demand, template, view, purpose))
        self._started += 1
        self._served.add(counts.demand.key)
        self._budget.spend(counts)

    def _name(self, counts: RunnerCount) -> str:
        return names.runner_name(
            self._draft.config.name, counts.scale_set.name, self._tag, self._draft.now, self._started
        )

    def _relocate(self, counts: RunnerCount) -> None:
        """Removes idle runners from hosts that are being replaced, once room is ready elsewhere or none is coming."""
        hosts = self._draft.state.table(Host)
        moving = [runner for runner in counts.jobless if hosts[runner.on.host].draining]
        for index, runner in enumerate(moving):
            template, found = self._claim(counts, len(moving) - index, for_jobs=False)
            if isinstance(found, HostView) or (template is None and found.cause != "github"):
                detail = f"its host takes no more work: {hosts[runner.on.host].draining}"
                counts.give_up(remove(self._draft, runner, "drained", detail))

    def _record_status(self, counts: RunnerCount) -> None:
        draft, scale_set = self._draft, counts.scale_set
        status = draft.get_or_default(ScaleSetStatus, scale_set.key)
        waiting, wait = counts.waiting, counts.wait
        if wait is None and counts.busy >= scale_set.max_runners:
            wait = WaitReason(cause="max_runners", detail=f"the scale set is at max_runners ({scale_set.max_runners})")
        elif wait is None and counts.limit:
            wait = counts.limit
        elif wait is None and waiting:
            wait = WaitReason(cause="runner_starting", detail="runners are starting")
        short = len(counts.serving) < min(counts.desired, counts.jobs)
        since = status.starved_since if scale_set.key not in self._served else None
        reasons = []
        if wait and wait.cause == "provider_full" and not (status.wait and status.wait.cause == wait.cause):
            message = f"{draft.set_name(scale_set.key)} has no more room: {wait.detail}"
            reasons.append(draft.event(status, "full", message))
        starved_since = (since or draft.now) if short else None
        draft.change(status, *reasons, desired=counts.desired, waiting=waiting, wait=wait, starved_since=starved_since)


def settle_registration(draft: Draft, call: Register, outcome: Outcome) -> None:
    """Records the runner's id on GitHub, or removes a runner that could not be registered or sent to its host."""
    runner, status = call.subject, draft.get_or_default(ScaleSetStatus, call.subject.set_key)
    if isinstance(outcome, Registered):
        draft.change(runner, github_id=outcome.github_id)
        if status.registering and status.registering.at < draft.now:
            draft.change(status, registering=None)
        if not outcome.delivered:
            mark_exited(draft, remove(draft, runner, "undelivered", "its host's connection was gone"))
            draft.change(draft.state.table(Host)[runner.on.host], unreachable_at=call.session.serial)
    elif isinstance(outcome, Failed):
        # Nothing was sent to the host, so one that takes a single job still can.
        draft.change(draft.state.table(Host)[runner.on.host], spent=False)
        runner = mark_exited(draft, remove(draft, runner, "unregistered", outcome.message))
        retry_at = draft.now + outcome.retry_after
        draft.change(runner, deregistered=outcome.no_effect, retry_at=retry_at)
        if not (status.registering and status.registering.at == draft.now):
            backoff = draft.next_backoff(
                status.registering, outcome.message, first=FIRST_REGISTER_PAUSE, most=LONGEST_REGISTER_PAUSE
            )
            backoff = backoff.but(until=max(backoff.until, retry_at))
            event = draft.event(status, "failing", outcome.message, skipped_for=backoff.until - draft.now)
            draft.change(status, event, registering=backoff)
