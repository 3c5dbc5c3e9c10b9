"""What `Runner.map` returns."""

from __future__ import annotations

import asyncio
import sys
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from asyncjobx.model.app import AppDef, Plan
from asyncjobx.model.errors import (
    AppExistsError,
    AsyncJobXError,
    PlanWarning,
    UsageError,
)
from asyncjobx.model.handles import is_app_id
from asyncjobx.model.options import Cfg
from asyncjobx.model.serial import app_to_dict
from asyncjobx.model.status import AppState, AppStatus
from asyncjobx.plugins.contracts.scheduler import Group, new_uid
from asyncjobx.runner.backend import Backend, Submit
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.routing import Target
from asyncjobx.runner.statuses.sightings import addressed
from asyncjobx.runner.streams.base import Opener, Stream
from asyncjobx.runner.submitting.batches import Batches
from asyncjobx.runner.submitting.planner import Launch, WorkspaceLike
from asyncjobx.runner.submitting.trials import Trials
from asyncjobx.runner.submitting.workspaces import Shared

if TYPE_CHECKING:
    from asyncjobx.runner.submitting.admission import Admitted
from asyncjobx.runner.tasks import wait_shielded

K = TypeVar("K")
Result = tuple[K, AppStatus | AsyncJobXError]
_STARTING_AT_ONCE = 256  # so that an endless iterable is drawn only as fast as it is submitted
_ADMITTING_AT_ONCE = 32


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
        if rerun_failed and id_prefix is None:
            raise UsageError("rerun_failed needs an id_prefix to find the earlier runs by")
        if isinstance(apps, AppDef | str) or not isinstance(apps, Iterable):
            raise UsageError(f"map takes a mapping or an iterable of apps, not {apps!r:.80}")
        self._schedule = schedule
        self._apps: Mapping[Any, AppDef] | Iterator[tuple[Any, AppDef]]
        if isinstance(apps, Mapping):
            self._apps = apps
            if id_prefix is not None and len({f"{key}" for key in apps}) < len(apps):
                raise UsageError("two keys are spelt alike, so their apps would share one id")
        elif isinstance(apps, Sequence):
            self._apps = dict(enumerate(apps))
        else:  # a generator may yield one object again and again, changing it in between
            self._apps = enumerate(map(deepcopy, apps))
        self._limit = limit
        self._trials: Trials | None = None
        self._batches: Batches | None = None
        self._admitted: dict[Any, Admitted | AsyncJobXError] = {}
        """What the policies said of the apps that they saw before the launch began."""
        self._first: Target | None = None
        """Where the first admitted app goes."""
        self._has_one_place = False
        self._backend_limits = False
        self._destination = scheduler, cfg
        self._prefix = id_prefix
        self._warned = False
        self._rerun_failed = rerun_failed
        self._wait = wait
        self._shared = Shared()
        self.on_plan: Callable[[Plan], object] = lambda plan: None
        """Called with each plan before it is submitted."""
        self.values: Mapping[Any, Mapping[str, str]] = {}
        """What `results` shows for each key. Set it before entering; by default it is the key."""
        self.how_to_resume = "call map again with the same id_prefix"
        """The advice that the status of an unsubmitted trial gives, once this has stopped."""
        self._plan_arguments: dict[str, Any] = {
            "workspace": workspace,
            "after": [after] if isinstance(after, str) else list(after or ()),
            "parent_run_id": parent_run_id,
            "shared": self._shared,
        }
        self._dependencies: dict[str, tuple[str | None, bool]] = {}
        """By id: the uid of each run in `after`, and whether it has succeeded."""
        self._unfinished = asyncio.Semaphore(sys.maxsize)
        self._starting = asyncio.Semaphore(_STARTING_AT_ONCE)
        self._results: deque[Result[K]] = deque()
        self._pending = 1  # the apps under way, and the iterable itself
        self._unsent = 1  # those of them that have yet to be submitted
        self._failure: Exception | None = None
        self._changed = asyncio.Event()

    def was_reused(self, key: K) -> bool:
        """Whether the key's result is of a run that an earlier call submitted."""
        return bool(self._trials and f"{key}" in self._trials.reused)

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
        target = requested = await engine.router.target(*self._destination)
        is_finite = isinstance(self._apps, Mapping)
        if requested.is_partial:  # a policy may choose the location, where the sweep is recorded
            await self._admit_first(engine, requested)
            target = self._first or requested
        # An iterator may be endless, so a caller that waits draws from it only as apps end.
        by_backend = target.capabilities.limits and (is_finite or not self._wait)
        if self._limit and not by_backend:
            if not self._wait:
                raise UsageError(
                    f"on {target.name}, a limit needs a caller that waits, to submit the rest"
                )
            self._unfinished = asyncio.Semaphore(self._limit)
        if size := target.capabilities.max_batch:
            self._batches = Batches(target.backend.scheduler, size, engine.planner.submits)
            self._starting = asyncio.Semaphore(size)
        name = self._prefix if self._prefix and is_app_id(self._prefix) else new_uid()
        self._plan_arguments["group"] = Group(name, self._limit if by_backend else None)
        self._has_one_place = self._backend_limits = bool(self._limit and by_backend)
        all_refused = self._admitted and not self._first
        if self._prefix is not None and not all_refused:
            self._trials = Trials(target, self._prefix, rerun_failed=self._rerun_failed)
            if isinstance(self._apps, Mapping) and name == self._prefix:
                self._has_one_place = True
                at_once = self._limit if self._limit and not by_backend else _STARTING_AT_ONCE
                shown = self._apps
                if requested.is_partial:
                    shown = await self._as_admitted(engine, requested, self._apps, at_once)
                await self._trials.record(shown, self.values, self.how_to_resume)
                # Trials that may still be running count towards the limit before new ones do.
                order = sorted(self._apps.items(), key=lambda item: not self.was_reused(item[0]))
                self._apps = dict(order)
                for key, _ in order[at_once:] if self._admitted else ():
                    self._admitted.pop(key, None)  # a quota has to be asked when its turn comes
        self._tasks.spawn(self._launch_all(engine, requested))

    async def _admit_first(self, engine: Engine, target: Target) -> None:
        for key, app in self._apps.items() if isinstance(self._apps, Mapping) else ():
            try:
                self._admitted[key] = await self._admit(engine, target, key, app)
            except AsyncJobXError as error:
                self._admitted[key] = error
            else:
                return

    async def _as_admitted(
        self, engine: Engine, target: Target, apps: Mapping[Any, AppDef], at_once: int
    ) -> dict[Any, AppDef]:
        """The apps with the names and metadata that the policies give them, for the record.

        The answers for the first `at_once` apps also serve their submits, which follow at once.
        """
        shown, waiting = dict(apps), enumerate(apps.items())

        async def ask() -> None:
            for index, (key, app) in waiting:
                answer: Admitted | AsyncJobXError
                try:
                    answer = await self._admit(engine, target, key, app)
                    shown[key] = AppDef(answer.app.name, [], answer.app.metadata)
                except AsyncJobXError as error:
                    answer = error
                if index < at_once:
                    self._admitted[key] = answer

        await asyncio.gather(*(ask() for _ in range(_ADMITTING_AT_ONCE)))
        return shown

    async def _admit(self, engine: Engine, target: Target, key: K, app: AppDef) -> Admitted:
        admitted = self._admitted.pop(key, None)
        if isinstance(admitted, AsyncJobXError):
            raise admitted
        workspace = self._plan_arguments["workspace"]
        admitted = admitted or await engine.planner.admit(app, target, workspace)
        first = self._first = self._first or admitted.target
        if self._has_one_place and admitted.target.place != first.place:
            raise UsageError(
                f"a policy sends this app to {admitted.target.backend.prefix} and others to "
                f"{first.backend.prefix}, but a sweep and its limit are kept at one location"
            )
        if self._backend_limits and not admitted.target.capabilities.limits:
            raise UsageError(f"with a policy's options, {target.name} cannot enforce the limit")
        return admitted

    async def __aexit__(self, *exc_info: object) -> None:
        await super().__aexit__(*exc_info)
        if self._trials:
            await wait_shielded(self._trials.wait_closed)

    def _stop(self) -> None:
        self._shared.holds.close()
        if self._batches:
            self._batches.close()
        if self._trials:
            self._trials.close()
        self._changed.set()

    def _sent_one(self) -> None:
        self._unsent -= 1
        if self._trials and not self._unsent:
            self._trials.close()

    async def _launch_all(self, engine: Engine, target: Target) -> None:
        apps = iter(self._apps.items()) if isinstance(self._apps, Mapping) else self._apps
        try:
            while True:
                await self._unfinished.acquire()
                await self._starting.acquire()
                if (entry := next(apps, None)) is None:
                    return
                self._pending += 1
                self._unsent += 1
                place = self._batches.expect() if self._batches else 0
                self._tasks.spawn(self._run(engine, target, *entry, place))
                if self._pending % 32 == 0:
                    await asyncio.sleep(0)
        except Exception as error:  # the caller's iterable: raised after the results so far
            self._failure = error
        finally:
            self._sent_one()
            self._pending -= 1
            self._changed.set()

    async def _run(self, engine: Engine, target: Target, key: K, app: AppDef, place: int) -> None:
        join_batch = partial(self._batches.join, place) if self._batches else None
        try:
            try:
                backend, app_id, uid = await self._launch(engine, target, key, app, join_batch)
            finally:
                self._starting.release()
                if self._batches:
                    self._batches.release(place)
                self._sent_one()
            del app  # waiting for many apps should not keep all their definitions
            if self._batches:
                await self._batches.wait_for_accepted()
            if self._wait:
                status = await backend.wait(app_id, uid)
            else:
                status, _ = await backend.sight(app_id, uid, unsubmitted=True)
            self._results.append((key, addressed(status, backend.prefix + app_id)))
        except AsyncJobXError as error:
            self._results.append((key, error))
        except Exception as error:  # the caller's `pre_proc`, or a warning made an error
            self._failure = self._failure or error
        finally:
            self._unfinished.release()
            self._pending -= 1
            self._changed.set()

    async def _launch(
        self, engine: Engine, target: Target, key: K, app: AppDef, join_batch: Submit | None
    ) -> tuple[Backend, str, str | None]:
        """Submit one app, and return its backend, id and uid."""
        admitted = await self._admit(engine, target, key, app) if target.is_partial else None
        if admitted:
            target = admitted.target
            join_batch = join_batch if self._fits_batch(target) else None
        backend, trials = target.backend, self._trials
        app_id = await trials.app_id(key, target) if trials else None
        if trials and app_id and await trials.is_withdrawn(app_id):
            return backend, app_id, None
        succeeded = await self._succeeded_dependencies(target)
        plan = await engine.planner.plan(
            app,
            target,
            app_id=app_id,
            succeeded=succeeded,
            admitted=admitted,
            **self._plan_arguments,
        )
        self.on_plan(plan)
        plan._launch.join_batch = join_batch
        app_id = (await self._submit(plan)).removeprefix(backend.prefix)
        if trials and await trials.is_withdrawn(app_id):  # during the submit
            await backend.cancel(app_id, await backend.status(app_id, plan._launch.uid))
        return backend, app_id, plan._launch.uid

    def _fits_batch(self, target: Target) -> bool:
        """A scheduler expects the apps of a batch to share options, which a policy may vary."""
        first, batches = self._first, self._batches
        same_options = first is not None and first.options == target.options
        return same_options and batches is not None and batches.go_to(target.backend.scheduler)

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
            if not await is_same_app(plan):
                raise
            if not self._warned:
                self._warned = True
                message = (
                    f"{error.handle} was submitted with other workspace files or options. It and "
                    "its like are not run again; a new id prefix runs them all"
                )
                warnings.warn(message, PlanWarning, stacklevel=1)
            return error.handle


async def is_same_app(plan: Plan) -> bool:
    """Whether the app that has the plan's id differs from it at most in its workspaces."""
    submission, backend = plan._launch.submission, plan._launch.target.backend
    app_id, requested = submission.app_id, submission.provenance.get("requested")
    earlier = _without_workspaces(app_to_dict(await backend.describe(app_id)))
    is_same = earlier == _without_workspaces(submission.definition)
    if is_same and not requested:
        return True
    # A policy's edits do not count, and only the provenance has the app as it was before them.
    if (then := await backend.provenance(app_id, (await backend.status(app_id)).uid)) is None:
        return is_same
    if "requested" in then:
        earlier = _without_workspaces(then["requested"]["app"])
    return earlier == _without_workspaces(requested["app"] if requested else submission.definition)


def _without_workspaces(definition: dict[str, Any]) -> dict[str, Any]:
    return {**definition, "roles": [{**role, "workspace": None} for role in definition["roles"]]}
