"""Reads one stream of one container."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import AsyncGenerator
from typing import Any

from asyncjobx import UnknownAppError
from asyncjobx.plugins import LogChunk, LogEnd, LogGap, LogItem, LogRequest
from asyncjobx_docker.api.daemon import NotFoundError
from asyncjobx_docker.api.logs import records, time_of_last
from asyncjobx_docker.apps.containers import has_ended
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
        last: deque[LogChunk] = deque(maxlen=wanted)
        for factor in (*_TAIL_WIDENINGS, None):
            start = factor and await time_of_last(self._daemon, request.source.ref, wanted * factor)
            since = max(start or 0, request.since_ns or 0)
            last.clear()
            async with self._records(request, since) as batches:
                async for batch in batches:
                    last.extend(batch)
            if len(last) == wanted or since == (request.since_ns or 0):
                break
        return list(last)

    def _records(
        self, request: LogRequest, since_ns: int | None, **params: Any
    ) -> contextlib.aclosing[AsyncGenerator[list[LogChunk], None]]:
        stream = {str(request.source.stream): True}
        return records(self._daemon, request.source.ref, since_ns, **stream, **params)
