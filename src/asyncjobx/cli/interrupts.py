"""Handles Ctrl-C, which asyncio delivers as a cancellation, and a closed stdout pipe."""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import signal
import stat
import threading
import time
from collections.abc import Iterator
from types import FrameType

from asyncjobx.cli.output import say, stdout

INTERRUPTED = 130
_REPEAT_SECONDS = 0.2


@contextlib.contextmanager
def repeats_ignored() -> Iterator[None]:
    """Treat SIGINTs that come together as one Ctrl-C.

    `timeout`, `sudo` and their like pass on a signal that the process group has had already, and a
    second one would end the command before it has tidied up.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    quiet_until = 0.0

    def first_only(number: int, frame: FrameType | None) -> None:
        nonlocal quiet_until
        if time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + _REPEAT_SECONDS
            handler(number, frame)

    signal.signal(signal.SIGINT, first_only)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def on_interrupt(message: str) -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        say(message)
        raise


def uncancel() -> None:
    """Go on after a Ctrl-C, to tidy up. A second one ends the command."""
    if task := asyncio.current_task():
        task.uncancel()


@contextlib.contextmanager
def while_read() -> Iterator[None]:
    """Raises `BrokenPipeError` once stdout's reader has gone, even with nothing to write."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    try:
        pipe = stdout().fileno()
        is_pipe = stat.S_ISFIFO(os.fstat(pipe).st_mode)
    except OSError:
        is_pipe = False
    if not (is_pipe and task and hasattr(select, "epoll")):
        yield
        return
    gone = False

    def hang_up() -> None:
        nonlocal gone
        gone = True
        loop.remove_reader(errors)
        task.cancel()

    with select.epoll() as errors:
        errors.register(pipe, select.EPOLLERR)
        loop.add_reader(errors, hang_up)
        try:
            yield
        except asyncio.CancelledError:
            if gone:
                raise BrokenPipeError from None
            raise
        finally:
            loop.remove_reader(errors)
