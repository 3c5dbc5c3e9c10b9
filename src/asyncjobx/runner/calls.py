"""What happens around each of a Runner's calls."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import RunnerClosedError
from asyncjobx.model.events import CallEvent
from asyncjobx.model.status import AppStatus, other_run
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.statuses.filters import text_metadata


class Call:
    """Starts the Runner if need be, and reports the finished call to `asyncjobx_event`."""

    __slots__ = ("_api", "_began", "_run", "_scheduler", "_start", "app", "engine", "handle")

    def __init__(
        self,
        start: Callable[[], Awaitable[Engine]],
        api: str,
        handle: str | None,
        scheduler: str | None,
        app: AppDef | None,
    ) -> None:
        self.handle = handle
        self.app: AppDef | AppStatus | None = app
        """Where the event's name and metadata come from, once the call knows its app."""
        self._start = start
        self._api = api
        self._scheduler = scheduler
        self._run: tuple[Backend, str, str | None] | None = None

    async def __aenter__(self) -> Engine:
        self.engine = await self._start()
        self._began = time.perf_counter()
        return self.engine

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.engine.listeners:
            self.engine.emit(self._event(error))
        if isinstance(error, asyncio.CancelledError) and self.engine.closed:
            task = asyncio.current_task()
            if task and not task.cancelling():
                raise RunnerClosedError from None  # it was our task that was cancelled, not theirs

    async def route(self, handle: str, uid: str | None = None) -> tuple[Backend, str]:
        """The app's backend and its id there. The event then names the app, if it gets polled."""
        backend, app_id = await self.engine.router.route(handle)
        self._run = backend, app_id, uid
        return backend, app_id

    def _event(self, error: BaseException | None) -> CallEvent:
        duration = time.perf_counter() - self._began
        start = datetime.fromtimestamp(time.time() - duration, UTC)
        handle, app = self.handle, self.app or self._last_status()
        scheduler = handle.partition("://")[0] if isinstance(handle, str) else self._scheduler
        # An app that failed validation can have anything in its fields.
        name, metadata = getattr(app, "name", None), text_metadata(getattr(app, "metadata", None))
        name = name if name and isinstance(name, str) else None
        return CallEvent(self._api, scheduler, handle, start, duration, error, name, metadata)

    def _last_status(self) -> AppStatus | None:
        if self._run is None:
            return None
        backend, app_id, uid = self._run
        status = backend.observer.last_status(app_id)
        return None if status and other_run(status.uid, uid) else status
