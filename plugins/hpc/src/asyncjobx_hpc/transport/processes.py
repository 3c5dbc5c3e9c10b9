"""Transports that run a program of this machine: bash itself, or ssh."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import IO, cast

from asyncjobx import BackendError, BackendRefusedError, BackendUnavailableError, WorkspaceError
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.shells import ANY_HOST, BASH, Pipe, Transport

_REFUSED = re.compile(
    "Permission denied|Host key verification failed|Too many authentication failures"
    "|[Bb]ad configuration option|Can't open user config|Bad owner or permissions"
)
_NEEDED_BY_SSH = ("HOME", "PATH", "SSH_AUTH_SOCK")
_QUEUED_READS = 8


class Local(Transport):
    async def spawn(self) -> Pipe:
        return await _Process.start(BASH)

    async def put(self, local: str, remote: str) -> None:
        try:
            await asyncio.to_thread(shutil.copyfile, local, remote)
        except OSError as error:
            raise WorkspaceError(f"cannot write {remote}: {error}") from None


class SystemSsh(Transport):
    def __init__(self, location: Location, config: str | None, *, is_named: bool) -> None:
        self._location = location
        self._ssh = ["ssh", *(("-F", os.path.expanduser(config)) if config else ())]
        self._limits: tuple[list[str], dict[str, str] | None] | None = (
            ([], None) if is_named else None
        )

    async def spawn(self) -> Pipe:
        return await self._start(shlex.join(BASH))

    async def put(self, local: str, remote: str) -> None:
        with await asyncio.to_thread(open, local, "rb") as source:
            process = await self._start(f"cat >{shlex.quote(remote)}", source)
        try:
            await process.exited.wait()
            if process.code not in (0, 255):  # 255 is ssh's own
                raise WorkspaceError(f"cannot write {remote}: {await process.failure()}")
            if process.code:
                raise await process.failure()
        finally:
            await process.close()

    async def _start(self, command: str, stdin: IO[bytes] | None = None) -> _Process:
        self._limits = self._limits or await self._limits_for_any_host()
        (flags, env), location = self._limits, self._location
        words = [
            *(*self._ssh, *flags, "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30"),
            *("-o", "ServerAliveInterval=15", "-o", "ClearAllForwardings=yes"),
            *("-o", "RemoteCommand=none"),
            *(("-l", location.user) if location.user else ()),
            *(("-p", str(location.port)) if location.port else ()),
            *("--", location.host, command),
        ]
        return await _Process.start(words, stdin, env)

    async def _limits_for_any_host(self) -> tuple[list[str], dict[str, str]]:
        """Flags and an environment that withhold what the SSH config would hand to any host."""
        command = [*self._ssh, "-G", "-T", "-o", "CanonicalizeHostname=no", ANY_HOST]
        process = await _Process.start(command)
        try:
            lines = (await process.read_all()).decode(errors="replace").splitlines()
        finally:
            await process.close()
        flags = ["-a", "-x"]
        if "gssapidelegatecredentials yes" in lines:
            flags.append("-k")
        if any(line.startswith("setenv ") for line in lines):
            flags += ["-o", "SetEnv=ASYNCJOBX_SSH=1"]  # only the first SetEnv counts
        # No flag turns SendEnv off, so ssh does not get those variables.
        sent = [line.split(" ", 1)[1] for line in lines if line.startswith("sendenv ")]
        return flags, {
            name: value
            for name, value in os.environ.items()
            if name in _NEEDED_BY_SSH or not any(fnmatchcase(name, pattern) for pattern in sent)
        }


class _Process(Pipe, asyncio.SubprocessProtocol):
    """Not `asyncio.subprocess`, whose `wait` also waits for pipes that a ControlMaster keeps."""

    _transport: asyncio.SubprocessTransport

    def __init__(self, name: str) -> None:
        self._name = name
        self._output: asyncio.Queue[bytes] = asyncio.Queue()
        self._errors = b""
        self._errors_ended = asyncio.Event()
        self.exited = asyncio.Event()

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        stdin: IO[bytes] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> _Process:
        process, loop = cls(command[0]), asyncio.get_running_loop()
        try:
            # Its own session keeps Ctrl-C from cutting a submit short.
            await loop.subprocess_exec(
                lambda: process,
                *command,
                stdin=stdin or asyncio.subprocess.PIPE,
                env=env,
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError) as error:
            raise BackendRefusedError(f"cannot run {command[0]}: {error}") from None
        except OSError as error:
            raise BackendUnavailableError(f"cannot run {command[0]}: {error}") from None
        return process

    @property
    def code(self) -> int | None:
        return self._transport.get_returncode()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._stdout = cast(asyncio.ReadTransport, self._transport.get_pipe_transport(1))

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        if fd == 1:
            self._output.put_nowait(os.fsencode(data))
            if self._output.qsize() >= _QUEUED_READS:
                self._stdout.pause_reading()
        else:
            self._errors = (self._errors + os.fsencode(data))[-2000:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._output.put_nowait(b"")
        elif fd == 2:
            self._errors_ended.set()

    def process_exited(self) -> None:
        self.exited.set()

    def write(self, data: bytes) -> None:
        stdin = self._transport.get_pipe_transport(0)
        if isinstance(stdin, asyncio.WriteTransport) and not stdin.is_closing():
            stdin.write(data)

    async def read(self) -> bytes:
        if self._output.empty():
            self._stdout.resume_reading()
        if data := await self._output.get():
            return data
        raise await self.failure()

    async def read_all(self) -> bytes:
        """The output of a program that must succeed."""
        output = b""
        try:
            while True:
                output += await self.read()
        except BackendError:
            await self.exited.wait()
            if self.code:
                raise
        return output

    async def failure(self) -> BackendError:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._errors_ended.wait()
        said = " ".join(self._errors.decode(errors="replace").split())
        kind = BackendRefusedError if _REFUSED.search(said) else BackendUnavailableError
        return kind(f"{self._name} ended: {said}" if said else f"{self._name} ended")

    def is_open(self) -> bool:
        return not self.exited.is_set()

    async def close(self) -> None:
        # Ends this process alone: a request that is under way is a subshell, and finishes.
        self._transport.close()
        await self.exited.wait()
