"""What the streams of `watch`, `logs` and `map` have in common.

They are context managers and not generators, because a generator that yields while it owns tasks
would have their cancellations raised in its caller.
"""

from __future__ import annotations

import abc
import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Generic, Self, TypeVar, cast

from asyncjobx.model.errors import AsyncJobXError, RunnerClosedError, UsageError
from asyncjobx.model.events import LogLine, Notice, StatusChange
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.calls import Call
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.logs.lines import Lines, LogQuery
from asyncjobx.runner.logs.outbox import Outbox, Parcel, StatusSlot
from asyncjobx.runner.logs.source_reader import Reading
from asyncjobx.runner.statuses.packing import unpack
from asyncjobx.runner.tasks import TIME_SLICE, Tasks

T = TypeVar("T")
Opener = Call
"""Makes a stream's start one of its Runner's calls."""


class Stream(abc.ABC, Generic[T]):
    """Lives between `__aenter__` and `__aexit__`, or until its Runner closes."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self._engine: Engine | None = None
        self._tasks = Tasks()
        self._closed = False

    async def __aenter__(self) -> Self:
        if self._engine:
            raise UsageError("a stream can be entered only once")
        try:
            async with self._opener as engine:
                self._engine = engine
                engine.streams.add(self)
                await self._start(engine)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._closed = True
        if self._engine:
            self._engine.streams.discard(self)
        self._stop()
        await self._tasks.cancel()

    def __aiter__(self) -> Self:
        if self._engine is None:
            raise UsageError("enter this stream first: `async with ... as stream`")
        return self

    @abc.abstractmethod
    async def __anext__(self) -> T: ...

    @abc.abstractmethod
    async def _start(self, engine: Engine) -> None: ...

    @abc.abstractmethod
    def _stop(self) -> None:
        """Unsubscribe from all apps, and wake the reader."""

    def _check_runner(self) -> None:
        if self._engine is None or self._engine.closed:
            self.__aiter__()
            raise RunnerClosedError


class LineStream(Stream[LogLine | T]):
    """Log lines, and other events of type `T`.

    Nothing is awaited between taking an item and returning it, so a timeout loses none.
    """

    def __init__(self, opener: Opener, query: LogQuery | None) -> None:
        super().__init__(opener)
        self._query = query or LogQuery()
        self._outbox = Outbox()
        self._lines: Iterator[LogLine] = iter(())
        self._slice_ends = 0.0

    async def __anext__(self) -> LogLine | T:
        for line in self._lines:  # quicker than a call of `next`, and this runs for every line
            return line
        while (item := await self._next_batch()) is not None:
            if not isinstance(item, Lines):
                return cast(T, item)
            self._lines = self._unpack(item)
            for line in self._lines:
                return line
        raise StopAsyncIteration

    def _reading(self, backend: Backend, app_id: str, handle: str, uid: str | None) -> Reading:
        return Reading(backend, app_id, handle, uid, self._query, self._outbox, self._tasks)

    def _unpack(self, lines: Lines) -> Iterator[LogLine]:
        return lines.objects()

    @abc.abstractmethod
    def _is_complete(self) -> bool: ...

    async def _next_batch(self) -> Lines | StatusChange | Notice | None:
        if time.monotonic() > self._slice_ends:
            await asyncio.sleep(0)
            self._slice_ends = time.monotonic() + TIME_SLICE
        while (item := self._outbox.take()) is None:
            self._check_runner()
            if self._closed or self._is_complete():
                return None
            await self._outbox.changed()
            self._slice_ends = time.monotonic() + TIME_SLICE
        if isinstance(item, Parcel):
            return Lines(*item, self._query)
        if isinstance(item, StatusSlot):
            status = unpack(item.status)
            return StatusChange(status.handle, status)
        return item


async def batches(stream: LineStream[Any]) -> AsyncIterator[Lines | StatusChange | Notice]:
    """A stream's items with its lines still in batches, for printing them at full speed."""
    while (item := await stream._next_batch()) is not None:
        if not isinstance(item, Lines) or item.texts:
            yield item


def failure_of(stream: LineStream[Any]) -> AsyncJobXError | None:
    """Why some of a stream's lines could not be read, if so."""
    return stream._outbox.failure
