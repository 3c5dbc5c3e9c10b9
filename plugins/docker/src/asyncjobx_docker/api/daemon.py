"""The connection to one daemon. Only our own errors come out of it.

aiodocker carries the requests. Its higher calls are passed over, as they turn a broken stream
into a normal end, drop a log's stream markers and read build contexts on the event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx_docker.api.endpoint import tls_context
from asyncjobx_docker.api.formats import JsonLines, reading

if TYPE_CHECKING:
    import aiodocker
    import aiohttp

_CALLS_AT_ONCE = 16
_CALL_TIMEOUT = 90
_CONNECT_TIMEOUT = 20
_TRY_AGAIN = (408, 429, 502, 503, 504, 900)  # 900 is aiodocker's "cannot connect"
_REDIRECTS = (301, 302, 303, 307, 308)
_CLOCK_TOLERANCE = 5  # seconds: the Date header is rounded, and takes time to arrive


class NotFoundError(BackendRefusedError):
    """The daemon has no such container, image, volume or network."""


class Daemon:
    """Calls share a small pool; each stream has its own connection, and so never delays one.

    `trusted` is false for a daemon that only a handle names; see `tls_context`.
    """

    def __init__(self, host: str, *, trusted: bool = True) -> None:
        self.host = host
        self.trusted = trusted
        self._clients: dict[bool, aiodocker.Docker] = {}
        self._connecting = asyncio.Lock()
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._clock_offset = 0.0

    def now(self) -> float:
        """The time on the daemon's machine, which all its clients can agree on."""
        return time.time() + self._clock_offset

    async def call(self, method: str, path: str, body: object = None, **params: Any) -> Any:
        """The JSON reply, or None if it is empty."""
        data = None if body is None else json.dumps(body).encode()
        async with self._calls:
            try:
                async with asyncio.timeout(_CALL_TIMEOUT):
                    async with self._request(False, method, path, params, data, {}) as response:
                        self._set_clock(response.headers.get("Date"))
                        content = await response.read()
            except TimeoutError:
                raise BackendUnavailableError(f"{self.host} did not answer in time") from None
        with reading(path):
            return json.loads(content.decode(errors="replace")) if content.strip() else None

    async def find(self, path: str) -> Any:
        """What `path` names, or None."""
        with contextlib.suppress(NotFoundError):
            return await self.call("GET", path)
        return None

    async def remove(self, path: str, **params: Any) -> None:
        try:
            await self.call("DELETE", path, **params)
        except NotFoundError:
            pass
        except BackendRefusedError:
            # Losing a race with another remover is told in many ways.
            if await self.find(f"{path}/json" if path.startswith("containers/") else path):
                raise

    async def stream(
        self,
        method: str,
        path: str,
        /,
        *,
        data: AsyncIterator[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        **params: Any,
    ) -> AsyncGenerator[bytes, None]:
        """The reply as it arrives. One that is cut short raises `BackendUnavailableError`."""
        async with self._request(True, method, path, params, data, headers or {}) as response:
            while chunk := await response.content.read(1 << 16):
                yield chunk

    def response(
        self, method: str, path: str, /, **params: Any
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """A stream, for a reader that needs its headers too."""
        return self._request(True, method, path, params, None, {})

    async def objects(
        self, method: str, path: str, **more: Any
    ) -> AsyncGenerator[list[dict[str, Any]], None]:
        """A stream of JSON objects, in batches."""
        lines = JsonLines()
        async with contextlib.aclosing(self.stream(method, path, **more)) as chunks:
            async for chunk in chunks:
                yield lines.feed(chunk)
        yield lines.feed(b"\n")

    async def close(self) -> None:
        while self._clients:
            _, client = self._clients.popitem()
            await client.close()
            await client.session.close()

    @contextlib.asynccontextmanager
    async def _request(
        self,
        streaming: bool,
        method: str,
        path: str,
        params: dict[str, Any],
        data: object,
        headers: Mapping[str, str],
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        client = self._clients.get(streaming) or await self._connect(streaming)
        params = {key: value for key, value in params.items() if value is not None}
        with self._translated(method):
            query = client._query(path, method, params=params, data=data, headers=headers)
            async with query as response:
                try:
                    yield response
                finally:
                    response.release()

    async def _connect(self, streaming: bool) -> aiodocker.Docker:
        async with self._connecting:
            if streaming in self._clients:
                return self._clients[streaming]
            await asyncio.to_thread(importlib.import_module, "aiodocker")
            import aiodocker
            import aiohttp

            scheme, _, address = self.host.partition("://")
            connector: aiohttp.BaseConnector
            if scheme == "unix":
                url = "http://docker"
                connector = aiohttp.UnixConnector(address, limit=0, force_close=streaming)
            else:
                tls = await asyncio.to_thread(tls_context, self.host, self.trusted)
                url = f"{'https' if tls else 'http'}://{address}"
                connector = aiohttp.TCPConnector(ssl=tls or True, limit=0, force_close=streaming)
            timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT)
            session = aiohttp.ClientSession(connector=connector, middlewares=[self._no_redirect])
            self._clients[streaming] = aiodocker.Docker(url, connector, session, timeout)
            return self._clients[streaming]

    async def _no_redirect(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """A redirect would take the certificate, logins and secrets to another address."""
        response = await send(request)
        if response.status in _REDIRECTS:
            response.close()
            raise BackendRefusedError(
                f"{self.host} answered with a redirect, which is not followed"
            )
        return response

    @contextlib.contextmanager
    def _translated(self, method: str) -> Iterator[None]:
        import aiodocker
        import aiohttp

        try:
            with reading("a reply"):
                yield
        except aiodocker.DockerError as error:
            message = str(error.message).strip()
            if error.status == 900:
                raise self._unreachable(error.__context__ or error) from error
            if error.status == 404:
                raise NotFoundError(message) from error
            # The daemon answers 500 to much that it will never accept, but a read may work later.
            if error.status in _TRY_AGAIN or (error.status == 500 and method == "GET"):
                raise BackendUnavailableError(f"Docker failed: {message}") from error
            raise BackendRefusedError(message) from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: BaseException) -> Exception:
        cause = getattr(error, "os_error", error)
        if isinstance(cause, PermissionError):
            return BackendRefusedError(f"this user may not use the Docker daemon at {self.host}")
        text = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
        if not self.trusted and not self.host.startswith("unix:"):
            text += "; if it wants your client certificate, name it in $DOCKER_HOST or docker_host"
        return BackendUnavailableError(f"cannot reach the Docker daemon at {self.host}: {text}")

    def _set_clock(self, date: str | None) -> None:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            offset = parsedate_to_datetime(date or "").timestamp() + 0.5 - time.time()
            # A reply that was slow to be read looks like a clock that is behind.
            if abs(offset - self._clock_offset) > _CLOCK_TOLERANCE:
                self._clock_offset = offset if abs(offset) > _CLOCK_TOLERANCE else 0.0
