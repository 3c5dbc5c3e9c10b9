"""The connection to one daemon. It raises only our own errors.

Containers, volumes, networks and images go through aiodocker's public API. The rest uses `request`,
on the aiohttp session that we hand to aiodocker, since aiodocker has no call that can do it:

- Logs: it decodes them to text, and drops the daemon's error frames.
- Archives: it reads a download into memory whole, and has no HEAD, export, changes or import.
- Events: it hides a subscription's errors in a task of its own.
- A command's streams: it cannot end their input. `attach` has a connection of its own.
- A new container: it drops the reply's warnings.
- Builds, pulls and pushes: it reads a build's files on the event loop and sends it no logins, and
  takes the first part of a name such as `team/image` for the registry of a login.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import (
    HttpUnavailableError,
    SharedConnection,
    http_error,
    http_errors,
    http_session,
    parse_json,
    text_at,
)
from asyncjobx_docker.api.endpoint import tls_context
from asyncjobx_docker.api.formats import reading

if TYPE_CHECKING:
    import aiohttp
    from aiodocker import Docker

T = TypeVar("T")

_CALLS_AT_ONCE = 16
_CALL_TIMEOUT = 90
_CLOCK_TOLERANCE = 5  # seconds: the Date header is rounded, and takes time to arrive
_JSON = {"Content-Type": "application/json"}
_LISTED_FIELDS = ("Id", "ImageID", "Labels", "State", "Status", "Ports")


class NotFoundError(BackendRefusedError):
    """The daemon has no such container, image, volume or network."""


class Daemon:
    """`trusted` is false for a daemon that only a handle names; see `tls_context`."""

    def __init__(self, host: str, *, trusted: bool = True) -> None:
        self.host = host
        self.trusted = trusted
        self.importing = anyio.Lock()
        self.is_podman = False
        self.major_version = 0
        """Both are known after the first call."""
        self._connection = SharedConnection(self._connect)
        self._calls = anyio.Semaphore(_CALLS_AT_ONCE)
        self._clock_offset = 0.0

    def now(self) -> float:
        """The time on the daemon's machine, which all its clients can agree on."""
        return time.time() + self._clock_offset

    async def containers(self, label: str) -> list[dict[str, Any]]:
        filters = json.dumps({"label": [label]})
        found = await self.call(lambda api: api.containers.list(all=True, filters=filters))
        return [{key: entry[key] for key in _LISTED_FIELDS if key in entry} for entry in found]

    async def inspect(self, container: str) -> Any:
        return await self.call(lambda api: api.containers.container(container).show())

    async def create_container(self, body: dict[str, Any], **params: str) -> tuple[str, list[str]]:
        """Its id, and the daemon's warnings, as of a limit that it cannot enforce."""

        async def create(_: Docker) -> tuple[str, list[str]]:
            sent = {"data": json.dumps(body).encode(), "headers": _JSON, **params}
            async with self.request("POST", "containers/create", **sent) as response:
                reply = json.loads(await response.read())
            return str(reply["Id"]), [str(text) for text in reply.get("Warnings") or ()]

        return await self.call(create)

    async def remove_container(self, container: str) -> None:
        await self.remove(lambda api: api.containers.container(container), force=True, v=True)

    async def volumes(self, wanted: str, by: str = "label") -> dict[str, dict[str, str]]:
        """Their labels, by name. Of several filters, Docker would match all and Podman any.

        `by` may also be "name", which takes a regular expression.
        """
        reply = await self.call(lambda api: api.volumes.list(filters={by: [wanted]}))
        with reading("the list of volumes"):
            return {volume["Name"]: volume["Labels"] or {} for volume in reply["Volumes"] or ()}

    async def volume(self, name: str) -> dict[str, str] | None:
        """Its labels, or None if it does not exist."""
        found = await self.find(lambda api: _volume(api, name).show())
        with reading(name):
            return None if found is None else found.get("Labels") or {}

    async def create_volume(self, name: str, labels: dict[str, str]) -> None:
        await self.call(lambda api: api.volumes.create({"Name": name, "Labels": labels}))

    async def remove_volume(self, name: str) -> None:
        await self.remove(lambda api: _volume(api, name))

    async def image(self, name: str) -> Any:
        return await self.find(lambda api: api.images.inspect(name))

    async def remove(self, select: Callable[[Docker], Any], **params: Any) -> None:
        try:
            await self.find(lambda api: select(api).delete(**params))
        except BackendRefusedError:
            # The loser of a race to remove it gets one of many errors.
            if await self.find(lambda api: select(api).show()):
                raise

    async def call(self, call: Callable[[Any], Awaitable[T]]) -> T:
        """A short call, given aiodocker's client. Only a few run at once, each with a timeout."""
        async with self._calls:
            with anyio.move_on_after(_CALL_TIMEOUT):
                async with self.client() as api:
                    return await call(api)
        raise BackendUnavailableError(f"{self.host} did not answer in time")

    async def find(self, call: Callable[[Any], Awaitable[T]]) -> T | None:
        with contextlib.suppress(NotFoundError):
            return await self.call(call)
        return None

    @contextlib.asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        """aiodocker's client, for a call that may take any time."""
        api = await self._connection.get()
        with self._errors():
            yield api

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, /, *, data: Any = None, headers: Any = None, **params: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A streamed reply. One that is cut short raises `BackendUnavailableError`."""
        query = {key: v if isinstance(v, str) else json.dumps(v) for key, v in params.items()}
        headers = {"Connection": "close", **(headers or {})}
        async with self.client() as api:
            url = f"{api.docker_host}/{api.api_version}/{path}"
            sent = api.session.request(method, url, params=query, data=data, headers=headers)
            async with sent as response:
                yield response

    async def objects(
        self, method: str, path: str, **more: Any
    ) -> AsyncGenerator[dict[str, Any], None]:
        """A stream of JSON objects, one a line."""
        async with self.request(method, path, **more) as response:
            async for line in response.content:
                if line.strip():
                    yield {**json.loads(line.decode(errors="replace"))}

    async def check_listening(self) -> None:
        """Raise if the daemon is shutting down. It then serves only the connections that it has."""
        await (await self._connect()).session.close()

    async def close(self) -> None:
        if api := await self._connection.release():
            await api.session.close()

    async def _connect(self) -> Docker:
        await anyio.to_thread.run_sync(importlib.import_module, "aiodocker")  # a slow import
        import aiodocker
        import aiohttp

        scheme, _, address = self.host.partition("://")
        connector: aiohttp.BaseConnector
        if scheme == "unix":
            url, connector = "http://docker", aiohttp.UnixConnector(address, limit=0)
        else:
            tls = await anyio.to_thread.run_sync(tls_context, self.host, self.trusted)
            url = f"{'https' if tls else 'http'}://{address}"
            connector = aiohttp.TCPConnector(ssl=tls or True, limit=0)
        session = await http_session(url, connector=connector, middlewares=[self._send])
        try:
            with self._errors():
                api = aiodocker.Docker(url, connector, session, timeout=session.timeout)
                version = await api.version()  # also sets `api_version`
                self.is_podman = "Podman" in str(version.get("Components"))
                major = text_at(version, "Version").partition(".")[0]
                self.major_version = int(major) if major.isdecimal() else 0
        except BaseException:
            await session.close()
            raise
        return api

    async def _send(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Raises every failure before aiodocker sees it, as its errors lose the headers."""
        with self._errors():
            response = await send(request)
        self._set_clock(response.headers.get("Date"))
        if (status := response.status) < 300 or status == 304:
            return response
        async with response:
            text = await response.text(errors="replace")
        message = (text_at(parse_json(text), "message") or text).strip()
        if status == 404:
            raise NotFoundError(message)
        # The daemon answers 500 to much that it will never accept, but a read may work later.
        if status == 501 or (status == 500 and request.method != "GET"):
            raise BackendRefusedError(message)
        raise http_error(message, status, response.headers)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with reading("a reply"), http_errors(f"the Docker daemon at {self.host}"):
                yield
        except HttpUnavailableError as error:
            if isinstance(getattr(error.__cause__, "os_error", None), PermissionError):
                message = f"this user may not use the Docker daemon at {self.host}"
                raise BackendRefusedError(message) from error
            if error.status or self.trusted or self.host.startswith("unix:"):
                raise
            hint = "if it wants your client certificate, name it in $DOCKER_HOST or docker_host"
            raise BackendUnavailableError(f"{error}; {hint}") from error

    def _set_clock(self, date: str | None) -> None:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            offset = parsedate_to_datetime(date or "").timestamp() + 0.5 - time.time()
            # A reply that was slow to be read looks like a clock that is behind.
            if abs(offset - self._clock_offset) > _CLOCK_TOLERANCE:
                self._clock_offset = offset if abs(offset) > _CLOCK_TOLERANCE else 0.0


def _volume(api: Any, name: str) -> Any:
    from aiodocker.volumes import DockerVolume

    return DockerVolume(api, name)  # type: ignore[no-untyped-call]
