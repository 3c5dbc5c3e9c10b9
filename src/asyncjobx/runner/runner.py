"""The Runner: the one object through which apps are submitted, watched and stopped."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import functools
import math
import os
import re
import warnings
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from asyncjobx.config.settings import ConfigSource
from asyncjobx.model.app import AppDef, Plan
from asyncjobx.model.errors import PlanWarning, RunnerClosedError, UnknownAppError, UsageError
from asyncjobx.model.handles import is_app_id
from asyncjobx.model.options import Cfg
from asyncjobx.model.status import AppState, AppStatus, WaitTimeoutError
from asyncjobx.runner.calls import Call
from asyncjobx.runner.engine import Engine, HomeSource
from asyncjobx.runner.logs.lines import LogQuery
from asyncjobx.runner.statuses.filters import Filter
from asyncjobx.runner.statuses.home_listing import home_handles, home_trials
from asyncjobx.runner.statuses.listing import Listing
from asyncjobx.runner.statuses.sightings import addressed
from asyncjobx.runner.streams.event_stream import EventStream
from asyncjobx.runner.streams.log_stream import LogStream
from asyncjobx.runner.submitting.planner import WorkspaceLike
from asyncjobx.runner.tasks import SharedCalls, wait_shielded

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # type checkers bring their own copy

    from asyncjobx.plugins.contracts.workspace import Progress
    from asyncjobx.runner.streams.result_stream import ResultStream

    K = TypeVar("K", default=int)  # the apps of an iterable are keyed by index


class Runner:
    """Use it with `async with`, on one event loop. Closing it never stops a job.

    `config` is a TOML file or a mapping of that shape, and replaces the usual files. `home` is a
    folder, or False to keep nothing on disk, which `local` cannot do. `plugins` are added to the
    installed ones. `progress` is called during long workspace builds and pulls, from any thread.

    An id can be used again after `delete`. A call stays with the run that it first sees, or with
    the one that `uid` names.

    Every call is safe to cancel. A submit that has reached the backend goes on without its
    caller, so choose an `app_id` if you need to find it afterwards.
    """

    def __init__(
        self,
        config: ConfigSource = None,
        home: HomeSource = None,
        plugins: Iterable[object] = (),
        *,
        profile: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._progress = progress = progress or (lambda label, done, total: None)
        self._make_engine = functools.partial(Engine, config, home, [*plugins], profile, progress)
        self._engine: Engine | None = None
        self._starting = SharedCalls()
        self._closing: asyncio.Task[None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        await engine_of(self)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Finish the submits under way, end all streams and release all connections."""
        if self._closing is None:
            self._check_loop()
            closing = self._engine.close() if self._engine else asyncio.sleep(0)
            self._closing = asyncio.create_task(closing)
        await wait_shielded(functools.partial(asyncio.shield, self._closing))

    async def submit(
        self,
        app: AppDef,
        scheduler: str | None = None,
        cfg: Cfg = None,
        *,
        app_id: str | None = None,
        workspace: WorkspaceLike = None,
        after: str | Iterable[str] = (),
        parent_run_id: str | None = None,
    ) -> str:
        """Start `app` and return its handle.

        The same submit under the same `app_id` starts nothing more; another raises
        `AppExistsError`. With `after`, the app starts once those apps have succeeded, and ends
        CANCELLED if one does not. `workspace` goes to the first role, and to the roles that
        have its image and no workspace of their own.
        """
        async with (call := self._call("submit", scheduler=scheduler, app=app)) as engine:
            target = await engine.router.target(scheduler, cfg)
            plan = await engine.planner.plan(app, target, app_id, workspace, after, parent_run_id)
            return await _schedule(call, plan)

    async def dryrun(
        self,
        app: AppDef,
        scheduler: str | None = None,
        cfg: Cfg = None,
        *,
        app_id: str | None = None,
        workspace: WorkspaceLike = None,
        after: str | Iterable[str] = (),
        parent_run_id: str | None = None,
    ) -> Plan:
        """What `submit` would send. Writes nothing and asks no backend."""
        async with (call := self._call("dryrun", scheduler=scheduler, app=app)) as engine:
            target = await engine.router.target(scheduler, cfg)
            plan = await engine.planner.plan(app, target, app_id, workspace, after, parent_run_id)
            call.handle, call.app = plan.handle, plan.app
            return plan

    async def schedule(self, plan: Plan) -> str:
        """Build and push the plan's workspaces, submit its request and return the handle."""
        async with (call := self._call("schedule")):
            return await _schedule(call, plan)

    async def rerun(
        self,
        handle: str,
        cfg: Cfg = None,
        *,
        app_id: str | None = None,
        current_code: bool = False,
        uid: str | None = None,
    ) -> str:
        """Submit the run's app again, with its options and its code, and return the new handle.

        `cfg` changes some options. If the stored workspace is gone, or the code in the folder
        where it ran has changed, it raises `WorkspaceError`; `current_code` takes today's code.
        """
        from asyncjobx.runner.submitting.rerun import plan_rerun

        async with (call := self._call("rerun", handle)) as engine:
            plan = await plan_rerun(engine, handle, cfg, app_id, current_code=current_code, uid=uid)
            return await _schedule(call, plan)

    async def build_workspace(
        self,
        app: AppDef,
        scheduler: str | None = None,
        cfg: Cfg = None,
        *,
        workspace: WorkspaceLike = None,
    ) -> AppDef:
        """A copy of `app` that is pinned to its workspaces as they are now."""
        async with self._call("build_workspace", scheduler=scheduler, app=app) as engine:
            target = await engine.router.target(scheduler, cfg, partial=True)
            return await engine.planner.build_workspace(app, target, workspace)

    async def default_workspace(self, scheduler: str | None = None, cfg: Cfg = None) -> str | None:
        """The folder that `asyncjobx run` sends when no workspace is named, if any."""
        engine = await engine_of(self)
        target = await engine.router.target(scheduler, cfg, partial=True)
        if not (capabilities := target.backend.capabilities).workspace:
            return None
        here = None if capabilities.in_place else os.getcwd()
        return engine.config.run_defaults.get("workspace", here) or None

    async def plugin_folder(self, name: str) -> Path | None:
        """A private folder in the home for a plugin's own records. None without a home."""
        if not (isinstance(name, str) and is_app_id(name)):
            raise UsageError(f"name: expected letters, digits, '_', '.' and '-', not {name!r}")
        home = (await engine_of(self)).home
        return await asyncio.to_thread(home.plugin_folder, name) if home else None

    async def status(self, handle: str, *, uid: str | None = None) -> AppStatus:
        """The status now; in an outage the last one known, marked `stale`. A refusal raises."""
        async with (call := self._call("status", handle)):
            backend, app_id = await call.route(handle, uid)
            status, _ = await backend.sight(app_id, uid, unsubmitted=True)
            call.app = status
            return addressed(status, handle)

    async def wait(
        self, handle: str, timeout: float | None = None, *, uid: str | None = None
    ) -> AppStatus:
        """The final status. `WaitTimeoutError` leaves the app running."""
        async with (call := self._call("wait", handle)):
            backend, app_id = await call.route(handle, uid)
            if timeout is None:
                call.app = status = await backend.wait(app_id, uid)
                return addressed(status, handle)
            if not isinstance(timeout, int | float) or math.isnan(timeout):
                raise UsageError(f"timeout: expected a number of seconds, not {timeout!r}")
            seen: deque[AppStatus] = deque(maxlen=1)
            if timeout <= 0:  # it asks whether the app has ended, which takes one answer
                seen.append((await backend.sight(app_id, uid, unsubmitted=True))[0])
                if seen[0].is_terminal():
                    return addressed(seen[0], handle)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    call.app = status = await backend.wait(app_id, uid, seen.append)
                    return addressed(status, handle)
            raise WaitTimeoutError(handle, timeout, addressed(seen[0], handle) if seen else None)

    async def result(
        self, handle: str, timeout: float | None = None, *, uid: str | None = None
    ) -> Any:
        """Wait for an app made by `function_app`, and return replica 0's value.

        It raises the function's exception, with its remote traceback, or `AppStatusError` if the
        job ended with neither. It unpickles what the job wrote, so use it only on jobs you trust.
        Like `pull`, it works after the app was deleted.
        """
        from asyncjobx.runner.outputs.results import read_result
        from asyncjobx.runner.outputs.storage import RunOutputs

        async with (call := self._call("result", handle)):
            backend, app_id = await call.route(handle, uid)
            try:
                status = await self.wait(handle, timeout, uid=uid)
            except UnknownAppError:
                status = (await RunOutputs.latest(backend, app_id, uid)).status
                if not status.is_terminal():  # the id was taken just now
                    raise
            call.app = status
            return await read_result(backend, app_id, status)

    async def exec(
        self,
        handle: str,
        command: Sequence[str] = (),
        *,
        role: str | None = None,
        replica: int = 0,
        stdin: int | None = None,
        stdout: int = 1,
        stderr: int = 2,
        uid: str | None = None,
    ) -> int:
        """Run `command`, or a shell, where a replica runs, and return its exit code.

        It has the replica's environment and working directory. `role` is by default the first.
        `stdin`, `stdout` and `stderr` are file descriptors; without `stdin` the input is empty.
        If `stdin` and `stdout` are terminals, the command has one too.
        """
        from asyncjobx.runner.executing import execute

        async with (call := self._call("exec", handle)):
            backend, app_id = await call.route(handle, uid)
            streams = stdin, stdout, stderr
            return await execute(backend, app_id, uid, command, role, replica, streams)

    async def cancel(self, handle: str, *, uid: str | None = None) -> None:
        """Returns once the backend has accepted it. The record and the logs stay."""
        async with (call := self._call("cancel", handle)):
            backend, app_id = await call.route(handle, uid)
            status, _ = await backend.sight(app_id, uid, unsubmitted=True)
            call.app = status
            await backend.cancel(app_id, status)

    async def delete(
        self, handle: str, *, outputs: bool = False, uid: str | None = None
    ) -> str | None:
        """Cancel the app, and remove its record and logs. That frees its id, where possible.

        Its outputs are kept, and their location is returned. `outputs` removes them too; if no
        app has the id, it removes what deleted ones have left.
        """
        from asyncjobx.runner import deleting

        async with (call := self._call("delete", handle)) as engine:
            backend, app_id = await call.route(handle, uid)
            status, location = await deleting.delete(backend, app_id, uid, outputs=outputs)
            call.app = status
            if cleanup := engine.planner.workspaces.cleanup:
                await deleting.free_workspaces(cleanup, backend, app_id, status)
            return location

    async def pull(
        self,
        handle: str,
        to: str | os.PathLike[str],
        *,
        include: str | Iterable[str] = (),
        uid: str | None = None,
    ) -> Path:
        """Copy the app's outputs to `to/APP_ID`, and return that folder.

        It works while the app runs and after it was deleted, and skips the files that it has.
        With `include`, only files whose path, name or folder matches one of those globs come.
        `uid` reaches the outputs of a deleted run whose id has been used again.
        """
        from asyncjobx.runner.outputs.pulling import pull
        from asyncjobx.runner.outputs.storage import RunOutputs

        async with (call := self._call("pull", handle)):
            run = await RunOutputs.latest(*await call.route(handle, uid), uid)
            call.app = run.status
            globs = [include] if isinstance(include, str) else [*include]
            return await pull(run, Path(to).expanduser(), globs, self._progress)  # noqa: ASYNC240

    async def metrics(self, handle: str) -> dict[str, Any]:
        """What the job gave to `add_metadata`, and the keys of `metrics.json` in its outputs."""
        from asyncjobx.runner.outputs.metrics import read_metrics

        async with (call := self._call("metrics", handle)) as engine:
            await call.route(handle)
            return await read_metrics(engine, handle)

    async def describe(self, handle: str) -> AppDef:
        """The app as it was submitted."""
        async with (call := self._call("describe", handle)):
            backend, app_id = await call.route(handle)
            call.app = app = await backend.describe(app_id)
            return app

    async def list(
        self,
        scheduler: str | None = None,
        cfg: Cfg = None,
        *,
        state: AppState | str | Iterable[AppState | str] | None = None,
        name: str | None = None,
        since: datetime | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> builtins.list[AppStatus]:
        """This home's apps on all schedulers, or the named scheduler's own; oldest first.

        `name` is an app's name, or a glob of names. `since` leaves out the apps that are known to
        have been submitted before that time. `metadata` keeps the apps that have all those values;
        one whose metadata cannot be read is left out, with a logged warning.

        `cfg` says where to look, and never filters. Options that could be taken for a filter,
        such as `labels`, raise `InvalidOptionError`.
        """
        async with self._call("list", scheduler=scheduler) as engine:
            wanted = Filter(state=state, name=name, since=since, metadata=metadata)
            return await (await Listing.of(engine, scheduler, cfg, wanted)).read()

    async def handles(self) -> builtins.list[str]:
        """The handles of this home's apps. Unlike `list`, it asks no backend."""
        async with self._call("handles") as engine:
            home, router = engine.home, engine.router
            return await asyncio.to_thread(home_handles, home, router) if home else []

    async def trials(self, sweep: str) -> dict[str, dict[str, str]]:
        """The handle of each trial's latest run, submitted or not, with the trial's values.

        `sweep` is the `id_prefix` of a `map` from this home. An unknown one has no trials.
        """
        async with self._call("trials") as engine:
            return (await home_trials(engine)).get(sweep, {})

    async def sweeps(self) -> dict[str, dict[str, dict[str, str]]]:
        """This home's sweeps by id, each as `trials` gives it."""
        async with self._call("sweeps") as engine:
            return await home_trials(engine)

    def watch(
        self,
        handles: str | Iterable[str] = (),
        *,
        scheduler: str | None = None,
        cfg: Cfg = None,
        metadata: Mapping[str, str] | None = None,
        logs: bool = False,
        forever: bool = False,
        regex: str | re.Pattern[str] | None = None,
        last: int | None = None,
    ) -> EventStream:
        """Follow many apps until all have ended, or `forever`.

        Each app's present status comes first, and its final one after its last line; a slow
        reader may miss those between. `regex` and `last` select lines as in `logs`.

        In place of `handles`, give `scheduler`, `cfg` or `metadata` to follow the apps that `list`
        gives for them, and with `forever` new ones too. Those that had ended before the watch
        began give only their final status.
        """
        listing = None
        if scheduler or cfg or metadata is not None:
            if handles:
                raise UsageError("watch takes handles, or scheduler, cfg and metadata; not both")
            wanted = Filter(metadata=metadata)
            listing = functools.partial(Listing.of, scheduler=scheduler, cfg=cfg, wanted=wanted)
        query = LogQuery(regex=regex, last=last) if logs else None
        call = self._call("watch", scheduler=scheduler)
        return EventStream(call, handles, query, forever=forever, listing=listing)

    def logs(
        self,
        handle: str,
        *,
        role: str | None = None,
        replica: int | Iterable[int] | None = None,
        attempt: int | None = None,
        streams: str | Iterable[str] | None = None,
        follow: bool = False,
        regex: str | re.Pattern[str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        last: int | None = None,
        cursor: str | None = None,
        uid: str | None = None,
    ) -> LogStream:
        """One app's lines so far; with `follow`, until it ends.

        `last` counts per replica and stream, and yields to a `cursor`. A line that a running
        replica has not finished comes once it has.
        """
        query = LogQuery(
            role=role,
            replica=replica,
            attempt=attempt,
            streams=streams,
            regex=regex,
            since=since,
            until=until,
            last=last,
        )
        if cursor:
            query.last = None
        call = self._call("logs", handle)
        return LogStream(call, handle, query, follow=follow, cursor=cursor, uid=uid)

    def map(
        self,
        apps: Mapping[K, AppDef] | Iterable[AppDef],
        scheduler: str | None = None,
        cfg: Cfg = None,
        *,
        limit: int | None = None,
        id_prefix: str | None = None,
        rerun_failed: bool = False,
        workspace: WorkspaceLike = None,
        after: str | Iterable[str] = (),
        parent_run_id: str | None = None,
        wait: bool = True,
    ) -> ResultStream[K]:
        """Run many apps, at most `limit` unfinished at a time, keyed as given or by index.

        With `id_prefix`, ids are `PREFIX-KEY`, and a second call picks up where the first
        stopped. `rerun_failed` runs those that had failed or were cancelled once more, as
        `PREFIX-KEY-rerun1` and so on. Without `wait`, each result is the status just after the
        submit. A workspace is read once for all apps.

        A mapping or a sequence with an `id_prefix` is recorded as a sweep before its first app
        starts; see `trials`. If the scheduler enforces `limit`, all are submitted at once.
        """
        from asyncjobx.runner.streams.result_stream import ResultStream

        return ResultStream(
            self._call("map"),
            self.schedule,
            apps,
            scheduler,
            cfg,
            limit=limit,
            id_prefix=id_prefix,
            rerun_failed=rerun_failed,
            workspace=workspace,
            after=after,
            parent_run_id=parent_run_id,
            wait=wait,
        )

    def _call(
        self,
        api: str,
        handle: str | None = None,
        *,
        scheduler: str | None = None,
        app: AppDef | None = None,
    ) -> Call:
        return Call(functools.partial(engine_of, self), api, handle, scheduler, app)

    def _check_loop(self) -> None:
        """Its tasks and connections live on the first loop, so a call on another would hang."""
        loop = asyncio.get_running_loop()
        self._loop = self._loop or loop
        if loop is not self._loop:
            raise UsageError(
                "this Runner belongs to another event loop: make one inside each `asyncio.run`, "
                "or use asyncjobx.sync"
            )


async def engine_of(runner: Runner) -> Engine:
    """A Runner's configuration, registry and home, for the commands and the blocking Runner."""
    if runner._closing:
        raise RunnerClosedError
    runner._check_loop()
    if runner._engine is None:
        engine = await runner._starting.call("engine", asyncio.to_thread, runner._make_engine)
        runner._engine = runner._engine or engine
    if runner._engine is None or runner._closing:
        raise RunnerClosedError
    return runner._engine


async def _schedule(call: Call, plan: Plan) -> str:
    if not isinstance(plan, Plan):
        raise UsageError(f"expected a Plan from dryrun, not {type(plan).__name__}")
    call.handle, call.app = plan.handle, plan.app
    for warning in plan.warnings:
        warnings.warn(warning, PlanWarning, stacklevel=3)
    await call.engine.planner.schedule(plan)
    return plan.handle
