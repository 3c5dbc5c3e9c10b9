"""Makes the configured trackers, and writes to them without waiting for them."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from asyncjobx.model.options import find_option, option_set
from asyncjobx.plugins.contracts.tracker import Tracker, TrackerContext
from asyncjobx.plugins.loading.registry import Registry
from asyncjobx.plugins.tracking.urls import for_job, without_credentials

T = TypeVar("T")
DEFAULT_TRACKER = "fsspec"
IN_OUTPUTS = ".tracker"
"""Where in its output folder a job keeps what no other tracker has taken."""
JOB_VARIABLE = "ASYNCJOBX_TRACKERS"
"""JSON: each tracker's options, by its name."""
SUBMITS_VARIABLE = "ASYNCJOBX_TRACKERS_HAVE_SUBMITS"
"""Set for jobs whose launcher records every submit in their trackers."""
_BACKLOG = 100_000
_IMPORT_TIMEOUT = 120.0
_TICK = 0.05
_log = logging.getLogger("asyncjobx")


def flush_timeout(default: float) -> float:
    """How long a process that is ending waits for its trackers."""
    with contextlib.suppress(KeyError, ValueError):
        return max(0.0, float(os.environ["ASYNCJOBX_TRACKER_TIMEOUT"]))
    return default


def import_executors() -> None:
    """Trackers' libraries need these modules, which refuse to load once Python begins to exit."""
    with contextlib.suppress(RuntimeError):
        for module in ("thread", "process"):
            importlib.import_module(f"concurrent.futures.{module}")


class TrackerSetup:
    """A tracker's class and checked options. Making one imports the tracker's module."""

    def __init__(
        self, registry: Registry, name: str, options: Mapping[str, Any], home: Path | None
    ) -> None:
        entry = registry.find("trackers", name)
        self.name = name
        self._cls: type[Tracker[Any]] = entry.load_class(Tracker)
        self._directory = home and home / "trackers" / entry.provider.name
        self._specs = option_set(self._cls.Options)
        found = ((find_option(k, [self._specs], f"tracker {name}"), v) for k, v in options.items())
        self._values = {spec.key: spec.convert(v) for spec, v in found if v is not None}

    def make(self) -> Tracker[Any]:
        options = self._specs.build(self._values)
        return self._cls(TrackerContext(options=options, directory=self._directory))

    def for_jobs(self) -> dict[str, Any]:
        secrets = {spec.key for spec in self._specs.options if spec.secret}
        values = {key: value for key, value in self._values.items() if key not in secrets}
        values = self._cls.options_for_jobs(values, self._directory)
        return {key: for_job(value) for key, value in values.items()}


class Writer(Generic[T]):
    """Runs writes in order on a daemon thread, which lives only while there are some.

    `make` gives what they write to. A failure is logged, and never reaches the caller.
    It cannot use anyio's workers: jobs write with no event loop, and even while Python exits.
    """

    def __init__(self, name: str, make: Callable[[], T]) -> None:
        self._name = name
        self._make = make
        self._made: list[T] = []
        self._queue: deque[tuple[Callable[[T], object], Callable[[], None] | None]] = deque()
        self._has_missed = False
        self._idle = threading.Condition()
        self._thread: threading.Thread | None = None
        self._written = 0
        self.failing = False
        self.stalled = False
        """`drain` has timed out, and no write has succeeded since."""

    def put(self, write: Callable[[T], object], fallback: Callable[[], None] | None = None) -> None:
        """Once any write is missed, `fallback` is called for that one and for all later ones.

        So what the fallbacks store is never older than what the tracker has.
        """
        with self._idle:
            if len(self._queue) >= _BACKLOG:
                self._log_failure("it is too far behind")
                self._fall_back()
                if fallback:
                    fallback()
                return
            if fallback and self._has_missed:
                fallback()
                fallback = None
            self._queue.append((write, fallback))
            if len(self._queue) > 1:
                return
            self._thread = thread = threading.Thread(target=self._work, name=self._name)
        thread.daemon = True
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread while it exits
            self._work()

    @property
    def backlog(self) -> int:
        return len(self._queue)

    def is_importing(self) -> bool:
        """Whether its thread is within an import, as seen from another thread."""
        thread = self._thread
        if not (thread and thread.ident and self._queue) or thread is threading.current_thread():
            return False
        top = sys._current_frames().get(thread.ident)
        if top is None or top.f_code.co_qualname == "_ModuleLock.acquire":
            return False  # it may be waiting for a module that the asking thread is importing
        stack = traceback.walk_stack(top)
        return any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in stack)

    def flush(self, deadline: float) -> bool:
        """Whether all was done by `deadline`, a time of the monotonic clock."""
        with self._idle:
            return self._idle.wait_for(lambda: not self._queue, deadline - time.monotonic())

    def wait(self, timeout: float) -> bool:
        """Whether all was done in time. The time to import the tracker's library is not counted."""
        limit = time.monotonic() + _IMPORT_TIMEOUT
        while timeout > 0 and not self.flush(time.monotonic() + _TICK):
            if time.monotonic() > limit or not self.is_importing():
                timeout -= _TICK
        return not self._queue

    def drain(self, timeout: float) -> None:
        """Wait for all writes, and give up only if none succeeds for `timeout` seconds."""
        while not self.stalled:
            written = self._written
            if self.wait(timeout):
                return
            if written == self._written:
                self.stalled = True
                self.report_backlog(timeout)
                self._fall_back()

    def report_backlog(self, timeout: float) -> None:
        _log.warning("%s has not taken %d records in %g s", self._name, self.backlog, timeout)

    def _fall_back(self) -> None:
        """Call the fallbacks of the pending writes. From now on, `put` calls them at once."""
        with self._idle:
            if not self._has_missed:
                self._has_missed = True
                for fallback in filter(None, (fallback for _, fallback in self._queue)):
                    fallback()

    def _work(self) -> None:
        while True:
            self._try(self._queue[0][0])
            with self._idle:
                self._queue.popleft()
                if not self._queue:
                    self._idle.notify_all()
                    return

    def _try(self, write: Callable[[T], object]) -> None:
        # A tracker that is down gets one try per write, so that the backlog drains.
        for pause in (None,) if self.failing else (0.1, 0.4, None):
            try:
                self._made = self._made or [self._make()]
                write(self._made[0])
            except (Exception, SystemExit) as error:
                if pause is None:
                    self._log_failure(f"{type(error).__name__}: {error}")
                    self._fall_back()
                else:
                    time.sleep(pause)
            else:
                self.failing = self.stalled = False
                self._written += 1
                return

    def _log_failure(self, cause: str) -> None:
        if not self.failing:
            _log.warning("%s is missing records: %s", self._name, without_credentials(cause))
        self.failing = True


def flush_all(writers: list[Writer[Any]], timeout: float) -> bool:
    """Wait for all, in order and within one `timeout`, and log those that are not done."""
    deadline = time.monotonic() + timeout
    late = [writer for writer in writers if not writer.flush(deadline)]
    for writer in late:
        writer.report_backlog(timeout)
    return not late
