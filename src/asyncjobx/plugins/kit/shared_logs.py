"""Read many logs from a service that finds records by time and allows few calls."""

from __future__ import annotations

import abc
import asyncio
import contextlib
from collections.abc import AsyncGenerator, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from asyncjobx.plugins.contracts.logs import LogChunk
from asyncjobx.plugins.kit.pacing import Batcher

LogT = TypeVar("LogT")

_PIECE_BYTES = 256 * 1024
_RECORD_OVERHEAD = 100  # bytes that Python needs to hold one
_HEARTBEAT = 30.0  # seconds; the Runner treats a read that is silent for long as broken


class _Found(NamedTuple):
    chunks: list[LogChunk]
    stopped_at_ns: int | None = None
    """If the search was cut short: it has every record before this time, and no other."""


class SharedLogs(abc.ABC, Generic[LogT]):
    """Reads many logs in few searches. A subclass implements `search`.

    Readers that ask while a search is under way share the next one. A search that finds much is
    cut short, and its readers ask again. So memory is bounded, and a long log does not hold up the
    others. `LogT` is whatever names a log to the subclass.

    Args:
        logs_per_search: The most logs that the service takes in one search.
    """

    def __init__(self, *, logs_per_search: int) -> None:
        self._logs_per_search = logs_per_search
        self._batcher = Batcher(self._round)

    @abc.abstractmethod
    def search(
        self, wanted: Sequence[tuple[LogT, int]]
    ) -> AsyncGenerator[Sequence[tuple[int, LogChunk]], None]:
        """Ask the service for the records of several logs. Pace the calls here.

        Args:
            wanted: Each log, with the time in nanoseconds from which it is wanted. Earlier records
                may be yielded too, and are dropped.

        Yields:
            Pages of records, oldest first. Each record comes with its log's index in `wanted`.

        Raises:
            LookupError: Raise it to have the logs searched one by one, as when one is missing.
        """

    def group(self, log: LogT, since_ns: int) -> Hashable:
        """Only logs of one group are searched together."""
        return None

    async def read_last(self, log: LogT, since_ns: int, count: int) -> list[LogChunk] | None:
        """A long log's last `count` records, or None to have all of it read."""
        return None

    async def read(
        self, log: LogT, since_ns: int, last: int | None = None
    ) -> AsyncGenerator[list[LogChunk], None]:
        """Yield a log's records so far, in lists that `Scheduler.logs` can pass on.

        Args:
            since_ns: The time of the earliest record to give.
            last: `LogRequest.last_lines`. With it, a long log is read through `read_last`.
        """
        start: int | None = since_ns
        while start is not None:
            found = asyncio.ensure_future(self._next(log, start, last))
            try:
                while not (await asyncio.wait([found], timeout=_HEARTBEAT))[0]:
                    yield []
            finally:
                found.cancel()
                await asyncio.gather(found, return_exceptions=True)
            (chunks, start), last = found.result(), None
            for piece in _pieces(chunks):
                yield piece

    async def close(self) -> None:
        """End the reads that are under way."""
        await self._batcher.close()

    async def _next(self, log: LogT, since_ns: int, last: int | None) -> _Found:
        found = await self._batcher((log, since_ns))
        if last and found.stopped_at_ns is not None:
            tail = await self.read_last(log, since_ns, last)
            return found if tail is None else _Found(tail)
        return found

    async def _round(self, wanted: list[tuple[LogT, int]]) -> list[_Found | Exception]:
        groups: dict[Hashable, list[int]] = {}
        for index, (log, since_ns) in enumerate(wanted):
            groups.setdefault(self.group(log, since_ns), []).append(index)
        answers: dict[int, _Found | Exception] = {}

        async def answer(indices: list[int]) -> None:
            try:
                found = await self._collect([wanted[index] for index in indices])
                answers.update(zip(indices, found, strict=True))
            except Exception as error:
                if isinstance(error, LookupError) and len(indices) > 1:
                    await asyncio.gather(*(answer([index]) for index in indices))
                else:
                    answers.update(dict.fromkeys(indices, error))

        size = self._logs_per_search
        searches = (g[at : at + size] for g in groups.values() for at in range(0, len(g), size))
        await asyncio.gather(*map(answer, searches))
        return [answers[index] for index in range(len(wanted))]

    async def _collect(self, wanted: list[tuple[LogT, int]]) -> list[_Found]:
        records: list[list[LogChunk]] = [[] for _ in wanted]
        earliest, size = min(since_ns for _, since_ns in wanted), 0
        async with contextlib.aclosing(self.search(wanted)) as pages:
            async for page in pages:
                for index, chunk in page:
                    if _time(chunk) >= wanted[index][1]:
                        records[index].append(chunk)
                    size += len(chunk.data) + _RECORD_OVERHEAD
                if page and size > _PIECE_BYTES and (stop := _time(page[-1][1])) > earliest:
                    # More records may have this same time, so the next search takes them all.
                    return [
                        _Found([c for c in chunks if _time(c) < stop], max(stop, since_ns))
                        for chunks, (_, since_ns) in zip(records, wanted, strict=True)
                    ]
        return [_Found(chunks) for chunks in records]


def _time(chunk: LogChunk) -> int:
    return chunk.time_ns or 0


def _pieces(chunks: list[LogChunk]) -> Iterator[list[LogChunk]]:
    """Split into pieces. There is always one, which shows the Runner that the read is alive."""
    start = size = 0
    for end, chunk in enumerate(chunks[:-1], 1):
        size += len(chunk.data)
        if size >= _PIECE_BYTES:
            yield chunks[start:end]
            start, size = end, 0
    yield chunks[start:]
