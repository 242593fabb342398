"""Makes the calls that a plan asks for. It decides nothing: each outcome goes back to the planner."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

from runyard.aws.autoscaling import Fleet
from runyard.aws.bucket import Bucket
from runyard.aws.topic import Announce
from runyard.aws.websocket_gateway import Gateway, send_to_host
from runyard.config import Config
from runyard.deployment import Deployment
from runyard.github.client import GitHubClients
from runyard.github.errors import GitHubError, JobStillRunning, RateLimited
from runyard.planning.machines import reruns
from runyard.planning.model import actions as a
from runyard.planning.model import names
from runyard.protocol.messages import Start
from runyard.protocol.storage import prefix
from runyard.records import JobRecord, MachineUsage, Runner
from runyard.store import Store

CALL_TIME_LIMIT = 10.0
MAX_ORPHANS = 50
"""One audit removes at most this many registrations that have no runner."""
MAX_LOOK_UPS = 50
"""One audit asks about at most this many runners that its list lacks."""

logger = logging.getLogger("runyard")


@dataclass(frozen=True)
class CallExecutor:
    """Makes a plan's calls to GitHub, AWS and the hosts."""

    config: Config
    deployment: Deployment
    store: Store
    github: GitHubClients
    fleet: Fleet
    gateway: Gateway
    bucket: Bucket
    announce: Announce
    clock: Callable[[], float]

    async def make(self, call: a.Call) -> a.Outcome:
        """Makes one call. An error becomes a `Failed` outcome, so that one failure does not stop the other calls."""
        about = {"call": type(call).__name__, "subject": call.subject.key}
        try:
            async with asyncio.timeout(CALL_TIME_LIMIT):
                return await self._make(call)
        except GitHubError as error:
            logger.warning(str(error), extra=about)
            retry_after = error.retry_after if isinstance(error, RateLimited) else 0
            return a.Failed(str(error), retry_after, no_effect=isinstance(error, RateLimited))
        except Exception as error:
            logger.exception("A call failed", extra=about)
            return a.Failed(f"{about['call']} failed: {type(error).__name__} {error}"[:300].strip())

    async def _make(self, call: a.Call) -> a.Outcome:  # noqa: C901
        match call:
            case a.Register():
                return await self._register(call)
            case a.Deregister():
                return await self._deregister(call)
            case a.Rerun():
                return await self._rerun(call)
            case a.CreateScaleSet():
                return await self._create_scale_set(call)
            case a.Audit():
                return await self._audit(call)
            case a.SendOrders(_, session, orders) | a.SendResume(_, session, orders):
                return None if await send_to_host(self.gateway, session, orders) else a.Undelivered()
            case a.LaunchHosts(launch):
                return await self.fleet.launch(launch)
            case a.Sweep(volume, keep, older_than):
                where = prefix(volume.of, volume.key)
                found = await self.bucket.objects(where)
                await self.bucket.delete(
                    where, {name for name, at in found.items() if at < older_than or name in volume.spent} - keep
                )
            case a.Notify(_, title, message, attributes):
                await self.announce(title, message, attributes)
            case a.Archive():
                return await self._archive(call)
            case a.DeleteScaleSet():
                await self._delete_scale_set(call)
            case a.Disconnect(_, session):
                await asyncio.gather(*map(self.gateway.disconnect, session.admitted))
            case a.Terminate(host):
                await self.fleet.terminate(host.key)
            case a.CompleteHook(host):
                await self.fleet.complete_hook(host.group or "", host.key)
            case a.Resize(_, group, desired):
                await self.fleet.resize(group, desired)
            case _:
                assert_never(call)
        return None

    async def _register(self, call: a.Register) -> a.Registered:
        name = call.subject.key
        jit = await self.github.at(call.place).register(call.scale_set_id, name)
        try:
            start = Start(serial=call.serial, name=name, spec=call.spec, jit_config=jit.encoded_jit_config)
            return a.Registered(jit.runner.id, await send_to_host(self.gateway, call.session, start))
        except Exception:
            # It may have arrived all the same. If not, the host's reports will show that.
            logger.exception("Could not send a start", extra={"subject": name})
            return a.Registered(jit.runner.id, delivered=True)

    async def _deregister(self, call: a.Deregister) -> a.Busy | None:
        client, runner_id = self.github.at(call.place), call.subject.github_id
        # One empty answer does not show that the runner is unregistered, and so free to be stopped.
        name = call.subject.key
        if runner_id is None and (found := await client.find_runner(name) or await client.find_runner(name)):
            runner_id = found.id
        try:
            if runner_id is not None:
                await client.deregister(runner_id)
        except JobStillRunning:
            return a.Busy()
        return None

    async def _audit(self, call: a.Audit) -> a.Listed:
        client = self.github.at(call.place)
        ours = [
            each
            for each in await client.list_runners()
            if names.is_ours(each.name, self.config.name, self.deployment.tag)
        ]
        orphans = [each for each in ours if each.name not in call.known][:MAX_ORPHANS]
        errors = await asyncio.gather(*(client.deregister(each.id) for each in orphans), return_exceptions=True)
        removed = tuple(each.name for each, error in zip(orphans, errors, strict=True) if error is None)
        # GitHub's list has come back empty while its runners were well, so it only says which to ask about.
        listed = {each.name for each in ours}
        missing = [name for name in call.expected if name not in listed][:MAX_LOOK_UPS]
        look_ups = (client.is_registered(name, call.expected[name]) for name in missing)
        answers = await asyncio.gather(*look_ups, return_exceptions=True)
        return a.Listed(
            frozenset(name for name, found in zip(missing, answers, strict=True) if found is False), removed
        )

    async def _rerun(self, call: a.Rerun) -> a.RerunDecision | None:
        lost = call.subject
        client = self.github.at(call.place).runs(lost.repository)
        try:
            if (run := await client.finished(lost.run_id)) is None:
                return None
            decision = reruns.decide(self.config, lost, run)
            if decision.do == "failed jobs":
                await client.rerun_failed_jobs(lost.run_id)
            elif decision.do == "one job":
                await client.rerun_job(decision.job_id)
        except GitHubError as error:
            if error.status not in (403, 404) or "already running" in str(error):
                raise
            why = f"{error}; the credentials need `actions: write` on the repository"
            return a.RerunDecision("nothing", why, absent=error.status == 404)
        return decision

    async def _create_scale_set(self, call: a.CreateScaleSet) -> a.ScaleSetCreated:
        client, name = self.github.at(call.subject.place), call.subject.name
        group_id = await client.group_id(call.subject.runner_group)
        found = await client.find_scale_set(group_id, name) or await client.create_scale_set(group_id, name, [name])
        return a.ScaleSetCreated(found.id)

    async def _delete_scale_set(self, call: a.DeleteScaleSet) -> None:
        client, demand = self.github.at(call.demand.place), call.demand
        if demand.scale_set_id is None:
            return
        # By name, since GitHub may have given the stored id's place to another.
        group_id = await client.group_id(demand.runner_group)
        if found := await client.find_scale_set(group_id, demand.name, demand.scale_set_id or None):
            await client.delete_scale_set(found.id)

    async def _archive(self, call: a.Archive) -> a.Archived | None:
        subject, runner_job = call.subject, call.runner_job
        if isinstance(subject, Runner) and subject.job_at is None and not runner_job:
            if subject.connected_at:  # It held room as a reserve, which its scale set pays for.
                idle = MachineUsage.of_runner(subject, None, self.clock(), self.config.history)
                await self.store.update(MachineUsage, idle.key, lambda _: idle)
            return None
        key, expires_at = names.job_key(subject.key), self.clock() + self.config.history

        def merge(record: JobRecord | None) -> JobRecord:
            record = record or JobRecord(key=key, runner=subject.key, set_key=subject.set_key, expires_at=expires_at)
            if runner_job and not (record.job and record.job.result and not runner_job.job.result):
                record = record.but(job=runner_job.job)
            return record.with_runner(subject) if isinstance(subject, Runner) else record

        job = await self.store.update(JobRecord, key, merge)
        if job and (usage := MachineUsage.of_job(job, self.config.history)):
            await self.store.update(MachineUsage, usage.key, lambda _: usage)
        return a.Archived(job) if job else None
