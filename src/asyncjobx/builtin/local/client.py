"""A Runner's connections to its supervisors, which it starts when it needs them."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

from asyncjobx.builtin.local.disk import Disk
from asyncjobx.builtin.local.records import journal, layout, owners, roster
from asyncjobx.home.layout import home_errors
from asyncjobx.model.errors import BackendRefusedError
from asyncjobx.plugins.kit.connecting import SharedConnection
from asyncjobx.plugins.kit.environment import copy_environment

# The first process exits at once, so the submitter has no child to reap. Empty modules stand in for
# the two packages above this one, whose imports are slow. `main` enables garbage collection again.
_BOOTSTRAP = """
import gc, posix, sys
posix.fork() and posix._exit(0)
gc.disable()
for name, path in ("asyncjobx", sys.argv[1]), ("asyncjobx.builtin", sys.argv[1] + "/builtin"):
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__path__ = [path]
from asyncjobx.builtin.local.supervisor import main
main.main(*sys.argv[2:])
posix._exit(0)
""".strip()
# What the interpreter needs to start, and to turn text into the same bytes as this one.
_KEPT = ("LD_", "DYLD_", "LC_", "LANG", "TMPDIR")
_BURST = 64  # unanswered submits, which take a supervisor longer than starting another does

Answer = dict[str, str] | None
"""Without `problem` if all went well, and None if the supervisor ended first."""
Environment = Mapping[str, str] | None
"""None stands for this process's."""


class Client:
    """A supervisor is blocked during each spawn, so a second one shares a burst of submits."""

    def __init__(self, directory: str, disk: Disk) -> None:
        self._directory = directory
        self._disk = disk
        self._main = SharedConnection(self._start, _Connection.is_open)
        self._second = SharedConnection(self._start, _Connection.is_open)
        self._unanswered = {self._main: 0, self._second: 0}

    async def submit(
        self,
        message: bytes,
        secrets: Mapping[str, Mapping[str, str]],
        environment: Environment,
        *,
        in_order: bool,
    ) -> Answer:
        """Send an app, with the environment that it will inherit.

        The apps that are `in_order` go to one supervisor, which takes them as they were sent.
        """
        if secrets:
            values = {role: dict(variables) for role, variables in secrets.items()}
            message = journal.encode({"event": "secrets", "values": values}) + message
        is_busy = self._unanswered[self._main] >= _BURST
        supervisor = self._second if is_busy and not in_order else self._main
        self._unanswered[supervisor] += 1
        try:
            return await (await supervisor.get()).ask(message, environment)
        finally:
            self._unanswered[supervisor] -= 1

    async def adopt(self, app_ids: list[str]) -> Answer:
        connection = await self._main.get()
        return await connection.ask(journal.encode({"event": "adopt", "ids": app_ids}))

    async def close(self) -> None:
        for supervisor in (self._main, self._second):
            if connection := await supervisor.release(cancel=False):
                connection.transport.abort()
                await connection.closed.wait()

    async def _start(self) -> _Connection:
        # Run on the event loop if the disk is local: a worker thread would wait for the GIL
        # during a burst of submits.
        ours, first, lock = await self._disk.read(f"{self._directory}/", _start_supervisor)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            if await asyncio.to_thread(first.wait):
                await self._disk.in_thread(journal.remove, lock)
                raise _cannot_run("it failed at once")
            on_failure.pop_all()
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_unix_connection(_Connection, sock=ours)
        return connection


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._environment: Environment = None
        self.closed = asyncio.Event()
        self._waiting: deque[asyncio.Future[Answer]] = deque()
        self._unsent: list[tuple[bytes, Environment]] = []
        self._partial = bytearray()

    def is_open(self) -> bool:
        return not self.transport.is_closing()

    def ask(self, message: bytes, environment: Environment = None) -> asyncio.Future[Answer]:
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        if self.transport.is_closing():
            future.set_result(None)
        else:
            self._waiting.append(future)
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self._send)
            self._unsent.append((message, environment))
        return future

    def _send(self) -> None:
        """One write for a loop iteration's messages wakes the supervisor only once."""
        # Copying the environment is slow, so it is done once for all of these submits.
        ours, lines = copy_environment(), []
        for message, given in self._unsent:
            environment = ours if given is None else given
            if environment is not self._environment and environment != self._environment:
                lines.append(journal.encode({"event": "environment", "values": dict(environment)}))
            self._environment = environment
            lines.append(message)
        if not self.transport.is_closing():
            self.transport.write(b"".join(lines))
        self._unsent.clear()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            for line in lines:
                self._answer(json.loads(line) if line else {})

    def connection_lost(self, exc: Exception | None) -> None:
        while self._waiting:
            self._answer(None)
        self.closed.set()

    def _answer(self, answer: Answer) -> None:
        future = self._waiting.popleft()
        if not future.done():
            future.set_result(answer)


def _start_supervisor(folder: str) -> tuple[socket.socket, subprocess.Popen[bytes], str]:
    """Our end of its socket, its first process, and its lock file."""
    directory, owner_id = folder.removesuffix("/"), os.urandom(8).hex()
    lock = owners.lock_path(directory, owner_id)
    with home_errors("start a supervisor"):
        is_first = not os.path.exists(f"{directory}/{owners.LOCKS}")
        # All at once, as a full disk may refuse a folder when it is needed.
        for name in (owners.LOCKS, journal.CANCELS, layout.OUTCOMES, layout.OUTPUTS):
            os.makedirs(f"{directory}/{name}", exist_ok=True)
        roster.create(directory, owner_id, is_first=is_first)
        os.close(os.open(lock, os.O_CREAT | os.O_WRONLY, 0o600))
    env = {name: value for name, value in copy_environment().items() if name.startswith(_KEPT)}
    env[owners.MARKER] = owners.SUPERVISOR + owner_id
    utf8 = int(sys.getfilesystemencoding() == "utf-8")
    python = [sys.executable, "-I", "-S", "-X", f"utf8={utf8}", "-c", _BOOTSTRAP]
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(journal.remove, lock)
        try:
            ours, theirs = socket.socketpair()
            on_failure.enter_context(ours)
            with theirs:
                first = subprocess.Popen(
                    [*python, __file__.rsplit("/", 3)[0], directory, owner_id],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env=env,
                    start_new_session=True,
                )
        except OSError as error:
            raise _cannot_run(error.strerror or str(error)) from None
        on_failure.pop_all()
    return ours, first, lock


def _cannot_run(why: str) -> BackendRefusedError:
    return BackendRefusedError(f"cannot run {sys.executable} as a supervisor: {why}")
