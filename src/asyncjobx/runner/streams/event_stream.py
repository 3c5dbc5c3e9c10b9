"""What `Runner.watch` returns."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterable

from asyncjobx.model.errors import (
    AsyncJobXError,
    BackendUnavailableError,
    RunnerClosedError,
    UnknownAppError,
    UsageError,
)
from asyncjobx.model.events import Notice, StatusChange
from asyncjobx.model.handles import parse_handle
from asyncjobx.model.status import AppStatus
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.logs.app_logs import DELETED_LOGS, AppLogs
from asyncjobx.runner.logs.lines import LogQuery
from asyncjobx.runner.logs.outbox import StatusSlot
from asyncjobx.runner.statuses.sightings import Sighting, addressed
from asyncjobx.runner.streams.base import TIME_SLICE, LineStream, Opener
from asyncjobx.runner.tasks import wait_shielded

_DROPS_PER_ITERATION = 64  # of the event loop, as a stream of many apps closes


class EventStream(LineStream[StatusChange | Notice]):
    """The status changes, notices and log lines of many apps."""

    def __init__(
        self, opener: Opener, handles: Iterable[str], query: LogQuery | None, *, forever: bool
    ) -> None:
        super().__init__(opener, query)
        self._with_logs = query is not None
        self._forever = forever
        self._apps: dict[str, _Watch | None] = {}
        self._unrouted: deque[tuple[str, str | None]] = deque()
        self._routing: asyncio.Task[None] | None = None
        for handle in [handles] if isinstance(handles, str) else handles:
            self.add(handle)

    def add(self, handle: str, *, uid: str | None = None) -> None:
        """Watch one more app, or its run `uid`. An app that is already watched is skipped."""
        parse_handle(handle)
        if self._closed:
            raise UsageError("this stream is closed")
        if handle not in self._apps:
            self._apps[handle] = None
            self._unrouted.append((handle, uid))
            if self._engine and (self._routing is None or self._routing.done()):
                self._routing = self._tasks.spawn(self._route(self._engine))

    async def __aexit__(self, *exc_info: object) -> None:
        self._closed = True
        self._unrouted.clear()
        try:
            for count, handle in enumerate(list(self._apps), 1):
                self._drop(handle)
                if count % _DROPS_PER_ITERATION == 0:
                    await wait_shielded(lambda: asyncio.sleep(0))
        finally:
            await super().__aexit__(*exc_info)

    async def _start(self, engine: Engine) -> None:
        self._routing = self._tasks.spawn(self._route(engine))

    async def _route(self, engine: Engine) -> None:
        slice_ends = time.monotonic() + TIME_SLICE
        while self._unrouted:
            handle, uid = self._unrouted.popleft()
            try:
                backend, app_id = await engine.router.route(handle)
            except AsyncJobXError as error:
                self._outbox.put(Notice(handle, "error", str(error)))
                self._drop(handle)
            else:
                watch = self._apps[handle] = _Watch(self, handle, backend, app_id)
                backend.observer.subscribe(app_id, watch, uid)
            if time.monotonic() > slice_ends:
                await asyncio.sleep(0)
                slice_ends = time.monotonic() + TIME_SLICE

    def _drop(self, handle: str) -> None:
        if watch := self._apps.pop(handle, None):
            watch.close()
        self._outbox.wake()

    def _is_complete(self) -> bool:
        return not self._apps and not self._forever

    def _stop(self) -> None:
        for handle in list(self._apps):
            self._drop(handle)
        self._outbox.wake()


class _Watch:
    """One app of an `EventStream`, as its observer's subscriber."""

    __slots__ = ("_logs", "_slot", "_stream", "_troubled", "app_id", "backend", "handle")

    def __init__(self, stream: EventStream, handle: str, backend: Backend, app_id: str) -> None:
        self.handle, self.backend, self.app_id = handle, backend, app_id
        self._stream = stream
        self._slot: StatusSlot | None = None
        self._logs: AppLogs | None = None
        self._troubled = False

    def __call__(self, sighting: Sighting) -> None:
        stream, error = self._stream, sighting.error
        if isinstance(error, RunnerClosedError):
            return
        if sighting.status is None and not isinstance(error, BackendUnavailableError):
            kind = "unknown" if isinstance(error, UnknownAppError) else "error"
            stream._outbox.put(Notice(self.handle, kind, str(error)))
            stream._drop(self.handle)
            return
        if sighting.status and sighting.unsubmitted:
            status = addressed(sighting.status, self.handle)
            (self._end if status.is_terminal() else self._report)(status)
            if error:
                stream._outbox.put(Notice(self.handle, "unknown", str(error)))
                stream._drop(self.handle)
        elif sighting.status and sighting.deleted:
            if stream._with_logs:
                stream._outbox.put(Notice(self.handle, "gap", DELETED_LOGS))
            self._end(addressed(sighting.status, self.handle))
        elif sighting.status:
            self._advance(addressed(sighting.status, self.handle))
        # A slow reader gets one notice for all the outages that it has not caught up with.
        unread = self._troubled and self._slot is not None and self._slot.open
        if error and not unread and self.handle in stream._apps:
            stream._outbox.put(Notice(self.handle, "unavailable", str(error)))
            self._troubled = True

    def close(self) -> None:
        self.backend.observer.unsubscribe(self.app_id, self)
        if logs := self._logs:
            self._logs = None  # it refers back to this, and a cycle would wait for the collector
            logs.close()

    def _advance(self, status: AppStatus) -> None:
        if not status.is_terminal():
            self._report(status)
        if self._stream._with_logs and not self._logs:
            reading = self._stream._reading(self.backend, self.app_id, self.handle, status.uid)
            self._logs = AppLogs(reading, self._after_logs, follow=True)
        if self._logs and not self._logs.ended:
            self._logs.update(status)
        elif status.is_terminal():
            self._end(status)

    def _after_logs(self) -> None:
        if self._logs and self._logs.status.is_terminal():
            self._end(self._logs.status)

    def _report(self, status: AppStatus) -> None:
        if self._slot and self._slot.open:
            self._slot.status = status
        else:
            self._troubled = False
            self._slot = StatusSlot(status, open=self._slot is not None)
            self._stream._outbox.put(self._slot)

    def _end(self, status: AppStatus) -> None:
        self._stream._outbox.put(StatusSlot(status, open=False))
        self._stream._drop(self.handle)
