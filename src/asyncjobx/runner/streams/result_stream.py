"""What `Runner.map` returns."""

from __future__ import annotations

import asyncio
import sys
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeVar

from asyncjobx.model.app import AppDef, Plan
from asyncjobx.model.errors import (
    AppExistsError,
    AsyncJobXError,
    PlanWarning,
    UnknownAppError,
    UsageError,
)
from asyncjobx.model.handles import is_app_id
from asyncjobx.model.options import Cfg
from asyncjobx.model.serial import app_to_dict
from asyncjobx.model.status import AppState, AppStatus
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.routing import Target
from asyncjobx.runner.statuses.sightings import addressed
from asyncjobx.runner.streams.base import Opener, Stream
from asyncjobx.runner.submitting.capabilities import check_app_id
from asyncjobx.runner.submitting.planner import Launch, WorkspaceLike
from asyncjobx.runner.submitting.workspaces import Shared

K = TypeVar("K")
Result = tuple[K, AppStatus | AsyncJobXError]
_STARTING_AT_ONCE = 256  # so that an endless iterable is drawn only as fast as it is submitted
_RERUN = (AppState.FAILED, AppState.CANCELLED)


class ResultStream(Stream[Result[K]]):
    """`(key, status or error)` for each app, as it finishes."""

    def __init__(
        self,
        opener: Opener,
        schedule: Callable[[Plan], Awaitable[str]],
        apps: Mapping[Any, AppDef] | Iterable[AppDef],
        scheduler: str | None,
        cfg: Cfg,
        *,
        limit: int | None,
        id_prefix: str | None,
        rerun_failed: bool,
        workspace: WorkspaceLike,
        after: str | Iterable[str],
        parent_run_id: str | None,
        wait: bool,
    ) -> None:
        super().__init__(opener)
        if limit is not None and (type(limit) is not int or limit < 1):
            raise UsageError(f"limit: expected a whole number above 0, not {limit!r}")
        if limit and not wait:
            raise UsageError("a limit needs a caller that waits, to submit the rest")
        if rerun_failed and id_prefix is None:
            raise UsageError("rerun_failed needs an id_prefix to find the earlier runs by")
        if isinstance(apps, AppDef | str) or not isinstance(apps, Iterable):
            raise UsageError(f"map takes a mapping or an iterable of apps, not {apps!r:.80}")
        self._schedule = schedule
        self._apps: Iterable[tuple[Any, AppDef]]
        if isinstance(apps, Mapping):
            self._apps = apps.items()
            if id_prefix is not None and len({f"{key}" for key in apps}) < len(apps):
                raise UsageError("two keys are spelt alike, so their apps would share one id")
        else:  # a generator may yield one object again and again, changing it in between
            self._apps = enumerate(apps if isinstance(apps, Sequence) else map(deepcopy, apps))
        self._destination = scheduler, cfg
        self._prefix = id_prefix
        self._warned = False
        self._rerun_failed = rerun_failed
        self._wait = wait
        self._shared = Shared()
        self.on_plan: Callable[[Plan], object] = lambda plan: None
        """Called with each plan before it is submitted."""
        self._plan_arguments: dict[str, Any] = {
            "workspace": workspace,
            "after": [after] if isinstance(after, str) else list(after or ()),
            "parent_run_id": parent_run_id,
            "shared": self._shared,
        }
        self._dependencies: dict[str, tuple[str | None, bool]] = {}
        """By id: the uid of each run in `after`, and whether it has succeeded."""
        self._unfinished = asyncio.Semaphore(limit or sys.maxsize)
        self._starting = asyncio.Semaphore(_STARTING_AT_ONCE)
        self._results: deque[Result[K]] = deque()
        self._pending = 1  # the apps under way, and the iterable itself
        self._failure: Exception | None = None
        self._changed = asyncio.Event()

    async def __anext__(self) -> Result[K]:
        while not self._results:
            self._check_runner()
            if self._closed or not self._pending:
                failure, self._failure = self._failure, None
                raise failure or StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self._results.popleft()

    async def _start(self, engine: Engine) -> None:
        target = await engine.router.target(*self._destination)
        self._tasks.spawn(self._launch_all(engine, target))

    def _stop(self) -> None:
        self._shared.holds.close()
        self._changed.set()

    async def _launch_all(self, engine: Engine, target: Target) -> None:
        apps = iter(self._apps)
        try:
            while True:
                await self._unfinished.acquire()
                await self._starting.acquire()
                if (entry := next(apps, None)) is None:
                    return
                self._pending += 1
                self._tasks.spawn(self._run(engine, target, *entry))
                if self._pending % 32 == 0:
                    await asyncio.sleep(0)
        except Exception as error:  # the caller's iterable: raised after the results so far
            self._failure = error
        finally:
            self._pending -= 1
            self._changed.set()

    async def _run(self, engine: Engine, target: Target, key: K, app: AppDef) -> None:
        backend = target.backend
        try:
            try:
                app_id = None if self._prefix is None else await self._choose_id(target, key)
                succeeded = await self._succeeded_dependencies(target)
                plan = await engine.planner.plan(
                    app, target, app_id=app_id, succeeded=succeeded, **self._plan_arguments
                )
                self.on_plan(plan)
                handle = await self._submit(plan)
            finally:
                self._starting.release()
            uid = plan._launch.uid
            del plan, app  # waiting for many apps should not keep all their requests
            app_id = handle.removeprefix(backend.prefix)
            status = await (backend.wait if self._wait else backend.status)(app_id, uid)
            self._results.append((key, addressed(status, handle)))
        except AsyncJobXError as error:
            self._results.append((key, error))
        except Exception as error:  # the caller's `pre_proc`, or a warning made an error
            self._failure = self._failure or error
        finally:
            self._unfinished.release()
            self._pending -= 1
            self._changed.set()

    async def _succeeded_dependencies(self, target: Target) -> list[str]:
        """Later apps wait for the same runs as the first, which may have been deleted by then."""
        backend = target.backend
        for handle in self._plan_arguments["after"] if backend.capabilities.uids else ():
            app_id = handle.removeprefix(backend.prefix)
            uid, succeeded = self._dependencies.get(app_id, (None, False))
            if succeeded or not (target.capabilities.after and is_app_id(app_id)):
                continue  # the plan refuses what cannot be waited for
            status, sighting = await backend.sight(app_id, uid)
            self._dependencies[app_id] = status.uid, status.state is AppState.SUCCEEDED
            if sighting.deleted and status.state is not AppState.SUCCEEDED:
                raise UsageError(f"after: {handle} ended {status.state}, and was deleted")
        return [app_id for app_id, (_, succeeded) in self._dependencies.items() if succeeded]

    async def _submit(self, plan: Plan) -> str:
        """Resumes a sweep even if its workspace has changed, for example by its own output."""
        try:
            return await self._schedule(plan)
        except AppExistsError as error:
            launch = plan._launch
            if not (isinstance(launch, Launch) and launch.builds):
                raise
            earlier = app_to_dict(await launch.target.backend.describe(launch.submission.app_id))
            if _without_workspaces(earlier) != _without_workspaces(launch.submission.definition):
                raise
            if not self._warned:
                self._warned = True
                message = (
                    f"{error.handle} was submitted with other workspace files or options. It and "
                    "its like are not run again; a new id prefix runs them all"
                )
                warnings.warn(message, PlanWarning, stacklevel=1)
            return error.handle

    async def _choose_id(self, target: Target, key: object) -> str:
        """The id of the key's latest run, or of its next one if that failed and is to be rerun."""
        latest = first = f"{self._prefix}-{key}"
        check_app_id(first, target.name, target.capabilities)
        candidate, reruns = first, 0
        while True:
            try:
                status = await target.backend.status(candidate)
            except UnknownAppError:
                return candidate if self._rerun_failed else latest
            if status.state not in _RERUN:
                return candidate
            reruns += 1
            latest, candidate = candidate, f"{first}-rerun{reruns}"


def _without_workspaces(definition: dict[str, Any]) -> dict[str, Any]:
    return {**definition, "roles": [{**role, "workspace": None} for role in definition["roles"]]}
