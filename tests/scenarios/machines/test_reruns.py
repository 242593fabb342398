"""`retry_lost_jobs`."""

import pytest

from runyard.records import LostRun, Runner, RunnerJob
from runyard_local.world.host.runners import FAILS
from tests.scenarios.stories import config, host_of, idle, own_machine, running, story

RETRYING = {"retry_lost_jobs": True, "on_interruption": "fail"}


def queue(world, name, seconds=400, labels="small", run_id=7):
    return world.queue(labels, seconds, name=name, run_id=run_id)[0]


async def lose(world, site, jobs, how="reclaim"):
    await world.until(lambda: running(jobs))
    await world.wait(5)
    (site.aws.interrupt if how == "reclaim" else site.aws.kill)(host_of(world, jobs[0]))
    await world.until(lambda: all(job.result for job in jobs), within=700)


async def repeated(world, site):
    """The jobs that were run again, by attempt, once nothing more is to come."""
    await world.wait(150)
    await world.until(lambda: not site.all(LostRun) and all(job.result for job in world.github.jobs()), within=3000)
    return [
        (job.attempt, job.name, job.result)
        for job in world.github.jobs()
        if job.attempt > 1 and not job.id.endswith("+")
    ]


@pytest.mark.parametrize("how", ["reclaim", "kill"])
@story
async def test_one_rerun_covers_all_of_a_runs_lost_jobs_once_the_run_has_ended(world, how):
    site = world.install(config(RETRYING))
    lost = [queue(world, "a"), queue(world, "b")]
    await world.until(lambda: running(lost))
    slow = queue(world, "slow", 1200)

    await lose(world, site, lost, how)

    assert await repeated(world, site) == [(2, "a", "succeeded"), (2, "b", "succeeded")]
    [call] = [call for call in world.github.calls.log if call.kind.startswith("rerun")]
    assert call.at > slow.finished_at


@pytest.mark.parametrize("dies", [True, False])
@story
async def test_a_job_on_a_silent_machine_is_rerun_if_its_lock_expired_and_not_if_it_failed_by_itself(world, dies):
    site, world.step = world.install(config(RETRYING, providers=[{"name": "own", "type": "token"}])), 5
    first, job = own_machine(world, site), queue(world, "a")
    await world.until(lambda: running([job]))
    await world.wait(10)
    own_machine(world, site, secret="second")

    first.connected = False
    if dies:
        first.kill()
    else:
        await world.wait(200)
        world.github.finish_job(job.runner, "failed")
    await world.until(lambda: job.result, within=700)

    assert await repeated(world, site) == [(2, "a", "succeeded")] * dies
    assert len(site.events("lost", "runner")) == dies


@pytest.mark.parametrize("heard_first", ["GitHub", "the host"])
@story
async def test_a_job_is_rerun_if_its_guest_dies_before_the_host_has_said_that_it_connected(world, heard_first):
    site, job = world.install(config(RETRYING)), queue(world, "a", 20)
    [machine] = await world.until(lambda: world.machines)
    host = site.hosts[machine.host]
    host.connected, site.plane.reaches_github = False, heard_first == "GitHub"
    if heard_first == "the host":
        site.plane.kill("listen")
    await world.environment.notifier.until(lambda: machine.job)
    machine.crash()
    await world.wait(10)
    host.connected = True
    await world.wait(30)
    site.plane.reaches_github, world.step = True, 5
    await world.until(lambda: job.result, within=700)

    assert await repeated(world, site) == [(2, "a", "succeeded")]


@story
async def test_a_lost_job_is_rerun_if_github_names_it_only_after_its_runner_has_been_archived(world):
    site, job = world.install(config(RETRYING)), queue(world, "a")
    [machine] = await world.until(lambda: world.machines)
    site.plane.reaches_github = False
    site.plane.kill("listen")
    await world.until(lambda: running([job]))
    await world.wait(5)
    site.aws.kill(machine.host)
    world.step = 5
    await world.until(lambda: not site.all(RunnerJob) and site.events("lost", "runner"), within=700)
    await world.until(lambda: job.runner_name not in {each.key for each in site.all(Runner)}, within=2400)

    site.plane.reaches_github = True

    assert await repeated(world, site) == [(2, "a", "succeeded")]


@pytest.mark.parametrize("dies", ["guest", "guest before it prints", "guest unheard", "host"])
@story
async def test_a_job_is_rerun_if_it_is_lost_on_a_runner_that_github_had_let_go_as_idle(world, dies):
    world.github.knobs.busy_runners_look_idle = True
    site = world.install(config(RETRYING | {"min_runners": 1}))
    [machine] = await world.until(lambda: idle(world) and world.machines)
    await world.wait(5)
    host, jobs = site.hosts[machine.host], []

    def give_a_job():
        jobs.append(queue(world, "a"))
        world.github.tick()
        if dies == "guest before it prints":
            machine.crash()

    world.github.before_next("remove_runner", give_a_job)
    site.deploy(config(RETRYING))
    await world.wait(20)
    assert jobs[0].runner.removed_by == "client"
    if dies == "host":
        site.aws.kill(host.id)
    else:
        report = site.plane.sockets.on_message
        if dies == "guest unheard":
            site.plane.sockets.on_message = lambda key, text: None
        machine.crash()
        site.build_image()  # This has the host sent new orders.
        await world.wait(300)
        site.plane.sockets.on_message = report
    world.step = 5
    await world.until(lambda: jobs[0].result, within=700)

    assert await repeated(world, site) == [(2, "a", "succeeded")]


@story
async def test_a_job_that_failed_by_itself_is_not_rerun_although_the_first_record_of_its_exit_is_not_stored(world):
    site = world.install(config(RETRYING))
    job = world.github.queue_job("small", f"sleep 20{FAILS}", name="a", run_id=7)
    await world.until(lambda: running([job]))
    put, refused = site.plane.table.put, []

    async def refuse_the_exit_once(record):
        if isinstance(record, Runner) and record.state == "exited" and not refused:
            refused.append(record)
            raise TimeoutError
        return await put(record)

    site.plane.table.put = refuse_the_exit_once
    await world.until(lambda: job.result)

    assert await repeated(world, site) == []
    assert refused
    assert not site.events("lost", "runner")


@story
async def test_nothing_is_rerun_by_default(world):
    site = world.install(config({"on_interruption": "fail"}))

    await lose(world, site, [queue(world, "a")])

    assert await repeated(world, site) == []
    assert world.github.calls.counts["get_run"] == 0


@pytest.mark.parametrize("ending", ["failed", "canceled"])
@story
async def test_the_rerun_includes_the_siblings_that_fail_fast_cancelled(world, ending):
    world.environment.interrupted_result = ending
    site = world.install(config(RETRYING | {"runner": {"vcpus": 4}}))
    lost, sibling = queue(world, "test (linux)"), queue(world, "test (mac)")

    await lose(world, site, [lost])
    world.github.cancel_job(sibling)

    assert await repeated(world, site) == [(2, "test (linux)", "succeeded"), (2, "test (mac)", "succeeded")]


@story
async def test_a_run_that_a_person_cancelled_is_left_alone(world):
    site = world.install(config(RETRYING))
    job = queue(world, "a")
    await world.until(lambda: running([job]))
    site.aws.kill(host_of(world, job))
    await world.wait(300)

    world.github.cancel_job(job)
    await world.until(lambda: job.result)

    assert await repeated(world, site) == []
    assert "someone cancelled it" in site.events("not_rerun")[0].message


@story
async def test_a_run_that_a_newer_push_replaced_is_left_alone(world):
    site = world.install(config(RETRYING))
    await lose(world, site, [queue(world, "a")])

    queue(world, "a", 5, run_id=8)

    assert await repeated(world, site) == []


@story
async def test_a_job_of_a_set_that_has_it_off_is_never_repeated_nor_is_a_real_failure(world):
    site = world.install(config(RETRYING, {"name": "deploy", "on_interruption": "fail"}, provider={"host_vcpus": [8]}))
    lost = [queue(world, "a"), queue(world, "b"), queue(world, "release", labels="deploy")]
    broken = queue(world, "broken")
    await world.until(lambda: running([broken]))
    world.github.finish_job(broken.runner, "failed")

    await lose(world, site, lost)

    assert await repeated(world, site) == [(2, "a", "succeeded"), (3, "b", "succeeded")]


@story
async def test_nothing_is_rerun_that_a_later_job_of_a_set_that_has_it_off_may_depend_on(world):
    site = world.install(config(RETRYING, {"name": "deploy"}))
    await lose(world, site, [queue(world, "a")])

    queue(world, "clean up", 5, labels="deploy")

    assert await repeated(world, site) == []
    assert "might repeat clean up" in site.events("not_rerun")[0].message


@story
async def test_attempts_are_capped(world):
    site = world.install(config(RETRYING))
    queue(world, "a")

    for _ in range(4):
        await lose(world, site, await world.until(lambda: world.github.jobs("running")))

    assert [attempt for attempt, _, _ in await repeated(world, site)] == [2, 3, 4]


@story
async def test_a_rerun_whose_answer_is_lost_is_not_asked_for_twice(world):
    site = world.install(config(RETRYING))
    world.github.fail("rerun_failed_jobs", 502, after=True)

    await lose(world, site, [queue(world, "a")])

    assert await repeated(world, site) == [(2, "a", "succeeded")]
