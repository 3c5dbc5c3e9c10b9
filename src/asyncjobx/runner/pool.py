"""The side of an `Executor` that lives on the event loop: a task for each call, and the limit."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from asyncjobx.model.app import AppDef, Plan
from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.model.options import Cfg
from asyncjobx.plugins.kit.environment import copy_environment
from asyncjobx.runner.routing import Target
from asyncjobx.runner.runner import Runner, engine_of
from asyncjobx.runner.submitting.planner import WorkspaceLike
from asyncjobx.runner.submitting.workspaces import Shared
from asyncjobx.runner.tasks import Tasks, log

T = TypeVar("T")
Run = tuple[str, str | None]  # a handle and a uid
_SENDING_AT_ONCE = 32


class JobFuture(concurrent.futures.Future[T]):
    """The future of one job. Unlike others, it can be cancelled while it runs."""

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._handle = ""
        self._has_handle = threading.Event()
        self._is_sent = False
        self._waiter: asyncio.Task[Any] | None = None
        self._settling = threading.Lock()

    @property
    def handle(self) -> str:
        """The job's handle. It waits until the job is submitted, unless the limit holds it back."""
        self._has_handle.wait()
        return self._handle

    def running(self) -> bool:
        """Whether the job is submitted, and has not ended."""
        return self._is_sent and not self.done()

    def cancel(self) -> bool:
        """Cancel the job, unless its result is in. The scheduler is told in the background."""
        if not super().cancel():
            return False
        if self._settling.acquire(blocking=False):
            self.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`
            self._wake()
        return True

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(lambda: self._waiter and self._waiter.cancel())

    @contextlib.contextmanager
    def _cancellable(self) -> Iterator[None]:
        """Only waits are interrupted. A submit is seen through, so that its job can be found."""
        if self.cancelled():
            raise asyncio.CancelledError
        self._waiter = task = asyncio.current_task()
        try:
            yield
        finally:
            self._waiter = None
            while task and task.cancelling():
                task.uncancel()


def _default_limit(target: Target) -> int | None:
    """A cluster queues what does not fit, whereas a single machine would start it all at once."""
    if target.capabilities.remote and not target.capabilities.single_host:
        return None
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    def __init__(
        self,
        runner: Runner,
        scheduler: str | None,
        cfg: Cfg,
        workspace: WorkspaceLike,
        limit: int | None,
    ) -> None:
        self.closed = threading.Event()
        self._runner = runner
        self._destination = scheduler, cfg
        self._workspace = workspace
        self._limit = limit
        self._slots = asyncio.Semaphore(limit or sys.maxsize)
        self._sending = asyncio.Semaphore(_SENDING_AT_ONCE)
        self._shared = Shared()
        self._environment: dict[str, str] = {}
        self._tasks = Tasks()
        self._futures: dict[JobFuture[Any], None] = {}
        self._is_leaving = False

    async def start(self, apps: list[AppDef]) -> list[JobFuture[Any]]:
        """Plans the calls. The caller then goes on, and may change its folder or environment."""
        if (environment := copy_environment()) != self._environment:  # else the calls share one
            self._environment = environment
        arguments: dict[str, Any] = {"shared": self._shared, "environment": self._environment}
        engine = await engine_of(self._runner)
        target = await engine.router.target(*self._destination)
        if self._limit is None and (limit := _default_limit(target)):
            self._limit, self._slots = limit, asyncio.Semaphore(limit)
        if len(apps) > 1 and (slots := await self._slots_for_array(len(apps), target)):
            return await self._start_array(apps, slots, arguments)
        arguments["workspace"] = self._workspace
        plans = [await engine.planner.plan(app, target, **arguments) for app in apps]
        return [self._start_one(plan) for plan in plans]

    def cancel_all(self) -> None:
        """For any thread. The last go first, so that none starts in a freed slot."""
        for future in reversed([*self._futures]):
            future.cancel()

    async def leave(self, *, drop_unsent: bool) -> None:
        """Stop waiting for results, but for those that calls behind the limit wait for."""
        self._is_leaving = True
        for future in reversed([*self._futures]):
            if drop_unsent and not future._is_sent:
                future.cancel()
        self._let_go()

    async def close(self) -> None:
        try:
            while self._tasks:
                await self._tasks.join()
            self._shared.holds.close()
            await self._runner.aclose()
        finally:
            self.closed.set()

    def _let_go(self) -> None:
        if self._is_leaving and all(f._is_sent or f.cancelled() for f in self._futures):
            for future in self._futures:
                if future._waiter:
                    future._waiter.cancel()

    def _start_one(self, plan: Plan) -> JobFuture[Any]:
        future: JobFuture[Any] = JobFuture()
        future._handle, plans, held = plan.handle, [plan], contextlib.ExitStack()

        async def send() -> Run:
            plan = plans.pop()  # it has the arguments, which are not kept while the job runs
            if self._slots.locked():
                future._has_handle.set()
            with future._cancellable():
                await self._slots.acquire()
                held.callback(self._slots.release)
                await self._sending.acquire()
            try:
                if future.cancelled():
                    raise asyncio.CancelledError
                return await self._runner.schedule(plan), plan._launch.uid
            finally:
                self._sending.release()

        return self._follow(future, send, held.close)

    async def _slots_for_array(self, count: int, target: Target) -> int:
        """An array takes all its slots at the start, and leaves the limit to the scheduler.

        While other calls hold some of them it gets none, and its calls queue one by one.
        """
        wanted, taken = min(count, self._limit or count), 0
        if target.capabilities.max_batch and (wanted == count or target.capabilities.limits):
            while taken < wanted and not self._slots.locked():
                taken += await self._slots.acquire()
        for _ in range(taken if taken < wanted else 0):
            self._slots.release()
        return wanted if taken == wanted else 0

    async def _start_array(
        self, apps: list[AppDef], slots: int, plan_arguments: dict[str, Any]
    ) -> list[JobFuture[Any]]:
        loop, unfinished = asyncio.get_running_loop(), len(apps)
        runs: list[asyncio.Future[Run]] = [loop.create_future() for _ in apps]

        def release() -> None:
            nonlocal unfinished
            if (unfinished := unfinished - 1) < slots:
                self._slots.release()

        limit = slots if slots < len(apps) else None
        planned = asyncio.Event()
        self._tasks.spawn(self._send_array(apps, limit, plan_arguments, runs, planned))
        futures = [self._follow(JobFuture(), lambda run=run: run, release) for run in runs]  # type: ignore[misc]
        try:
            await planned.wait()
        except asyncio.CancelledError:  # by Ctrl-C, so the caller never gets these futures
            for future in futures:
                future.cancel()
            raise
        return futures

    async def _send_array(
        self,
        apps: list[AppDef],
        limit: int | None,
        plan_arguments: dict[str, Any],
        runs: list[asyncio.Future[Run]],
        planned: asyncio.Event,
    ) -> None:
        """Sets `planned` once each app has a plan, or else when all have been dealt with."""
        plans = itertools.count(1)
        try:
            stream = self._runner.map(
                apps, *self._destination, limit=limit, workspace=self._workspace, wait=False
            )
            stream._plan_arguments |= plan_arguments
            stream.on_plan = lambda _: planned.set() if next(plans) == len(apps) else None
            async with stream:
                async for index, sent in stream:
                    if isinstance(sent, AsyncJobXError):
                        runs[index].set_exception(sent)
                    else:
                        runs[index].set_result((sent.handle, sent.uid))
        except Exception as error:
            for run in runs:
                if not run.done():
                    run.set_exception(error)
        finally:
            planned.set()

    def _follow(
        self,
        future: JobFuture[Any],
        send: Callable[[], Awaitable[Run]],
        release: Callable[[], None],
    ) -> JobFuture[Any]:
        async def follow() -> None:
            outcome: tuple[Callable[[Any], None], Any]
            try:
                outcome = future.set_result, await self._result(future, send)
            except asyncio.CancelledError:
                return
            except Exception as error:
                outcome = future.set_exception, error
            finally:
                del self._futures[future]
                future._has_handle.set()
                release()
                if not future._is_sent:
                    self._let_go()
            with contextlib.suppress(asyncio.InvalidStateError):  # cancelled just now
                await asyncio.to_thread(*outcome)  # its callbacks may block, or submit more

        self._futures[future] = None
        self._tasks.spawn(follow())
        return future

    async def _result(self, future: JobFuture[Any], send: Callable[[], Awaitable[Run]]) -> Any:
        future._handle, uid = await send()
        future._is_sent = True
        future._has_handle.set()
        try:
            with future._cancellable():
                self._let_go()
                return await self._runner.result(future._handle, uid=uid)
        finally:
            if future.cancelled():
                await self._cancel(future._handle, uid)

    async def _cancel(self, handle: str, uid: str | None) -> None:
        try:
            await self._runner.cancel(handle, uid=uid)
            if not self._is_leaving:  # it counts towards the limit until it has stopped
                await self._runner.wait(handle, uid=uid)
        except AsyncJobXError as error:
            log.warning("%s could not be cancelled: %s", handle, error)
