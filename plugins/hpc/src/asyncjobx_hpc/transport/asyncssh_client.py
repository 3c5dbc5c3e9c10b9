"""The transport over asyncssh: one connection, opened again when it is lost.

The system's `ssh`, if there is one, resolves the config, and makes the logins that asyncssh cannot.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import shutil
import socket
import subprocess
from collections.abc import AsyncIterator, Iterator
from typing import Any

import anyio
import asyncssh
from anyio.abc import Process

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import Console, SharedConnection
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.processes import SystemSsh, kill
from asyncjobx_hpc.transport.shells import BASH, CHUNK, Pipe, RemoteScript, Transport, terminal_type
from asyncjobx_hpc.transport.ssh_config import NeedsOpenSshError, login_arguments, proxy_command

_Process = asyncssh.SSHClientProcess[bytes]
_ALWAYS: dict[str, Any] = {
    "connect_timeout": 30,
    "keepalive_interval": 15,
    "agent_forwarding": False,
    "x11_forwarding": False,
}
_NO_CREDENTIALS: dict[str, Any] = {"gss_delegate_creds": False, "env": {}, "send_env": []}
_LASTING_FAULTS = (
    *(asyncssh.KeyExchangeFailed, asyncssh.ProtocolError, asyncssh.ProtocolNotSupported),
    *(ValueError, FileNotFoundError, IsADirectoryError),  # bad configs and keys
)


class AsyncSsh(Transport):
    def __init__(self, location: Location, config: str | None, *, is_named: bool) -> None:
        self._host = location.host
        self._system = None
        if shutil.which("ssh"):
            self._system = SystemSsh(location, config, is_named=is_named, strict=True)
        self._was_refused = False
        self._proxy: Process | None = None
        self._own_arguments: dict[str, Any] = {
            "port": location.port or (),
            "username": location.user or (),
            "config": [os.path.expanduser(config)] if config else (),
            **({} if is_named else _NO_CREDENTIALS),
        }
        self._connection = SharedConnection(self._connect, lambda ssh: not ssh.is_closed())

    async def spawn(self) -> Pipe:
        command = shlex.join(BASH)
        opened = await self._open(command, stderr=asyncssh.STDOUT, request_pty=False)
        if isinstance(opened, SystemSsh):
            return await opened.spawn()
        return _Channel(self._host, opened)

    async def attach(self, script: str, console: Console) -> int:
        remote, term = RemoteScript(script), terminal_type(console)
        terminal = {"term_type": term, "term_size": tuple(console.size or ())} if term else {}
        opened = await self._open(remote.command, request_pty=term and "force", **terminal)
        if isinstance(opened, SystemSsh):
            return await opened.attach(script, console)
        with contextlib.closing(opened):
            return await _relay(self._host, opened, remote, console)

    async def _open(self, command: str, **options: Any) -> _Process | SystemSsh:
        """A channel that runs the command, or else the system's client, which may get one."""
        if self._system is None:
            return await self._open_channel(command, options)
        if not self._was_refused:
            try:
                return await self._open_channel(command, options)
            except BackendRefusedError:
                self._was_refused = True  # Sites lock an account after a few failed logins.
            except NeedsOpenSshError:
                pass
        return self._system

    async def close(self) -> None:
        if connection := await self._connection.release():
            connection.abort()
            await connection.wait_closed()
        await self._stop_proxy()

    async def _open_channel(self, command: str, options: dict[str, Any]) -> _Process:
        connection = await self._connection.get()
        with _translating(self._host):
            try:
                return await connection.create_process(command, encoding=None, **options)
            except asyncssh.ChannelOpenError as error:
                if self._system:  # A low MaxSessions needs more connections.
                    raise NeedsOpenSshError from error
                connection.abort()  # the server may be holding channels whose commands hang
                raise

    async def _connect(self) -> asyncssh.SSHClientConnection:
        if self._system is None:
            with _translating(self._host):
                await anyio.to_thread.run_sync(self._check_config)
                return await asyncssh.connect(self._host, **self._own_arguments, **_ALWAYS)
        settings = await self._system.settings()
        proxy = proxy_command(settings, self._system.command)
        await self._stop_proxy()
        with _translating(self._host):
            async with login_arguments(settings) as arguments:
                if proxy is None:
                    return await asyncssh.connect(**arguments, **_ALWAYS)
                try:
                    link = await self._start_proxy(proxy)
                    return await asyncssh.connect(sock=link, **arguments, **_ALWAYS)
                except (asyncssh.ConnectionLost, ConnectionError) as error:
                    raise NeedsOpenSshError from error  # ssh tells why the proxy ended

    async def _start_proxy(self, command: list[str]) -> socket.socket:
        """asyncssh's own way would take what the proxy writes to stderr for the server's words."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            end, quiet = theirs.fileno(), subprocess.DEVNULL
            self._proxy = await anyio.open_process(
                command, stdin=end, stdout=end, stderr=quiet, start_new_session=True
            )
            on_failure.pop_all()
        return ours

    async def _stop_proxy(self) -> None:
        proxy, self._proxy = self._proxy, None
        if proxy:
            await kill(proxy)

    def _check_config(self) -> None:
        try:
            options = asyncssh.SSHClientConnectionOptions(host=self._host, **self._own_arguments)
        except OSError as error:
            raise BackendRefusedError(
                f"cannot use the SSH config of {self._host}: {error}"
            ) from None
        if options.known_hosts is None:
            raise BackendRefusedError(
                f"the SSH config has `UserKnownHostsFile none` for {self._host}, with which "
                "asyncssh would accept any host key; name a file, or install ssh"
            )


class _Channel(Pipe):
    def __init__(self, host: str, process: _Process) -> None:
        self._host = host
        self._process = process

    async def write(self, data: bytes) -> None:
        with _translating(self._host):
            self._process.stdin.write(data)
            await self._process.stdin.drain()

    async def read(self) -> bytes:
        with _translating(self._host):
            data = await self._process.stdout.read(CHUNK)
        if not data:
            raise BackendUnavailableError(f"the shell on {self._host} ended")
        return data

    def is_open(self) -> bool:
        return not self._process.is_closing()

    async def aclose(self) -> None:
        self._process.close()


async def _relay(host: str, process: _Process, remote: RemoteScript, console: Console) -> int:
    async def send(data: bytes) -> None:
        if data:
            process.stdin.write(data)
            await process.stdin.drain()
        else:
            process.stdin.write_eof()

    async def resize(size: os.terminal_size) -> None:
        process.change_terminal_size(*size)

    async def chunks(stream: asyncssh.SSHReader[bytes]) -> AsyncIterator[bytes]:
        with _translating(host):
            while data := await stream.read(CHUNK):
                yield data

    async def copy_stderr() -> None:
        async for data in chunks(process.stderr):
            await console.write(data, stderr=True)

    async with console.relaying(send, resize):
        await asyncio.gather(remote.copy_stdout(chunks(process.stdout), console), copy_stderr())
        await process.wait_closed()
    return process.exit_status if process.exit_status not in (None, -1) else 255  # as ssh does


@contextlib.contextmanager
def _translating(host: str) -> Iterator[None]:
    try:
        yield
    except asyncssh.HostKeyNotVerifiable as error:
        hint = f"check it and add it to known_hosts, as by running `ssh {host}` once"
        raise BackendRefusedError(f"the host key of {host} is not trusted: {hint}") from error
    except asyncssh.PermissionDenied as error:
        hint = "load a key into ssh-agent, or install ssh to reuse a ControlMaster login"
        raise BackendRefusedError(f"{host}: {error.reason}; {hint}") from error
    except _LASTING_FAULTS as error:
        raise BackendRefusedError(f"cannot connect to {host}: {error}") from error
    except (asyncssh.Error, OSError) as error:
        cause = str(error) or type(error).__name__
        raise BackendUnavailableError(f"cannot reach {host} over SSH: {cause}") from error
