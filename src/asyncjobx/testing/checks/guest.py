"""Promise 7: a scheduler is a good guest in its process."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from asyncjobx import LogLine
from asyncjobx.testing.checks.common import LONG, ONCE
from asyncjobx.testing.subject import Bench, new_id


class GuestChecks:
    async def test_it_is_a_good_guest(self, bench: Bench, monkeypatch: pytest.MonkeyPatch) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(3))
        offences = _record_blocking_calls(monkeypatch)
        subject, settings = bench.subject, _process_settings()
        # pytest's own handlers would turn this call into one that does nothing.
        monkeypatch.setattr(logging, "basicConfig", lambda **_: offences.append("basicConfig"))
        async with bench.new_runner() as fresh:  # so that the scheduler's __init__ is seen too
            await fresh.dryrun(bench.app("true"), subject.scheduler, subject.cfg)
        threads = set(threading.enumerate())
        handles = await asyncio.gather(*(bench.submit(bench.app(LONG)) for _ in range(8)))
        async with bench.deadline(), bench.runner.watch(handles, logs=True) as events:
            started, wanted = set(), min(len(handles), subject.apps_at_once or len(handles))
            async for event in events:
                if isinstance(event, LogLine) and event.text == "started":
                    started.add(event.handle)
                if len(started) == wanted:
                    break
            assert len(started) == wanted
            assert len(set(threading.enumerate()) - threads) < len(handles), "a thread per job"
        async with bench.deadline():
            await bench.runner.list(subject.scheduler, subject.cfg)
            await asyncio.gather(*map(bench.runner.delete, handles))
        assert offences == []
        assert _process_settings() == settings

    async def test_a_cancelled_submit_can_be_repeated(self, bench: Bench) -> None:
        async def interrupt(after: float) -> list[str]:
            app, app_id = bench.app(ONCE), new_id()
            submit = asyncio.create_task(bench.submit(app, app_id=app_id))
            await asyncio.wait([submit], timeout=after)
            submit.cancel()
            await asyncio.gather(submit, return_exceptions=True)
            return (await bench.run(app, app_id=app_id)).said("run")

        runs = await asyncio.gather(*map(interrupt, [0, 0.003, 0.03]))
        assert [len(lines) for lines in runs] == [1, 1, 1]


def _process_settings() -> list[object]:
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)
    return [*map(signal.getsignal, signals), *logging.root.handlers, logging.root.level]


def _record_blocking_calls(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """Notes the usual ways of blocking, when they are used on this thread. Needs no clock."""
    loop_thread, calls = threading.current_thread(), []

    def spy(owner: object, name: str, blocks: Callable[[Any], bool]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def spying(first: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is loop_thread and blocks(first):
                calls.append(f"{name} in {sys._getframe(1).f_code.co_filename}")
            return original(first, *args, **kwargs)

        monkeypatch.setattr(owner, name, spying)

    spy(time, "sleep", bool)
    spy(os, "system", bool)
    spy(subprocess.Popen, "communicate", lambda process: True)
    spy(subprocess.Popen, "wait", lambda process: process.returncode is None)
    spy(
        socket.socket,
        "connect",
        lambda sock: sock.getblocking() and sock.type == socket.SOCK_STREAM,
    )
    return calls
