"""The logs of all the apps of one `watch`, of which thousands may be quiet.

An `AppLogs` with its readers is some thirty objects, and each full garbage collection stops the
event loop while it visits them all. So only the apps that were active last have one. The others
are packed into plain tuples, which the collector does not visit.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from asyncjobx.model.status import AppStatus
from asyncjobx.runner.logs.app_logs import AppLogs, PackedLogs
from asyncjobx.runner.logs.source_reader import Reading
from asyncjobx.runner.statuses import packing
from asyncjobx.runner.throttle import Throttle

_IDLE_KEPT_WHOLE = 200
_WOKEN_AT_ONCE = 8  # each time that the throttle's queue comes round


class FollowedLogs:
    """Calls `on_end` with an app's final status, once all its lines are in the outbox.

    Apps go by the handles in their statuses. `reading` takes a handle and a uid.
    """

    def __init__(
        self,
        throttle: Throttle,
        reading: Callable[[str, str | None], Reading],
        on_end: Callable[[AppStatus], None],
    ) -> None:
        self._throttle = throttle
        self._reading = reading
        self._on_end = on_end
        self._whole: dict[str, AppLogs] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()  # those to pack, the oldest first
        self._packed = _PackedApps(self._wake_later)
        self._unreadable: set[str] = set()  # their reading stopped before they ended
        self._backlog: OrderedDict[str, packing.Packed | None] = OrderedDict()
        """The apps that wait to be made whole, each with its new status, if it has one."""
        self._waking = False

    def update(self, status: AppStatus) -> None:
        if logs := self._whole.get(status.handle):
            logs.update(status)
        elif status.handle not in self._unreadable:
            is_long = len(self._backlog) >= _IDLE_KEPT_WHOLE
            self._backlog[status.handle] = packing.pack(status) if is_long else status
            self._wake_later(status.handle)
        elif status.is_terminal():
            self._on_end(status)

    def drop(self, handle: str) -> None:
        self._idle.pop(handle, None)
        self._backlog.pop(handle, None)
        self._unreadable.discard(handle)
        if logs := self._whole.pop(handle, None):
            logs.close()
        elif packed := self._packed.take(handle):
            for future in packed[1]:
                future.cancel()

    def _wake_later(self, handle: str) -> None:
        """The backlog takes one place in the throttle's queue, so that the apps which are awake
        finish their work before many more are woken."""
        self._backlog.setdefault(handle, None)
        if not self._waking:
            self._waking = True
            self._throttle.call(self._wake_some)

    def _wake_some(self) -> None:
        for _ in range(_WOKEN_AT_ONCE):
            if self._backlog:
                handle, status = self._backlog.popitem(last=False)
                self._wake(handle, packing.unpack(status) if status else None)
        self._waking = bool(self._backlog)
        if self._waking:
            self._throttle.call(self._wake_some)

    def _wake(self, handle: str, status: AppStatus | None) -> None:
        reading = self._reading(handle, status.uid if status else None)
        reading.on_idle = self._went_idle
        logs = self._whole[handle] = AppLogs(reading, partial(self._ended, handle), follow=True)
        if packed := self._packed.take(handle):
            logs.restore(*packed)
        if status:
            logs.update(status)

    def _ended(self, handle: str) -> None:
        if logs := self._whole.pop(handle, None):
            self._unreadable.add(handle)
            if logs.status.is_terminal():
                self._on_end(logs.status)

    def _went_idle(self, handle: str) -> None:
        self._idle[handle] = None
        self._idle.move_to_end(handle)
        if len(self._idle) > _IDLE_KEPT_WHOLE:
            oldest, _ = self._idle.popitem(last=False)
            # One that is busy again comes back here when it is done.
            if (logs := self._whole.get(oldest)) and self._packed.add(oldest, logs):
                del self._whole[oldest]


class _PackedApps:
    """Calls `on_wake` with an app's handle when one of the futures that it waits for is done.

    The futures are kept apart, as the collector would visit a tuple that held one.
    """

    def __init__(self, on_wake: Callable[[str], None]) -> None:
        self._on_wake = on_wake
        self._logs: dict[str, PackedLogs] = {}
        self._futures: dict[str, asyncio.Future[None]] = {}  # by handle and number
        self._handles: dict[int, str] = {}  # by the id of a future
        # Each future would otherwise get a bound method and a context of its own.
        self._callback, self._context = self._done, contextvars.copy_context()

    def add(self, handle: str, logs: AppLogs) -> bool:
        """Refuses an app that is not idle, or shares a future with a packed one."""
        futures = logs.idle()
        if futures is None or any(id(future) in self._handles for future in futures):
            return False
        self._logs[handle] = logs.pack()
        for number, future in enumerate(futures):
            self._futures[f"{handle} {number}"] = future
        for future in set(futures):  # its sources may share one
            self._handles[id(future)] = handle
            future.add_done_callback(self._callback, context=self._context)
        return True

    def take(self, handle: str) -> tuple[PackedLogs, list[asyncio.Future[None]]] | None:
        if (packed := self._logs.pop(handle, None)) is None:
            return None
        futures: list[asyncio.Future[None]] = []
        while future := self._futures.pop(f"{handle} {len(futures)}", None):
            self._handles.pop(id(future), None)
            future.remove_done_callback(self._callback)
            futures.append(future)
        return packed, futures

    def _done(self, future: asyncio.Future[None]) -> None:
        if handle := self._handles.get(id(future)):
            self._on_wake(handle)
