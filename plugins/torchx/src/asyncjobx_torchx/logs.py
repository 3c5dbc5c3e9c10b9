"""Reads a TorchX scheduler's logs without holding a thread for each.

Following with `log_iter` would block a thread as long as a replica runs. So each read asks for
the log so far, and skips what the last one gave.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any

from torchx.schedulers.api import Stream

from asyncjobx.plugins import LogChunk, LogGap, LogItem, LogRequest
from asyncjobx_torchx.native import Native

_BATCH = 256 * 1024
_BATCH_TIMEOUT = 0.5  # seconds that lines wait for a batch to fill
_CUT_CHARACTER = "\ufffd".encode()
_this_thread = threading.local()


def open_log(native: Native, job_id: str, role: str, replica: int, stream: str) -> Iterable[str]:
    _stop_at_end_of_file()
    lines: Iterable[str] = native.scheduler.log_iter(
        job_id, role, replica, should_tail=False, streams=Stream(stream)
    )
    return lines


def streams_of(native: Native, job_id: str, role: str) -> tuple[str, ...]:
    """A scheduler that has no combined log raises ValueError when it is asked for one."""
    try:
        open_log(native, job_id, role, 0, "combined")
    except ValueError:
        return "stdout", "stderr"
    except Exception:
        pass  # The read reports this error.
    return ("combined",)


async def read_log(native: Native, request: LogRequest) -> AsyncGenerator[LogItem, None]:
    source = request.source
    opener = functools.partial(
        open_log, native, source.ref, str(source.role), source.replica or 0, str(source.stream)
    )
    for start in (request.offset, 0):
        read = _Read(opener, start)
        try:
            while not read.ended:
                pulling = native.logs(read.pull)
                try:
                    while not pulling.done():
                        await asyncio.wait([pulling], timeout=_BATCH_TIMEOUT)
                        while chunks := read.take():
                            yield chunks
                    pulling.result()
                finally:
                    pulling.cancel()
        finally:
            read.ended = True
        if not 0 < read.size < start:
            break
        yield LogGap("the log has begun again")
    if read.held and not request.follow:
        yield [LogChunk(read.held, read.size - len(read.held))]


class _Read:
    """One pass over a log. A thread pulls a batch at a time, so a slow reader holds none."""

    def __init__(self, opener: Callable[[], Iterable[str]], start: int) -> None:
        self.ended = False
        self.size = 0
        self.held = b""
        """What may be half a character, which the scheduler has decoded too early."""
        self._opener = opener
        self._start = start
        self._reread_at = -1
        self._lines: Iterator[str] | None = None
        self._chunks: deque[LogChunk] = deque()

    def pull(self) -> None:
        _this_thread.reading = True
        if self._lines is None:
            self._lines = iter(self._opener())
        enough = max(self.size, self._start) + _BATCH
        while self.size < enough and not self.ended:
            if (line := next(self._lines, None)) is None:
                self.ended = True
                break
            data = line if isinstance(line, bytes) else line.encode(errors="replace")
            offset = self.size - len(self.held)
            if self.held and data.startswith(_CUT_CHARACTER) and self._reread(offset):
                continue
            self.size += len(data)
            data = self.held + data
            self.held = _CUT_CHARACTER if data.endswith(_CUT_CHARACTER) else b""
            begin = max(offset, self._start)
            if data := data.removesuffix(self.held)[begin - offset :]:
                self._chunks.append(LogChunk(data, begin))

    def _reread(self, offset: int) -> bool:
        """The log may have grown in the middle of a character. A new pass would see it whole."""
        if offset < self._start or offset == self._reread_at:
            return False
        self._start = self._reread_at = offset
        self.size, self.held, self._lines = 0, b"", iter(self._opener())
        return True

    def take(self) -> list[LogChunk]:
        chunks = [self._chunks.popleft() for _ in range(len(self._chunks))]
        return chunks and [LogChunk(b"".join(chunk.data for chunk in chunks), chunks[0].offset)]


def _stop_at_end_of_file() -> None:
    """TorchX 0.7 follows log files even with `should_tail=False`. Patch that on our threads."""
    with contextlib.suppress(KeyError, AttributeError):
        _patch(sys.modules["torchx.schedulers.local_scheduler"].LogIterator)


@functools.cache
def _patch(cls: Any) -> None:
    check_finished = cls._check_finished

    def check_unless_ours(self: Any) -> None:
        if getattr(_this_thread, "reading", False):
            self._app_finished = True
        else:
            check_finished(self)

    cls._check_finished = check_unless_ours
