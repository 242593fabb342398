"""States how much fits in one stack, and how much memory each function has."""

from runyard.config import Config

MEMORY_MB = {"default": 256, "reconcile": 512, "caches": 1024, "api": 1024}
"""The key is a function. Lambda gives CPU in proportion, so more memory is not dearer for one that mostly computes."""
MAX_GROUPS = 140
"""With its scaling policy and its share of an alarm, a group takes 2.2 of CloudFormation's 500 resources."""


class TooLarge(ValueError):
    """The configuration needs more than one stack can hold."""


def check_size(config: Config) -> None:
    groups = sum(len(provider.groups) for provider in config.providers)
    if groups > MAX_GROUPS:
        raise TooLarge(
            f"providers: they come to {groups} autoscaling groups, one for each host size and market, and a stack "
            f"holds {MAX_GROUPS}; list fewer host_vcpus, or move some providers to a second installation"
        )
