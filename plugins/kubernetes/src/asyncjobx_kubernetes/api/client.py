"""Requests to one namespace, as raw JSON.

kubernetes_asyncio's generated API is left out: its models cost several times the parsing, its one
pool lets followed logs starve every other call, and its streams hide the HTTP status.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from asyncjobx import BackendError, BackendRefusedError, BackendUnavailableError
from asyncjobx_kubernetes.api.credentials import Credentials, load_credentials
from asyncjobx_kubernetes.api.location import find_access, split_location
from asyncjobx_kubernetes.options import ClusterOptions
from asyncjobx_kubernetes.read.fields import decode, decode_list, text
from asyncjobx_kubernetes.schema import Json, Kind

if TYPE_CHECKING:
    import aiohttp

Pool = Literal["calls", "reads", "streams"]
Query = Mapping[str, str | int]
# Connections, and seconds of silence. Those who open streams bound their number.
_POOLS: dict[Pool, tuple[int, float]] = {"calls": (64, 40), "reads": (64, 60), "streams": (0, 75)}
_OBJECTS_PER_REPLY = 1000
_THROTTLED_TRIES = 3
_LONGEST_WAIT = 60.0
_LOGIN_PAUSE = 10
_DENIAL_GRACE = 60  # seconds
_LOGGING_IN = "login"
_OBJECT_NAME = re.compile(r"(/namespaces/[^/]+/[^/]+/)[^/]+")
_OTHER_UID = re.compile(r"metadata\.uid: Invalid value|UID in precondition")


class Refused(BackendRefusedError):
    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Unavailable(BackendUnavailableError):
    """`code` is 0 without a reply."""

    def __init__(self, message: str, code: int = 0, retry_after: float | None = None) -> None:
        super().__init__(message, retry_after=retry_after)
        self.code = code


class Client:
    def __init__(self, options: ClusterOptions, location: str) -> None:
        self.server, self.namespace = split_location(location)
        self._load = lambda: load_credentials(find_access(options, location))
        self._credentials: Credentials | None = None
        self._login: asyncio.Task[Credentials] | None = None
        self._sessions: dict[Pool, aiohttp.ClientSession] = {}
        # What we have been allowed, and since when it has been refused, if it is.
        self._rights: dict[str, float | None] = {}

    def path(self, kind: Kind, name: str = "") -> str:
        return kind.path(self.namespace, name)

    async def call(
        self, method: str, path: str, body: object = None, query: Query | None = None
    ) -> Json:
        async def once() -> Json:
            async with self.open(method, path, body, query) as response:
                return decode(await response.read())

        # A write is one step of several, so a throttled one is worth a little patience here.
        for _ in range(0 if method == "GET" else _THROTTLED_TRIES - 1):
            try:
                return await once()
            except Unavailable as error:
                if error.code != 429:
                    raise
                await asyncio.sleep(error.retry_after or 0.2)
        return await once()

    async def find(
        self, method: str, path: str, body: object = None, query: Query | None = None
    ) -> Json | None:
        """As `call`, but None where the object does not exist."""
        try:
            return await self.call(method, path, body, query)
        except Refused as error:
            if error.code != 404:
                raise
            return None

    async def patch(self, kind: Kind, name: str, uid: str, patch: Json) -> bool:
        """Patches the object with this uid and no other. False if it is gone."""
        patch = {**patch, "metadata": {**patch.get("metadata", {}), "uid": uid}}
        try:
            return await self.find("PATCH", self.path(kind, name), patch) is not None
        except Refused as error:
            if error.code not in (409, 422) or not _OTHER_UID.search(str(error)):
                raise
            return False

    async def delete(self, kind: Kind, name: str, uid: str, version: str = "") -> None:
        """Deletes the object with this uid, and with this version if one is given, and no other."""
        preconditions = {"uid": uid, **({"resourceVersion": version} if version else {})}
        # By default a Job's pods would stay.
        options = {"propagationPolicy": "Background", "preconditions": preconditions}
        try:
            await self.find("DELETE", self.path(kind, name), options)
        except Refused as error:
            if error.code != 409:
                raise

    async def pages(self, kind: Kind, query: Query) -> AsyncGenerator[Json, None]:
        """A list, a few objects at a time. The last page has its version."""
        query = {**query, "limit": _OBJECTS_PER_REPLY}
        while True:
            async with self.open("GET", self.path(kind), query=query) as response:
                reply = await response.read()
            for page in decode_list(reply):
                yield page
                await asyncio.sleep(0)
            if not (token := text(page, "metadata", "continue")):
                return
            query = {**query, "continue": token}

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        pool: Pool = "calls",
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful reply, yet to be read. Errors while it is read are translated too.

        A server that is starting denies everything, and logins have outages of their own. So the
        denial of a read that was allowed before counts as an outage, until it has lasted a while.
        """
        kind_of_path = _OBJECT_NAME.sub(r"\1*", path)
        right = f"{'WATCH' if 'watch' in (query or ()) else method} {kind_of_path}"
        try:
            async with self._open(method, path, body, query, pool) as response:
                self._rights[right] = self._rights[_LOGGING_IN] = None
                yield response
        except BackendRefusedError as error:
            code = error.code if isinstance(error, Refused) else 0
            denied = {0: _LOGGING_IN, 401: _LOGGING_IN, 403: right}.get(code)
            if method == "GET" and denied in self._rights:
                since = self._rights[denied] = self._rights[denied] or time.monotonic()
                if time.monotonic() - since < _DENIAL_GRACE:
                    raise Unavailable(str(error), code) from error
            raise

    async def close(self) -> None:
        if self._login:
            self._login.cancel()
        await asyncio.gather(*(session.close() for session in self._sessions.values()))

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, path: str, body: object, query: Query | None, pool: Pool
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        credentials = await self._valid_credentials()
        import aiohttp

        try:
            response = await self._send(credentials, method, path, body, query, pool)
            if response.status == 401:  # revoked, rotated, or expired without notice
                response.close()
                credentials = await self._valid_credentials(rejected=credentials)
                response = await self._send(credentials, method, path, body, query, pool)
            async with response:
                if response.status >= 300:
                    reply, hint = await response.read(), response.headers.get("Retry-After", "")
                    raise failure(self.server, response.status, reply, hint)
                yield response
        except aiohttp.ClientConnectorCertificateError as error:
            raise Refused(f"cannot trust {self.server}: {error.certificate_error}", 0) from error
        except (aiohttp.ClientError, OSError) as error:
            # A response error would quote the request, and its token with it.
            cause = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
            message = f"cannot reach the API server {self.server}: {cause or 'no answer in time'}"
            raise Unavailable(message) from None

    async def _send(
        self,
        credentials: Credentials,
        method: str,
        path: str,
        body: object,
        query: Query | None,
        pool: Pool,
    ) -> aiohttp.ClientResponse:
        headers = {"Accept": "application/json, */*", "User-Agent": "asyncjobx"}
        if credentials.authorization:
            headers["Authorization"] = credentials.authorization
        if body is not None:
            subtype = "merge-patch+json" if method == "PATCH" else "json"
            headers["Content-Type"] = f"application/{subtype}"
        return await self._session(pool).request(
            method,
            credentials.url + path,
            params=query,
            data=None if body is None else json.dumps(body).encode(),
            headers=headers,
            ssl=credentials.tls,
            server_hostname=credentials.server_name,
            proxy=credentials.proxy,
            allow_redirects=False,
        )

    def _session(self, pool: Pool) -> aiohttp.ClientSession:
        import aiohttp

        if pool not in self._sessions:
            limit, silence = _POOLS[pool]
            self._sessions[pool] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=limit),
                timeout=aiohttp.ClientTimeout(sock_connect=20, sock_read=silence),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._sessions[pool]

    async def _valid_credentials(self, rejected: Credentials | None = None) -> Credentials:
        """Callers share one login, and its failure."""
        known = self._credentials
        if known and known is not rejected and time.time() < known.renew_at:
            return known
        if self._login is None or self._login.done():
            self._login = asyncio.create_task(self._log_in())
            self._login.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            return await asyncio.shield(self._login)
        except BackendError:
            if rejected or known is None:
                raise
            # A login program's bad moment must not end a wait while the old token still works.
            if self._credentials is known:
                self._credentials = replace(known, renew_at=time.time() + _LOGIN_PAUSE)
            return self._credentials or known

    async def _log_in(self) -> Credentials:
        await asyncio.to_thread(importlib.import_module, "aiohttp")
        self._credentials = await asyncio.to_thread(self._load)
        return self._credentials


def failure(server: str, code: int, body: bytes, retry_after: str = "") -> BackendError:
    try:
        detail = text(decode(body), "message")
    except BackendUnavailableError:  # throttling and proxies answer in plain text
        detail = body[:300].decode(errors="replace").strip()
    message = f"{server} answered {code}: {detail[:2000]}"
    if code in (408, 410, 429) or code >= 500:
        hinted = retry_after.isascii() and retry_after.isdigit()
        wait = min(float(retry_after), _LONGEST_WAIT) if hinted else None
        return Unavailable(message, code, wait)
    return Refused(message, code)


def is_inaccessible(error: BaseException) -> bool:
    """The kind is not installed, or not ours to read."""
    return isinstance(error, Refused) and error.code in (403, 404)
