"""Reads one stream of one container."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import AsyncGenerator
from typing import Any

from asyncjobx import UnknownAppError
from asyncjobx.plugins import LogChunk, LogEnd, LogGap, LogItem, LogRequest
from asyncjobx_docker.api.daemon import NotFoundError
from asyncjobx_docker.api.formats import LogFrames
from asyncjobx_docker.apps.state import has_ended
from asyncjobx_docker.apps.store import Store

_MOST_FOLLOWED = 256  # connections; further logs are polled
_TAIL_WIDENINGS = (2, 16, 256)


class Logs:
    def __init__(self, store: Store) -> None:
        self._daemon = store.daemon
        self._store = store
        self._followed = 0

    async def read(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        """`request.source.ref` is the container's id, or None if it is gone."""
        if request.source.ref is None:
            yield await self._removed(request)
            yield LogEnd()
            return
        try:
            # Inspect first: only a read that begins after the container's end is complete.
            whole = has_ended(await self._daemon.inspect(request.source.ref))
            if request.last_lines is not None:
                yield await self._tail(request, request.last_lines)
            else:
                follow = request.follow and not whole and self._followed < _MOST_FOLLOWED
                self._followed += follow
                try:
                    async with self._records(request, request.since_ns, follow=follow) as batches:
                        async for batch in batches:
                            yield batch
                finally:
                    self._followed -= follow
        except NotFoundError:
            whole = True
            yield await self._removed(request)
        if whole:
            yield LogEnd()

    async def _removed(self, request: LogRequest) -> LogGap:
        if request.uid and await self._store.current_uid(request.app_id) not in (None, request.uid):
            raise UnknownAppError(request.app_id)
        return LogGap("the container was removed")

    async def _tail(self, request: LogRequest, wanted: int) -> list[LogChunk]:
        """The last records. The daemon's `tail` only serves to find a time to read from.

        It counts both streams together, and Podman's rejoins split lines wrongly.
        """
        records: deque[LogChunk] = deque(maxlen=wanted)
        for factor in (*_TAIL_WIDENINGS, None):
            start = factor and await self._time_of_last(request, wanted * factor)
            since = max(start or 0, request.since_ns or 0)
            records.clear()
            async with self._records(request, since) as batches:
                async for batch in batches:
                    records.extend(batch)
            if len(records) == wanted or since == (request.since_ns or 0):
                break
        return list(records)

    async def _time_of_last(self, request: LogRequest, count: int) -> int | None:
        async with self._records(request, None, stdout=True, stderr=True, tail=count) as batches:
            async for batch in batches:
                return batch[0].time_ns
        return None

    def _records(
        self, request: LogRequest, since_ns: int | None, **params: Any
    ) -> contextlib.aclosing[AsyncGenerator[list[LogChunk], None]]:
        if since_ns and since_ns > 10**9:
            # A little early: Podman's `since` is exclusive, and passes through a float.
            params["since"] = "{}.{:09}".format(*divmod(since_ns - 10**6, 10**9))
        params = {str(request.source.stream): True, "timestamps": True, **params}

        async def read() -> AsyncGenerator[list[LogChunk], None]:
            frames, path = LogFrames(), f"containers/{request.source.ref}/logs"
            async with self._daemon.request("GET", path, **params) as response:
                async for chunk in response.content.iter_any():
                    if records := frames.feed(chunk):
                        yield records
            frames.end()

        return contextlib.aclosing(read())
