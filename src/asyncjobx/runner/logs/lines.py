"""Which lines a reader wants, and the batches in which they travel to it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import repeat

from asyncjobx.model.errors import UsageError
from asyncjobx.model.events import LogLine, Stream
from asyncjobx.plugins.contracts.logs import LogSource
from asyncjobx.runner.logs.splitter import Block, Position

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


class LogQuery:
    """A caller's arguments, checked. An attribute that is None selects everything."""

    def __init__(
        self,
        *,
        role: str | None = None,
        replica: int | Iterable[int] | None = None,
        attempt: int | None = None,
        streams: str | Iterable[str] | None = None,
        regex: str | re.Pattern[str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        last: int | None = None,
    ) -> None:
        try:
            self.regex = re.compile(regex) if regex else None
        except (re.error, TypeError, RecursionError, OverflowError) as error:
            raise UsageError(f"regex: cannot use {regex!r}: {error}") from None
        try:
            wanted = set(map(Stream, [streams] if isinstance(streams, str) else streams or ()))
        except ValueError:
            raise UsageError(f"streams: expected stdout, stderr or combined: {streams!r}") from None
        if last is not None and (type(last) is not int or last < 0):
            raise UsageError(f"last: expected a count of lines, not {last!r}")
        numbers = replica if replica is None or isinstance(replica, Iterable) else [replica]
        self.replicas = None if numbers is None else set(numbers)
        if not all(type(number) is int for number in self.replicas or ()):
            raise UsageError(f"replica: expected whole numbers, not {replica!r}")
        if attempt is not None and (type(attempt) is not int or attempt < 0):
            raise UsageError(f"attempt: expected a whole number from 0, not {attempt!r}")
        self.role, self.attempt, self.last = role, attempt, last
        self.streams = wanted if len(wanted) == 1 and Stream.COMBINED not in wanted else None
        self.since_ns, self.until_ns = _nanoseconds("since", since), _nanoseconds("until", until)

    def admits(self, source: LogSource) -> bool:
        return all(
            wanted is None or value in (None, *wanted) for wanted, value in self._keys(source)
        )

    def cannot_narrow(self, source: LogSource) -> bool:
        """Whether the source mixes what was asked for with other lines."""
        return any(wanted is not None and value is None for wanted, value in self._keys(source))

    def _keys(self, source: LogSource) -> list[tuple[Collection[object] | None, object]]:
        stream = None if source.stream is Stream.COMBINED else source.stream
        roles = None if self.role is None else [self.role]
        attempts = None if self.attempt is None else [self.attempt]
        return [
            (roles, source.role),
            (self.replicas, source.replica),
            (attempts, source.attempt),
            (self.streams, stream),
        ]


class Lines:
    """The wanted lines of one block. `ends` is None if all are newlines."""

    __slots__ = ("_block", "_boundaries", "_kept", "_times", "ends", "handle", "source", "texts")

    def __init__(self, handle: str, source: LogSource, block: Block, query: LogQuery) -> None:
        self.handle = handle
        self.source = source
        self._block = block
        self._boundaries: list[int] | None = None
        texts, ends = block.split()
        times = block.times()
        kept: list[int] | None = None
        if query.regex:
            search = query.regex.search
            kept = [i for i, text in enumerate(texts) if search(text)]
        if times and (query.since_ns or query.until_ns):
            low, high = query.since_ns or 0, (query.until_ns or 2**63) + 999  # whole microseconds
            kept = [
                i for i in (range(len(texts)) if kept is None else kept) if low <= times[i] <= high
            ]
        if kept is not None:
            texts = [texts[i] for i in kept]
            ends = ends and [ends[i] for i in kept]
            times = times and [times[i] for i in kept]
        self.texts, self.ends, self._times, self._kept = texts, ends, times, kept

    def objects(self, texts: Iterable[str] | None = None) -> Iterator[LogLine]:
        source = self.source
        return map(
            LogLine,
            repeat(self.handle),
            repeat(source.role),
            repeat(source.replica),
            repeat(source.attempt),
            repeat(source.stream),
            map(_datetime, self._times) if self._times else repeat(None),
            texts or self.texts,
            self.ends or repeat("\n"),
        )

    def position(self, line: int, *, after: bool) -> Position:
        """Where one of the wanted lines starts or ends."""
        line = line if self._kept is None else self._kept[line]
        if self._boundaries is None:
            self._boundaries = self._block.boundaries()
        return self._block.position(self._boundaries[line + after])

    def end(self) -> Position:
        return self._block.position(len(self._block.data))


def _nanoseconds(name: str, time: datetime | None) -> int | None:
    if time is not None and not isinstance(time, datetime):
        raise UsageError(f"{name}: expected a datetime, not {time!r}")
    return None if time is None else max(1, (time.astimezone(UTC) - _EPOCH) // _MICROSECOND * 1000)


def _datetime(nanoseconds: int) -> datetime:
    return _EPOCH + nanoseconds // 1000 * _MICROSECOND
