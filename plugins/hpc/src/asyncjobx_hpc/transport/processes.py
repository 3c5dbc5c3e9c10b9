"""Transports that run a program of this machine: bash itself, or ssh."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import signal
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import anyio
from anyio.abc import Process

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import Console, copy_environment
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.shells import (
    ANY_HOST,
    BASH,
    CHUNK,
    Environment,
    Pipe,
    RemoteScript,
    Transport,
    in_time,
)

Settings = dict[str, list[str]]
"""The values of each SSH setting, by its name in lower case."""
_NEEDED_BY_SSH = ("HOME", "PATH", "SSH_AUTH_SOCK")
_NAMING_THE_CLUSTER = ("HOME", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "LSF_ENVDIR")


class Local(Transport):
    def __init__(self) -> None:
        self._first: Environment = {}

    async def spawn(self) -> Pipe:
        return await self.spawn_with(copy_environment())

    async def spawn_with(self, environment: Environment) -> Pipe:
        # Any shell may serve a poll, so all of them must see the same cluster and job folders.
        self._first = self._first or environment
        env = {k: v for k, v in environment.items() if k not in _NAMING_THE_CLUSTER}
        env |= {k: self._first[k] for k in _NAMING_THE_CLUSTER if k in self._first}
        pipe = await _run(BASH, env)
        pipe.inherited = environment
        return pipe

    async def attach(self, script: str, console: Console) -> int:
        if console.size:
            return await console.run([*BASH[:-1], "-c", script])
        # Through a pipe of ours, since srun would run on after its reader has gone, as `head` does.
        remote = RemoteScript(script)
        return await _attach(shlex.split(remote.command), None, remote, console)


class SystemSsh(Transport):
    """With `strict`, an unknown host key is refused whatever the SSH config says."""

    def __init__(
        self, location: Location, config: str | None, *, is_named: bool, strict: bool = False
    ) -> None:
        self._is_named = is_named
        self.command = [
            *("ssh", *(("-F", os.path.expanduser(config)) if config else ())),
            *("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30"),
            *("-o", "ServerAliveInterval=15", "-o", "RemoteCommand=none"),
            *(("-o", "StrictHostKeyChecking=yes", "-a", "-x") if strict else ()),
        ]
        self._login = [
            *(("-l", location.user) if location.user else ()),
            *(("-p", str(location.port)) if location.port else ()),
            *("--", location.host),
        ]

    async def spawn(self) -> Pipe:
        return await _run(*await self._running(shlex.join(BASH)))

    async def attach(self, script: str, console: Console) -> int:
        remote, terminal = RemoteScript(script), ["-tt", "-o", "LogLevel=QUIET"]
        command, env = await self._running(remote.command, *(terminal if console.size else ()))
        return await _attach(command, env, remote, console)

    async def _running(self, remote: str, *more: str) -> tuple[list[str], dict[str, str]]:
        """The arguments and the environment with which ssh runs a remote command."""
        flags, sent = await self._limits()
        # No flag turns SendEnv off, so ssh does not get those variables.
        env = {
            name: value
            for name, value in os.environ.items()
            if name in _NEEDED_BY_SSH or not any(fnmatchcase(name, pattern) for pattern in sent)
        }
        flags += ["-o", "ClearAllForwardings=yes", "-e", "none", *more]
        return [*self.command, *flags, *self._login, remote], env

    async def settings(self) -> Settings:
        """What `spawn` would log in with, from the user's config and the system's."""
        flags, withheld = await self._limits()
        settings = await self._resolve(*flags, *self._login)
        settings["sendenv"] = [name for name in settings.get("sendenv", []) if name not in withheld]
        return settings

    async def _limits(self) -> tuple[list[str], list[str]]:
        """Flags that withhold what the config hands to any host, and the variables it sends."""
        if self._is_named:
            return [], []
        general = await self._resolve("-o", "CanonicalizeHostname=no", ANY_HOST)
        flags = ["-a", "-x"]
        if general.get("gssapidelegatecredentials") == ["yes"]:
            flags.append("-k")
        if "setenv" in general:
            flags += ["-o", "SetEnv=ASYNCJOBX_SSH=1"]  # only the first SetEnv counts
        return flags, general.get("sendenv", [])

    async def _resolve(self, *arguments: str) -> Settings:
        # It has a time limit, because `Match exec` runs the user's commands.
        async with await _run([*self.command, "-G", *arguments]) as ssh:
            text = await in_time(_read_all(ssh))
            if await ssh.process.wait():
                said = await ssh.complaint()
                raise BackendRefusedError(f"cannot use the SSH config: {said}")
        settings: Settings = {}
        for line in os.fsdecode(text).splitlines():
            key, _, value = line.partition(" ")
            settings.setdefault(key, []).append(value)
        return settings


async def _attach(
    command: Sequence[str], env: Mapping[str, str] | None, script: RemoteScript, console: Console
) -> int:
    process = await anyio.open_process(command, env=env, stdin=console.stdin, stderr=console.stderr)
    try:
        assert process.stdout
        await script.copy_stdout(process.stdout, console)
        return await process.wait()
    finally:
        if console.size and process.returncode is None:  # so that it can restore the terminal
            with contextlib.suppress(ProcessLookupError), anyio.move_on_after(2, shield=True):
                process.terminate()
                await process.wait()
        await kill(process)


async def _read_all(program: _Program) -> bytes:
    return b"".join([data async for data in program.stdout])


async def kill(process: Process) -> None:
    # `process.kill` would reap a process that has just ended, and asyncio would log a warning.
    with contextlib.suppress(ProcessLookupError):
        if process.returncode is None:
            os.kill(process.pid, signal.SIGKILL)
    with anyio.CancelScope(shield=True):
        await process.aclose()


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
            said = await self.complaint()
            raise BackendUnavailableError(f"{self._name} ended: {said}".rstrip(": ")) from None

    async def complaint(self) -> str:
        await asyncio.wait([self._draining], timeout=1)  # a ControlMaster may keep stderr open
        return " ".join(self._errors.decode(errors="replace").split())

    def is_open(self) -> bool:
        return self.process.returncode is None

    async def aclose(self) -> None:
        self._draining.cancel()
        # This kills the shell alone. A request that is under way is a subshell, and finishes.
        await kill(self.process)

    async def _drain_errors(self) -> None:
        assert self.process.stderr
        async for data in self.process.stderr:
            self._errors = (self._errors + data)[-2000:]
