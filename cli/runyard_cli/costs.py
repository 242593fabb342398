"""`runyard costs`."""

import csv
import re
import sys
from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from runyard.operating.ledger import Open
from runyard.records import HostLife, Usage
from runyard.records.base import Part
from runyard_cli import output, times
from runyard_cli.bill import Bill, Line
from runyard_cli.client import Api
from runyard_cli.errors import BadInput
from runyard_cli.options import Json
from runyard_cli.output import Column
from runyard_cli.target import remote

if TYPE_CHECKING:
    from runyard_cli.aws_prices import Prices

MOST_ROWS = 10
"""Of each table, without --by."""
LEFT_OUT = [
    "each host's root volume and public IPv4 address",
    "data transfer and any NAT gateway",
    "the control plane, its logs and its metrics",
    "image builds, and storage in S3",
    "your own machines",
    "discounts, credits and tax",
    "on GitHub's side, included minutes, free use in public repositories, and any charge for self-hosted runners",
]


class Group(StrEnum):
    REPOSITORY = "repository"
    WORKFLOW = "workflow"
    SCALE_SET = "scale-set"


class Row(Part):
    name: str
    jobs: int
    minutes: float
    usd: float
    """For the vCPUs that its jobs held."""
    usd_with_idle: float
    github_hosted_usd: float


class Report(Part):
    since: datetime
    until: datetime
    hosts_usd: float
    host_hours: float
    estimated: bool
    """Whether any host has a built-in price."""
    jobs: Row
    workspaces_usd: float
    booting_usd: float
    idle_usd: float
    by: dict[str, list[Row]]
    notes: list[str]
    left_out: list[str]


@remote
def costs(
    api: Api,
    since: Annotated[str, typer.Option(metavar="TIME", help="From when: 7d or 2027-03-01.")] = "30d",
    until: Annotated[str, typer.Option(metavar="TIME", help="Until when: 2027-04-01.")] = "now",
    by: Annotated[Group | None, typer.Option(help="Only this table, with all its rows.")] = None,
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
        report = report.but(by={key: rows for key, rows in report.by.items() if key == by.name.lower()})
    if as_json:
        output.document(report)
    elif as_csv:
        _print_csv(report)
    else:
        _print_tables(report, None if by else MOST_ROWS)


def _report(api: Api, since: float, until: float) -> Report:
    from runyard_cli.aws_prices import Prices

    with output.console(stderr=True).status("Reading hosts") as spinner:
        live = api.read("ledger", Open)
        cut, since, until = since < live.kept_from, max(since, live.kept_from), min(until, live.now)
        if since >= until:
            raise BadInput("nothing is recorded for that period: it is in the future, or older than `history`")
        period = {"since": since, "until": until}
        hosts = {life.host: life for life in (*live.hosts, *api.all("ledger-hosts", HostLife, **period))}
        prices = Prices()
        if not api.target.local:
            spinner.update("Asking AWS for prices")
            prices.fetch(list(hosts.values()), since, until, api.region, api.target.profile)
        bill = Bill(since, until, hosts.values(), prices.hourly, live.set_names)
        for number, usage in enumerate(_usage(api, live, period)):
            bill.add(usage)
            if number % 1000 == 0:
                spinner.update(f"Reading jobs: {number:,}")

    def row(name: str, line: Line) -> Row:
        amounts = vars(line) | {"usd_with_idle": bill.with_overhead(line.usd)}
        return Row(name=name, **{key: round(value, 6) for key, value in amounts.items()})

    totals = ("hosts_usd", "host_hours", "workspaces_usd", "booting_usd", "idle_usd")
    return Report(
        since=since,
        until=until,
        estimated=prices.estimated,
        jobs=row("jobs", bill.jobs),
        by={
            group: sorted((row(*each) for each in lines.items()), key=lambda row: (-row.usd, -row.minutes, row.name))
            for group, lines in bill.by.items()
        },
        notes=list(_notes(bill, prices, cut)),
        left_out=LEFT_OUT,
        **{name: round(getattr(bill, name), 6) for name in totals},
    )


def _usage(api: Api, live: Open, period: dict[str, float]) -> Iterator[Usage]:
    """Each once, though it may have ended since `live` was read, and a workspace's stay may be recorded twice."""
    unended = {(each.machine, each.started_at): each for each in live.usage}
    stays = set()
    for page in api.pages("ledger-usage", Usage, **period):
        for each in page.items:
            unended.pop(key := (each.machine, each.started_at), None)
            if key not in stays:
                yield each
            if each.set_key is None:
                stays.add(key)
    yield from unended.values()


def _notes(bill: Bill, prices: "Prices", cut: bool) -> Iterator[str]:
    if cut:
        yield "The period begins later than you asked: nothing older than the configuration's `history` is kept."
    yield from prices.explained()
    if bill.own_minutes:
        yield f"{bill.own_minutes:,.1f} job minutes ran on your own machines, and count as free."
    if bill.unpriced_minutes:
        yield f"{bill.unpriced_minutes:,.1f} job minutes were on hosts with no record in the period, and have no price."


def _dollars(usd: float) -> str:
    return "<$0.01" if 0 < usd < 0.005 else f"${usd:,.2f}"


def _print_tables(report: Report, most: int | None) -> None:
    def part(usd: float) -> str:
        return _dollars(usd) + (f" ({usd / report.hosts_usd:.0%})" if report.hosts_usd else "")

    jobs = report.jobs
    output.facts(
        {
            "Period": f"{output.clock(report.since)[:-3]} to {output.clock(report.until)[:-3]}",
            "Hosts": f"{_dollars(report.hosts_usd)} for {report.host_hours:,.1f} hours"
            + " (estimated)" * report.estimated,
            "  jobs": part(jobs.usd),
            "  workspaces": part(report.workspaces_usd) if report.workspaces_usd else None,
            "  booting": part(report.booting_usd),
            "  idle": part(report.idle_usd),
            "GitHub-hosted": f"{_dollars(jobs.github_hosted_usd)} for the same {output.count(jobs.jobs, 'job')}",
        }
    )
    for group, rows in report.by.items():
        if rows:
            output.say()
            _print_rows(group.replace("_", " "), rows[:most])
        if most and len(rows) > most:
            output.say(f"and {len(rows) - most} more; --by {group.replace('_', '-')} lists all", "dim")
    output.bullets("Notes", [*report.notes, f"Left out: {'; '.join(report.left_out)}."])


def _print_rows(title: str, rows: list[Row]) -> None:
    columns: list[Column[Row]] = [
        Column(title.upper(), lambda row: row.name, prose=True),
        Column("JOBS", lambda row: row.jobs, 1),
        Column("MINUTES", lambda row: round(row.minutes), 2),
        Column("COST", lambda row: _dollars(row.usd), figure=True),
        Column("WITH IDLE", lambda row: _dollars(row.usd_with_idle), figure=True),
        Column("ON GITHUB", lambda row: _dollars(row.github_hosted_usd), figure=True),
    ]
    output.table(rows, columns)


def _print_csv(report: Report) -> None:
    """The rows of the group `hosts` add up to all that hosts cost, and those of each other group to its `jobs`."""
    writer = csv.DictWriter(sys.stdout, ["group", *Row.model_fields], lineterminator="\n")
    writer.writeheader()
    for group, rows in (*report.by.items(), ("hosts", [report.jobs])):
        writer.writerows(row.model_dump() | {"group": group, "name": _inert(row.name)} for row in rows)
    for name in ("workspaces", "booting", "idle"):
        writer.writerow({"group": "hosts", "name": name, "usd": getattr(report, f"{name}_usd")})
    for note in (*report.notes, f"Left out: {'; '.join(report.left_out)}."):
        output.note(note)


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, and some also split cells at a semicolon."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", output.plain(text))
