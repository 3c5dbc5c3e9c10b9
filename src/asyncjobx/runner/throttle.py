"""Spreads a burst of work over iterations of the event loop."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

_PER_ITERATION = 16  # each does some tenths of a millisecond of work


class Throttle:
    """Lets a few callers go on in each iteration, in order of arrival.

    A thousand tasks that become ready together would otherwise all run before any other event.
    While it is paused, nobody goes on.
    """

    def __init__(self) -> None:
        self._left = _PER_ITERATION
        self._paused = False
        self._queue: deque[Callable[[], object]] = deque()

    def call(self, callback: Callable[[], object]) -> None:
        """Call it now or later. Unlike `wait`, this needs no task meanwhile."""
        self._queue.append(callback)
        self._release()

    async def wait(self) -> None:
        if self._is_open() and not self._queue:
            self._count()
            return
        released = asyncio.get_running_loop().create_future()
        self._queue.append(lambda: None if released.done() else released.set_result(None))
        await released

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        self._release()

    def _is_open(self) -> bool:
        return self._left > 0 and not self._paused

    def _release(self) -> None:
        while self._queue and self._is_open():
            self._count()
            self._queue.popleft()()

    def _count(self) -> None:
        self._left -= 1
        if not self._left:
            asyncio.get_running_loop().call_soon(self._refill)

    def _refill(self) -> None:
        self._left = _PER_ITERATION
        self._release()
