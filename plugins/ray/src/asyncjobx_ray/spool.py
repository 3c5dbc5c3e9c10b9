"""Holds the sources of one job's log, so that Ray sends it once however many read it."""

from __future__ import annotations

import asyncio
import os
import tempfile
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from typing import IO

from asyncjobx import BackendRefusedError

_IN_MEMORY = 128 * 1024


@dataclass
class _Source:
    extents: list[tuple[int, int, int]] = field(default_factory=list)
    """For each stored part: its offset in the source, its place in the file, and its length."""
    stored: int = 0
    recent: bytearray = field(default_factory=bytearray)


class Spool:
    """Recent bytes stay in memory, and the rest go to a nameless temporary file."""

    def __init__(self) -> None:
        self._sources: defaultdict[str, _Source] = defaultdict(_Source)
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._writing = asyncio.Lock()
        self.total = 0

    def size(self, key: str) -> int:
        source = self._sources[key]
        return source.stored + len(source.recent)

    def add(self, key: str, offset: int, data: bytes) -> None:
        """Repeats are dropped. `offset` is never beyond the source's end."""
        new = data[self.size(key) - offset :]
        self._sources[key].recent += new
        self.total += len(new)

    async def flush(self) -> None:
        async with self._writing:
            if self.total - self._file_size <= _IN_MEMORY:
                return
            moving = [(s, len(s.recent)) for s in self._sources.values() if s.recent]
            try:
                await asyncio.to_thread(self._write, b"".join(s.recent for s, _ in moving))
            except OSError as error:
                raise BackendRefusedError(f"cannot spool the job's log: {error}") from error
            for source, length in moving:
                source.extents.append((source.stored, self._file_size, length))
                source.stored += length
                self._file_size += length
                del source.recent[:length]

    async def read(self, key: str, offset: int) -> bytes:
        source = self._sources[key]
        if offset >= source.stored or self._file is None:
            return bytes(source.recent[offset - source.stored :])
        index = bisect_right(source.extents, offset, key=lambda extent: extent[0]) - 1
        start, place, length = source.extents[index]
        skip = offset - start
        return await asyncio.to_thread(os.pread, self._file.fileno(), length - skip, place + skip)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write(self, data: bytes) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        self._file.seek(self._file_size)
        self._file.write(data)
        self._file.flush()
