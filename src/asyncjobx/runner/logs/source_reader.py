"""Reads one log source to its end, across broken streams."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from asyncjobx.model.errors import BackendUnavailableError, UnknownAppError
from asyncjobx.model.events import Notice, Stream
from asyncjobx.plugins.contracts.logs import (
    LogChunk,
    LogEnd,
    LogGap,
    LogIdle,
    LogItem,
    LogRequest,
    LogSource,
)
from asyncjobx.plugins.kit.pacing import Backoff
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.logs.lines import LogQuery
from asyncjobx.runner.logs.outbox import Outbox, Parcel
from asyncjobx.runner.logs.splitter import START, Block, LineSplitter, Position
from asyncjobx.runner.tasks import Tasks, translated

DRAIN_TIMEOUT = 20.0  # seconds of errors, with no progress, before a last read gives up
_MESSAGES_KEPT = 100
_SILENCE_TIMEOUT = 120.0  # seconds that a last read may yield nothing
_STREAMS = {stream.value: stream for stream in Stream}

PackedReader = tuple[Any, ...]
"""Plain values, so that the garbage collector stops visiting it."""


@dataclass(slots=True)
class Reading:
    """What the readers of one app's sources share. `outbox` and `tasks` are their stream's."""

    backend: Backend
    app_id: str
    handle: str
    uid: str | None
    query: LogQuery
    outbox: Outbox
    tasks: Tasks
    notified: tuple[str, ...] = ()
    on_idle: Callable[[str], None] | None = None
    """Called with the handle whenever one of the app's tasks has nothing left to do."""

    def went_idle(self) -> None:
        if self.on_idle:
            self.on_idle(self.handle)

    def notify(self, kind: str, message: str) -> None:
        """Each message is given once."""
        if message not in self.notified:
            self.notified = (*self.notified[-_MESSAGES_KEPT:], message)
            self.outbox.put(Notice(self.handle, kind, message))


class SourceReader:
    """It has a task only while it reads: not while the source is idle or the outbox full."""

    def __init__(
        self, reading: Reading, source: LogSource, position: Position, *, follow: bool
    ) -> None:
        self.source = source
        self._reading = reading
        self._splitter = LineSplitter(position)
        self._follows = follow
        self._whole = False
        self._ending = False
        self._following: asyncio.Timeout | None = None
        self._idle: asyncio.Future[None] | None = None
        self._task: asyncio.Task[None] | None = None
        self._on_end: Callable[[SourceReader], None] | None = None

    def start(self, on_end: Callable[[SourceReader], None]) -> None:
        """Read in the background."""
        self._on_end = on_end
        if self._idle:
            self._idle.add_done_callback(self._resume)
        else:
            self._resume()

    def finish(self) -> None:
        """The source will grow no more: stop following, and read what is left."""
        self._ending = True
        if self._following and not self._following.expired():
            self._following.reschedule(0)
        if self._idle:
            self._idle.cancel()

    def close(self) -> None:
        self._on_end = None
        for waiting in filter(None, (self._idle, self._task)):
            waiting.cancel()

    @property
    def idle(self) -> asyncio.Future[None] | None:
        """What it waits for, if it does nothing else."""
        return None if self._task or not self._idle or self._idle.done() else self._idle

    def pack(self) -> PackedReader:
        """Retire an idle reader. Its future is left as it is, for `unpack`."""
        assert self._idle
        self._idle.remove_done_callback(self._resume)
        self._idle = self._on_end = None
        s = self.source
        stream = s.stream and str(s.stream)
        return s.key, s.role, s.replica, s.attempt, stream, s.ref, *self._splitter.pack()

    @classmethod
    def unpack(
        cls, reading: Reading, packed: PackedReader, idle: asyncio.Future[None]
    ) -> SourceReader:
        key, role, replica, attempt, stream, ref, *splitter = packed
        source = LogSource(key, role, replica, attempt, _STREAMS.get(stream, stream), ref)
        reader = cls(reading, source, START, follow=True)
        reader._splitter, reader._idle = LineSplitter.unpack(splitter), idle
        return reader

    async def read(self) -> None:
        """To the end, or until the source is idle."""
        try:
            if self._follows and not self._ending:
                await self._follow_until_finished()
            if self._idle:
                return
            if not self._whole:
                await self._drain()
        except Exception as error:
            cause = self._reading.outbox.failure = translated(error, self._reading.backend.prefix)
            self._gap("the app was deleted" if isinstance(error, UnknownAppError) else str(cause))
        if self._whole or self._ending:
            self._send(self._splitter.flush())

    def _resume(self, _idle: object = None) -> None:
        self._idle = None
        self._reading.outbox.backpressure.call(self._spawn)

    def _spawn(self) -> None:
        if self._on_end:
            self._task = self._reading.tasks.spawn(self._run())

    async def _run(self) -> None:
        await self.read()
        self._task = None
        if self._idle:
            self._idle.add_done_callback(self._resume)
            if self._ending:
                self._idle.cancel()
        elif self._on_end:
            self._on_end(self)
        self._reading.went_idle()

    async def _follow_until_finished(self) -> None:
        try:
            async with asyncio.timeout(None) as self._following:
                await self._follow()
        except TimeoutError:
            if not self._ending:
                raise
        finally:
            self._following = None

    async def _follow(self) -> None:
        interval = self._reading.backend.capabilities.log_poll_interval
        backoff = Backoff(interval, interval * 8)
        while not self._whole:
            before, failure = (self._splitter.time, self._splitter.count), None
            try:
                async with self._open(follow=True) as items:
                    async for item in items:
                        if isinstance(item, LogIdle):
                            self._idle = item.until
                            return
                        await self._take(item)
                        if self._whole:
                            return
            except BackendUnavailableError as error:
                failure = error
            if (self._splitter.time, self._splitter.count) != before:
                backoff.reset()
            await backoff.sleep(failure)

    async def _drain(self) -> None:
        backoff, deadline = Backoff(0.1, 4), None
        while True:
            before = (self._splitter.time, self._splitter.count)
            try:
                async with self._open(follow=False) as items:
                    while not self._whole and (item := await next_in_time(items)) is not None:
                        await self._take(item)
                return
            except BackendUnavailableError as error:
                if deadline is None or (self._splitter.time, self._splitter.count) != before:
                    backoff.reset()
                    deadline = time.monotonic() + DRAIN_TIMEOUT
                if time.monotonic() > deadline:
                    raise
                await backoff.sleep(error)

    def _open(self, *, follow: bool) -> contextlib.aclosing[AsyncGenerator[LogItem, None]]:
        splitter, reading = self._splitter, self._reading
        splitter.reopen()
        request = LogRequest(
            app_id=reading.app_id,
            source=self.source,
            follow=follow,
            offset=0 if splitter.time else splitter.count,
            since_ns=max(splitter.time, reading.query.since_ns or 0) or None,
            uid=reading.uid,
        )
        return contextlib.aclosing(reading.backend.scheduler.logs(request))

    async def _take(self, item: LogItem) -> None:
        splitter, query = self._splitter, self._reading.query
        if isinstance(item, LogEnd):
            self._whole = True
        elif isinstance(item, LogGap):
            self._send(splitter.flush())
            splitter.floating = True
            self._gap(item.message)
        else:
            block = splitter.feed(chunks_of(item))
            if splitter.skipped:
                self._gap(f"{splitter.skipped} bytes are no longer held")
                splitter.skipped = 0
            if block and not splitter.time and (query.since_ns or query.until_ns):
                self._reading.notify("unsupported", "these logs have no times to select by")
            self._send(block)
            if query.until_ns and splitter.time >= query.until_ns + 1000:
                self._whole = True
            await self._reading.outbox.backpressure.wait()

    def _send(self, block: Block | None) -> None:
        if block:
            self._reading.outbox.put(Parcel(self._reading.handle, self.source, block))

    def _gap(self, cause: str) -> None:
        source = self.source
        name = f"{source.role}[{source.replica}]" if source.role else source.key
        self._reading.notify("gap", f"lines of {name} may be missing: {cause}")


def chunks_of(item: LogChunk | Sequence[LogChunk] | LogIdle) -> Sequence[LogChunk]:
    if isinstance(item, LogIdle):
        raise TypeError("only a followed read may yield LogIdle")
    return [item] if isinstance(item, LogChunk) else item


async def next_in_time(items: AsyncGenerator[LogItem, Any]) -> LogItem | None:
    try:
        async with asyncio.timeout(_SILENCE_TIMEOUT):
            return await anext(items, None)
    except TimeoutError:
        raise BackendUnavailableError("the backend stopped sending") from None
