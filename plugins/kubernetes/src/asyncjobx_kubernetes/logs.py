"""Pods' logs."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from asyncjobx import AppState, AppStatus, BackendUnavailableError, Stream, UnknownAppError
from asyncjobx.plugins import (
    HttpRefusedError,
    LogChunk,
    LogEnd,
    LogGap,
    LogItem,
    LogRequest,
    LogSource,
)
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.api.client import Client, Purpose, Query
from asyncjobx_kubernetes.inventory import Inventory
from asyncjobx_kubernetes.read.apps import App
from asyncjobx_kubernetes.read.lines import StampedLines
from asyncjobx_kubernetes.read.objects import read_object
from asyncjobx_kubernetes.read.records import Pod

if TYPE_CHECKING:
    import aiohttp

_MAX_FOLLOWERS = 600  # further logs are polled, so that 1,024 descriptors are enough
_READ_SIZE = 64 * 1024
_RUNTIME_LINE = 16 * 1024  # the runtime stores a longer line as several
_MAX_TAIL = 1024 * 1024
_GONE = "its pod was deleted, and any log with it"


def log_sources(app: App | None, status: AppStatus) -> Iterator[LogSource]:
    pods = [pod for pod in app.pods if pod.state is not AppState.PENDING] if app else []
    order = {role.role: index for index, role in enumerate(status.roles)}
    for pod in sorted(pods, key=lambda pod: (order.get(pod.role, 0), pod.replica)):
        yield LogSource(pod.uid[:13], pod.role, pod.replica, pod.attempt, Stream.COMBINED, pod)
    kept: dict[tuple[str, int], set[int]] = {}
    for pod in pods:
        kept.setdefault((pod.role, pod.replica), set()).add(pod.attempt)
    counted = app is not None and any(job.failed or job.succeeded for job in app.jobs)
    ran = status.is_terminal() and (counted or status.start_time is not None)
    for replica in (replica for role in status.roles for replica in role.replicas):
        if len(kept.get((replica.role, replica.id), ())) < replica.attempt + ran:
            yield LogSource(f"{replica.role}.{replica.id}", replica.role, replica.id)


class LogReader:
    def __init__(self, client: Client, inventory: Inventory) -> None:
        self._client = client
        self._inventory = inventory
        self._followers = 0

    async def read(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        pod = await self._refreshed(request.source.ref) if request.source.ref else None
        if pod is None:
            await self._check_run(request)
            yield LogGap(_GONE)
            yield LogEnd()
            return
        # Only a read that began after the container's end is known to be whole.
        ended = pod.state is not AppState.RUNNING
        follow = request.follow and not ended and self._followers < _MAX_FOLLOWERS
        query: dict[str, str | int] = {"container": pod.container, "timestamps": "true"}
        if follow:
            query["follow"] = "true"
        if request.since_ns:
            # A second early: the lines of stdout and stderr can be slightly out of order.
            since = datetime.fromtimestamp(max(0, request.since_ns // 10**9 - 1), UTC)
            query["sinceTime"] = since.strftime("%Y-%m-%dT%H:%M:%SZ")
        self._followers += follow
        try:
            if request.last_lines and not follow:
                tail = await self._tail(pod, query, request.last_lines)
                if tail is not None:
                    yield tail
                    if ended:
                        yield LogEnd()
                    return
            # A resumed read starts at a line's own time, which has nanoseconds; a user's has none.
            resumed = request.since_ns if (request.since_ns or 0) % 1000 else None
            reading = self._chunks(pod, query, "stream" if follow else "log")
            async with contextlib.aclosing(reading) as batches:
                async for item in batches:
                    if resumed and isinstance(item, list) and (item[0].time_ns or 0) > resumed:
                        yield LogGap("the log was rotated")
                    resumed = None
                    yield item
        except HttpRefusedError as error:
            if error.status not in (400, 404):
                raise
            if error.status == 400 and not ended:
                raise BackendUnavailableError(str(error)) from error
            await self._check_run(request)
            if pod.started:  # a container that never ran has no log to miss
                yield LogGap(_GONE if error.status == 404 else str(error))
            ended = True
        finally:
            self._followers -= follow
        if ended:
            yield LogEnd()

    async def _chunks(
        self, pod: Pod, query: Query, purpose: Purpose
    ) -> AsyncGenerator[list[LogChunk] | LogGap, None]:
        lines = StampedLines()
        async with self._open(pod, query, purpose) as response:
            async for data in response.content.iter_chunked(_READ_SIZE):
                if chunks := lines.feed(data):
                    yield chunks
        # A node that is out of inotify instances cannot follow, but the next read loses nothing.
        if (error_text := lines.error_text()) and pod.started and "follow" not in query:
            yield LogGap(error_text)

    async def _tail(self, pod: Pod, query: Query, count: int) -> list[LogChunk] | None:
        """One chunk a line, or None where the server's way of counting lines differs from ours."""
        query = {**query, "tailLines": count, "limitBytes": _MAX_TAIL}
        async with self._open(pod, query, "log") as response:
            data = await response.read()
        lines = StampedLines()
        chunks = lines.feed(data)
        split = any(len(chunk.data) >= _RUNTIME_LINE for chunk in chunks)
        return None if split or len(data) >= _MAX_TAIL or lines.error_text() else chunks

    @contextlib.asynccontextmanager
    async def _open(
        self, pod: Pod, query: Query, purpose: Purpose
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        path = self._client.path(schema.POD, f"{pod.name}/log")
        async with self._client.open("GET", path, query=query, purpose=purpose) as response:
            # A log is requested by name alone, so check that the name is still this pod's.
            if pod.fixed_name and not await self._from_server(pod):
                raise HttpRefusedError(_GONE, 404)
            yield response

    async def _check_run(self, request: LogRequest) -> None:
        app = await self._inventory.fetch_one(request.app_id) if request.uid else None
        if app and app.uid != request.uid:
            raise UnknownAppError(request.app_id)

    async def _refreshed(self, pod: Pod) -> Pod | None:
        """The pod's present state, or None if it is gone, even if another now has its name."""
        app = self._inventory.mirrored(pod.app_id)
        if known := next((p for p in app.pods if p.uid == pod.uid), None) if app else None:
            return pod if known.state is AppState.PENDING else known
        return await self._from_server(pod)

    async def _from_server(self, pod: Pod) -> Pod | None:
        found = read_object(schema.POD, await self._client.get(schema.POD, pod.name))
        return found if isinstance(found, Pod) and found.uid == pod.uid else None
