"""Lets a test, on any thread, wake the Runners that wait for a `FakeScheduler`."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable


class Waits(dict[int, asyncio.Future[None]]):
    """One future for each thing that a Runner waits for. A test may `wake` from any thread."""

    def when(self, key: int, ready: Callable[[], object]) -> asyncio.Future[None]:
        """Done soon if `ready` holds, or else at the next `wake`."""
        if (waiter := self.get(key)) is None:
            waiter = self[key] = _Waiter()
            waiter.waits, waiter.key = self, key
        if ready():
            self.wake(key)
        return waiter

    async def until(self, key: int, ready: Callable[[], object]) -> None:
        while not ready():
            await asyncio.wait([self.when(key, ready)])

    def wake(self, key: int) -> None:
        if waiter := self.pop(key, None):
            with contextlib.suppress(RuntimeError):  # its loop is closed
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)


class _Waiter(asyncio.Future[None]):
    __slots__ = ("key", "waits")
    key: int
    waits: Waits

    def cancel(self, msg: object = None) -> bool:
        if self.waits.get(self.key) is self:
            self.waits.pop(self.key, None)
        return super().cancel(msg)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
