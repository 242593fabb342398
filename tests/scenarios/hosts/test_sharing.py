"""Runners are placed by what their jobs use, on hosts that back all the memory that they promise."""

import pytest

from runyard.planning.scheduling.relieve import BUY_AFTER, MOVE_AFTER
from runyard.planning.scheduling.turnover import LONGEST_WAIT
from runyard.protocol.usage import Pressure
from runyard.records import Host, Runner, ScaleSetStatus
from runyard_local.world.host.machines import Appetite
from tests.scenarios.stories import back_to_zero, config, host_of, running, sizes, story, succeed

LIGHT = Appetite(cpu=0.1, memory=0.1, disk=0.1)
EIGHT = {"host_vcpus": [8], "host_idle_minutes": 0}
LARGE = {"runner": {"vcpus": 4, "memory": "16GiB"}}


async def with_history(world, uses=LIGHT, scale_set=None, provider=EIGHT, swap=True):
    """Returns an installation whose first jobs have run, and whose hosts have gone again."""
    site = world.install(config({"max_runners": 20} | (scale_set or {}), provider=provider))
    site.hosts_have_swap = swap
    world.environment.appetite = lambda machine: uses
    world.step = 5
    await succeed(world, world.queue("small", 900, count=4), within=1200)
    await back_to_zero(world)
    return site


async def start(world, count, seconds=1200):
    jobs = world.queue("small", seconds, count=count)
    await world.until(lambda: running(jobs))
    return jobs


def hosts_of(world, jobs):
    return {host_of(world, job) for job in jobs}


@pytest.mark.parametrize(
    ("settings", "hosts"),
    [
        ({}, 1),
        ({"uses": Appetite()}, 2),
        ({"uses": Appetite(cpu=0.1, memory=1, disk=0.1)}, 2),
        ({"uses": Appetite(cpu=0.1, memory=0.1, disk=1)}, 2),
        ({"uses": Appetite(cpu=0.1, memory=0.1, disk=0.1, lost=0.25)}, 2),
        ({"scale_set": {"dedicated": True}}, 2),
        ({"provider": EIGHT | {"cpu_overcommit": 1}}, 2),
        ({"swap": False}, 2),
    ],
    ids=["light", "busy", "full memory", "full disk", "losing time", "dedicated", "cpu_overcommit", "no swap"],
)
@story
async def test_only_jobs_that_leave_their_runners_idle_are_packed_beyond_their_size(world, settings, hosts):
    await with_history(world, **settings)

    jobs = await start(world, 8, seconds=200)

    assert len(hosts_of(world, jobs)) == hosts
    assert {machine.spec.dedicated for machine in world.machines} == {"scale_set" in settings}


@story
async def test_without_a_history_every_runner_counts_at_its_full_size(world):
    world.install(config(provider=EIGHT))
    world.environment.appetite = lambda machine: LIGHT
    first = await start(world, 4)
    await world.wait(300)

    assert hosts_of(world, await start(world, 1)).isdisjoint(hosts_of(world, first))


@story
async def test_a_host_is_promised_no_more_memory_than_its_ram_and_swap_hold(world):
    site = await with_history(world, Appetite(0, 0, 0), {"runner": {"memory": "24GiB"}})

    jobs = await start(world, 4)

    assert len(hosts_of(world, jobs)) == len(site.all(Host)) == 2


@pytest.mark.parametrize(
    ("scale_set", "vcpus"), [({}, 2), (LARGE, 4), ({"dedicated": True}, 4), (LARGE | {"dedicated": True}, 8)]
)
@story
async def test_a_runner_of_4_gib_a_vcpu_gets_a_host_of_its_own_size_unless_it_is_dedicated(world, scale_set, vcpus):
    site = world.install(config(scale_set, provider={"host_vcpus": []}))

    await start(world, 1)

    assert sizes(site) == [vcpus]


async def with_short_jobs(world, uses, provider):
    site = world.install(config({"max_runners": 20}, provider={"host_vcpus": [4]} | provider))
    world.environment.appetite = lambda machine: uses
    world.step = 5
    await succeed(world, world.queue("small", 200, count=4))
    await back_to_zero(world)
    return site


@pytest.mark.parametrize(
    ("uses", "provider", "waiting"),
    [(Appetite(), {}, 2), (Appetite(cpu=0.1, memory=1), {}, 0), (Appetite(), {"host_idle_minutes": 0}, 0)],
    ids=["busy", "light", "host_idle_minutes"],
)
@story
async def test_the_last_jobs_of_a_busy_burst_get_hosts_only_if_no_other_ends_soon(world, uses, provider, waiting):
    await with_short_jobs(world, uses, provider)

    jobs = world.queue("small", 1200, count=12)
    await world.wait(LONGEST_WAIT - 10)
    assert sum(job.state != "running" for job in jobs) == waiting

    await world.until(lambda: running(jobs), 90)


@story
async def test_the_wait_for_a_job_to_end_is_the_reason_only_once_no_host_is_booting(world):
    site = await with_short_jobs(world, Appetite(), {})
    world.queue("small", 1200, count=12)

    for seconds, reason in ((20, "is booting"), (80, "has a job that should soon end")):
        await world.wait(seconds)
        assert site.all(ScaleSetStatus)[0].wait.detail.endswith(reason)


@story
async def test_no_job_waits_for_another_to_end_if_its_set_has_several_providers(world):
    providers = [{"name": name, "host_vcpus": [4]} for name in ("spot", "other")]
    world.install(config({"max_runners": 20, "providers": ["spot", "other"]}, providers=providers))
    world.environment.appetite = lambda machine: Appetite()
    world.step = 5
    await succeed(world, world.queue("small", 200, count=4))
    await back_to_zero(world)

    jobs = world.queue("small", 1200, count=12)

    await world.until(lambda: running(jobs), LONGEST_WAIT - 10)


@story
async def test_the_last_jobs_of_a_busy_burst_take_the_room_of_those_that_end(world):
    site = await with_short_jobs(world, Appetite(), {})
    launched = len(site.aws.model.instances)

    await succeed(world, world.queue("small", 20, count=12))

    assert len(site.aws.model.instances) - launched == 5


@story
async def test_a_provider_whose_hosts_have_no_swap_stops_buying_sizes_that_need_it(world):
    site = world.install(config(LARGE))
    site.hosts_have_swap = False

    await succeed(world, world.queue("small", 60))

    assert [each.vcpus for each in site.aws.model.instances.values()] == [4, 8]


@story
async def test_a_host_under_pressure_takes_no_work_until_that_has_passed(world):
    site = await with_history(world)
    [host] = hosts_of(world, await start(world, 5))
    site.hosts[host].driver.pressed = Pressure(cpu=0.9)
    await world.until(lambda: site.all(Host)[0].pressure_since)

    assert hosts_of(world, await start(world, 1, seconds=20)) != {host}

    site.hosts[host].driver.pressed = Pressure()
    await world.wait(130)
    assert hosts_of(world, await start(world, 1)) == {host}
    assert not any(runner.earlier for runner in site.all(Runner))


@story
async def test_lasting_pressure_buys_room_and_only_then_moves_one_job(world):
    site = await with_history(world)
    jobs = await start(world, 6)
    [host] = hosts_of(world, jobs)
    site.hosts[host].driver.pressed = Pressure(memory=0.5)
    await world.until(lambda: site.all(Host)[0].pressure_since)

    await world.wait(BUY_AFTER - 20)
    assert len(sizes(site)) == 1
    await world.wait(MOVE_AFTER - BUY_AFTER)
    assert (len(sizes(site)), hosts_of(world, jobs)) == (2, {host})
    await world.wait(120)
    assert sum(bool(runner.earlier) for runner in site.all(Runner)) == 1

    site.hosts[host].driver.pressed = Pressure()
    await succeed(world, jobs, within=1500)
    await back_to_zero(world)


@pytest.mark.parametrize(("spot", "left"), [(True, 5), (False, 8)])
@story
async def test_memory_that_a_spot_host_could_not_save_in_a_notice_moves_off_at_once(world, spot, left):
    site = await with_history(world, provider=EIGHT | {"spot": spot})
    jobs = await start(world, 8)
    [host] = hosts_of(world, jobs)

    world.environment.appetite = lambda machine: Appetite(cpu=0.1, memory=1, disk=0.1)
    await world.wait(260)

    assert len(site.hosts[host].driver.machines) == left
    await succeed(world, jobs, within=1500)


@story
async def test_github_is_told_only_the_capacity_that_holds_if_every_job_uses_its_full_size(world):
    await with_history(world, provider=EIGHT | {"max_hosts": 1})
    world.invariants.jobs_must_get_runners = True

    jobs = world.queue("small", 1500, count=12)
    await world.wait(200)

    assert [job.state for job in jobs].count("queued") == 8
