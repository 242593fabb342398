"""Gives jobs a use of their machines that varies, and crowds a shared host."""

from random import Random

from runyard.planning.model.charges import size_key
from runyard.records import ScaleSetStatus
from runyard.records.statuses import UseHistory
from runyard_local.world.checks.invariants import Violation
from runyard_local.world.faults.settings import changed, only_provider
from runyard_local.world.faults.trials import RECOVERY
from runyard_local.world.host.machines import Appetite, FakeMachine
from runyard_local.world.installation import Installation
from runyard_local.world.world import World

_CROWD = 6
_CROWDED_FOR = 540
"""This is long enough for a host under pressure to give up a job."""


def vary_use(world: World, site: Installation) -> None:
    """Gives jobs a use that varies, on hosts that may lack swap. Most scale sets begin with a history."""
    random = Random(world.network.random.random())
    site.hosts_have_swap = random.random() < 0.75
    usual = random.choice([0.05, 0.3, 1])
    phases: dict[tuple[str, float], Appetite] = {}

    def appetite(machine: FakeMachine) -> Appetite:
        # Each job changes its use every two minutes, and now and then takes all that it has.
        if (phase := (machine.name, world.clock() // 120)) not in phases:
            cpu, memory = (1 if random.random() < 0.2 else usual * random.random() for _ in range(2))
            phases[phase] = Appetite(cpu, memory, disk=0.1, lost=random.choice([0, 0, 0, 0.1]))
        return phases[phase]

    world.environment.appetite, world.environment.pressure_follows_use = appetite, True
    for scale_set in site.config.scale_sets:
        if random.random() < 0.8:
            _give_history(site, scale_set.name, usual / 2, random)


def _give_history(site: Installation, name: str, share: float, random: Random) -> None:
    scale_set, providers = site.config.sets_by_key[site.key(name)], site.config.providers_by_name
    sizes = (size_key(providers[use.name].need(use.runner)) for use in scale_set.providers)
    status = next((each for each in site.all(ScaleSetStatus) if each.key == scale_set.key), None)
    # A history of many short jobs has runners packed more tightly.
    use = dict.fromkeys(sizes, UseHistory(3600, share, share, 0.01, 0.1, 0, 0, jobs=random.choice([1, 36])))
    site.put((status or ScaleSetStatus(key=scale_set.key)).but(use=use))


async def crowd(world: World, site: Installation) -> None:
    """Packs light jobs together and then has them all turn heavy. Nothing else is wrong, so each must succeed."""
    random, calm, environment = world.network.random, site.config, world.environment
    roomy = {
        "isolation": "vm",
        "host_vcpus": random.choice([[4, 8], [8]]),
        "max_hosts": 50,
        "max_runners": None,
        "max_vcpus": None,
    }
    small = {"max_runners": _CROWD, "placement": "pack", "disks": []}
    providers = only_provider(calm, "a", **roomy)
    site.hosts_have_swap = True
    site.deploy(changed(calm, providers, {"small": small}), new_hosts=True)
    _give_history(site, "small", 0.05, random)
    usual, environment.appetite = environment.appetite, lambda machine: Appetite(0.05, 0.05, disk=0.1)
    jobs = world.queue("small", _CROWDED_FOR, _CROWD)
    await world.until(lambda: all(job.runs for job in jobs), RECOVERY)
    heavy = random.choice([Appetite(1, 0.1, disk=0.1), Appetite(0.1, 1, disk=0.1), Appetite(1, 1, disk=0.1)])
    environment.appetite = lambda machine: heavy
    if random.random() < 0.5:
        site.aws.limit_capacity()
    await world.until(lambda: all(job.result for job in jobs), RECOVERY)
    environment.counts["sharing: crowd turned heavy"] += 1
    # An idle runner from before the trial may take a job, and its host still ends it at the `max_age` of that time.
    expired = world.invariants.expired()
    for job in jobs:
        if job.result != "succeeded" and job.runner_name not in expired:
            raise Violation(f"sharing has killed {job.name}, which {job.result}: {job.reason}")
    environment.appetite = usual
    site.aws.restore_capacity()
    site.deploy(calm)
