"""Runs a coroutine for Hydra, whose calls block even where an event loop is running."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`. In a notebook this thread has a loop already, so it uses another thread."""
    if not _has_running_loop():
        return asyncio.run(coroutine)
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    # An interrupted `Thread.join` can take the thread for ended, and this is safe to interrupt.
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def serve() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.put(None)

    try:
        threading.Thread(target=serve, name="asyncjobx-hydra", daemon=True).start()
        while not loop.is_closed():
            with contextlib.suppress(queue.Empty):
                ended.get(timeout=0.2)  # a signal that comes just before it does not wake it
    except KeyboardInterrupt:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(task.cancel)
            ended.get()
        raise
    return task.result()


def _has_running_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
