"""`runyard local`."""

import math
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from runyard_cli import local_address, output
from runyard_cli.errors import BadInput, Failure
from runyard_cli.options import Json, read_config

app = typer.Typer()

_SAMPLE: dict[str, Any] = {
    "providers": [{"name": "spot", "host_idle_minutes": 1}],
    "scale_sets": [
        {"name": "small", "max_runners": 16},
        {"name": "large", "max_runners": 4, "runner": {"vcpus": 8, "memory": "28GiB"}},
    ],
}
_TRY = """
Try these in another terminal:

  runyard local queue --jobs 5
  runyard status --local
  runyard events --local --follow

Ctrl-C stops it and leaves nothing behind."""


@app.command()
def up(
    file: Annotated[
        Path | None, typer.Option("--file", "-f", metavar="FILE", help="The configuration. Unset: two sample sets.")
    ] = None,
    vm: Annotated[bool, typer.Option("--vm", help="Run each job in a QEMU guest. Needs root.")] = False,
) -> None:
    """Deploy the stack locally and keep it running. Other commands reach it with --local."""
    settings, directory = (read_config(file), file.parent) if file else (_SAMPLE, Path())

    from runyard_local.stack import LocalStack, LocalStackError, exit_on_sigterm, host_kind

    try:
        with (
            exit_on_sigterm(),
            local_address.claim() as publish,
            LocalStack(settings, directory=directory, hosts=host_kind(vm), progress=output.note) as stack,
        ):
            names = [each.name for each in stack.config.scale_sets]
            publish(
                local_address.Address(
                    name=stack.config.name,
                    api_url=stack.outputs["ApiUrl"],
                    region=stack.environment["AWS_REGION"],
                    access_key=stack.environment["AWS_ACCESS_KEY_ID"],
                    secret_key=stack.environment["AWS_SECRET_ACCESS_KEY"],
                    github_url=stack.github.url,
                    github_token=stack.github.pat,
                    scale_sets=names,
                )
            )
            output.say("The local stack is up.", "green")
            output.facts({"Scale sets": ", ".join(names), "Logs": stack.sandbox.logs})
            print(_TRY, flush=True)
            stack.wait_for(lambda: time.sleep(1), timeout=math.inf)
    except KeyboardInterrupt:
        output.note("Stopped.")
    except (LocalStackError, TimeoutError) as error:
        raise Failure(*str(error).splitlines()) from None


@app.command()
def queue(
    labels: Annotated[
        list[str] | None, typer.Argument(metavar="[LABEL]...", help="As in runs-on. Unset: the first scale set.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="How many.")] = 1,
    run: Annotated[str, typer.Option(metavar="SCRIPT", help="The shell script that each runs.")] = "sleep 20",
    name: Annotated[str, typer.Option(metavar="TEXT", help="The jobs' name.")] = "build",
    as_json: Json = False,
) -> None:
    """Queue jobs on the running stack's GitHub stand-in."""
    import httpx

    stack = local_address.running_stack()
    labels = labels or stack.scale_sets[:1]
    authorization = {"authorization": f"Bearer {stack.github_token}"}
    try:
        with httpx.Client(base_url=stack.github_url, headers=authorization, trust_env=False, timeout=60) as github:
            sets = github.get("/_control/state").raise_for_status().json()["scale_sets"]
            wanted = {label.lower() for label in labels}
            scope = next((each["scope"] for each in sets if wanted <= {*map(str.lower, each["labels"])}), None)
            if scope is None:
                raise BadInput(
                    f"no scale set has the labels {', '.join(labels)}; use one of: {', '.join(stack.scale_sets)}"
                )
            order = {"labels": labels, "count": jobs, "script": run, "name": name, "repository": _repository(scope)}
            queued = github.post("/_control/jobs", json=order).raise_for_status().json()["jobs"]
    except httpx.HTTPError as error:
        raise Failure(f"the GitHub stand-in did not take the jobs: {error}") from None
    if as_json:
        output.document({"jobs": [job["id"] for job in queued]})
    else:
        output.say(f"Queued {output.count(len(queued), 'job')} for {', '.join(labels)}.")


def _repository(scope: str) -> str:
    """One whose jobs reach a scale set of that repository, organisation or enterprise."""
    return "" if scope.startswith("enterprises/") else scope if "/" in scope else f"{scope}/app"
