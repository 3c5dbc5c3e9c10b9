"""Background tasks that belong to an object, not to the task that made it.

A task group would tie a Runner to the task that entered it, and would cancel that task when a
child fails. A Runner may do neither.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, TypeVar

from asyncjobx.model.errors import AsyncJobXError, PluginError

T = TypeVar("T")
log = logging.getLogger("asyncjobx")


class Tasks:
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

    async def cancel(self) -> None:
        """Cancel all, and wait for them even inside a cancelled scope."""
        with shielded():
            while self._running:
                for task in self._running:
                    task.cancel()
                # Bounded, so that a task which swallows a cancellation gets another.
                await self.join(timeout=2)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, AsyncJobXError):  # those are answers to a caller
            log.error("a background task failed", exc_info=error)


class SharedCalls(Tasks):
    """Concurrent callers with one key share one task, which a cancelled caller leaves running.

    Behind a lock they would leave one by one, and then be too far apart to share a poll.
    """

    def __init__(self) -> None:
        super().__init__()
        self._by_key: dict[Hashable, asyncio.Task[Any]] = {}

    async def call(
        self, key: Hashable, work: Callable[..., Coroutine[Any, Any, T]], *arguments: object
    ) -> T:
        task = self._by_key.get(key)
        if task is None:
            task = self._by_key[key] = self.spawn(work(*arguments))
            task.add_done_callback(lambda _: self._by_key.pop(key))
        result: T = await asyncio.shield(task)
        return result


def shielded() -> contextlib.AbstractContextManager[object]:
    """Lets clean-up wait inside a cancelled anyio scope, which would cancel every `await`.

    A program that has not imported anyio has no such scope, and is spared the slow import. Nor
    has one in which another thread is still importing anyio or its asyncio backend.
    """
    backend = sys.modules.get("anyio._backends._asyncio")
    scope = getattr(backend, "backend_class", None) and sys.modules["anyio"].CancelScope
    return scope(shield=True) if scope else contextlib.nullcontext()


def translated(error: Exception, owner: object) -> AsyncJobXError:
    """`error` if it is one of ours; else a `PluginError` that names the plugin at fault."""
    if isinstance(error, AsyncJobXError):
        return error
    fault = PluginError(f"{owner} failed: {type(error).__name__}: {error}")
    fault.__cause__ = error
    return fault


async def wait_for(event: asyncio.Event, timeout: float | None) -> None:
    """Wait until `event` is set or the time is up."""
    if timeout is None or event.is_set():
        await event.wait()
        return
    try:
        async with asyncio.timeout(timeout):
            await event.wait()
    except TimeoutError:
        pass
