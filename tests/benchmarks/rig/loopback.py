"""An installation's records behind a loopback port, for functions and commands that run as processes."""

import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from runyard.config import Config
from runyard.records import Host, LastPass, Record
from runyard.stamp import current_build
from runyard.store.dynamodb import encode
from runyard_local.standins.autoscaling import AutoScaling
from runyard_local.standins.github import GitHub
from runyard_local.standins.serving import StandIn
from tests.benchmarks.rig import services
from tests.benchmarks.rig.states import busy


class Server(StandIn):
    def __init__(self, answer):
        super().__init__((), 0)
        self._answer = answer
        self.cpu_seconds = 0.0

    def handle(self, request):
        began = time.thread_time()
        reply = self._answer(request)
        self.cpu_seconds += time.thread_time() - began
        return reply

    def tick(self):
        pass

    def _advance(self):
        pass


@contextmanager
def installed(runners, **settings):
    """Auto Scaling has no groups, so hosts count as just launched."""
    with GitHub() as github, tempfile.TemporaryDirectory() as root:
        aws = services.Services(AutoScaling(None, None), github.pat)
        usual = {
            "github": {"url": github.config_url()},
            "providers": [{"name": "default", "max_hosts": 500}],
            "scale_sets": [{"name": "small", "max_runners": 2000}],
        }
        config, now = Config.model_validate(usual | settings), time.time()
        (Path(root) / "config.json").write_text(config.model_dump_json())
        state = busy(config, runners, now, build=current_build())
        state.put(LastPass(at=now))

        def put(record):
            aws.table.store(encode(record.but(revision=1)))

        for record in (each for kind in Record.__subclasses__() for each in state.all(kind)):
            put(record.but(listed=False) if isinstance(record, Host) else record)
        with Server(lambda request: aws.answer(request)[1]) as server:
            ours = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "GH_", "GITHUB"))}
            yield SimpleNamespace(
                environment=ours | services.environment(root, server.url),
                state=state,
                root=Path(root),
                config=config,
                settings=usual | settings,
                github=github,
                aws=server,
                bucket=aws.bucket,
                put=put,
            )
