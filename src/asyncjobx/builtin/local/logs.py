"""Reads and follows log files, holding no descriptor between reads."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator
from typing import NamedTuple

from asyncjobx.builtin.local import inotify
from asyncjobx.builtin.local.disk import Disk
from asyncjobx.builtin.local.records import journal
from asyncjobx.builtin.local.records.state import State
from asyncjobx.builtin.local.sweep import Sweep, size_of
from asyncjobx.model.errors import HomeError, UnknownAppError
from asyncjobx.model.events import Stream
from asyncjobx.plugins.contracts.logs import (
    LogChunk,
    LogGap,
    LogIdle,
    LogItem,
    LogRequest,
    LogSource,
)

_CHUNK = 64 * 1024
# Up to this many reads stay open while they wait, which delivers a line a third sooner. The rest
# end with `LogIdle`, which takes less memory.
_OPEN_WAITS = 16


class _File(NamedTuple):
    path: str
    written_here: bool  # inotify does not see writes from other hosts
    app_folder: str
    token: str


def sources_of(state: State, folder: str, *, written_here: bool) -> list[LogSource]:
    logs, sources = state.claim.get("logs") or folder, []
    for replica in state.replicas:
        for attempt in range(replica.attempt + 1):
            for stream in (Stream.STDOUT, Stream.STDERR):
                name = f"{replica.file_stem(attempt)}.{stream}"
                # The garbage collector stops visiting a plain tuple, but not a named one.
                file = tuple(_File(f"{logs}/{name}", written_here, folder, state.token))
                sources.append(
                    LogSource(name, replica.role_name, replica.number, attempt, stream, file)
                )
    return sources


class LogReader:
    def __init__(self, disk: Disk, events: inotify.Inotify, sweep: Sweep) -> None:
        self._disk = disk
        self._events = events
        self._sweep = sweep
        self._open_waits = 0

    async def read(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        file = _File(*request.source.ref)
        offset, last_bytes = request.offset, request.last_bytes
        end, uid = None, request.uid or file.token
        while True:
            try:
                data, start, size = await self._disk.read(file.path, _read, offset, last_bytes)
                # Check the run after the read: if it still has the id, the bytes were its own.
                token = await self._disk.read(file.app_folder, journal.read_token)
            except OSError as error:
                raise HomeError(f"cannot read a log: {error}") from error
            if token not in (uid, None):
                raise UnknownAppError(f"local:///{request.app_id}")
            if size is None and not request.follow:
                folder = os.path.dirname(file.path)
                if not await self._disk.read(folder, os.path.isdir):
                    yield LogGap(f"{folder} has been removed")
            if start < offset:
                yield LogGap("the log file was truncated")
            if data or start < offset:
                yield LogChunk(data, start)
            offset, last_bytes = start + len(data), None
            del data
            if not request.follow:
                end = (size or 0) if end is None else end  # a job may print faster than we read
                if offset >= min(end, size or 0):
                    return
            elif offset >= (size or 0):
                await asyncio.sleep(0)  # the reader gets its lines first
                change = await self._change(file, size)
                if not offset or self._open_waits >= _OPEN_WAITS:
                    yield LogIdle(change)
                    return
                self._open_waits += 1
                try:
                    await change
                finally:
                    self._open_waits -= 1

    async def _change(self, file: _File, size: int | None) -> asyncio.Future[None]:
        """Done when the file's size may no longer be `size`; None stands for no file."""
        change = None
        if file.written_here and size is None:
            change = self._events.next_event(os.path.dirname(file.path), inotify.CREATE)
        elif file.written_here:
            change = self._events.next_event(file.path, inotify.MODIFY)
        if change is None:
            return self._sweep.until(lambda: size_of(file.path) != size)
        changed = True
        try:
            changed = await self._disk.read(file.path, size_of) != size
        finally:
            if changed:
                change.wake()
        return change


def _read(path: str, offset: int, last_bytes: int | None) -> tuple[bytes, int, int | None]:
    """Some bytes, where they start, and the size of the file if there is one."""

    def read(descriptor: int) -> tuple[bytes, int, int]:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        start = offset if offset <= size else 0
        if last_bytes is not None:
            start = max(start, size - last_bytes)
        return os.pread(descriptor, min(_CHUNK, size - start), start), start, size

    return journal.read_file(path, read) or (b"", offset, None)
