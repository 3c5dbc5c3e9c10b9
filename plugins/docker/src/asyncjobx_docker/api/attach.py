"""The connection to a command's streams. The daemon turns a request into it.

The end of stdin is told by closing half of the socket. Neither aiodocker nor aiohttp can do that
beneath TLS, so this connection is our own.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.tls import TLSStream

from asyncjobx import BackendRefusedError, BackendUnavailableError, UnsupportedError
from asyncjobx.plugins import proxy_for
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.api.endpoint import tls_context

_STDERR = 2
_LONGEST_HEAD = 1 << 16
_START_TIMEOUT = 90
_CLOSED = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError)


class Attachment:
    def __init__(self, socket: ByteStream, stream: ByteStream, *, has_terminal: bool) -> None:
        self._socket = socket
        self._stream = stream
        self._received = BufferedByteReceiveStream(stream)
        self._has_terminal = has_terminal

    async def upgrade(self, path: str, body: dict[str, Any]) -> None:
        content = json.dumps(body)
        head = [f"POST {path} HTTP/1.1", "Host: docker", "Connection: Upgrade", "Upgrade: tcp"]
        head += ["Content-Type: application/json", f"Content-Length: {len(content)}"]
        await self._stream.send("\r\n".join([*head, "", content]).encode())
        reply = await self._received.receive_until(b"\r\n\r\n", _LONGEST_HEAD)
        status = reply.decode(errors="replace").partition("\r")[0].partition(" ")[2]
        if not status.startswith(("101", "200")):
            detail = self._received.buffer.decode(errors="replace").strip()
            raise BackendRefusedError(f"Docker did not start the command: {status} {detail:.500}")

    async def send(self, data: bytes) -> None:
        """`b""` ends the input."""
        await (self._stream.send(data) if data else self.end_input())

    async def end_input(self) -> None:
        with contextlib.suppress(OSError, *_CLOSED):  # the command may be gone
            await self._socket.send_eof()

    async def receive(self) -> tuple[bytes, bool] | None:
        """The next piece of output and whether it is of stderr, or None at the end."""
        try:
            if self._has_terminal:
                return await self._received.receive(), False
            head = await self._received.receive_exactly(8)  # stream, three zeros, size
        except _CLOSED:
            return None
        try:
            data = await self._received.receive_exactly(int.from_bytes(head[4:]))
        except _CLOSED as error:
            raise BackendUnavailableError("the command's output was cut short") from error
        return data, head[0] == _STDERR


@contextlib.asynccontextmanager
async def start_attached(
    daemon: Daemon, exec_id: str, size: os.terminal_size | None
) -> AsyncIterator[Attachment]:
    body: dict[str, Any] = {"Detach": False, "Tty": bool(size)}
    if size:  # a resize would come too late for a quick command; `h` and `w` are for Podman
        body |= {"ConsoleSize": [size.lines, size.columns], "h": size.lines, "w": size.columns}
    async with daemon.client() as api:
        path, url = f"/{api.api_version}/exec/{exec_id}/start", api.docker_host
    async with contextlib.AsyncExitStack() as stack:
        try:
            with anyio.fail_after(_START_TIMEOUT):
                socket, stream = await _connect(daemon, url, stack)
                attachment = Attachment(socket, stream, has_terminal=bool(size))
                await attachment.upgrade(path, body)
        except (OSError, anyio.DelimiterNotFound, *_CLOSED) as error:
            message = f"cannot attach to the command at {daemon.host}: {error!r}"
            raise BackendUnavailableError(message) from error
        yield attachment


async def _connect(
    daemon: Daemon, url: str, stack: contextlib.AsyncExitStack
) -> tuple[ByteStream, ByteStream]:
    """The socket, and the stream on top of it."""
    socket: ByteStream
    if daemon.host.startswith("unix://"):
        socket = await anyio.connect_unix(daemon.host.removeprefix("unix://"))
        return await stack.enter_async_context(socket), socket
    address = urlsplit(url)
    host = address.hostname or ""
    if proxy_for(url):
        raise UnsupportedError(f"exec cannot go through a proxy: name {host} in $NO_PROXY")
    tls = await anyio.to_thread.run_sync(tls_context, daemon.host, daemon.trusted)
    socket = await anyio.connect_tcp(host, address.port or (443 if tls else 80))
    await stack.enter_async_context(socket)
    if not tls:
        return socket, socket
    options: dict[str, Any] = {"hostname": host, "ssl_context": tls, "standard_compatible": False}
    return socket, await TLSStream.wrap(socket, **options)
