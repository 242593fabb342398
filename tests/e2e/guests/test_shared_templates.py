"""A template passes from one host to the next through the real control plane."""

import pytest

from runyard.records import HostSession, SharedTemplate
from runyard_local.stack.hosts.vm_hosts import VmHosts
from tests.e2e.guests.test_guests import GHES, PATIENCE, SETTINGS, pytestmark  # noqa: F401


@pytest.mark.full
def test_a_providers_second_host_runs_its_first_job_from_the_template_of_the_first(local_stack):
    stack = local_stack(SETTINGS, hosts=VmHosts(GHES))

    def run_on_a_new_host():
        earlier = {each.id for each in stack.autoscaling.instances()}  # A killed host stays in its group for a while.
        job = stack.github.queue_job("small", "cat /proc/sys/kernel/random/boot_id")
        assert stack.wait_for(lambda: job.result, PATIENCE) == "succeeded"
        (instance,) = [each for each in stack.autoscaling.instances() if each.id not in earlier]
        assert not stack.run(stack.store.get(HostSession, instance.id)).may_share_templates
        return instance.id, job.output

    first, first_boot = run_on_a_new_host()
    stack.autoscaling.kill(first)
    second, second_boot = run_on_a_new_host()

    assert first != second and first_boot == second_boot != ""
    assert [each.host for each in stack.run(stack.store.scan(SharedTemplate))] == [first]
