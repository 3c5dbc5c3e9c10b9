"""The threads that TorchX's blocking calls run on."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonPool:
    """At most `size` threads, which live only while there are calls.

    The standard executor's threads and anyio's are joined at exit, which a call that hangs would
    prevent. anyio's limits also belong to one event loop, and end when a caller is cancelled.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        self._idle = size
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def start(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._calls.append((future, functools.partial(function, *arguments)))
            if self._idle:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._idle -= 1
        return future

    def __call__(self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        """Cancelling the result drops a call that has not begun, and lets another finish."""
        return asyncio.wrap_future(self.start(function, *arguments))

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._idle += 1
                    return
                future, call = self._calls.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(_catchable(error))


def _catchable(error: BaseException) -> Exception:
    """A plugin's `sys.exit()` would end the event loop, and a future rejects StopIteration."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(repr(error))
