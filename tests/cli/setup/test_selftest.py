"""Tests the command and its report over the real API. The planner's side of the run and the guest are faked."""

import json
import time
from pathlib import Path

import pytest

from runyard.protocol.inspection import Inspection
from runyard.protocol.timings import Timings
from runyard.protocol.usage import Load
from runyard.records import Catalog, Demand, ProviderClosure, SelfTest, SelfTestProgress
from runyard.records.selftest import KEY, HostFacts, SelfTestFault
from runyard_cli.commands.selftest import checks, estimates, features, run
from runyard_cli.commands.selftest.guest import ProbeFailed, Unreachable
from runyard_cli.commands.selftest.report import CHECKS
from tests.cli.simulation.test_simulate import CSV
from tests.operated import SETTINGS

pytestmark = pytest.mark.system

SEEN = Inspection(
    memory=600 << 20,
    huge_memory=550 << 20,
    vhost=True,
    stalls_counted=True,
    image_blocks=20_000,
    blocks_read=900,
    image_whole=True,
    templates_exchanged=1,
    tools=["node-22"],
)
HOST = HostFacts(
    id="i-1",
    instance_type="m8id.xlarge",
    market="spot",
    zone="eu-west-1a",
    launched_at=1000,
    ready_at=1040,
    protected=True,
    accelerator="kvm",
    disk_bytes=200 << 30,
    timings=Timings(cpu=0.1, memory=0.02, disk=0.1),
    inspection=SEEN,
    load=Load(memory=600 << 20),
    swap=16 << 30,
    planned_swap=15 << 30,
)
ANSWERS = {
    "identify": {"kernel": "6.8", "boot": "b", "process": "7", "mark": "m"},
    "resolve": {"name": "github.com", "address": "192.0.2.1"},
    "connect": {"server": "https://github.com"},
    "run_container": {"version": "27", "host": "github.com"},
    "measure": {"cpu": 0.11, "memory": 0.08, "disk": 0.1},
    "memory": {"in_use": 400 << 20, "reports_free_pages": True},
    "system": {"true": ["the guest has swap"], "failed_units": []},
    "tools": {"names": ["node"]},
    "docker_mirrors": {"mirrors": ["http://198.18.0.1:61000/"]},
    "pull": {"bytes": 3000},
    "cache_address": {"address": "http://198.18.0.1:61000/"},
    "use_cache": {"bytes": 1 << 20},
    "kept_disks": {},
}


class FakeRun:
    """Stands in for the guest, and for the planner whenever the API asks for a pass."""

    def __init__(self, it):
        self.it, self.answers, self.garbles, self.steps = it, dict(ANSWERS), False, []
        self.progress = SelfTestProgress(hosts=[HOST], runner="r-1", started_at=1052.34, connected_at=1054)
        self.moved = {"hosts": [HOST, HOST.but(id="i-2")], "paused_at": 1200, "moved_at": 1209}

    async def make_a_pass(self):
        store = self.it.store
        test = await store.get(SelfTest, KEY)
        self.steps.append(test.step)
        progress = self.progress.but(**self.moved if test.step == "move" else {})
        progress = await store.update(SelfTestProgress, KEY, lambda _: progress)
        if test.step == "stop":
            await store.delete(progress)
            await store.delete(test)

    def call(self, module, function, *arguments):
        answer = self.answers[function]
        answer = answer.pop(0) if isinstance(answer, list) else answer
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def run(self, command, given):
        return given[::-1] if self.garbles else given

    def close(self):
        pass


@pytest.fixture
def fake(it, monkeypatch):
    fake = FakeRun(it)
    it.dependencies.wake_reconcile = fake.make_a_pass
    monkeypatch.setattr(checks, "Guest", lambda api, runner: fake)
    for module, name in ((run, "POLL_INTERVAL"), (checks, "REFUSAL_WAIT"), (checks, "FAULT_WAIT")):
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(features, "EVENT_WAIT", 0)
    monkeypatch.setattr("runyard_functions.routes.caches._storage", lambda call: None)
    return fake


def report_of(runyard, code=0, options=""):
    return json.loads(runyard(f"selftest --json {options}", code).stdout)


def failures(report):
    return {check["name"]: check["detail"] for check in report["checks"] if not check["ok"]}


def unchecked(report):
    return {each["name"] for each in report["not_checked"]}


def test_it_says_the_cost_makes_every_check_and_gives_options_that_simulate_takes(runyard, fake):
    done = runyard("selftest --json")

    report = json.loads(done.stdout)
    assert "up to 2 new spot hosts" in done.stderr and "about $0.02" in done.stderr
    assert [(check["name"], check["ok"]) for check in report["checks"]] == [(name, True) for name in CHECKS]
    assert fake.steps == ["start", "measure", "move", "stop"]
    assert report["time_in_guest"] == {"cpu": 1.1, "memory": 4, "disk": 1}
    # The job takes 60 + 0.32 + 0.8 seconds on the host, and 66 + 1.28 + 0.8 in the guest.
    assert report["assume"] == {"boot": 52.3, "slowdown": 0.114}
    assert report["options"] == "--assume boot=52.3 --assume slowdown=11.4%"
    assert report["options"] in runyard("selftest").stdout


@pytest.mark.parametrize("guest_cpu", [0.05, 0.8, 900])
def test_simulate_takes_any_measurement_as_printed_and_as_json(runyard, guest_cpu):
    Path("jobs.csv").write_text(CSV)
    comparison = estimates.Comparison(HOST.timings, Timings(cpu=guest_cpu, memory=0.02, disk=0.1))
    assumed = estimates.assumptions(700, comparison)

    for options in (estimates.as_options(assumed), " ".join(f"--assume {k}={v}" for k, v in assumed.items())):
        taken = json.loads(runyard(f"simulate jobs.csv --policy runyard --json {options}").stdout)["assumptions"]
        assert {name: taken[name] for name in assumed} == pytest.approx(assumed)


@pytest.mark.parametrize(
    ("stage", "name", "remedy"),
    [
        ("virtualization", "virtualization", "nested virtualization"),
        ("disks", "disks", "instance storage"),
        ("download", "host", "reach S3"),
    ],
)
def test_a_faulty_host_fails_one_check_with_its_cause_and_nothing_later_passes(runyard, fake, stage, name, remedy):
    cause = "i-1: it cannot run machines: something about a disk"
    fake.progress = SelfTestProgress(hosts=[HOST.but(ready_at=None)], fault=SelfTestFault(stage=stage, cause=cause))

    report = report_of(runyard, 1)

    assert list(failures(report)) == [name] and failures(report)[name].startswith(cause)
    assert remedy in failures(report)[name]
    assert [check["name"] for check in report["checks"] if check["ok"]] == ["installation", "launch", "cleanup"]
    assert report["assume"] == {"boot": None, "slowdown": None} and {"guest", "move"} <= unchecked(report)


def test_failures_inside_the_guest_stop_no_other_check(runyard, fake):
    fake.progress = fake.progress.but(hosts=[HOST.but(protected=False)])
    fake.answers["resolve"] = ProbeFailed("the guest cannot resolve \x1b[2J{github.com}")
    fake.answers["run_container"] = Unreachable("Connection closed")
    fake.answers["identify"] = [ANSWERS["identify"], ANSWERS["identify"] | {"boot": "another"}]
    fake.garbles = True

    shown = runyard("selftest", 1).stdout

    failed = [line.split()[1] for line in shown.splitlines() if line.startswith("fail")]
    assert failed == ["protection:", "dns:", "docker:", "relay:", "move:"]
    assert shown.count("To fix: ") == 5 and "\x1b" not in shown
    assert f"{len(CHECKS) - 5} passed, 5 failed, 0 not checked." in shown


def seen(**changes):
    return {"inspection": SEEN.model_copy(update=changes)}


def with_disks(it):
    sets = [{"name": "small", "max_runners": 1, "providers": "spot", "disks": ["docker"]}]
    it.config = type(it.config).model_validate(SETTINGS | {"scale_sets": sets})


def test_each_feature_fails_by_itself_with_its_cause_and_its_remedy(runyard, fake):
    problems = {"image_problem": "the bucket answered 403", "template_problem": "could not share a template"}
    wrong = seen(**problems, huge_memory=0, vhost=False, stalls_counted=False)
    fake.progress = fake.progress.but(hosts=[HOST.but(**wrong, load=Load(memory=100 << 20), swap=0)])
    for name in ("system", "tools", "pull", "use_cache", "kept_disks"):
        fake.answers[name] = ProbeFailed(f"{name} went wrong")
    with_disks(fake.it)

    failed = failures(report_of(runyard, 1))

    expected = {
        "blocks": ("the bucket answered 403", "S3"),
        "templates": ("the host could not share a template", "templates/"),
        "huge_pages": ("only 0 of the guest's 600 MiB", "madvise"),
        "vhost": ("no /dev/vhost-net", "vhost_net"),
        "usage": ("counts 100 MiB for the guest, which itself counts 400 MiB", "`ami`"),
        "swap": ("0 GiB of swap in place of 15 GiB", "swap file"),
        "sharing": ("is not counted", "psi=1"),
        "system": ("system went wrong", "runyard runners logs r-1"),
        "tools": ("tools went wrong", "/runyard/runyard/builds"),
        "mirror": ("pull went wrong", "docker_hub.url"),
        "cache": ("use_cache went wrong", "runyard events --runner r-1"),
        "kept_disks": ("kept_disks went wrong", "remove `disks`"),
    }
    assert list(failed) == list(expected)
    for name, (cause, remedy) in expected.items():
        assert cause in failed[name] and remedy in failed[name].partition(cause)[2]


def test_the_other_causes_of_a_feature_have_words_of_their_own(runyard, fake):
    wrong = seen(image_whole=False, tools_problem="lacks go-1.26 (go-1.26: dl.google.com gave 503)")
    fake.progress = fake.progress.but(hosts=[HOST.but(**wrong, load=None)])
    fake.answers["memory"] = ANSWERS["memory"] | {"reports_free_pages": False}
    fake.answers["docker_mirrors"] = {"mirrors": []}
    fake.answers["use_cache"] = ProbeFailed("the host would not take an entry")
    told = {"action": "cache_degraded", "attributes": {"problem": "bucket"}}
    fake.it.event("r-1: it missed: it answered 403", time.time() - 9, **told)

    failed = failures(report_of(runyard, 1))

    assert list(failed) == ["blocks", "usage", "sharing", "tools", "mirror", "cache"]
    assert "had not arrived" in failed["blocks"] and "counts at its full size" in failed["usage"]
    assert "virtio_balloon" in failed["sharing"] and "gave 503" in failed["tools"] and "no flag" in failed["mirror"]
    assert "it answered 403; allow the bucket's caches/" in failed["cache"]


def test_a_feature_that_is_not_in_use_is_listed_as_not_checked(runyard, fake):
    fake.progress = fake.progress.but(hosts=[HOST.but(**seen(templates_exchanged=0), planned_swap=0)])
    fake.answers |= {"tools": {"names": []}, "cache_address": {}, "kept_disks": ProbeFailed("no driver")}
    fake.answers["docker_mirrors"] = {"mirrors": ["https://mirror.example/"]}
    assert unchecked(report_of(runyard)) == {"templates", "swap", "tools", "mirror", "cache", "kept_disks"}

    fake.answers, it = dict(ANSWERS), fake.it
    sets = [{"name": "small", "max_runners": 1, "providers": "spot", "cache": "github"}]
    it.config = type(it.config).model_validate(SETTINGS | {"scale_sets": sets, "docker_hub": {"mirror": False}})
    assert unchecked(report_of(runyard)) == {"templates", "swap", "mirror", "cache"}


def test_a_second_host_that_cannot_be_had_fails_the_move_and_not_the_launch(runyard, fake):
    fake.moved = {"fault": SelfTestFault(stage="launch", cause="the quota is used up")}

    assert list(failures(report_of(runyard, 1))) == ["move"]


@pytest.mark.parametrize(
    ("facts", "left_out"),
    [
        ({"accelerator": "tcg"}, {"kvm"}),
        ({"market": "on-demand"}, {"spot"}),
        ({"accelerator": None}, set(CHECKS) - {"installation", "launch", "host", "protection", "runner", "cleanup"}),
    ],
)
def test_what_a_host_cannot_show_is_listed_as_not_checked(runyard, fake, facts, left_out):
    fake.progress = fake.progress.but(hosts=[HOST.but(**facts)])

    report = report_of(runyard)

    assert unchecked(report) == left_out
    assert left_out.isdisjoint(check["name"] for check in report["checks"])


def test_ctrl_c_stops_the_run_and_waits_for_the_clean_up(runyard, fake):
    fake.answers["run_container"] = KeyboardInterrupt()

    report = report_of(runyard, 130)

    assert list(failures(report)) == ["interrupted"] and report["checks"][-1]["name"] == "cleanup"
    assert fake.steps[-1] == "stop" and fake.it.all(SelfTest) == []


def test_a_control_plane_that_makes_no_passes_is_not_waited_for_for_ever(runyard, it, monkeypatch):
    monkeypatch.setattr(run, "FIRST_PASS_WITHIN", 0)
    monkeypatch.setattr(run, "CLEAN_UP_PATIENCE", 0)

    failed = failures(report_of(runyard, 1))

    assert list(failed) == ["interrupted", "cleanup"] and "/runyard/runyard/reconcile" in failed["interrupted"]


def test_a_terminal_is_asked_before_anything_is_bought(runyard, fake, monkeypatch):
    monkeypatch.setattr("runyard_cli.commands.selftest._in_terminal", lambda: True)

    assert "Go ahead?" in runyard("selftest", 1, input="n\n").stderr
    assert fake.steps == []
    assert "Go ahead?" not in runyard("selftest --yes").stderr


def test_an_installation_that_is_not_ready_buys_nothing_and_is_told_why(runyard, fake):
    it = fake.it

    def answer():
        return failures(report_of(runyard, 1, "--scale-set small"))["installation"]

    it.change(Catalog, "catalog", images={})
    assert answer() == "image default is not built yet; see `runyard image ls`"
    it.change(Demand, it.small, status="failing", detail="no credentials are stored")
    assert "no credentials are stored" in answer() and "runyard github setup" in answer()
    it.put(ProviderClosure(key="spot", by="ada", at=0))
    assert "runyard providers enable spot" in answer()
    own = {"providers": [{"name": "rack", "type": "token"}], "scale_sets": [{"name": "small", "max_runners": 1}]}
    it.config = type(it.config).model_validate(SETTINGS | own)
    assert "no host to buy" in failures(report_of(runyard, 1))["installation"]
    assert fake.steps == []


def test_a_name_that_cannot_be_tested_is_bad_input(runyard, fake):
    assert "small" in runyard("selftest --scale-set smal", 2).stderr
    assert "`type: aws`" in runyard("selftest --provider rack", 2).stderr
    assert "need a name" in runyard("selftest --provider ''", 2).stderr
    assert "400" in runyard(f"selftest --scale-set {'x' * 401}", 2).stderr


def test_a_second_run_is_refused_and_leaves_the_first_alone(runyard, fake):
    fake.it.post("administer/selftest/start")

    assert "only one runs at a time" in runyard("selftest", 1).stderr
    assert fake.steps == ["start"]


def test_the_boot_is_timed_without_guests_too(runyard, fake):
    fake.progress = fake.progress.but(hosts=[HOST.but(accelerator=None)])

    assert report_of(runyard)["assume"] == {"boot": 52.3, "slowdown": None}


def test_ctrl_c_during_the_clean_up_still_gives_the_report(runyard, fake, monkeypatch):
    def interrupt(self):
        self._over.set()
        raise KeyboardInterrupt

    monkeypatch.setattr(run.Run, "stop", interrupt)

    report = report_of(runyard, 130)

    assert (failures(report), unchecked(report), report["assume"]["boot"]) == ({}, {"cleanup"}, 52.3)


def test_an_actions_runner_that_is_not_known_yet_has_a_cause_and_a_remedy(runyard, fake):
    it = fake.it
    direct = {
        "providers": [{"name": "direct", "isolation": "instance"}],
        "scale_sets": [{"name": "small", "max_runners": 1}],
    }
    it.config = type(it.config).model_validate(SETTINGS | direct)
    it.change(Catalog, "catalog", runner=None)

    cause, _, remedy = failures(report_of(runyard, 1))["installation"].partition("; ")

    assert cause.endswith("has not been looked up yet") and "runyard image ls" in remedy
