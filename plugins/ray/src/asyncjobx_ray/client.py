"""HTTP to the dashboard. aiohttp's exceptions end here."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import IO, TYPE_CHECKING, Any

from asyncjobx import BackendRefusedError, BackendUnavailableError, UnknownAppError
from asyncjobx_ray import endpoint, replies
from asyncjobx_ray.options import RayOptions

if TYPE_CHECKING:
    import aiohttp

_SILENCE = 120  # seconds after which a connection counts as dead; a driver's log beats more often
_EVENTS = 10_000  # two for each job


class NotSentError(BackendUnavailableError):
    """The request found no connection or was throttled, so it has had no effect."""


class Client:
    def __init__(self, location: str, options: RayOptions) -> None:
        self._location = location
        self._options = options
        self._opening = asyncio.Lock()
        self._session: aiohttp.ClientSession | None = None
        self._token: str | None = None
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

        Ray takes no preconditions, so the check shares the call's turn and comes right before it.
        """
        async with self._calls:
            job = replies.read_job(await self._read("GET", f"/api/jobs/{app_id}"), app_id, uid)
            return await self._read(method, f"/api/jobs/{app_id}{path}") if job else None

    async def job(self, app_id: str, uid: str | None = None) -> replies.Job | None:
        """With a `uid`, only the job of that run."""
        return replies.read_job(await self.call("GET", f"/api/jobs/{app_id}"), app_id, uid)

    async def hold_package(self, name: str) -> bool:
        """Returns whether Ray has the package. Call it before every upload.

        Ray drops a package when its last reference ends, so one that never had any stays for
        ever. Asking for a package, even a missing one, adds a reference for ten minutes.
        """
        return await self.call("GET", f"/api/packages/gcs/{name}") is not None

    async def upload_package(self, name: str, content: IO[bytes]) -> None:
        await self.call("PUT", f"/api/packages/gcs/{name}", data=content)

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
        session = await self._open()
        url = f"{self.url}/api/jobs/{app_id}/logs/tail"
        with self._translating():
            async with session.ws_connect(url, headers=await self._headers()) as socket:
                while isinstance(text := (await socket.receive(_SILENCE)).data, str):
                    yield text

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _read(self, method: str, path: str, **arguments: Any) -> bytes | None:
        async with self._request(method, path, **arguments) as response:
            return await response.read() if response else None

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, **arguments: Any
    ) -> AsyncIterator[aiohttp.ClientResponse | None]:
        session, headers = await self._open(), await self._headers()
        with self._translating():
            async with session.request(
                method, self.url + path, headers=headers, **arguments
            ) as response:
                if response.status == 200:
                    yield response
                    return
                text = (await response.read()).decode(errors="replace")
                # A proxy's 404 says nothing about the job.
                if response.status != 404 or "does not exist" not in text:
                    raise self._error(response, text, bool(headers))
                yield None

    async def _refuse_redirects(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """A middleware, because aiohttp has no option for this on WebSockets."""
        response = await send(request)
        if 300 <= response.status < 400:
            response.close()
            raise BackendRefusedError(
                f"Ray at {self.url} answered {response.status}, and redirects are not followed; "
                "set dashboard_address to the dashboard's own address"
            )
        return response

    def _error(self, response: aiohttp.ClientResponse, text: str, has_token: bool) -> Exception:
        status = response.status
        if status in (401, 403) and not self._is_configured:
            self._token = None  # the address may be in the environment by the next call
            advice = endpoint.how_to_configure(self._location, self.url)
            return BackendRefusedError(
                f"Ray at {self.url} needs a token, which is sent only to an address that your "
                f"configuration names. If you trust it, {advice}"
            )
        if status in (401, 403):
            self._token = None  # it may have been renewed by the next call
            problem = "does not accept the token" if has_token else "needs a token"
            return BackendRefusedError(
                f"Ray at {self.url} {problem}: set the option `token`, $RAY_AUTH_TOKEN or "
                "$RAY_AUTH_TOKEN_PATH"
            )
        cause = replies.gist(text)
        if status == 413 or "HTTPRequestEntityTooLarge" in text:
            return BackendRefusedError(
                f"the upload is too large for Ray at {self.url}; leave data out of the workspace "
                "with an ignore file"
            )
        message = f"Ray at {self.url} answered {status}: {cause}"
        hint = re.fullmatch(r"[0-9]{1,9}", response.headers.get("Retry-After", ""))
        retry_after = min(int(hint[0]), 60) if hint else None
        if status == 429:
            return NotSentError(message, retry_after=retry_after)
        # The head passes its agent's refusals on as 500.
        if (status >= 500 and "status code 400" not in text) or status in (404, 408):
            return BackendUnavailableError(message, retry_after=retry_after)
        return BackendRefusedError(message)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        import aiohttp

        try:
            yield
        except aiohttp.ClientSSLError as error:
            raise BackendRefusedError(f"cannot trust Ray at {self.url}: {error}") from error
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NotSentError(f"cannot reach Ray at {self.url}: {error}") from error
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or type(error).__name__
            raise BackendUnavailableError(f"no reply from Ray at {self.url}: {cause}") from error

    async def _headers(self) -> dict[str, str]:
        if self._token is None:
            self._token = await asyncio.to_thread(self._find_token)
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def _find_token(self) -> str:
        self._is_configured = endpoint.is_configured(self._location, self._options)
        return endpoint.find_token(self._options) if self._is_configured else ""

    async def _open(self) -> aiohttp.ClientSession:
        async with self._opening:
            if self._session is None:
                self.url = await asyncio.to_thread(endpoint.base_url, self._location, self._options)
                await asyncio.to_thread(importlib.import_module, "aiohttp")
                import aiohttp

                self._session = aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(limit=0),  # its users have limits of their own
                    timeout=aiohttp.ClientTimeout(sock_connect=15, sock_read=_SILENCE),
                    middlewares=[self._refuse_redirects],
                )
            return self._session
