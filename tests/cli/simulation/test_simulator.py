import random
from functools import cache
from pathlib import Path

import pytest

from runyard.config import Config
from runyard_cli.simulation import Assumptions, compare, default_config
from runyard_cli.simulation.comparison import assign
from runyard_cli.simulation.replay import replay
from runyard_cli.simulation.results import SimulatedJob, Span, mean_vcpus
from runyard_cli.simulation.trace import read_trace

TRACES = Path(__file__).parents[4] / "shared/data/traces"
START = 1_800_000_000
FIXED = 0.005 + 2.4 / 730
ONLY_INSTANCES = Assumptions(address_price=0, disk_price=0)


def configured(provider=None, **scale_set):
    return Config.model_validate(
        {
            "github": {"url": "https://github.com/example"},
            "providers": [{"name": "default"} | (provider or {})],
            "scale_sets": [{"name": "default", "max_runners": 200} | scale_set],
        }
    )


def jobs(*times):
    return [SimulatedJob(START + at, duration, default_config().scale_sets[0].key) for at, duration in times]


def runs(count=15, seed=0):
    chance, at, times = random.Random(seed), 0, []
    for _ in range(count):
        at += chance.randint(60, 500)
        times += [(at, chance.randint(10, 600)) for _ in range(chance.randint(1, 10))]
    return jobs(*times)


def test_one_job_costs_what_the_assumptions_come_to():
    results = compare(jobs((0, 100)), default_config(), Assumptions())

    assert {name: result.waits for name, result in results.items()} == {
        "runyard": [54],
        "stepwise": [54],
        "instance_per_job": [33],
        "github_hosted": [0],
    }
    assert {name: result.cost for name, result in results.items()} == pytest.approx(
        {
            "runyard": (0.045 + FIXED) * (54 + 100 + 15 + 10) / 3600,
            "stepwise": (0.72 + FIXED) * (54 + 100 + 3600 + 10) / 3600,
            "instance_per_job": (0.045 * 0.85 + FIXED) * (33 + 100 + 10) / 3600,
            "github_hosted": 0.012,
        }
    )


def test_a_warm_host_saves_the_boot_and_an_idle_runner_the_rest():
    assert replay(jobs((0, 300), (100, 10)), configured({"host_vcpus": [4]}), Assumptions()).waits == [54, 9]
    assert replay(jobs((0, 300), (200, 10)), configured(min_runners=1), Assumptions()).waits == [54, 0]


def test_the_boot_and_the_slowdown_can_be_changed():
    result = replay(jobs((0, 100)), default_config(), Assumptions(boot=90, slowdown=0.1))

    assert result.used == [pytest.approx(Span(START + 99, START + 209, 2))]


@pytest.mark.parametrize(("family", "ratio"), [("c8id", 0.85), ("r8id", 1.275)])
def test_every_policy_on_aws_is_priced_by_the_providers_family(family, ratio):
    usual, other = (
        compare(jobs((0, 100)), configured({"instance_families": each}, runner={"memory": "3GiB"}), ONLY_INSTANCES)
        for each in ("m8id", family)
    )

    assert [other[name].cost / usual[name].cost for name in usual] == pytest.approx([ratio] * 3 + [1], abs=0.001)


@pytest.mark.parametrize(
    ("families", "runner", "ratio"),
    [
        ("m8id", {"vcpus": 1, "memory": "2GiB"}, 1),
        ("m8id", {"vcpus": 3}, 2),
        ("m8id", {"memory": "14GiB"}, 2),
        (["m8id", "r8id"], {"memory": "14GiB"}, 1.275),
    ],
)
def test_an_instance_for_a_job_is_the_cheapest_that_exists_and_holds_its_runner(families, runner, ratio):
    usual, sized = (
        compare(jobs((0, 100)), config, ONLY_INSTANCES, ["instance_per_job"])["instance_per_job"].cost
        for config in (configured(), configured({"instance_families": families}, runner=runner))
    )

    assert sized / usual == pytest.approx(ratio, abs=0.001)


@pytest.mark.parametrize(
    ("provider", "vcpus", "price"),
    [({}, 3, 0.012), ({}, 16, 0.042), ({"isolation": "instance", "instance_families": "m7g"}, 4, 0.008)],
)
def test_github_is_priced_by_its_list_of_sizes(provider, vcpus, price):
    config = configured(provider, runner={"vcpus": vcpus})

    [result] = compare(jobs((0, 100)), config, Assumptions(), ["github_hosted"]).values()

    assert result.cost == pytest.approx(2 * price)


def test_github_gives_up_on_assigned_jobs_that_no_runner_takes_in_20_minutes(monkeypatch):
    monkeypatch.setattr("runyard_cli.simulation.replay.capacity", lambda scale_set, *_: scale_set.max_runners)

    result = replay(jobs(*[(0, 1800)] * 16), configured({"max_vcpus": 8}, max_runners=16), Assumptions())

    assert (result.lost, len(result.waits)) == (12, 4)
    assert sorted(span.end - START for span in result.queued)[4:] == [4 * 300 + 1 + 2 + 4] * 12


@pytest.mark.parametrize("max_runners", [4, 16])
def test_jobs_that_a_small_provider_cannot_start_wait_in_githubs_queue_and_none_is_lost(max_runners):
    result = replay(jobs(*[(0, 1800)] * 16), configured({"max_vcpus": 8}, max_runners=max_runners), Assumptions())

    assert (result.lost, len(result.waits)) == (0, 16)
    assert max(result.waits) > 3 * 1800


@pytest.mark.parametrize(
    ("provider", "runner", "size"),
    [
        ({"host_vcpus": [4, 64]}, {}, 32),
        ({"host_vcpus": [4, 64, 96]}, {"vcpus": 48}, 64),
        ({"host_vcpus": [4, 64]}, {"memory": "200GiB"}, 64),
        ({"max_vcpus": 20}, {}, 16),
    ],
)
def test_stepwise_has_32_vcpus_wherever_they_will_do(provider, runner, size):
    [result] = compare(jobs((0, 100)), configured(provider, runner=runner), Assumptions(), ["stepwise"]).values()

    assert [span.vcpus for span in result.paid] == [size]


def test_a_replay_ends_after_the_idle_time_even_if_the_planner_keeps_an_empty_host(monkeypatch):
    monkeypatch.setattr("runyard.planning.hosts.release._idleness", lambda *_: None)

    result = replay(jobs((0, 100)), configured({"host_idle_minutes": 5}), Assumptions())

    assert [span.end - START for span in result.paid] == [54 + 100 + 300 + 60 + 10]


def test_max_runners_makes_jobs_queue():
    assert replay(jobs((0, 100), (0, 100)), configured(max_runners=1), Assumptions()).waits == [54, 163]


def test_jobs_that_arrive_together_start_in_the_historys_order_and_not_shortest_first():
    assert replay(jobs((0, 300), (0, 100)), configured(max_runners=1), Assumptions()).waits == [54, 363]


def test_a_burst_beyond_one_plan_starts_at_once():
    assert replay(jobs(*[(0, 100)] * 150), default_config(), Assumptions()).waits == pytest.approx([54] * 150, abs=0.1)


def test_an_instance_provider_behaves_like_the_model_of_one():
    results = compare(runs(3), configured({"isolation": "instance"}), Assumptions(), ["runyard", "instance_per_job"])

    assert results["runyard"].waits == results["instance_per_job"].waits
    assert results["runyard"].cost == pytest.approx(results["instance_per_job"].cost)


@pytest.mark.parametrize("config", [configured(paused=True), configured(max_age="5m")], ids=["unserved", "cut short"])
def test_a_job_that_never_ends_well_is_lost(config):
    assert replay(jobs((0, 1000)), config, Assumptions()).lost == 1


def test_reclaims_lose_some_jobs_and_every_job_is_accounted_for():
    result = replay(runs(), default_config(), Assumptions(reclaims=2))

    assert 0 < result.lost < len(result.waits) == len(result.used) == len(runs())


@pytest.mark.parametrize(("provider", "tolerance"), [({"host_idle_minutes": 3}, 0.005), ({}, 0.05)])
def test_letting_news_wait_changes_little(provider, tolerance):
    steady = Assumptions(busy=1)  # Random spells would make any two replays drift apart.
    lean, full = (replay(runs(), configured(provider), steady, every_pass=each) for each in (False, True))

    assert lean.passes < full.passes / 2
    assert lean.cost == pytest.approx(full.cost, rel=tolerance)
    assert sum(lean.waits) == pytest.approx(sum(full.waits), rel=2 * tolerance)


def test_no_decision_depends_on_later_jobs():
    every = runs()
    cut = every[len(every) // 2].at

    def before_the_cut(result):
        return sorted(span.start for span in result.paid if span.start < cut)

    earlier = [job for job in every if job.at < cut]
    whole, part = (replay(each, default_config(), Assumptions()) for each in (every, earlier))
    assert before_the_cut(whole) == before_the_cut(part) != []


@cache
def ratios(history, **assumed):
    """Returns Runyard's figures on a real history, each divided by that of an instance for each job."""
    if not (path := TRACES / f"{history}.csv").exists():
        pytest.skip(f"an extra check, on a history that is not in the repository: {path} is absent")
    work = assign(read_trace(path), default_config()).jobs
    results = compare(work, default_config(), Assumptions(**assumed), ["runyard", "instance_per_job"])
    ours, theirs = (each.summary() for each in results.values())
    assert ours["jobs_lost"] == 0
    for each in (ours, theirs):
        each["queued_to_ended"] = each["wait_mean_s"] + each["run_mean_s"]
    return {key: ours[key] / theirs[key] for key in ours if theirs[key]}


MISSED = pytest.mark.xfail(strict=True, raises=AssertionError, reason="docs/internals/benchmarks.md reports this miss")


@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("history", "assumed", "figure", "most"),
    [
        pytest.param("iree", {}, "cost_usd", 0.85, marks=MISSED),
        pytest.param("bitcoin", {}, "cost_usd", 0.85, marks=MISSED),
        ("tilelang-ascend", {}, "cost_usd", 1.15),
        ("iree", {}, "queued_to_ended", 1.05),
        ("bitcoin", {}, "queued_to_ended", 1.05),
        ("tilelang-ascend", {}, "queued_to_ended", 1.05),
        ("iree", {}, "wait_p50_s", 1 / 3),
        ("iree", {}, "wait_mean_s", 3 / 4),
        ("iree", {"busy": 1, "memory_used": 1}, "cost_usd", 1.35),
        ("iree", {"busy": 1, "memory_used": 1}, "run_mean_s", 1.02),
    ],
)
def test_real_histories_meet_the_targets_for_cost_and_wait(history, assumed, figure, most):
    assert ratios(history, **assumed)[figure] <= most


def test_a_span_is_shared_among_the_periods_that_it_crosses():
    assert mean_vcpus([Span(5, 20, 4)], start=0, step=10, steps=3) == [2, 4, 0]
