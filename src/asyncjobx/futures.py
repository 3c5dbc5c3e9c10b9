"""A `concurrent.futures.Executor` whose calls are jobs."""

from __future__ import annotations

import atexit
import concurrent.futures
import itertools
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CoroutineType
from typing import Any, TypeVar

from asyncjobx._portal import Portal
from asyncjobx.config.settings import ConfigSource
from asyncjobx.functions.packing import function_app
from asyncjobx.model.app import AppDef, Checkpoint, Resource
from asyncjobx.model.errors import UsageError
from asyncjobx.model.mounts import Mount
from asyncjobx.model.options import Cfg
from asyncjobx.runner.engine import HomeSource
from asyncjobx.runner.pool import JobFuture, Pool
from asyncjobx.runner.runner import Runner
from asyncjobx.runner.submitting.planner import WorkspaceLike

__all__ = ["Executor", "JobFuture"]

T = TypeVar("T")
# The executors that have work or may get some, each with its process.
_open: weakref.WeakKeyDictionary[Pool, tuple[int, Portal]] = weakref.WeakKeyDictionary()


class Executor(concurrent.futures.Executor):
    """Runs each call as a job, at most `limit` at a time. Any thread may call it.

    On `local`, `docker` and `ssh`, `limit` is by default the number of CPUs that this process may
    use. A cluster has no default limit.

    `resource`, `image`, `env`, `mounts` and `max_retries` go to each job's role, and `time_limit`
    and `checkpoint` to its app. `workspace` is read once, for the first call. `config`, `home`,
    `plugins` and `profile` are those of `asyncjobx.Runner`.
    """

    def __init__(
        self,
        scheduler: str | None = None,
        cfg: Cfg = None,
        *,
        resource: Resource | None = None,
        workspace: WorkspaceLike = None,
        limit: int | None = None,
        image: str | None = None,
        env: Mapping[str, Any] | None = None,
        mounts: Sequence[Mount] = (),
        max_retries: int = 0,
        time_limit: float | None = None,
        checkpoint: Checkpoint | None = None,
        config: ConfigSource = None,
        home: HomeSource = None,
        plugins: Iterable[object] = (),
        profile: str | None = None,
    ) -> None:
        if limit is not None and (type(limit) is not int or limit < 1):
            raise UsageError(f"limit: expected a whole number above 0, not {limit!r}")
        # All calls share these. Nothing edits them, as plans and policies work on copies.
        self._role = {
            "resource": resource,
            "image": image,
            "env": dict(env or {}),
            "mounts": list(mounts),
            "max_retries": max_retries,
        }
        self._time_limit, self._checkpoint = time_limit, checkpoint
        runner = Runner(config, home, plugins, profile=profile)
        self._pool = Pool(runner, scheduler, cfg, workspace, limit)
        self._portal = Portal(self._pool.close)
        self._lock = threading.RLock()
        self._is_shut_down = False
        _open[self._pool] = os.getpid(), self._portal
        weakref.finalize(self, self._portal.stop).atexit = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> JobFuture[T]:
        """Pickle and check the call now, and send it in the background.

        Returns:
            A future that gives the function's value, or raises its exception.

        Raises:
            InvalidAppError: The function or an argument cannot be pickled.
            RuntimeError: The executor has been shut down.
        """
        return self._start([self._app(fn, args, kwargs)])[0]

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """The values in order. Each job makes `chunksize` calls; on Slurm the jobs are one array.

        An exception, a timeout or closing the iterator cancels the jobs that are left.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        deadline = None if timeout is None else time.monotonic() + timeout
        calls = zip(*iterables, strict=False)
        if chunksize == 1:
            return _results(self._start([self._app(fn, args, {}) for args in calls]), deadline)
        chunks = iter(lambda: [*itertools.islice(calls, chunksize)], [])
        futures = self._start([self._app(_each(fn), (chunk,), {}) for chunk in chunks])
        return (value for values in _results(futures, deadline) for value in values)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels every unfinished job, running ones too."""
        with self._lock:
            self._is_shut_down = True
        if cancel_futures:
            self._pool.cancel_all()
        self._portal.stop()
        if wait:
            self._pool.closed.wait()
            self._portal.close()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Wait for all jobs. Ctrl-C cancels them, as it would end the workers of a process pool."""
        try:
            self.shutdown(cancel_futures=isinstance(error, KeyboardInterrupt))
        except KeyboardInterrupt:
            if not isinstance(error, KeyboardInterrupt):
                self.shutdown(cancel_futures=True)
            raise

    def _app(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> AppDef:
        app = function_app(function, *args, **kwargs)
        app.time_limit, app.checkpoint = self._time_limit, self._checkpoint
        vars(app["main"]).update(self._role)
        return app

    def _start(self, apps: list[AppDef]) -> list[JobFuture[Any]]:
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            return self._portal.call(lambda: self._pool.start(apps))


def _each(function: Callable[..., Any]) -> Callable[[list[tuple[Any, ...]]], Any]:
    """A local function, as that travels by value: the job cannot import this module."""

    def each(chunk: list[tuple[Any, ...]]) -> list[Any]:
        return [finish(function(*args)) for args in chunk]

    def finish(value: Any) -> Any:
        if not isinstance(value, CoroutineType):
            return value
        import asyncio

        return asyncio.run(value)

    each.__name__ = getattr(function, "__name__", each.__name__)
    return each


def _results(futures: list[JobFuture[T]], deadline: float | None) -> Iterator[T]:
    left = deque(futures)
    del futures  # a value is kept only until it is yielded
    try:
        while left:
            left[0].result(None if deadline is None else deadline - time.monotonic())
            yield left.popleft().result()
    finally:
        for future in reversed(left):  # the last first, so that none starts in a freed slot
            future.cancel()


@atexit.register
def _leave_all() -> None:
    """Every call is sent, and every cancellation, before Python exits. The jobs go on."""
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for pool, (pid, portal) in list(_open.items()):
        if pid == os.getpid():
            portal.start(lambda pool=pool: pool.leave(drop_unsent=has_crashed))  # type: ignore[misc]
            portal.stop()
            pool.closed.wait()
            portal.close()
