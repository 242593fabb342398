"""List prices in US dollars, for when AWS cannot be asked, and for GitHub's own runners."""

from runyard.config import Market
from runyard.config.instances import families

ON_DEMAND_16_VCPUS = {"c8id": 0.887, "m8id": 1.044, "r8id": 1.331, "i7i": 1.510}
"""These are the prices of an hour in us-east-1, as of July 2026."""
ON_DEMAND_WITH_GPUS = {
    "g4dn": {4: 0.526, 8: 0.752, 16: 1.204, 32: 2.176, 48: 3.912, 64: 4.352},
    "g5": {4: 1.006, 8: 1.212, 16: 1.624, 32: 2.448, 48: 5.672, 64: 4.096, 96: 8.144, 192: 16.288},
    "g6": {4: 0.805, 8: 0.978, 16: 1.323, 32: 2.014, 48: 4.602, 64: 3.397, 96: 6.675, 192: 13.350},
    "g6e": {4: 1.861, 8: 2.242, 16: 3.004, 32: 4.529, 48: 10.493, 64: 7.577, 96: 15.066, 192: 30.131},
}
"""Each size of these families is listed by its vCPUs, because its price depends on how many GPUs it has."""
STAND_IN_FAMILY = "m8id"
"""A family that is not listed is priced like this one."""
SPOT_SHARE = 0.345
"""A spot host is assumed to cost this share of the on-demand price. Real spot prices move, and differ by zone."""

ADDRESS_HOUR = 0.005
"""This is the price of a public IPv4 address for an hour."""
GP3_GIB_HOUR = 0.08 / 730
"""This is the price of a GiB of gp3 for an hour in us-east-1, which is $0.08 a month."""

GB = 2**30
"""AWS bills traffic in gigabytes of this many bytes."""
INTERNET_GB = 0.09
"""This is the price of a GB sent from us-east-1 to the internet, in a month's first 10 TB. What comes in is free."""
NAT_GB = 0.045
"""This is the price of a GB through a NAT gateway in us-east-1, in either direction."""
S3_GB_MONTH, S3_READ, S3_WRITE = 0.023, 0.0004 / 1000, 0.005 / 1000
"""These are S3 Standard's prices in us-east-1: for a GB for a month, for a GET, and for a PUT or a listing."""
S3_GB_HOUR = S3_GB_MONTH / 730

_HOSTED_MINUTE = {
    "x86_64": {2: 0.006, 4: 0.012, 8: 0.022, 16: 0.042, 32: 0.082, 64: 0.162, 96: 0.252},
    "arm64": {2: 0.005, 4: 0.008, 8: 0.014, 16: 0.026, 32: 0.050, 64: 0.098},
}
"""These are the prices of a minute on GitHub's Linux runners, by cores, since January 2026."""


def family_of(instance_type: str) -> str:
    return instance_type.partition(".")[0]


def built_in_hourly(instance_type: str, vcpus: int, market: Market) -> float:
    """Returns an estimate of a host's price for an hour, from the built-in list."""
    family = family_of(instance_type)
    by_vcpus = ON_DEMAND_16_VCPUS.get(family, ON_DEMAND_16_VCPUS[STAND_IN_FAMILY]) * vcpus / 16
    on_demand = ON_DEMAND_WITH_GPUS.get(family, {}).get(vcpus, by_vcpus)
    return on_demand * (SPOT_SHARE if market == "spot" else 1)


def hosted_minute(vcpus: int, instance_type: str) -> float:
    """Returns the price of a minute on the smallest GitHub runner with that many cores and the type's architecture."""
    family = families().get(family_of(instance_type))
    sizes = _HOSTED_MINUTE[family.architecture if family else "x86_64"]
    return sizes[min((size for size in sizes if size >= vcpus), default=max(sizes))]
