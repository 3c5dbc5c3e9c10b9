"""Finds where the last lines of a log start, reading as little of it as the backend allows."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Callable

from asyncjobx.plugins.contracts.logs import LogEnd, LogGap, LogRequest, LogSource
from asyncjobx.plugins.kit.pacing import retrying
from asyncjobx.runner.logs.lines import Lines
from asyncjobx.runner.logs.source_reader import Reading, chunks_of, next_in_time
from asyncjobx.runner.logs.splitter import START, Block, LineSplitter, Position

_BYTES_KEPT_A_LINE = 1024


async def find_tail(
    reading: Reading, source: LogSource, wanted: int, *, ended: bool
) -> tuple[Position, int]:
    """Where the last `wanted` lines of a source start, and how many of those it has."""
    records, size = wanted + 2, max(16 * 1024, wanted * 256)
    while True:
        request = LogRequest(
            app_id=reading.app_id,
            source=source,
            since_ns=reading.query.since_ns,
            last_bytes=size,
            last_lines=records,
            uid=reading.uid,
        )
        tail = await retrying(functools.partial(_scan, reading, request, wanted, ended))
        if not tail.midway and tail.count < wanted:
            return START, tail.count  # only a read from there is told if the start has been lost
        position = tail.start()
        # A read that began midway has a cut first line, and miscounts the records of its time.
        if not tail.midway or (tail.count > wanted and position[0] != tail.first_time):
            return position, min(tail.count, wanted)
        records, size = records * 8, size * 8


class _Tail:
    """Where the last lines start, and one line more."""

    def __init__(self, reading: Reading, source: LogSource, wanted: int) -> None:
        self._lines = functools.partial(Lines, reading.handle, source, query=reading.query)
        self._wanted = wanted
        self._kept: deque[tuple[int, Callable[[int], Position]]] = deque()
        """For each block, how many lines it has, and where each of them starts."""
        self._end = START
        self.count = 0
        self.midway = False
        self.first_time: int | None = None

    def add(self, block: Block | None) -> None:
        if block:
            lines = self._lines(block)
            self._end = lines.end()
            if count := len(lines.texts):
                start: Callable[[int], Position] = functools.partial(lines.position, after=False)
                # Holding a whole block for each long line or rare match could take gigabytes.
                if len(block.data) > count * _BYTES_KEPT_A_LINE:
                    start = [*map(start, range(count))].__getitem__
                self._kept.append((count, start))
                self.count += count
            while self._kept and self.count - self._kept[0][0] > self._wanted:
                self.count -= self._kept.popleft()[0]

    def start(self) -> Position:
        surplus = max(0, self.count - self._wanted)
        for count, start in self._kept:
            if surplus < count:
                return start(surplus)
            surplus -= count
        return self._end


async def _scan(reading: Reading, request: LogRequest, wanted: int, ended: bool) -> _Tail:
    tail, splitter = _Tail(reading, request.source, wanted), LineSplitter()
    splitter.floating = True
    records = first_offset = 0
    async with contextlib.aclosing(reading.backend.scheduler.logs(request)) as items:
        while (item := await next_in_time(items)) is not None:
            if isinstance(item, LogEnd):
                ended = True
            elif not isinstance(item, LogGap) and (chunks := chunks_of(item)):
                if not records:
                    tail.first_time, first_offset = chunks[0].time_ns, chunks[0].offset or 0
                records += len(chunks)
                tail.add(splitter.feed(chunks))
                await asyncio.sleep(0)
    if ended:
        tail.add(splitter.flush())
    if tail.first_time:
        tail.midway = records == request.last_lines
    else:
        tail.midway = 0 < first_offset <= splitter.count - (request.last_bytes or 0)
    return tail
