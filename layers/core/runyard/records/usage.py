"""What costs are worked out from. Written by `reconcile`.

Keys sort by the time at which a thing ended, so whatever overlaps a period is found after that period's start.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from runyard.config import Config, Market
from runyard.records.base import Record
from runyard.records.fleet import Host, Stay
from runyard.records.history import JobRecord, time_key
from runyard.records.listening import Job
from runyard.records.workspaces import Seat


class HostLife(Record, partition="jobs", kind="life"):
    """An instance that was paid for. A pass that dies may leave two of one host."""

    host: str
    instance_type: str
    market: Market
    zone: str
    vcpus: int
    slots: float | None = None
    """The guest vCPUs that fill it. None where one job has it all."""
    launched_at: float
    ready_at: float | None = None
    ended_at: float
    expires_at: float

    @classmethod
    def of(cls, host: Host, config: Config, now: float) -> Self | None:
        """Up to now. None for a machine that joined by token."""
        if not (host.market and host.vcpus):
            return None
        provider = config.providers_by_name.get(host.provider)
        return cls(
            key=f"{time_key(now)}-{host.key}",
            host=host.key,
            instance_type=host.instance_type or "",
            market=host.market,
            zone=host.zone or "",
            vcpus=host.vcpus,
            slots=host.vcpus * (provider.cpu_overcommit if provider else 1) if host.isolation == "vm" else None,
            launched_at=host.launched_at,
            ready_at=host.ready_at,
            ended_at=host.terminated_at or now,
            expires_at=now + config.history,
        )


class Leg(NamedTuple):
    host: str
    since: float
    until: float


class Usage(Record, partition="jobs", kind="usage"):
    """One job, or one stay of a workspace on a host."""

    machine: str
    set_key: str | None = None
    """None for a workspace."""
    repository: str = ""
    workflow: str = ""
    vcpus: int
    started_at: float
    ended_at: float
    legs: list[Leg]
    """Its time on hosts that are paid for."""
    expires_at: float

    @classmethod
    def of(cls, machine: str, vcpus: float, stays: Sequence[Stay], start: float, end: float, kept_for: float) -> Self:
        times = [start, *(stay.since or start for stay in stays[1:]), end]
        return cls(
            key=f"{time_key(end)}-{machine}",
            machine=machine,
            vcpus=int(vcpus),
            started_at=start,
            ended_at=end,
            legs=[Leg(stay.host, *times[at : at + 2]) for at, stay in enumerate(stays) if stay.market],
            expires_at=end + kept_for,
        )

    @classmethod
    def of_seat(cls, seat: Seat, now: float, kept_for: float) -> Self | None:
        if not (seat.on and seat.need):
            return None
        return cls.of(seat.key, seat.need.vcpus, [seat.on], seat.seated_at, now, kept_for)

    @classmethod
    def of_job(cls, job: JobRecord, kept_for: float) -> Self | None:
        """None until the runner's part of the record is there."""
        if not (job.vcpus and job.ended_at):
            return None
        start = min(job.ended_at, job.started_at or (job.job and job.job.started_at) or job.ended_at)
        return cls.of(job.runner, job.vcpus, job.hosts, start, job.ended_at, kept_for).by(job.set_key, job.job)

    def by(self, set_key: str, job: Job | None) -> Self:
        """A workflow goes by its file, whatever the branch."""
        names = {"repository": job.repository, "workflow": job.workflow.partition("@")[0]} if job else {}
        return self.but(set_key=set_key, **names)
