"""What `Runner.watch` returns."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from asyncjobx.model.errors import (
    AsyncJobXError,
    BackendUnavailableError,
    RunnerClosedError,
    UnknownAppError,
    UsageError,
)
from asyncjobx.model.events import Notice, StatusChange
from asyncjobx.model.handles import is_app_id, parse_handle
from asyncjobx.model.status import AppStatus
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.logs.app_logs import DELETED_LOGS
from asyncjobx.runner.logs.followed import FollowedLogs
from asyncjobx.runner.logs.lines import Lines, LogQuery
from asyncjobx.runner.logs.outbox import StatusSlot
from asyncjobx.runner.logs.source_reader import Reading
from asyncjobx.runner.statuses.listing import Listing
from asyncjobx.runner.statuses.sightings import Sighting, addressed
from asyncjobx.runner.streams.base import LineStream, Opener
from asyncjobx.runner.streams.discovery import Discovery
from asyncjobx.runner.tasks import TIME_SLICE, sliced, wait_shielded

_DROPS_PER_ITERATION = 64  # of the event loop, as a stream of many apps closes
_MAX_UNREAD_ENDS = 1000  # beyond these, no new apps are looked for until the reader catches up


class EventStream(LineStream[StatusChange | Notice]):
    """The status changes, notices and log lines of many apps."""

    def __init__(
        self,
        opener: Opener,
        handles: Iterable[str],
        query: LogQuery | None,
        *,
        forever: bool,
        listing: Callable[[Engine], Awaitable[Listing]] | None = None,
    ) -> None:
        super().__init__(opener, query)
        self._logs = query and FollowedLogs(self._outbox.backpressure, self._reading_of, self._end)
        self._forever = forever
        self._apps: dict[str, _Watch | None] = {}
        self._open_slots: dict[str, StatusSlot] = {}  # unread statuses that a newer one replaces
        self._prefix: str | None = None  # that of the last handle added, which is known to be sound
        self._unrouted: deque[tuple[str, str | None]] = deque()
        self._routing: asyncio.Task[None] | None = None
        self._open_listing = listing
        self._discovery: Discovery | None = None
        self._failed: set[str] = set()  # listed apps that could not be followed, and are retried
        self._unread_ends = 0
        self.on_listed: Callable[[AppStatus, bool], None] | None = None
        """Lets the command line `add` listed runs itself. The flag marks those that had ended."""
        for handle in [handles] if isinstance(handles, str) else handles:
            self.add(handle)

    def add(self, handle: str, *, uid: str | None = None) -> None:
        """Watch one more app, or its run `uid`. An app that is already watched is skipped.

        Raises:
            InvalidHandleError: `handle` is not a handle.
            UsageError: The stream is closed.
        """
        prefix, _, app_id = handle.rpartition("/") if isinstance(handle, str) else ("", "", "")
        if prefix != self._prefix or not is_app_id(app_id):
            parse_handle(handle)
            self._prefix = prefix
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
        if self._open_listing:
            await self._start_listing(Discovery(await self._open_listing(engine)))
        if self._routing is None and not self._closed:
            self._routing = self._tasks.spawn(self._route(engine))

    async def _start_listing(self, discovery: Discovery) -> None:
        """A refusal of the first listing raises, as it is likely a mistake and not an outage."""
        self._discovery, is_down = discovery, False
        try:
            await self._take_listed(discovery, await discovery.news())
        except BackendUnavailableError as error:
            if not self._forever:
                raise
            is_down = self._report_outage(discovery, error)
        if self._forever and not self._closed:
            self._tasks.spawn(self._keep_listing(discovery, is_down=is_down))

    async def _keep_listing(self, discovery: Discovery, *, is_down: bool) -> None:
        while True:
            await discovery.pause()
            if self._unread_ends > _MAX_UNREAD_ENDS:
                continue
            try:
                await self._take_listed(discovery, await discovery.news())
                is_down = False
            except RunnerClosedError:
                return
            except AsyncJobXError as error:
                is_down = is_down or self._report_outage(discovery, error)

    def _report_outage(self, discovery: Discovery, error: AsyncJobXError) -> bool:
        prefix = discovery.listing.prefix
        message = f"cannot list {prefix or 'the home'}: {error}"
        self._outbox.put(Notice(prefix, "unavailable", message))
        return True

    async def _take_listed(self, discovery: Discovery, news: list[tuple[AppStatus, bool]]) -> None:
        self._failed &= {status.handle for status, _ in news} | self._apps.keys()
        async for status, is_old in sliced(news):
            # If an earlier run of the id is still followed, a later listing brings this one.
            if self._closed or status.handle in self._apps or not discovery.is_new(status):
                continue
            discovery.note(status)
            if self.on_listed:
                self.on_listed(status, is_old)
            elif is_old:
                self._put_end(status)
            else:
                self.add(status.handle, uid=status.uid)

    async def _next_batch(self) -> Lines | StatusChange | Notice | None:
        item = await super()._next_batch()
        if isinstance(item, StatusChange):
            self._unread_ends -= item.status.is_terminal()
            if (slot := self._open_slots.get(item.handle)) and not slot.open:
                del self._open_slots[item.handle]
        return item

    def _reading_of(self, handle: str, uid: str | None) -> Reading:
        watch = self._apps[handle]
        assert watch
        return self._reading(watch.backend, watch.app_id, handle, uid)

    def _end(self, status: AppStatus) -> None:
        self._put_end(status)
        self._drop(status.handle)

    def _put_end(self, status: AppStatus) -> None:
        self._unread_ends += 1
        self._outbox.put(StatusSlot(self._outbox.compact(status), open=False))
        if self._discovery:
            self._discovery.note(status)

    def _give_up(self, notice: Notice, uid: str | None) -> None:
        """A listed app is tried again after the next listing, without repeating the notice."""
        if notice.handle not in self._failed:
            self._outbox.put(notice)
        if self._discovery:
            self._failed.add(notice.handle)
            self._discovery.forget((notice.handle, uid))
        self._drop(notice.handle)

    async def _route(self, engine: Engine) -> None:
        slice_ends = time.monotonic() + TIME_SLICE
        while self._unrouted:
            handle, uid = self._unrouted.popleft()
            try:
                backend, app_id = await engine.router.route(handle)
            except AsyncJobXError as error:
                self._give_up(Notice(handle, "error", str(error)), uid)
            else:
                watch = self._apps[handle] = _Watch(self, handle, backend, app_id, uid)
                backend.observer.subscribe(app_id, watch, uid)
            if time.monotonic() > slice_ends:
                await asyncio.sleep(0)
                slice_ends = time.monotonic() + TIME_SLICE

    def _drop(self, handle: str) -> None:
        if watch := self._apps.pop(handle, None):
            watch.backend.observer.unsubscribe(watch.app_id, watch)
            self._open_slots.pop(handle, None)
            if self._logs:
                self._logs.drop(handle)
        self._outbox.wake()

    def _is_complete(self) -> bool:
        return not self._apps and not self._forever

    def _stop(self) -> None:
        for handle in list(self._apps):
            self._drop(handle)
        self._outbox.wake()


class _Watch:
    """One app of an `EventStream`, as its observer's subscriber."""

    __slots__ = ("_reported", "_stream", "_troubled", "_uid", "app_id", "backend", "handle")

    def __init__(
        self, stream: EventStream, handle: str, backend: Backend, app_id: str, uid: str | None
    ) -> None:
        self.handle, self.backend, self.app_id = handle, backend, app_id
        self._stream = stream
        self._uid = uid
        self._reported = self._troubled = False

    def __call__(self, sighting: Sighting) -> None:
        stream, error = self._stream, sighting.error
        if isinstance(error, RunnerClosedError):
            return
        if sighting.status is None and not isinstance(error, BackendUnavailableError):
            kind = "unknown" if isinstance(error, UnknownAppError) else "error"
            stream._give_up(Notice(self.handle, kind, str(error)), self._uid)
            return
        if sighting.status and sighting.unsubmitted:
            status = addressed(sighting.status, self.handle)
            (stream._end if status.is_terminal() else self._report)(status)
            if error:
                stream._outbox.put(Notice(self.handle, "unknown", str(error)))
                stream._drop(self.handle)
        elif sighting.status and sighting.deleted:
            if stream._logs:
                stream._outbox.put(Notice(self.handle, "gap", DELETED_LOGS))
            stream._end(addressed(sighting.status, self.handle))
        elif sighting.status:
            self._advance(addressed(sighting.status, self.handle))
        # A slow reader gets one notice for all the outages that it has not caught up with.
        unread = self._troubled and self.handle in stream._open_slots
        if error and not unread and self.handle in stream._apps:
            stream._outbox.put(Notice(self.handle, "unavailable", str(error)))
            self._troubled = True

    def _advance(self, status: AppStatus) -> None:
        if not status.is_terminal():
            self._report(status)
        if self._stream._logs:
            self._stream._logs.update(status)
        elif status.is_terminal():
            self._stream._end(status)

    def _report(self, status: AppStatus) -> None:
        outbox, slots = self._stream._outbox, self._stream._open_slots
        if slot := slots.get(self.handle):
            slot.status = outbox.compact(status)
            return
        outbox.put(slot := StatusSlot(outbox.compact(status), open=self._reported))
        if slot.open:
            slots[self.handle] = slot
        self._reported, self._troubled = True, False
