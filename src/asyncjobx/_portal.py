"""An event loop in a daemon thread, for blocking callers.

This is not anyio's `BlockingPortal`, which shares locks between the caller and the loop: a Ctrl-C
at the wrong moment leaves one held, and the loop then hangs. `test_ctrl_c_at_any_line...` shows it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import queue
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import anyio.to_thread

from asyncjobx.model.errors import RunnerClosedError, UsageError

T = TypeVar("T")
# How many of a task's cancellations have interrupted a call. Its clean-up may then call again.
_RAISED: WeakKeyDictionary[asyncio.Task[Any], int] = WeakKeyDictionary()


class Portal:
    """`cleanup` runs on the loop before it stops."""

    def __init__(self, cleanup: Callable[[], Awaitable[object]]) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_AnyioExecutor())
        self._stopping = asyncio.Event()
        self._stopped = False
        self._thread = threading.Thread(
            target=self._serve, args=[cleanup], name="asyncjobx", daemon=True
        )
        self._thread.start()

    def call(self, function: Callable[[], Awaitable[T]], *, endless: bool = False) -> T:
        """Await `function()` on the loop. An interrupt here cancels it there.

        An `endless` call may wait for ever, so it also obeys a Ctrl-C that came just before it.
        """
        if os.getpid() != self._pid:
            raise UsageError("this Runner was made before a fork: make another in this process")
        if threading.current_thread() is self._thread:
            raise UsageError("a blocking Runner cannot be called from its own hooks or components")
        outcome: Future[T] = Future()
        ready: queue.SimpleQueue[object] = queue.SimpleQueue()  # safe to interrupt
        outcome.add_done_callback(ready.put)
        try:
            self._soon(_start, function, outcome)
            _block(ready, lambda: self._stopped, endless)
        except BaseException:
            self._soon(outcome.cancel)
            raise
        if not outcome.done() or outcome.cancelled():
            raise RunnerClosedError
        return outcome.result()

    def start(self, function: Callable[[], Awaitable[object]]) -> None:
        """Await `function()` on the loop, with nobody waiting. Safe in a finalizer."""
        self._soon(lambda: _start(function, Future()))

    def stop(self) -> None:
        """Begin to close. Safe in a finalizer."""
        self._soon(self._stopping.set)

    def close(self, timeout: float | None = None) -> None:
        self.stop()
        if os.getpid() == self._pid and threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def _soon(self, callback: Callable[..., object], *arguments: object) -> None:
        if os.getpid() == self._pid:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(callback, *arguments)

    def _serve(self, cleanup: Callable[[], Awaitable[object]]) -> None:
        async def live() -> None:
            await self._stopping.wait()
            await cleanup()

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(live())
        finally:
            self._stopped = True


class _AnyioExecutor(ThreadPoolExecutor):
    """Sends `asyncio.to_thread` to anyio's workers, which are daemons if the loop's thread is.

    The standard executor joins its threads at exit, and refuses work from `atexit` handlers.
    """

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        call = functools.partial(fn, *args, **kwargs)
        return _start(lambda: anyio.to_thread.run_sync(call, abandon_on_cancel=True), Future())


def _start(function: Callable[[], Awaitable[T]], outcome: Future[T]) -> Future[T]:
    """Run `function` in a task of the running loop. Cancelling `outcome` cancels the task."""

    async def run() -> None:
        try:
            result = await function()
        except asyncio.CancelledError:
            outcome.cancel()
        except BaseException as error:  # a SystemExit would otherwise end the loop
            if outcome.set_running_or_notify_cancel():
                outcome.set_exception(error)
        else:
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(result)

    task = asyncio.create_task(run())
    # It does not ask `outcome` why it is done: an interrupted caller may hold its lock by then.
    outcome.add_done_callback(lambda _: task.cancel())
    return outcome


def _block(ready: queue.SimpleQueue[object], give_up: Callable[[], bool], endless: bool) -> None:
    """Wait for an item. Under `asyncio.run`, Ctrl-C only cancels the task that we block."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    handled = task.cancelling() if task else 0
    if task and endless and not _is_handling_cancellation():
        handled = _RAISED.get(task, 0)
    while not give_up():
        with contextlib.suppress(queue.Empty):
            ready.get(timeout=0.2)
            return
        if task and task.cancelling() > handled:
            _RAISED[task] = task.cancelling()
            raise asyncio.CancelledError


def _is_handling_cancellation() -> bool:
    error = sys.exception()
    while error and not isinstance(error, asyncio.CancelledError):
        error = error.__context__
    return error is not None
