"""The CPU time of every command, with 8 and with 2,000 runners, through the real `api` handler on loopback.

Each runs as a process of its own, reads runyard.yaml and looks up the stack, as it does for a user.
The Actions cache has as many entries as there are runners.
"""

import argparse
import compileall
import gc
import json
import logging
import os
import resource
import shutil
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from multiprocessing import get_context
from pathlib import Path

from runyard.operator_api.disks import ID_DIGITS
from runyard.operator_api.workspaces.owners import owner_of
from runyard.protocol.cache import ROOT, data_prefix, entry_name, use_marker
from runyard.protocol.messages import Diagnostics
from runyard.protocol.storage import StoredImage
from runyard.records import CacheScope, Catalog, Demand, Host, MachineDiagnostics, Runner, Workspace, WorkspaceStatus
from runyard.records.disks import DiskOwner, KeptDisk
from runyard_cli.api import local_address
from runyard_cli.commands.doctor.before import BOOTSTRAP_PARAMETER
from runyard_cli.main import COMMANDS, load
from runyard_local.standins.serving import Response
from tests.benchmarks.rig import prices
from tests.benchmarks.rig.loopback import Server, installed
from tests.benchmarks.rig.services import lambda_context
from tests.benchmarks.rig.states import past
from tests.cli.cloud import Cloud
from tests.moto_server import Moto
from tests.operated import CALLER, EVENTS

SIZES = (8, 2000)
TIMED = [
    "--help",
    "--version",
    "init project --github-url acme --force",
    "synth project/app.py",
    "github setup --token",
    "doctor",
    "validate",
    "config",
    "plan --assigned small={runners}",
    "schema",
    "history export {repository} -o jobs.csv",
    "simulate jobs.csv",
    "local queue",
    "status",
    "events",
    "events --since 2d",
    "costs",
    "sizes",
    "why {runner}",
    "jobs ls",
    "jobs ls --since 2d",
    "image ls",
    "disks ls",
    "disks rm {disk}",
    "cache ls acme/app",
    "cache rm acme/app --all",
    "scale-sets ls",
    "scale-sets inspect small",
    "providers ls",
    "providers inspect default",
    "runners ls",
    "runners ls --json",
    "runners logs {runner}",
    "runners ssh {runner}",
    "hosts ls",
    "hosts inspect {host}",
    "workspace ls",
    "workspace inspect dev",
    "workspace ssh dev",
    "workspace exec dev -- true",
    "workspace ssh-config dev",
    "workspace create new --no-wait",
    "workspace suspend dev --no-wait",
    "workspace start dev --no-wait",
    "workspace stop dev --no-wait",
    "workspace delete dev --yes",
    "workspace undelete dev",
    "workspace transfer new arn:aws:iam::111122223333:user/bob",
    "workspace recover lost --accept-data-loss --no-wait",
    "reconcile --no-wait",
    "scale-sets pause small",
    "scale-sets resume small",
    "scale-sets rm old",
    "providers disable default",
    "providers drain default --no-wait",
    "providers enable default",
    "runners rm {runner} --force",
    "hosts drain {host} --no-wait",
    "hosts activate {host}",
    "hosts revoke {host} --force --leave-workspaces",
    "hosts token create",
    "hosts token install",
]
"""In an order in which each finds what it needs. Those that log in are timed until they hand over to `ssh`."""
ELSEWHERE = {
    "demo": "runs a whole stack, and prints its own time",
    "local up": "runs a whole stack until Ctrl-C; `demo` starts the same one",
    "local reclaim": "needs a host of the stack that `local up` runs",
    "selftest": "buys hosts and waits for them, and prints how long they took",
    "image build": "builds a guest's whole system, as root; see docs/images.md",
    "runners proxy": "carries an SSH session; see the benchmark `relay`",
    "workspace proxy": "carries an SSH session; see the benchmark `relay`",
}
FLOORS = {
    "Typer's help": "import typer.rich_utils",
    "the libraries and their clients": """
import botocore.session, httpx, pydantic, rich.console, typer, yaml
pydantic.create_model("M", a=int), httpx.Client(verify=False, trust_env=False)
keys = dict(aws_access_key_id="x", aws_secret_access_key="x")
botocore.session.Session().create_client("cloudformation", "us-east-1", **keys)
""",
}
"""With none of our code, and no request."""
_NO_COLLECTIONS = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)\n"
SETTINGS = {
    "providers": [
        {"name": "default", "max_hosts": 500, "serves": ["runners", "workspaces"]},
        {"name": "rack", "type": "token"},
    ],
    "scale_sets": [{"name": "small", "max_runners": 2000, "providers": "default"}],
    "workspaces": {"shared_roles": "Operator"},
}
_API_SETTINGS = {
    "POWERTOOLS_LOG_LEVEL": "ERROR",
    "RUNYARD_JOIN_URL": "http://127.0.0.1/join",
    "RUNYARD_SOCKET_URL": "ws://127.0.0.1/hosts",
    "RUNYARD_AGENT": json.dumps({"x86_64": {"bucket": "bucket", "key": "agent.zip", "sha256": "0" * 64}}),
}


def _leaves(path, command):
    inner = getattr(command, "commands", {})
    return [leaf for name in inner for leaf in _leaves(f"{path} {name}", inner[name])] or [path]


def untimed():
    every = [leaf for name in COMMANDS for leaf in _leaves(name, load(name))]
    return [each for each in every if not any(f"{line} ".startswith(f"{each} ") for line in (*TIMED, *ELSEWHERE))]


def _fill_cache(site, entries):
    site.put(scope := CacheScope(key=f"{ROOT}1/main/", repository="acme/app", ref="refs/heads/main", expires_at=1e10))
    for number in range(entries):
        manifest = entry_name(scope.key, "version", f"npm-{number:064x}")
        site.bucket.sizes |= {manifest: 200, f"{data_prefix(manifest)}chunk": 1 << 20, use_marker(manifest): 0}


def _keep_disk(site, set_key, now):
    """Returns the id of a disk that a job has published."""
    owner = DiskOwner(set_key=set_key, repository="acme/app", workflow=".github/workflows/ci.yml", job="build")
    head = StoredImage(manifest="1/map", sha256="0" * 64, objects=[], size=1 << 30)
    site.put(disk := KeptDisk(key="a" * 32, owner=owner, head=head, published_at=now, used_at=now))
    return disk.key[:ID_DIGITS]


def _furnish(site):
    """Gives each command something to work on, and returns the names that they need."""
    state, config, now = site.state, site.config, time.time()
    runner, owner = state.all(Runner)[0], owner_of(CALLER, config.workspaces)
    for record in past(config, state):
        site.put(record)
    site.put(state.all(Demand)[0].but(key=runner.set_key.replace("#small", "#old"), name="old"))
    (catalog,) = state.all(Catalog)
    site.put(catalog.but(bundles=catalog.images["default"]))
    site.put(
        MachineDiagnostics(
            key=runner.key, host=runner.on.host, notes=Diagnostics(console="booting\n" * 200), expires_at=1e10
        )
    )
    for name, condition in {"dev": "running", "lost": "stranded"}.items():
        who = {"name": name, "owner": owner, "team": owner, "provider": "default"}
        site.put(Workspace(key=f"ws-{name}", machine=config.workspaces.machine, created_at=now, wished_at=now, **who))
        site.put(WorkspaceStatus(key=f"ws-{name}", state=condition, on=runner.on, since=now))
    elsewhere = site.github.add_runner(site.github.add_scale_set("small"), "r")
    for number in range(len(state.all(Runner))):
        job = site.github.queue_job("past", run_id=1 + number // 20)
        job.queued_at -= 3600 + 30 * number
        job.started_at, job.finished_at = job.queued_at + 5, job.queued_at + 305
        job.state, job.result, job.runs, job.runner = "completed", "succeeded", 1, elsewhere
    (site.root / "runyard.yaml").write_text(json.dumps(site.settings))
    (site.root / "bin").mkdir()
    (site.root / "bin/ssh").symlink_to(shutil.which("true"))
    _fill_cache(site, len(state.all(Runner)))
    names = {"host": state.all(Host)[0].key, "runner": runner.key, "disk": _keep_disk(site, runner.set_key, now)}
    return names | {"repository": site.github.config_url("acme/app")}


@contextmanager
def _api(site, spent):
    """`spent` gets the function's CPU seconds for each request, less those of the table's stand-in."""
    from runyard_functions.api import handler

    def answer(request):
        event = json.loads((EVENTS / "api-pause.json").read_text())
        event |= {"rawPath": request.path, "queryStringParameters": request.query, "body": request.body.decode()}
        event["requestContext"]["http"] |= {"method": request.method, "path": request.path}
        began = time.process_time() - site.aws.cpu_seconds
        reply = function.submit(handler, event, lambda_context("api", "1", lambda: 29)).result()
        spent.append(time.process_time() - site.aws.cpu_seconds - began)
        return Response(reply["statusCode"], reply["body"].encode())

    with ThreadPoolExecutor(1) as function, Server(answer) as api:
        yield api.url


def _moto(ports):
    from moto.server import ThreadedMotoServer

    logging.disable()
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    ports.put(server.get_host_and_port()[1])
    threading.Event().wait()


@contextmanager
def _account(site, api_url, moto_url):
    """The environment of a user whose AWS account has the stack, and who runs a local one too."""
    with Cloud(Moto(moto_url), site.github) as cloud, local_address.claim() as publish:
        threading.Thread(target=cloud.serve_forever, args=(0.01,)).start()
        try:
            cloud.name, cloud.stacks, cloud.api_url = site.config.name, {site.config.name}, api_url
            cloud.ssm.put_parameter(Name=BOOTSTRAP_PARAMETER, Value="30", Type="String", Overwrite=True)
            github = {"github_url": site.github.url, "github_token": site.github.pat, "scale_sets": ["small"]}
            unused = dict.fromkeys(("name", "api_url", "region", "access_key", "secret_key"), "")
            publish(local_address.Address(**github, **unused))
            plain = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RUNYARD_"))}
            files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
            path = f"{site.root}/bin:{os.environ['PATH']}"
            yield plain | cloud.environment | files | {"GH_TOKEN": site.github.pat, "PATH": path}
        finally:
            cloud.shutdown()


def _cpu(*words, **options):
    """Of Python with those arguments, and of what it starts."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{' '.join(words)}: {done.stdout[-2000:]}{done.stderr[-2000:]}"
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _floor(code):
    return statistics.median(_cpu("-c", _NO_COLLECTIONS + code) for _ in range(5))


def timed(runners, lines, moto_url):
    """By command, the CPU seconds of the command and of the warm function."""
    spent, times = [], {}
    with installed(runners, **SETTINGS) as site, redirect_stdout(sys.stderr):
        os.environ.clear()
        os.environ.update(site.environment, **_API_SETTINGS, XDG_STATE_HOME=str(site.root))
        names = _furnish(site)
        gc.freeze()  # or the function would pay for collecting among the stand-ins' objects
        inputs = {"github setup --token": site.github.pat, "hosts token install": "ryt_" + "a" * 43}
        with _api(site, spent) as api_url, _account(site, api_url, moto_url) as user:
            for line in ["status", "reconcile --no-wait", *lines]:  # the first two warm the function
                spent.clear()
                # Only `synth` keeps the real home, for CDK's and uv's caches. Others write to ~/.ssh.
                environment = user | ({} if line.startswith("synth") else {"HOME": str(site.root)})
                words = line.format(runners=runners, **names).split()
                seconds = _cpu("-m", "runyard_cli", *words, input=inputs.get(line, ""), env=environment, cwd=site.root)
                assert not (line.startswith("cache rm") and site.bucket.sizes), "`cache rm` has left objects"
                times[line] = round(seconds, 2), round(sum(spent), 2)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="only the commands that begin with one of these; some need earlier ones"
    )
    beginnings = tuple(parser.parse_args().words or [""])
    lines = [line for line in TIMED if line.startswith(beginnings)]
    if missing := untimed():
        sys.exit(f"Neither in TIMED nor in ELSEWHERE: {', '.join(missing)}")
    for folder in ("cli", "layers", "host", "local", "infra"):  # as an installer would have
        compileall.compile_dir(Path(__file__).parents[2] / folder, quiet=2)
    spawn, results = get_context("spawn"), {}
    (moto := spawn.Process(target=_moto, args=(ports := spawn.Queue(),), daemon=True)).start()
    moto_url = f"http://127.0.0.1:{ports.get(timeout=120)}"
    for runners in SIZES:
        with ProcessPoolExecutor(1, spawn) as pool:
            results[runners] = pool.submit(timed, runners, lines, moto_url).result()
    floors = {name: round(_floor(code), 2) for name, code in FLOORS.items()}
    moto.terminate()
    header = ["CPU seconds", *(f"{part}, {runners:,}" for runners in SIZES for part in ("command", "function"))]
    rows = [[each, *(f"{part:.2f}" for size in SIZES for part in results[size][each])] for each in lines]
    prices.show(header, [*rows, *([f"(only {name})", seconds] for name, seconds in floors.items())])
    prices.show(["Not timed here", "It"], ELSEWHERE.items())
    prices.conclude({"floor_s": floors, "cpu_s": results})


if __name__ == "__main__":
    main()
