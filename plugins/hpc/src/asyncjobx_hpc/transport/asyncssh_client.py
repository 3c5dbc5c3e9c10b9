"""The transport over asyncssh: one connection, opened again when it is lost."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Iterator
from typing import Any

import anyio
import asyncssh

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import SharedConnection
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.shells import ANY_HOST, BASH, CHUNK, Pipe, Transport


class AsyncSsh(Transport):
    def __init__(self, location: Location, config: str | None, *, is_named: bool) -> None:
        self._host = location.host
        self._is_named = is_named
        self._arguments: dict[str, Any] = {
            "port": location.port or (),
            "username": location.user or (),
            "config": [os.path.expanduser(config)] if config else (),
            "connect_timeout": 30,
            "keepalive_interval": 15,
            "agent_forwarding": False,
            "x11_forwarding": False,
        }
        self._connection = SharedConnection(self._connect, lambda ssh: not ssh.is_closed())

    async def spawn(self) -> Pipe:
        connection = await self._connection.get()
        with _translating(self._host):
            try:
                process = await connection.create_process(
                    shlex.join(BASH), encoding=None, stderr=asyncssh.STDOUT, request_pty=False
                )
            except asyncssh.ChannelOpenError:
                connection.abort()  # the server may be holding channels whose commands hang
                raise
        return _Channel(self._host, process)

    async def close(self) -> None:
        if connection := await self._connection.release():
            connection.abort()
            await connection.wait_closed()

    async def _connect(self) -> asyncssh.SSHClientConnection:
        with _translating(self._host):
            await anyio.to_thread.run_sync(self._check_config)
            return await asyncssh.connect(self._host, **self._arguments)

    def _check_config(self) -> None:
        try:
            if not self._is_named:
                self._withhold_what_any_host_gets()
            options = asyncssh.SSHClientConnectionOptions(host=self._host, **self._arguments)
        except OSError as error:
            raise BackendRefusedError(
                f"cannot use the SSH config of {self._host}: {error}"
            ) from None
        if options.known_hosts is None:
            raise BackendRefusedError(
                f"the SSH config has `UserKnownHostsFile none` for {self._host}, with which "
                "asyncssh would accept any host key; name a file, or set transport=ssh"
            )

    def _withhold_what_any_host_gets(self) -> None:
        config = self._arguments["config"]
        general = asyncssh.SSHClientConnectionOptions(
            host=ANY_HOST, config=config, client_keys=None
        )
        if general.gss_delegate_creds:
            self._arguments["gss_delegate_creds"] = False
        if general.env:
            self._arguments["env"] = {}
        if general.send_env:
            self._arguments["send_env"] = []


class _Channel(Pipe):
    def __init__(self, host: str, process: asyncssh.SSHClientProcess[bytes]) -> None:
        self._host = host
        self._process = process
        self._last = b""

    async def write(self, data: bytes) -> None:
        with _translating(self._host):
            self._process.stdin.write(data)
            await self._process.stdin.drain()

    async def read(self) -> bytes:
        with _translating(self._host):
            data = await self._process.stdout.read(CHUNK)
        if data:
            self._last = data[-200:]
            return data
        said = self._last.decode(errors="replace").strip() if self._process.exit_status else ""
        raise BackendUnavailableError(f"the shell on {self._host} ended {said}".strip())

    def is_open(self) -> bool:
        return not self._process.is_closing()

    async def aclose(self) -> None:
        self._process.close()


@contextlib.contextmanager
def _translating(host: str) -> Iterator[None]:
    try:
        yield
    except asyncssh.HostKeyNotVerifiable as error:
        hint = f"check it and add it to known_hosts, as by running `ssh {host}` once"
        raise BackendRefusedError(f"the host key of {host} is not trusted: {hint}") from error
    except asyncssh.PermissionDenied as error:
        hint = "load a key into ssh-agent, or set transport=ssh to reuse a ControlMaster login"
        raise BackendRefusedError(f"{host}: {error.reason}; {hint}") from error
    except (asyncssh.KeyExchangeFailed, ValueError) as error:  # bad configs and keys, too
        raise BackendRefusedError(f"cannot connect to {host}: {error}") from error
    except (asyncssh.Error, OSError) as error:
        cause = str(error) or type(error).__name__
        raise BackendUnavailableError(f"cannot reach {host} over SSH: {cause}") from error
