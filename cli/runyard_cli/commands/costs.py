"""Implements `runyard costs`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runyard.config.units import GIB
from runyard.operator_api.caches import CacheSummary
from runyard.operator_api.disks import DiskView
from runyard.operator_api.usage import OngoingUsage
from runyard.prices import S3_GB_MONTH
from runyard.records import HostUsage, MachineUsage
from runyard_cli.api.client import Api
from runyard_cli.api.decorators import remote
from runyard_cli.arguments import times
from runyard_cli.arguments.options import Json
from runyard_cli.costs.bill import DAY, Bill, Line, billed_span, overlap, whole_days
from runyard_cli.costs.cache import price_cache
from runyard_cli.costs.report import CostGroup, CostReport, summarise
from runyard_cli.costs.tables import print_csv, print_tables
from runyard_cli.costs.traffic import TrafficBill
from runyard_cli.errors import BadInput
from runyard_cli.terminal import output

if TYPE_CHECKING:
    from runyard_cli.costs.aws_prices import Prices

_OTHER_TABLES = (CostGroup.WORKSPACE, CostGroup.PROVIDER, CostGroup.HOST)


@remote
def costs(
    api: Api,
    since: Annotated[str, typer.Option(metavar="TIME", help="From when: 7d or 2027-03-01.")] = "30d",
    until: Annotated[str, typer.Option(metavar="TIME", help="Until when: 2027-04-01.")] = "now",
    by: Annotated[CostGroup | None, typer.Option(help="Only this table, with all its rows.")] = None,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    if as_json and as_csv:
        raise BadInput("--json and --csv cannot be combined; choose one")
    start, end = times.since(since), times.moment("--until", until)
    if start >= end:
        raise BadInput("--since is not before --until; give an earlier --since")
    report = _report(api, start, end)
    if by:
        tables = {key: rows for key, rows in report.by.items() if key == by.name.lower()}
        emptied: dict[str, Any] = {f"{each}s": [] for each in _OTHER_TABLES if each != by}
        report = report.but(by=tables, **emptied)
    if as_json:
        output.document(report)
    elif as_csv:
        print_csv(report, by)
    else:
        print_tables(report, by)


def _report(api: Api, since: float, until: float) -> CostReport:
    from runyard_cli.costs.aws_prices import Prices

    with output.console(stderr=True).status("Reading hosts") as spinner:
        live = api.read("ledger", OngoingUsage)
        cut, since, until = since < live.kept_from, max(since, live.kept_from), min(until, live.now)
        if since >= until:
            raise BadInput("nothing is recorded for that period: it is in the future, or older than `history`")
        first_day, last_day = whole_days(since, until)
        known = max(first_day, live.kept_from), min(last_day, live.now)
        days = {"since": known[0], "until": known[1]}
        # A job's record can outlast its host, and a job can move to a later one, so more hosts are read than billed.
        ended = api.all("ledger-hosts", HostUsage, since=known[0] - DAY, until=live.now)
        hosts = {host_usage.host: host_usage for host_usage in (*live.hosts, *ended)}
        prices = Prices()
        if not api.target.local:
            spinner.update("Asking AWS for prices")
            billed = [host_usage for host_usage in hosts.values() if overlap(billed_span(host_usage), known)]
            prices.fetch(billed, *known, api.region, api.target.profile)
            if live.vpc:
                prices.fetch_routes(live.vpc, live.subnets, api.region, api.target.profile, live.provider_subnets)
        bill = Bill((since, until), known, hosts, prices.steps, live.set_names)
        traffic = TrafficBill((since, until), hosts, prices.egress)
        for number, usage in enumerate(_usage(api, live, days)):
            bill.add(usage)
            if (line := traffic.price(usage)) != Line():
                bill.lines[bill.payer_of(usage)].add(line)
            if number % 1000 == 0:
                spinner.update(f"Reading jobs: {number:,}")
        kept = sum(disk.stored_bytes for disk in api.all("disks", DiskView)) / GIB
        bill.settle()
    notes = list(_notes(bill, traffic, prices, cut))
    cache = price_cache(api.all("ledger-cache", CacheSummary, since=since, until=until))
    report = summarise(bill, traffic, since=since, until=until, estimated=prices.estimated, notes=notes)
    return report.but(cache=cache, kept_disks_gib=round(kept, 6), kept_disks_usd_a_month=round(kept * S3_GB_MONTH, 6))


def _usage(api: Api, live: OngoingUsage, period: dict[str, float]) -> Iterator[MachineUsage]:
    """Yields each usage once, though it may have ended since `live` was read or been recorded twice."""
    unended = {_identity(each): each for each in live.usage}
    seen = set()
    for page in api.pages("ledger-usage", MachineUsage, **period):
        for each in page.items:
            unended.pop(key := _identity(each), None)
            if key not in seen:
                yield each
            if each.set_key is None:
                seen.add(key)
    yield from unended.values()


def _identity(usage: MachineUsage) -> tuple[str, float]:
    """A runner has one record, whenever its job began. A workspace has one for each time that it ran on a host."""
    return usage.machine, usage.started_at if usage.set_key is None else 0


def _notes(bill: Bill, traffic: TrafficBill, prices: "Prices", cut: bool) -> Iterator[str]:
    if cut:
        yield "The period begins later than you asked: nothing older than the configuration's `history` is kept."
    yield from prices.notes()
    yield from traffic.notes()
    if "" in bill.providers:
        yield "Hosts that an earlier release recorded count as one provider, and their jobs pay by vCPUs alone."
    if bill.own_minutes:
        yield f"{bill.own_minutes:,.1f} job minutes ran on your own machines, and count as free."
    if bill.unpriced_minutes:
        yield f"{bill.unpriced_minutes:,.1f} job minutes were on hosts with no record in the period, and have no price."
