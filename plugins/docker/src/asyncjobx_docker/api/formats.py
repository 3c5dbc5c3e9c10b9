"""Reads the daemon's formats: JSON streams, log frames and times. Does no I/O."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from asyncjobx import AsyncJobXError, BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import LogChunk

_LONGEST_RECORD = 16 << 20
_TIME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)", re.ASCII)
_ERROR_STREAM = 3


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns what a reply of the wrong shape raises into our own error."""
    try:
        yield
    except AsyncJobXError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise BackendUnavailableError(f"cannot read {what} from Docker: {error!r:.200}") from error


def parse_time(text: str) -> int:
    """An RFC 3339 time, in nanoseconds."""
    with reading("a time"):
        if not (parts := _TIME.fullmatch(text)):
            raise ValueError(text)
        return _seconds(parts[1] + parts[3]) * 10**9 + int((parts[2] or "").ljust(9, "0"))


@functools.lru_cache(maxsize=64)
def _seconds(text: str) -> int:
    return int(datetime.fromisoformat(text).timestamp())


class JsonLines:
    """Cuts a stream into objects, one a line."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[dict[str, Any]]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        with reading("a stream"):
            if len(self._rest) > _LONGEST_RECORD:
                raise ValueError("a line has no end")
            return [{**json.loads(line.decode(errors="replace"))} for line in lines if line.strip()]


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
                raise BackendUnavailableError("Docker sent a log frame that is none")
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
