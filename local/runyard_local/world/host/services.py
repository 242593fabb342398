"""Runs a host's real cache service on the virtual clock, in the place of the services process."""

import asyncio
import socket
import sys
import tempfile
import time
from contextlib import nullcontext
from contextvars import Context as Variables
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

from aiohttp import web

from runyard_host.services.cache import routes
from runyard_host.services.file_store import FILES, FileStore
from runyard_host.services.link import AgentLink, Answer, ProcessSettings, Question
from runyard_host.services.process import ServicesProcess
from runyard_host.services.server import Context, new_client, new_server
from runyard_local.world import scopes
from runyard_local.world.clock import ON_NEW_TASK, VirtualLoop
from runyard_local.world.host.endpoints import Endpoints
from runyard_local.world.host.pipes import Pipe, PipeConnector
from runyard_local.world.host.runners import RunnerEnvironment
from runyard_local.world.network import Network
from runyard_local.world.storage import FakeBucket

GATEWAY = "gateway.invalid"
"""A guest reaches its own host's services under this name."""


@dataclass
class _Process:
    """Holds all that goes when the services process dies."""

    server: asyncio.Future[web.Server] = field(default_factory=asyncio.Future)
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)
    connections: list[Pipe] = field(default_factory=list)
    dead: bool = False

    def __post_init__(self) -> None:
        self.variables = Variables()
        self.variables.run(ON_NEW_TASK.set, self._adopt)

    def _adopt(self, task: asyncio.Task[Any]) -> None:
        self.tasks.append(task)
        if self.dead:
            task.cancel()

    def kill(self) -> None:
        self.dead = True
        for connection in self.connections:
            connection.close()
        for task in self.tasks:
            task.cancel()
        if not self.server.done():
            self.server.set_exception(ConnectionRefusedError())


class HostServices:
    """Starts the service at a guest's first connection, since most hosts get none. Its files outlive the agent."""

    def __init__(self, environment: RunnerEnvironment, network: Network, bucket: FakeBucket) -> None:
        self.agent: _AgentSide | None = None
        self._environment, self._network, self._bucket = environment, network, bucket
        self._process: _Process | None = None
        self._directory: Path | None = None

    def for_agent(self, *arguments: Any) -> ServicesProcess:
        side = _AgentSide(*arguments)
        side.services = self
        return side

    @property
    def running(self) -> bool:
        return self._process is not None

    def crash(self) -> None:
        if self._process:
            self._process.kill()
        self._process = None
        if self.agent:
            self.agent.crashed.set()

    def damage_files(self, *, lose: bool) -> None:
        """Changes the first byte of each of the host's cached files, or evicts them all.

        A reader that has a file open keeps the old bytes, as it would keep those that it checked in the page cache.
        """
        for path in (self._directory / FILES).iterdir() if self._directory else ():
            self._environment.counts[f"cache: file on a host {'evicted' if lose else 'damaged'}"] += 1
            if lose and not path.name.startswith("draft"):
                path.unlink()
            elif content := path.read_bytes():
                path.unlink()
                path.write_bytes(bytes([(content[0] + 1) % 256]) + content[1:])

    def connector(self, address: str) -> PipeConnector:
        """Returns the way in which the guest at that address reaches this host's services and the internet."""

        async def accept(name: str) -> Pipe:
            if name != GATEWAY:
                return await self._endpoints().accept(name)
            if not self.agent:
                raise ConnectionRefusedError
            process = self._process = self._process or self._start(self.agent)
            server = await asyncio.shield(process.server)
            if process.dead:
                raise ConnectionRefusedError
            process.connections.append(pipe := process.variables.run(Pipe, server(), address))
            return pipe

        return PipeConnector(accept)

    def _endpoints(self) -> Endpoints:
        return Endpoints(self._environment, self._network, self._bucket)

    def _start(self, agent: "_AgentSide") -> _Process:
        if not self._directory:
            loop = cast(VirtualLoop, asyncio.get_running_loop())
            self._directory = Path(loop.cleanups.enter_context(tempfile.TemporaryDirectory()))
        process = _Process()
        process.variables.run(asyncio.create_task, self._serve(agent, process, self._directory))
        return process

    async def _serve(self, agent: "_AgentSide", process: _Process, directory: Path) -> None:
        settings = ProcessSettings(listener=-1, link=-1, directory=directory)
        async with new_client(PipeConnector(self._endpoints().accept)) as http:
            runner = await new_server(Context(_Link(agent), FileStore(directory), http, settings), [routes.add_routes])
            assert runner.server
            process.server.set_result(runner.server)
            await asyncio.Future()

    def note_loan(self, machine: str, access_key: str) -> None:
        """Checks the credentials that the control plane has lent for a machine against all that is in the bucket."""
        credentials = self._bucket.lent[access_key]
        job = credentials.job = self._environment.github.runner(machine).job
        if job and (problem := scopes.overreach(self._bucket, credentials, job)):
            self._environment.violations.append(problem)


class _AgentSide(ServicesProcess):
    """Restarts the service and answers its questions as the real agent does, but starts no process."""

    services: HostServices

    async def _run_once(self, listener: socket.socket) -> None:
        self.services.agent, self.crashed = self, asyncio.Event()
        try:
            await self.crashed.wait()
        finally:
            self.services.agent = None
            self.services.crash()

    async def answer(self, question: Question) -> Answer:
        # What the agent does about a question goes on if the service dies.
        answer = await Variables().run(asyncio.create_task, self._answer(question))
        if question.machine and answer.body and (access := answer.body.get("access")):
            self.services.note_loan(question.machine, access["access_key"])
        return answer


class _Link(AgentLink):
    """Passes each question straight to the agent."""

    def __init__(self, agent: _AgentSide) -> None:
        unused: Any = None
        super().__init__(unused, unused)
        self._agent = agent

    async def _call(self, question: Question) -> Answer:
        return await self._agent.answer(question)


def isolate_services(loop: VirtualLoop) -> None:
    """Has the services' modules read the loop's clock, and open no socket, until the loop ends."""
    virtual = SimpleNamespace(time=loop.wall, monotonic=loop.time)
    for name, module in list(sys.modules.items()):
        if name.startswith("runyard_host.services.") and getattr(module, "time", None) is time:
            loop.cleanups.enter_context(patch.object(module, "time", virtual))
    loop.cleanups.enter_context(patch(f"{ServicesProcess.__module__}._listen", lambda *_: nullcontext(True)))
