"""Takes the timestamps off a pod's log, however its bytes are cut."""

from __future__ import annotations

import functools
import re
from datetime import datetime

from asyncjobx.plugins import LogChunk

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) ")
_LONGEST_STAMP = 36
_LONGEST_ERROR = 500


class StampedLines:
    """A line becomes one chunk, or several if it comes in parts."""

    def __init__(self) -> None:
        self._time = 0  # of the line that is under way
        self._start = b""  # of a line, too short to hold its stamp
        self._error_text = b""

    def feed(self, data: bytes) -> list[LogChunk]:
        chunks = []
        data, self._start, at = self._start + data, b"", 0
        while at < len(data):
            end = data.find(b"\n", at) + 1
            if not self._time:
                if stamp := _STAMP.match(data, at):
                    self._time, at = _nanoseconds(*stamp.groups()), stamp.end()
                elif not end and len(data) - at < _LONGEST_STAMP:
                    self._start = data[at:]
                    break
                self._time = self._time or -1
            piece = data[at : end or None]
            if self._time < 0:
                self._error_text = (self._error_text + piece)[:_LONGEST_ERROR]
            elif piece:
                chunks.append(LogChunk(piece, None, self._time))
            at = end or len(data)
            if end:
                self._time = 0
        return chunks

    def error_text(self) -> str:
        """Text without a stamp: kubelet reports errors in the body of a successful reply."""
        return (self._error_text + self._start).decode(errors="replace").strip()


def _nanoseconds(second: bytes, fraction: bytes | None, zone: bytes) -> int:
    seconds = _seconds(second + zone)
    return seconds * 10**9 + int((fraction or b"").ljust(9, b"0")) if seconds > 0 else 0


@functools.lru_cache(maxsize=1024)
def _seconds(stamp: bytes) -> int:
    try:
        return int(datetime.fromisoformat(stamp.decode()).timestamp())
    except ValueError:
        return 0
