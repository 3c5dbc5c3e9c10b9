"""HTTP to the dashboard. It raises only asyncjobx's errors, never aiohttp's."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import IO, TYPE_CHECKING, Any

from asyncjobx import BackendRefusedError, BackendUnavailableError, UnknownAppError
from asyncjobx.plugins import SharedConnection, http_error, http_errors, http_session
from asyncjobx_ray import endpoint, replies
from asyncjobx_ray.options import RayOptions

if TYPE_CHECKING:
    import aiohttp

_READ_TIMEOUT = 120  # seconds; a driver's log has a heartbeat that comes more often
_EVENTS = 10_000  # two for each job


class Client:
    def __init__(self, location: str, options: RayOptions) -> None:
        self._location = location
        self._options = options
        self._session = SharedConnection(self._connect)
        self._credentials: dict[str, str] | None = None
        self._is_configured = False
        self._calls = asyncio.Semaphore(16)
        self.url = ""
        """Known after the first call."""

    async def call(self, method: str, path: str, **arguments: Any) -> bytes | None:
        """The reply's body, or None for a job or package that Ray does not have."""
        async with self._calls:
            return await self._read(method, path, **arguments)

    async def call_on_run(
        self, method: str, app_id: str, uid: str | None, path: str = ""
    ) -> bytes | None:
        """Like `call`, for a path below a job's. None also if another run has the id.

        Ray takes no preconditions, so the run is checked right before the call, with no queueing.
        """
        async with self._calls:
            job = replies.read_job(await self._read("GET", f"/api/jobs/{app_id}"), app_id, uid)
            return await self._read(method, f"/api/jobs/{app_id}{path}") if job else None

    async def job(self, app_id: str, uid: str | None = None) -> replies.Job | None:
        """With a `uid`, only the job of that run."""
        return replies.read_job(await self.call("GET", f"/api/jobs/{app_id}"), app_id, uid)

    async def hold_package(self, name: str) -> bool:
        """Returns whether Ray has the package. Either way, it gets a reference for ten minutes."""
        return await self.call("GET", f"/api/packages/gcs/{name}") is not None

    async def ensure_package(self, name: str, pack: Callable[[], IO[bytes]]) -> str:
        """Upload what `pack` returns, unless Ray has the package. Returns its URI."""
        # Ray drops a package when its last reference ends, so one without any would stay for ever.
        if not await self.hold_package(name):
            with await asyncio.to_thread(pack) as content:
                await self.call("PUT", f"/api/packages/gcs/{name}", data=content)
        return f"gcs://{name}"

    async def jobs(self) -> dict[str, replies.Job]:
        return await asyncio.to_thread(
            replies.read_jobs, await self.call("GET", "/api/jobs/") or b""
        )

    async def released_ids(self) -> dict[str, bool]:
        """For the ids in the head's latest job events: whether Ray's monitor of each has ended."""
        head = {"filter_keys": "is_head_node", "filter_predicates": "=", "filter_values": "true"}
        node = replies.read_live_node(await self.call("GET", "/api/v0/nodes", params=head) or b"")
        # The State API's own list of events is seconds late, and cuts off the newest.
        query = {"node_id": node, "filename": "events/event_JOBS.log", "lines": _EVENTS}
        events = await self.call("GET", "/api/v0/logs/file", params=query)
        return await asyncio.to_thread(replies.read_releases, events or b"")

    async def log(self, app_id: str) -> AsyncGenerator[bytes, None]:
        """The JSON that holds the job's whole log, in pieces."""
        async with self._request("GET", f"/api/jobs/{app_id}/logs") as response:
            if response is None:
                raise UnknownAppError(app_id)
            while data := await response.content.read(64 * 1024):
                yield data

    async def tail(self, app_id: str) -> AsyncGenerator[str, None]:
        """The job's log from its beginning, as it grows."""
        session = await self._session.get()
        url = f"{self.url}/api/jobs/{app_id}/logs/tail"
        with http_errors(f"Ray at {self.url}"):
            async with session.ws_connect(url, headers=await self._headers()) as socket:
                while isinstance(text := (await socket.receive(_READ_TIMEOUT)).data, str):
                    yield text

    async def close(self) -> None:
        if session := await self._session.release():
            await session.close()

    async def _read(self, method: str, path: str, **arguments: Any) -> bytes | None:
        async with self._request(method, path, **arguments) as response:
            return await response.read() if response else None

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, **arguments: Any
    ) -> AsyncIterator[aiohttp.ClientResponse | None]:
        session, headers = await self._session.get(), await self._headers()
        with http_errors(f"Ray at {self.url}"):
            async with session.request(
                method, self.url + path, headers=headers, **arguments
            ) as response:
                if response.status == 200:
                    yield response
                    return
                text = (await response.read()).decode(errors="replace")
                if response.status != 404 or "does not exist" not in text:
                    raise self._error(response, text, headers)
                yield None

    def _error(
        self, response: aiohttp.ClientResponse, text: str, sent: dict[str, str]
    ) -> Exception:
        status = response.status
        if status in (401, 403):
            self._credentials = None  # read them again, as the user may fix them meanwhile
            if not self._is_configured:
                advice = endpoint.how_to_configure(self._location, self.url)
                return BackendRefusedError(
                    f"Ray at {self.url} needs a token, which is sent only to an address that your "
                    f"configuration names. If you trust it, {advice}"
                )
            has_token = "authorization" in map(str.lower, sent)
            problem = "does not accept the token" if has_token else "needs a token"
            return BackendRefusedError(
                f"Ray at {self.url} {problem}: set the option `token`, $RAY_AUTH_TOKEN or "
                "$RAY_AUTH_TOKEN_PATH, or for a gateway $RAY_JOB_HEADERS"
            )
        if status == 413 or "HTTPRequestEntityTooLarge" in text:
            return BackendRefusedError(
                f"the upload is too large for Ray at {self.url}; leave data out of the workspace "
                "with an ignore file"
            )
        message = f"Ray at {self.url} answered {status}: {replies.error_cause(text)}"
        if status == 404:  # it comes from a proxy, and says nothing about the job
            return BackendUnavailableError(message)
        if status >= 500 and "status code 400" in text:  # the head passes on its agent's refusal
            return BackendRefusedError(message)
        return http_error(message, status, response.headers)

    async def _headers(self) -> dict[str, str]:
        if self._credentials is None:
            self._credentials = await asyncio.to_thread(self._find_credentials)
        return self._credentials

    def _find_credentials(self) -> dict[str, str]:
        self._is_configured = endpoint.is_configured(self._location, self._options)
        return endpoint.find_headers(self._options) if self._is_configured else {}

    async def _connect(self) -> aiohttp.ClientSession:
        self.url = await endpoint.base_url(self._location, self._options)
        return await http_session(self.url, read_timeout=_READ_TIMEOUT)
