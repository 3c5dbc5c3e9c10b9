"""Keeps file calls from stalling the event loop, and uses a thread only where they could.

`local` uses asyncio's threads, because loading anyio's takes longer than starting a supervisor.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from asyncjobx.home.layout import is_on_local_disk
from asyncjobx.plugins.kit.pacing import calls_in_a_thread

T = TypeVar("T")
_TIME_SLICE = 0.004  # seconds of calls after which other tasks get the loop


class Disk:
    """Short reads of a local disk take less time than a trip to a thread, so they run in place."""

    def __init__(self, directory: str) -> None:
        self._inside = f"{directory}/" if is_on_local_disk(directory) else None
        self._spent = 0.0
        self._queue = asyncio.Lock()
        self._batcher = calls_in_a_thread(size=64)

    def is_quick(self, path: str) -> bool:
        return self._inside is not None and path.startswith(self._inside)

    async def read(self, path: str, call: Callable[..., T], *arguments: object) -> T:
        """`call(path, *arguments)`, which must be short."""
        if not self.is_quick(path):
            return await self.in_thread(call, path, *arguments)
        if self._spent > _TIME_SLICE:
            async with self._queue:  # so that a thousand tasks do not all resume at once
                await asyncio.sleep(0)
                self._spent = 0.0
        began = time.perf_counter()
        try:
            return call(path, *arguments)
        finally:
            self._spent += time.perf_counter() - began

    async def in_thread(self, call: Callable[..., T], *arguments: object) -> T:
        """Concurrent calls share one thread."""
        result: T = await self._batcher(partial(call, *arguments))
        return result

    async def close(self) -> None:
        await self._batcher.close()
