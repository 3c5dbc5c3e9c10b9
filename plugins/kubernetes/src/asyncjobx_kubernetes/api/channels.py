"""A command in a container, over the API's websocket. Each message starts with its channel."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import HttpRefusedError, list_at, parse_json, text_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.api.client import Client
from asyncjobx_kubernetes.read.fields import annotated_number
from asyncjobx_kubernetes.read.records import Pod

if TYPE_CHECKING:
    import aiohttp

_STDIN, STDOUT, STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_V5, _V4 = "v5.channel.k8s.io", "v4.channel.k8s.io"  # only the first can close a channel
_PING_INTERVAL = 20  # seconds; load balancers drop a quiet connection
_CLOSE_TIMEOUT = 2  # seconds
CUT_SHORT = "the connection ended before the command's output did"


class CommandError(BackendRefusedError):
    """The runtime could not run the command, so it has no exit code."""


class Channels:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.unread: list[tuple[int, bytes]] = []
        """Output that was put back, for `receive` to give first."""
        self._socket = socket
        self._status = b""
        self._input_ended = False

    async def send(self, data: bytes) -> None:
        """Empty data ends the input. After that, it raises `BrokenPipeError`."""
        # asyncio drops unread replies if a write fails, so give the loop a whole turn to read them.
        for _ in range(2):
            await asyncio.sleep(0)
        if self._input_ended:
            raise BrokenPipeError
        self._input_ended = not data
        if data:
            await self._socket.send_bytes(bytes([_STDIN]) + data)
        elif self._socket.protocol == _V5:
            await self._socket.send_bytes(bytes([_CLOSE, _STDIN]))

    async def resize(self, size: os.terminal_size) -> None:
        message = json.dumps({"Width": size.columns, "Height": size.lines})
        await self._socket.send_bytes(bytes([_RESIZE]) + message.encode())

    async def receive(self) -> tuple[int, bytes] | None:
        """The next output and its channel, or None once the server has closed the connection."""
        if self.unread:
            return self.unread.pop(0)
        async for message in self._socket:
            if isinstance(message.data, bytes) and (data := message.data[1:]):
                if message.data[0] in (STDOUT, STDERR):
                    return message.data[0], data
                if message.data[0] == _STATUS:
                    self._status += data
        return None

    def exit_code(self) -> int:
        """Call it after the last output."""
        if not (status := parse_json(self._status)):
            raise BackendUnavailableError(CUT_SHORT)
        if text_at(status, "status") == "Success":
            return 0
        for cause in list_at(status, "details", "causes"):
            if text_at(cause, "reason") == "ExitCode" and (
                code := annotated_number(cause, "message")
            ):
                return code
        raise CommandError(text_at(status, "message"))


@contextlib.asynccontextmanager
async def open_channels(
    client: Client, pod: Pod, command: Sequence[str], *, terminal: bool = False
) -> AsyncGenerator[Channels, None]:
    streams = ("stdin", "stdout", "tty" if terminal else "stderr")
    query = [("container", pod.container), *((name, "true") for name in streams)]
    query += [("command", word) for word in command]
    path = client.path(schema.POD, f"{pod.name}/exec")
    try:
        # A terminal has Ctrl-D, while any other command would wait for ever for its input to end.
        socket = await client.connect(path, query, (_V5, _V4) if terminal else (_V5,))
    except HttpRefusedError as error:
        needs = "the verbs get and create on pods/exec, and without a terminal, Kubernetes 1.30"
        hint = f"; that takes {needs}" if error.status in (400, 403) else ""
        raise BackendRefusedError(f"cannot run a command in {pod.name}: {error}{hint}") from None
    pings = asyncio.create_task(_keep_alive(socket))
    try:
        yield Channels(socket)
    finally:
        pings.cancel()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(socket.close(), _CLOSE_TIMEOUT)


async def _keep_alive(socket: aiohttp.ClientWebSocketResponse) -> None:
    """aiohttp's heartbeat would hang up while a slow reader of the output keeps it from a pong."""
    with contextlib.suppress(OSError):
        while True:
            await asyncio.sleep(_PING_INTERVAL)
            await socket.ping()
