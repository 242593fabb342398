"""The requests and answers of the API's routes for `runyard selftest`."""

from pydantic import Field

from runyard.config import Market
from runyard.operator_api.requests import Named, Request
from runyard.records import SelfTestProgress
from runyard.records.base import FrozenModel
from runyard.records.selftest import Step

MAX_RUN_SECONDS = 3600
"""A run ends after this long, even if its command is still checking in."""


class Subject(Request):
    """Says what to test. Whatever is left out is chosen so that the most can be checked at the least cost."""

    scale_set: str | None = Field(default=None, min_length=1, max_length=400)
    provider: str | None = Field(default=None, min_length=1, max_length=400)


class CheckIn(Named):
    """Renews a run's lease, and names the step that the command wants next."""

    step: Step


class Quote(FrozenModel):
    """The hosts that a run would buy, and their price."""

    scale_set: str
    provider: str
    url: str
    guests: bool
    hosts: int
    """This is 1 where nothing can move, or where the provider's limits allow no second host."""
    vcpus: int
    market: Market
    hourly_usd: float
    """The estimated price of the host that is likely to be bought."""
    highest_hourly_usd: float
    """The estimated price of the dearest host that the provider might buy in its place."""
    cache_site: str | None = None
    """The base URL of the GitHub whose cache the hosts serve, or None if they serve the scale set none."""
    mirror: str | None = None
    """The registry that the hosts mirror, if they do."""
    disks: list[str] = []
    """The names of the scale set's kept disks."""


class Proposal(FrozenModel):
    """Either a quote for a run, or the reason why none can start."""

    quote: Quote | None = None
    obstacle: str | None = None
    """This says why no run can start now, with the remedy after a semicolon."""


class RunView(FrozenModel):
    """How far a run has come."""

    progress: SelfTestProgress | None = None
    """This is None once the run has been cleaned up and forgotten."""
