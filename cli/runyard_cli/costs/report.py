"""Builds the report of `runyard costs`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime
from enum import StrEnum
from operator import attrgetter
from typing import Any

from runyard.records.base import FrozenModel
from runyard_cli.costs.bill import UNKNOWN, Bill, Line, Payer, ProviderLine
from runyard_cli.costs.cache import CacheCost
from runyard_cli.costs.traffic import HostTraffic, TrafficBill

LEFT_OUT = [
    "a NAT gateway's charge by the hour, and traffic between zones",
    "the control plane, its logs and its metrics",
    "image builds, requests for kept disks, and storage in S3 other than theirs and the Actions cache's",
    "your own machines",
    "discounts, credits and tax",
    "on GitHub's side, included minutes, free use in public repositories, and any charge for self-hosted runners",
]


class CostGroup(StrEnum):
    """Names the tables that `--by` can choose."""

    REPOSITORY = "repository"
    WORKFLOW = "workflow"
    SCALE_SET = "scale-set"
    WORKSPACE = "workspace"
    PROVIDER = "provider"
    HOST = "host"


class Row(FrozenModel):
    """Holds the use and cost of one repository, workflow, scale set or workspace."""

    name: str
    jobs: int
    minutes: float
    usd: float
    """This is the cost of the share of their hosts that its machines held."""
    usd_with_idle: float
    github_hosted_usd: float
    sent_gb: float
    received_gb: float
    traffic_usd: float


class ProviderRow(FrozenModel):
    """Holds the hours and cost of one provider's hosts."""

    name: str
    host_hours: float
    hosts_usd: float
    booting_usd: float
    idle_usd: float
    unused_usd: float


class HostCostRow(FrozenModel):
    """Holds one host's traffic and its cost."""

    name: str
    sent_gb: float
    received_gb: float
    own_sent_gb: float
    own_received_gb: float
    internet_usd: float
    nat_usd: float
    own_usd: float


class CostReport(FrozenModel):
    """Holds the whole report, as `--json` prints it."""

    since: datetime
    until: datetime
    hosts_usd: float
    host_hours: float
    estimated: bool
    """This is true if any host has a built-in price."""
    jobs: Row
    workspaces_usd: float
    booting_usd: float
    idle_usd: float
    unused_usd: float
    """This part of booting and idle is in no row, because nothing ran on its provider that day."""
    traffic: HostCostRow
    """This is the traffic of all hosts together. Its cost is beside `hosts_usd`, and not a part of that."""
    by: dict[str, list[Row]]
    """This groups the jobs in several tables, each of which adds up to `jobs`."""
    all_workspaces: Row
    workspaces: list[Row]
    providers: list[ProviderRow]
    hosts: list[HostCostRow]
    kept_disks_gib: float = 0
    kept_disks_usd_a_month: float = 0
    """Kept disks are priced by what they store now, whatever the period."""
    cache: CacheCost | None = None
    """This is the Actions cache's use and cost, which is a part of no other figure."""
    notes: list[str]
    left_out: list[str]


def summarise(bill: Bill, traffic: TrafficBill, **known: Any) -> CostReport:
    jobs = {payer: line for payer, line in bill.lines.items() if payer.kind != "workspace"}
    workspaces = {payer: line for payer, line in bill.lines.items() if payer.kind == "workspace"}
    all_workspaces = Row(name="workspaces", **_sum(Line(), workspaces.values()))
    providers = [ProviderRow(name=name or UNKNOWN, **_sum(line)) for name, line in bill.providers.items()]
    hosts = [HostCostRow(name=name, **_sum(line)) for name, line in traffic.hosts.items()]
    return CostReport(
        jobs=Row(name="jobs", **_sum(Line(), jobs.values())),
        by={group: _rows(jobs, attrgetter(group)) for group in ("repository", "workflow", "scale_set")},
        workspaces_usd=all_workspaces.usd,
        all_workspaces=all_workspaces,
        workspaces=_rows(workspaces, attrgetter("workspace")),
        providers=sorted(providers, key=lambda row: (-row.hosts_usd, row.name)),
        traffic=HostCostRow(name="traffic", **_sum(HostTraffic(), traffic.hosts.values())),
        hosts=sorted(hosts, key=lambda row: (-row.internet_usd - row.nat_usd, row.name)),
        left_out=LEFT_OUT,
        **_sum(ProviderLine(), bill.providers.values()),
        **known,
    )


def _sum(first: object, others: Iterable[object] = ()) -> dict[str, Any]:
    """Adds up lines of one kind, field by field, to a millionth."""
    lines = [first, *others]
    return {name: round(sum(getattr(line, name) for line in lines), 6) for name in vars(first)}


def _rows(lines: dict[Payer, Line], name_of: Callable[[Payer], str]) -> list[Row]:
    named = defaultdict(list)
    for payer, line in lines.items():
        named[name_of(payer)].append(line)
    rows = (Row(name=name, **_sum(Line(), each)) for name, each in named.items())
    return sorted(rows, key=lambda row: (-row.usd - row.traffic_usd, -row.minutes, row.name))
