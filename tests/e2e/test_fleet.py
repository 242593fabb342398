"""Buying and releasing hosts, through the real template, handlers and agents."""

import time

import httpx
import pytest

from runyard.records import Host, LastPass, Launch, Runner
from tests.e2e.conftest import wait_until_empty
from tests.operated import stored_events

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

BURST = 256
SETTINGS = {
    "providers": [{"name": "spot", "host_idle_minutes": 0}],
    "scale_sets": [{"name": "small", "max_runners": BURST}],
}


def queue_at_once(stack, count, script="true"):
    """In one request, so that no poll sees only some of them."""
    order = {"labels": ["small"], "count": count, "script": script}
    authorization = {"authorization": f"Bearer {stack.github.pat}"}
    httpx.post(
        f"{stack.github.url}/_control/jobs", json=order, headers=authorization, trust_env=False, timeout=120
    ).raise_for_status()
    return stack.github.jobs()[-count:]


def events(stack, action):
    return [each for each in stack.run(stored_events(stack.store)) if each.action == action]


def bought(stack):
    return stack.autoscaling.instances(terminated=True)


def succeed(stack, jobs):
    stack.wait_for(lambda: all(job.result for job in jobs), timeout=900)
    assert [(job.result, job.runs) for job in jobs] == [("succeeded", 1)] * len(jobs)


def back_to_zero(stack):
    """And a further pass finds nothing to do."""
    wait_until_empty(stack)
    stack.wait_for(lambda: not any(stack.run(stack.store.scan(kind)) for kind in (Runner, Host, Launch)))
    instances = bought(stack)
    for _ in range(2):
        began = time.time()
        stack.next_minute()
        stack.wait_for(lambda began=began: stack.run(stack.store.get(LastPass, "last")).at >= began)
    assert bought(stack) == instances
    assert {group.desired for group in stack.autoscaling.groups()} == {0}


def test_a_burst_at_zero_gets_all_its_hosts_in_one_pass_and_none_twice(local_stack):
    stack = local_stack(SETTINGS)
    stack.github.knobs.reassign_after = 900  # 256 runners share this machine's cores
    stack.autoscaling.knobs.launch_delay = 10  # so that several passes see the hosts booting

    succeed(stack, queue_at_once(stack, BURST))
    back_to_zero(stack)

    assert sum(instance.vcpus for instance in bought(stack)) == 2 * BURST
    assert len({event.at for event in events(stack, "launched")}) == 1


def test_with_spot_refused_jobs_run_on_demand(local_stack):
    stack = local_stack(SETTINGS)
    stack.autoscaling.limit_capacity(0, market="spot")

    succeed(stack, queue_at_once(stack, 4))
    back_to_zero(stack)

    assert {instance.market for instance in bought(stack)} == {"on-demand"}
    assert all("for want of spot capacity" in event.message for event in events(stack, "launched"))
    assert events(stack, "launch_refused")


def test_cancelled_jobs_leave_nothing_whether_they_were_running_or_their_hosts_booting(local_stack):
    # The local stack's hosts have no swap, and without it a host of 2 vCPUs cannot hold a default runner.
    stack = local_stack(SETTINGS | {"providers": [SETTINGS["providers"][0] | {"host_vcpus": [4, 8, 16]}]})
    running = queue_at_once(stack, 2, "sleep 900")
    stack.wait_for(lambda: all(job.state == "running" for job in running))
    stack.autoscaling.knobs.launch_delay = 20
    waiting = queue_at_once(stack, 6)
    stack.wait_for(lambda: sum(instance.vcpus for instance in bought(stack)) == 16)

    for job in (*waiting, *running):
        stack.github.cancel_job(job)
    back_to_zero(stack)

    assert {job.result for job in (*waiting, *running)} == {"canceled"}
    assert sum(instance.vcpus for instance in bought(stack)) == 16
