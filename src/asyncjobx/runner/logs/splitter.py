"""Cuts a log's bytes into lines, and knows the position after each.

A position is `(time, count)`: so many bytes into the records of that time. A log that is placed
by offset has the time 0 throughout, so one rule resumes both kinds.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Any

from asyncjobx.plugins.contracts.logs import LogChunk

MAX_LINE = 1024 * 1024
Position = tuple[int, int]
START: Position = (0, 0)
_Mark = tuple[int, int, int]  # an index into the data, and the position there
_index = itemgetter(0)


@dataclass(slots=True)
class Block:
    """Whole lines, still as bytes. Only the last may lack its end."""

    data: bytes
    marks: list[_Mark]

    def split(self) -> tuple[list[str], list[str] | None]:
        """The lines' texts and their ends, which are None if all are newlines."""
        data = self.data
        if data.endswith(b"\n") and len(data) <= MAX_LINE and b"\r" not in data:
            texts = data.decode(errors="replace").split("\n")
            texts.pop()
            return texts, None
        pieces = self._pieces()
        return [t.decode(errors="replace") for t, _ in pieces], [e.decode() for _, e in pieces]

    def boundaries(self) -> list[int]:
        """Where each line starts in the data, and where the last one ends."""
        return [0, *accumulate(len(text) + len(end) for text, end in self._pieces())]

    def position(self, boundary: int) -> Position:
        at, time, count = self.marks[max(0, bisect_left(self.marks, boundary, key=_index) - 1)]
        return time, count + boundary - at

    def times(self) -> list[int] | None:
        """When each line was begun, in nanoseconds, if the log tells."""
        if not self.marks[0][1]:
            return None
        starts = self.boundaries()[:-1]
        return [self.marks[bisect_right(self.marks, s, key=_index) - 1][1] for s in starts]

    def _pieces(self) -> list[tuple[bytes, bytes]]:
        pieces = []
        for line in self.data.splitlines(keepends=True):
            text, start = line.rstrip(b"\r\n"), 0
            while len(text) - start > MAX_LINE:
                cut = _cut(text, start)
                pieces.append((text[start:cut], b""))
                start = cut
            pieces.append((text[start:], line[len(text) :]))
        return pieces


class LineSplitter:
    """Takes chunks, repeated ones too, and gives each byte once, in blocks of whole lines."""

    def __init__(self, position: Position = START) -> None:
        self.time, self.count = position
        """Just after the last byte taken, which may still wait for the end of its line."""
        self.floating = False
        """Accept whatever offset the next chunk has, without counting a gap."""
        self.skipped = 0
        """Bytes that the chunks jumped over."""
        self._replayed = 0  # bytes of `time` that this read has brought
        self._pending = bytearray()
        self._marks: list[_Mark] = []

    def pack(self) -> tuple[Any, ...]:
        """Its state between two reads, as plain values."""
        return self.time, self.count, self.floating, bytes(self._pending), *self._marks

    @classmethod
    def unpack(cls, packed: Sequence[Any]) -> LineSplitter:
        splitter = cls()
        splitter.time, splitter.count, splitter.floating, pending, *splitter._marks = packed
        splitter._pending += pending
        return splitter

    def reopen(self) -> None:
        self._replayed = 0

    def feed(self, chunks: Sequence[LogChunk]) -> Block | None:
        pending = self._pending
        if len(chunks) == 1 and not (pending or self.floating):
            data, offset, time = chunks[0]
            if offset == self.count and not time and data.endswith(b"\n"):  # nothing to cut
                self.count += len(data)
                return Block(data, [(0, self.time, offset)])
        searched = max(0, len(pending) - 1)
        for data, offset, time in chunks:
            if data := self._new_by_time(data, time) if time else self._new_by_offset(data, offset):
                mark = self._marks[-1] if self._marks else None
                implied = mark and (mark[1], mark[2] + len(pending) - mark[0])
                if implied != (self.time, self.count):
                    self._marks.append((len(pending), self.time, self.count))
                pending += data
                self.count += len(data)
        # A last \r waits: whether \n follows must not depend on where the reads were cut.
        end = 1 + max(pending.rfind(b"\n", searched), pending.rfind(b"\r", searched, -1))
        while len(pending) - pending.endswith(b"\r") - end > MAX_LINE:
            end = _cut(pending, end)
        return self._take(end)

    def flush(self) -> Block | None:
        """The unfinished last line of a log that has ended."""
        return self._take(len(self._pending))

    def _new_by_offset(self, data: bytes, offset: int | None) -> bytes:
        if offset is None:
            raise ValueError("a LogChunk needs an offset or a time")
        if self.floating:
            self.floating, self.count = False, offset
        elif offset > self.count:
            self.skipped += offset - self.count
            self.count = offset
        return data[self.count - offset :]

    def _new_by_time(self, data: bytes, time: int) -> bytes:
        if not data:
            return data
        if time > self.time:
            self.time, self.count, self._replayed = time, 0, 0
        elif time < self.time and not self._replayed:
            return b""
        # A record whose clock went backwards counts as part of the time before it.
        known = max(0, self.count - self._replayed)
        self._replayed += len(data)
        return data[known:]

    def _take(self, end: int) -> Block | None:
        if not end:
            return None
        marks = self._marks
        block = Block(bytes(self._pending[:end]), marks[: bisect_left(marks, end, key=_index)])
        del self._pending[:end]
        rest = marks[bisect_right(marks, end, key=_index) - 1 :] if self._pending else []
        self._marks = [(max(0, at - end), t, n + max(0, end - at)) for at, t, n in rest]
        return block


def _cut(data: bytes | bytearray, start: int) -> int:
    """The end of the piece of a long line that begins at `start`, never inside a character."""
    limit = start + MAX_LINE
    return next((cut for cut in range(limit, limit - 4, -1) if data[cut] & 0xC0 != 0x80), limit)
