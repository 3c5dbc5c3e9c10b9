"""Background tasks that belong to an object, and the errors of the plugins that they call.

These are plain asyncio tasks, because every `run`, submit and followed log uses them. Importing
anyio's task groups would take `run` past its start-up target, and their tasks cost more to make.
The same import cost is why the Runner's blocking work goes through `asyncio.to_thread`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
)
from typing import Any, TypeVar

from asyncjobx.model.errors import AsyncJobXError, PluginError

T = TypeVar("T")
TIME_SLICE = 0.002  # seconds that a task with a backlog may keep the event loop
log = logging.getLogger("asyncjobx")


class Tasks:
    """Unlike in a task group, a task that fails cancels no other."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __bool__(self) -> bool:
        return bool(self._running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def join(self, timeout: float | None = None) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=timeout)

    async def finish(self) -> None:
        """Give the tasks a minute to end, and cancel the rest."""
        await self.join(timeout=60)
        await self.cancel()

    async def cancel(self) -> None:
        """Cancel all, and wait for them even inside a cancelled scope."""
        while self._running:
            for task in self._running:
                task.cancel()
            # The timeout gives a task that swallows a cancellation another one.
            await wait_shielded(lambda: self.join(timeout=2))

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, AsyncJobXError):  # a caller gets our own errors
            log.error("a background task failed", exc_info=error)


class SharedCalls(Tasks):
    """Concurrent callers with one key share one task, which a cancelled caller leaves running.

    With a lock they would finish one by one, and then be too far apart to share a poll.
    """

    def __init__(self) -> None:
        super().__init__()
        self._by_key: dict[Hashable, asyncio.Task[Any]] = {}

    async def call(
        self, key: Hashable, work: Callable[..., Coroutine[Any, Any, T]], *arguments: object
    ) -> T:
        task = self._by_key.get(key)
        # A finished task stays listed until its callback runs. A caller that repeats the call
        # would get its old result without ever yielding to the event loop.
        if task is None or task.done():
            task = self._by_key[key] = self.spawn(work(*arguments))
            task.add_done_callback(functools.partial(self._unlist, key))
        result: T = await asyncio.shield(task)
        return result

    def _unlist(self, key: Hashable, task: asyncio.Task[Any]) -> None:
        if self._by_key.get(key) is task:
            del self._by_key[key]


async def sliced(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a turn for other tasks whenever the loop over them has had a time slice."""
    slice_ends = time.monotonic() + TIME_SLICE
    for item in items:
        yield item
        if time.monotonic() > slice_ends:
            await asyncio.sleep(0)
            slice_ends = time.monotonic() + TIME_SLICE


def shielded() -> contextlib.AbstractContextManager[object]:
    """Lets clean-up wait inside a cancelled anyio scope, which would cancel every `await`."""
    import anyio

    return anyio.CancelScope(shield=True)


async def wait_shielded(wait: Callable[[], Awaitable[object]]) -> None:
    """Like `with shielded(): await wait()`, for a `wait` that is safe to repeat.

    It imports anyio only once it is cancelled, so that a plain `run` never does.
    """
    try:
        await wait()
    except asyncio.CancelledError:
        import anyio

        if anyio.current_effective_deadline() != -math.inf:  # no scope has cancelled it
            raise
        with shielded():
            await wait()


def translated(error: Exception, owner: object) -> AsyncJobXError:
    """`error` if it is one of ours; else a `PluginError` that names the plugin at fault."""
    if isinstance(error, AsyncJobXError):
        return error
    fault = PluginError(f"{owner} failed: {type(error).__name__}: {error}")
    fault.__cause__ = error
    return fault


@contextlib.contextmanager
def plugin_errors(owner: object) -> Iterator[None]:
    """Wraps a call to a plugin, so that only our own errors come out."""
    try:
        yield
    except AsyncJobXError:
        raise
    except Exception as error:
        raise translated(error, owner) from error
