"""A saved job resumes on any provider of its scale set that can run it."""

from runyard.records import JobRecord, ProviderClosure, Runner
from tests.scenarios.stories import back_to_zero, by_provider, config, host_of, own_machine, running, story, succeed

A = {"name": "a", "instance_families": ["m8id"], "weight": 2}
B = {"name": "b", "instance_families": ["r8id"]}


def two_providers(first=A, second=B, uses=None):
    uses = uses or [first["name"], second["name"]]
    return config({"placement": "pack", "providers": uses}, providers=[first, second])


async def under_way(world, count):
    jobs = world.queue("small", 900, count=count)
    await world.until(lambda: running(jobs))
    await world.wait(20)
    return jobs


def reclaim_without_replacement(site):
    for size in ("xlarge", "2xlarge", "4xlarge", "8xlarge"):
        site.aws.limit_capacity(0, instance_type=f"m8id.{size}")
    for instance in site.aws.instances():
        site.aws.interrupt(instance.id)


@story
async def test_jobs_resume_on_another_provider_when_theirs_has_run_out(world):
    site = world.install(two_providers())
    jobs = await under_way(world, 8)
    assert by_provider(site) == {"a": 8}

    reclaim_without_replacement(site)

    await world.until(lambda: len(site.events("moved")) == 8, within=200)
    assert by_provider(site) == {"b": 8}
    await succeed(world, jobs, within=1200)
    await back_to_zero(world)
    assert {tuple(stay.provider for stay in record.hosts) for record in site.all(JobRecord)} == {("a", "b")}


@story
async def test_a_job_stays_with_its_provider_while_that_can_buy_a_host(world):
    site = world.install(two_providers())
    [job] = await under_way(world, 1)

    site.aws.interrupt(host_of(world, job))

    await world.until(lambda: site.events("moved"), within=200)
    assert by_provider(site) == {"a": 1}
    assert len(site.aws.instances(terminated=True)) == 2


@story
async def test_a_job_of_a_disabled_provider_moves_to_one_that_is_open(world):
    site = world.install(two_providers())
    jobs = await under_way(world, 1)
    site.put(ProviderClosure(key="a", by="ann", at=world.clock()))

    site.aws.interrupt(host_of(world, jobs[0]))

    await succeed(world, jobs, within=1200)


@story
async def test_a_job_moves_although_its_scale_set_no_longer_lists_its_provider(world):
    site = world.install(two_providers())
    jobs = await under_way(world, 1)
    site.deploy(two_providers(uses=["b"]))

    site.aws.interrupt(host_of(world, jobs[0]))

    await succeed(world, jobs, within=1200)


@story
async def test_a_moved_job_keeps_its_size_and_obeys_the_network_policy_of_its_new_provider(world):
    uses = ["a", {"name": "b", "runner": {"vcpus": 4, "network": ["internet", "office"]}}]
    office = {"office": {"rules": [{"allow": "10.1.0.0/16", "private": True}]}}
    site = world.install(config({"placement": "pack", "providers": uses}, providers=[A, B], network_policies=office))
    await under_way(world, 1)

    reclaim_without_replacement(site)

    await world.until(lambda: site.events("moved"), within=200)
    [machine] = world.machines
    assert (machine.spec.shape.vcpus, len(machine.spec.network)) == (2, 2)


@story
async def test_jobs_that_change_provider_keep_within_its_max_runners(world):
    site = world.install(two_providers(second=B | {"max_runners": 2}))
    await under_way(world, 4)

    reclaim_without_replacement(site)

    await world.wait(250)
    assert len(site.events("moved")) == 2
    assert sum(runner.on.provider == "b" for runner in site.all(Runner)) == 2


@story
async def test_a_job_passes_over_providers_that_cannot_resume_it(world):
    own, direct = {"name": "own", "type": "token"}, {"name": "direct", "isolation": "instance", "weight": 1.5}
    uses = ["a", "own", "direct", "b"]
    site = world.install(config({"placement": "pack", "providers": uses}, providers=[A, own, direct, B]))
    own_machine(world, site).driver.traits = ["cpu:another"]
    jobs = await under_way(world, 1)

    reclaim_without_replacement(site)

    await world.until(lambda: site.events("moved"), within=200)
    assert by_provider(site) == {"b": 1}
    await succeed(world, jobs, within=1200)


@story
async def test_jobs_resume_on_another_provider_when_the_hosts_of_theirs_never_join(world):
    site = world.install(two_providers())
    jobs = await under_way(world, 4)

    class Launcher:
        def start(self, instance):
            host = site.start(instance)
            host.connected = not instance.type.startswith("m8id")
            return host

    site.aws.launcher = Launcher()
    for instance in site.aws.instances():
        site.aws.interrupt(instance.id)

    await world.until(lambda: len(site.events("moved")) == 4, within=240)
    assert by_provider(site) == {"b": 4}
    await succeed(world, jobs, within=1200)


@story
async def test_a_second_replacement_is_bought_when_the_first_is_stuck_in_its_boot(world):
    site = world.install(config())
    jobs = await under_way(world, 2)

    site.hosts_boot = False
    for instance in site.aws.instances():
        site.aws.interrupt(instance.id)
    await world.wait(50)
    site.hosts_boot = True

    await world.until(lambda: len(site.events("moved")) == 2, within=190)
    await succeed(world, jobs, within=1200)


@story
async def test_a_moving_job_does_not_wait_for_the_one_host_that_a_failing_provider_is_trying(world):
    site = world.install(config(providers=[{"name": "a", "host_vcpus": [2]}]))
    [moving] = world.queue("small", 3000)
    await world.until(lambda: running([moving]))
    [reclaimed] = site.aws.instances()
    site.hosts_boot = False
    waiting = world.queue("small", 1)
    await world.until(lambda: len(site.aws.instances(terminated=True)) == 4, within=1800)
    assert len(site.events("failing", "provider")) == 2
    await world.wait(60)
    site.hosts_boot = True

    site.aws.interrupt(reclaimed.id)

    await world.until(lambda: site.events("moved"), within=190)
    await succeed(world, [moving, *waiting], within=2400)
