"""One polling loop for all the conditions that no event reports."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Hashable

from asyncjobx.builtin.local.disk import Disk
from asyncjobx.builtin.local.records.journal import read_file

_Entry = tuple[Callable[[], bool], Callable[[], None]]


class Sweep:
    """Pauses for `pause` seconds, or as long as it takes to stay within `share` of a core."""

    def __init__(self, disk: Disk, *, pause: float, share: float) -> None:
        self._disk = disk
        self._pause = pause
        self._share = share
        self._entries: dict[Hashable, _Entry] = {}
        self._task: asyncio.Task[None] | None = None

    def add(self, key: Hashable, check: Callable[[], bool], then: Callable[[], None]) -> None:
        """Call `then` once, when `check`, which may block, holds or raises."""
        self._entries[key] = check, then
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    def until(self, check: Callable[[], bool]) -> asyncio.Future[None]:
        met: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.add(met, check, lambda: None if met.done() else met.set_result(None))
        met.add_done_callback(self.discard)
        return met

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    async def close(self) -> None:
        self._entries.clear()
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        cost = 0.0
        while self._entries:
            await asyncio.sleep(max(self._pause, cost / self._share))
            met, cost = await self._disk.in_thread(_check_all, self._entries.copy())
            for key, entry in met:
                if self._entries.get(key) is entry:
                    del self._entries[key]
                    entry[1]()


def size_of(path: str) -> int | None:
    """Opens the file, as NFS answers a bare `stat` from its cache."""
    return read_file(path, lambda descriptor: os.fstat(descriptor).st_size)


def _check_all(entries: dict[Hashable, _Entry]) -> tuple[list[tuple[Hashable, _Entry]], float]:
    met, began = [], time.thread_time()
    for key, entry in entries.items():
        try:
            if not entry[0]():
                continue
        except OSError:
            pass  # the callback's own read will get the same error, and can report it
        met.append((key, entry))
    return met, time.thread_time() - began
