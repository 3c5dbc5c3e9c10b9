"""Reads the daemon's formats: replies, times and log frames. Does no I/O."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import LogChunk, parse_time_ns, reading_reply

_LONGEST_RECORD = 16 << 20
_ERROR_STREAM = 3


def reading(what: str) -> AbstractContextManager[None]:
    """The kit's `reading_reply`, with Docker's name in the message."""
    return reading_reply(f"{what} from Docker")


def parse_time(text: str) -> int:
    """An RFC 3339 time, in nanoseconds."""
    if (time := parse_time_ns(text)) is None:
        raise BackendUnavailableError(f"cannot read a time from Docker: {text!r:.200}")
    return time


def checked_time(seconds: Any) -> float:
    if not 0 <= float(seconds) < 2**37:
        raise ValueError(f"{seconds} is no time")
    return float(seconds)


class LogFrames:
    """Cuts a log into records. Each is a frame: stream, three zeros, size, then `TIME TEXT`.

    A long line comes as several records, each with a time of its own.
    """

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[LogChunk]:
        data, start, records = self._rest + data, 0, []
        while len(data) - start >= 8:
            stream, size = data[start], int.from_bytes(data[start + 4 : start + 8])
            if stream > _ERROR_STREAM or size > _LONGEST_RECORD:
                raise BackendUnavailableError("Docker sent a malformed log frame")
            if len(data) < (end := start + 8 + size):
                break
            frame, start = data[start + 8 : end], end
            if stream == _ERROR_STREAM:
                raise BackendRefusedError(frame.decode(errors="replace").strip())
            time, _, text = frame.partition(b" ")
            if text:
                records.append(LogChunk(text, time_ns=max(1, parse_time(time.decode("latin-1")))))
        self._rest = data[start:]
        return records

    def end(self) -> None:
        if self._rest:
            raise BackendUnavailableError("Docker's log ended inside a frame")
