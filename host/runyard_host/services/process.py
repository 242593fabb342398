"""The agent's side of the services process. It starts the process, restarts it, and answers its questions."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from ipaddress import IPv4Address

from runyard.rate import Rate
from runyard_host.services import PORT
from runyard_host.services.file_store import FILES, SIZE, services_directory
from runyard_host.services.link import (
    ANSWER_TIMEOUT,
    HUNG_AFTER,
    MAX_QUESTION_BYTES,
    Answer,
    Caller,
    Json,
    ProcessSettings,
    Question,
)
from runyard_host.services.reports import HeldReports
from runyard_host.services.usage import report_of_failure
from runyard_host.settings import Settings

UID = 0x6FFF_FFFE
"""The process runs as this user and group, which lies just below those of the machines."""
QUESTIONS_PER_SECOND, QUESTION_BURST = 2, 60
"""The control plane is asked no more often than this by one service on one machine's behalf."""
MAX_RESTART_PAUSE = 30

_IP_FREEBIND = 15
_INHERITED = ("PYTHONPATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
"""The process gets no other variable, since the agent's environment may hold its token."""

logger = logging.getLogger("runyard")


@dataclass
class ServicesProcess:
    """Keeps the services process running for as long as the agent runs."""

    settings: Settings
    caller_at: Callable[[str], Caller | None]
    ask: Callable[[str, str, Json], Awaitable[Json | None]]
    """This asks the control plane, given a machine's name, a service's name and a question."""
    machines: Callable[[], list[Caller]] = list
    """This returns the machines that are on the host and have not ended."""
    pid: int | None = None
    _paid_until: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._reports = HeldReports(self._ask_within_limits)

    def report_ended_machines(self) -> None:
        """Sends what is held for the machines that have ended. The host may be gone soon after they are."""
        self._reports.flush(but_for={each.name for each in self.machines()})

    async def run(self, address: IPv4Address, port: int = PORT) -> None:
        """Serves at `address` until cancelled. No failure ends it, since jobs can do without the services."""
        pause, listener = 0.1, None
        with contextlib.ExitStack() as stack, contextlib.closing(self._reports):
            while True:
                began = time.monotonic()
                try:
                    # The agent holds the socket, so that connections wait for a restart and are not refused.
                    listener = listener or stack.enter_context(_listen(address, port))
                    await self._run_once(listener)
                    self._tell_of_failure("it has ended")
                except TimeoutError:
                    self._tell_of_failure(f"it was silent for {HUNG_AFTER} s")
                except (OSError, ValueError) as error:
                    self._tell_of_failure(f"it has failed: {error}")
                pause = 0.1 if time.monotonic() > began + MAX_RESTART_PAUSE else min(MAX_RESTART_PAUSE, pause * 3)
                if pause > 1:
                    # A job should not wait for a process that keeps failing.
                    stack.close()
                    listener = None
                await asyncio.sleep(pause)

    def _tell_of_failure(self, cause: str) -> None:
        logger.warning("The services process is being restarted, since %s", cause)
        for each in self.machines():
            if report := report_of_failure(each, cause):
                self._reports.add(each.name, report)

    async def _run_once(self, listener: socket.socket) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = self._spawn(listener, theirs)
            try:
                reader, writer = await asyncio.open_unix_connection(sock=ours, limit=MAX_QUESTION_BYTES)
                with contextlib.closing(writer):
                    await self._answer_all(reader, writer)
            finally:
                child.kill()
                child.wait()

    def _spawn(self, listener: socket.socket, link: socket.socket) -> subprocess.Popen[bytes]:
        directory = services_directory(self.settings.data_dir.resolve())
        uid = UID if self.settings.confine else None
        (directory / FILES).mkdir(0o700, parents=True, exist_ok=True)
        (directory / SIZE).touch()
        directory.chmod(0o711)
        if uid is not None:
            for name in (FILES, SIZE):
                os.chown(directory / name, uid, uid)
        settings = ProcessSettings(
            listener=listener.fileno(),
            link=link.fileno(),
            directory=directory,
            uid=uid,
            github_url=self.settings.github_url,
        )
        child = subprocess.Popen(
            [sys.executable, "-s", "-m", "runyard_host.services", settings.model_dump_json()],
            cwd="/",
            env={name: value for name, value in os.environ.items() if name.upper() in _INHERITED},
            stdin=subprocess.DEVNULL,
            pass_fds=[settings.listener, settings.link],
        )
        self.pid = child.pid
        return child

    async def _answer_all(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def answer(question: Question) -> None:
            writer.write((await self._answer(question)).model_dump_json().encode() + b"\n")

        answering: set[asyncio.Task[None]] = set()
        try:
            async with asyncio.timeout(HUNG_AFTER) as silence:
                async for line in reader:
                    silence.reschedule(asyncio.get_running_loop().time() + HUNG_AFTER)
                    answering.add(task := asyncio.create_task(answer(Question.model_validate_json(line))))
                    task.add_done_callback(answering.discard)
        finally:
            for task in answering:
                task.cancel()

    async def _answer(self, question: Question) -> Answer:
        if question.address is not None:
            return Answer(number=question.number, caller=self.caller_at(question.address))
        if question.machine and question.topic:
            self._reports.add(question.machine, question)
            self.report_ended_machines()
            return Answer(number=question.number)
        return Answer(number=question.number, body=await self._ask_within_limits(question))

    async def _ask_within_limits(self, question: Question) -> Json | None:
        if question.machine and self._within_rate(f"{question.machine}/{question.service}"):
            with contextlib.suppress(TimeoutError, ValueError):
                async with asyncio.timeout(ANSWER_TIMEOUT):
                    return await self.ask(question.machine, question.service, question.body)
        return None

    def _within_rate(self, machine: str) -> bool:
        now = time.monotonic()
        self._paid_until = {name: until for name, until in self._paid_until.items() if until > now}
        rate = Rate(QUESTIONS_PER_SECOND, QUESTION_BURST)
        until = rate.spend(self._paid_until.get(machine, now), now)
        if within := not rate.overdrawn_for(until, now):
            self._paid_until[machine] = until
        return within


def _listen(address: IPv4Address, port: int) -> socket.socket:
    """Listens at the gateway's address, which the host has only while it has a guest."""
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)
        listener.bind((str(address), port))
        listener.listen(1024)
        return listener.dup()
