"""Transports that run a program of this machine: bash itself, or ssh."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shlex
import signal
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import anyio
from anyio.abc import Process

from asyncjobx import BackendError, BackendRefusedError, BackendUnavailableError
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.shells import ANY_HOST, BASH, CHUNK, Pipe, Transport

_REFUSED = re.compile(
    "Permission denied|Host key verification failed|Too many authentication failures"
    "|[Bb]ad configuration option|Can't open user config|Bad owner or permissions"
)
_NEEDED_BY_SSH = ("HOME", "PATH", "SSH_AUTH_SOCK")


class Local(Transport):
    async def spawn(self) -> Pipe:
        return await _run(BASH)


class SystemSsh(Transport):
    def __init__(self, location: Location, config: str | None, *, is_named: bool) -> None:
        self._location = location
        self._ssh = ["ssh", *(("-F", os.path.expanduser(config)) if config else ())]
        self._is_named = is_named

    async def spawn(self) -> Pipe:
        location = self._location
        flags, env = ([], None) if self._is_named else await self._limits_for_any_host()
        words = [
            *(*self._ssh, *flags, "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30"),
            *("-o", "ServerAliveInterval=15", "-o", "ClearAllForwardings=yes"),
            *("-o", "RemoteCommand=none"),
            *(("-l", location.user) if location.user else ()),
            *(("-p", str(location.port)) if location.port else ()),
            *("--", location.host, shlex.join(BASH)),
        ]
        return await _run(words, env)

    async def _limits_for_any_host(self) -> tuple[list[str], dict[str, str]]:
        """Flags and an environment that withhold what the SSH config would hand to any host."""
        command = [*self._ssh, "-G", "-T", "-o", "CanonicalizeHostname=no", ANY_HOST]
        async with await _run(command) as ssh:
            settings = b"".join([data async for data in ssh.stdout])
            if await ssh.process.wait():
                raise await ssh.failure()
        lines, flags = settings.decode(errors="replace").splitlines(), ["-a", "-x"]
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


async def _run(command: Sequence[str], env: Mapping[str, str] | None = None) -> _Program:
    try:
        # Its own session keeps Ctrl-C from cutting a submit short.
        process = await anyio.open_process(command, env=env, start_new_session=True)
    except (FileNotFoundError, PermissionError) as error:
        raise BackendRefusedError(f"cannot run {command[0]}: {error}") from None
    except OSError as error:
        raise BackendUnavailableError(f"cannot run {command[0]}: {error}") from None
    return _Program(command[0], process)


class _Program(Pipe):
    def __init__(self, name: str, process: Process) -> None:
        assert process.stdout
        self.process, self.stdout = process, process.stdout
        self._name = name
        self._errors = b""
        # A plain task, because a shell outlives the call that opened it.
        self._draining = asyncio.create_task(self._drain_errors())

    async def write(self, data: bytes) -> None:
        assert self.process.stdin
        with contextlib.suppress(anyio.BrokenResourceError, OSError):  # `read` will say why
            await self.process.stdin.send(data)

    async def read(self) -> bytes:
        try:
            return await self.stdout.receive(CHUNK)
        except anyio.EndOfStream:
            raise await self.failure() from None

    async def failure(self) -> BackendError:
        await asyncio.wait([self._draining], timeout=1)  # a ControlMaster may keep stderr open
        said = " ".join(self._errors.decode(errors="replace").split())
        kind = BackendRefusedError if _REFUSED.search(said) else BackendUnavailableError
        return kind(f"{self._name} ended: {said}" if said else f"{self._name} ended")

    def is_open(self) -> bool:
        return self.process.returncode is None

    async def aclose(self) -> None:
        self._draining.cancel()
        # This kills the shell alone. A request that is under way is a subshell, and finishes.
        # `process.kill` would reap a shell that has just ended, and asyncio would log a warning.
        with contextlib.suppress(ProcessLookupError):
            if self.is_open():
                os.kill(self.process.pid, signal.SIGKILL)
        with anyio.CancelScope(shield=True):
            await self.process.aclose()

    async def _drain_errors(self) -> None:
        assert self.process.stderr
        async for data in self.process.stderr:
            self._errors = (self._errors + data)[-2000:]
