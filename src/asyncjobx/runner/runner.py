"""The Runner: the one object through which apps are submitted, watched and stopped."""

from __future__ import annotations

import asyncio
import builtins
import functools
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from asyncjobx.config.settings import ConfigSource
from asyncjobx.model.app import AppDef, Plan
from asyncjobx.model.errors import PlanWarning, RunnerClosedError, UnknownAppError, UsageError
from asyncjobx.model.handles import is_app_id
from asyncjobx.model.options import Cfg
from asyncjobx.model.status import AppState, AppStatus
from asyncjobx.runner.calls import Call
from asyncjobx.runner.engine import Engine, HomeSource
from asyncjobx.runner.logs.lines import LogQuery
from asyncjobx.runner.statuses.filters import Filter, checked_since
from asyncjobx.runner.statuses.home_listing import home_handles, home_trials
from asyncjobx.runner.statuses.listing import Listing
from asyncjobx.runner.statuses.recent import recent_handles
from asyncjobx.runner.statuses.sightings import addressed
from asyncjobx.runner.streams.event_stream import EventStream
from asyncjobx.runner.streams.log_stream import LogStream
from asyncjobx.runner.submitting.planner import WorkspaceLike
from asyncjobx.runner.tasks import SharedCalls, wait_shielded
from asyncjobx.runner.waiting import wait_at_most

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # type checkers bring their own copy

    from asyncjobx.plugins.contracts.workspace import Progress
    from asyncjobx.runner.streams.result_stream import ResultStream

    K = TypeVar("K", default=int)  # the apps of an iterable are keyed by index


class Runner:
    """Submits, follows and stops apps. Use it with `async with`, on one event loop.

    Closing it never stops a job. Every call is safe to cancel. A submit that has reached the
    backend goes on without its caller, so choose an `app_id` if you need to find it afterwards.

    A `handle` argument is what `submit` returned. An id can be used again after `delete`, so a call
    stays with the run that it first sees, or with the one that its `uid` argument names.

    Any call that asks a backend may raise `BackendRefusedError` or `BackendUnavailableError`. A bad
    argument raises `UsageError`, and a call on a closed Runner `RunnerClosedError`.

    Args:
        config: A TOML file, or a mapping of that shape. It replaces the usual files.
        home: The folder for records. False keeps nothing on disk, which `local` cannot do.
        plugins: Objects or modules with hooks, in addition to the installed ones.
        profile: The profile of the configuration to use.
        progress: Called during long workspace builds and pulls, from any thread.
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
        """Start an app. Repeating the same submit under the same `app_id` starts nothing more.

        Args:
            app: What to run. It is copied, and never changed.
            scheduler: A scheduler's name. By default it is the configured one, or `local`.
            cfg: The scheduler's options, over the configured ones.
            app_id: The app's id. By default a unique one is made from its name.
            workspace: The code to send. It goes to the first role, and to the roles that have the
                same image and no workspace of their own.
            after: Handles of apps that must succeed first. If one does not, this app is CANCELLED.
            parent_run_id: The run that trackers group this one under.

        Returns:
            The app's handle.

        Raises:
            InvalidAppError: A field of the app is wrong. The message names it.
            InvalidOptionError: An option is unknown, missing or of the wrong type.
            UnsupportedError: The scheduler would run the app incorrectly.
            AdmissionError: A policy refused the app.
            WorkspaceError: The workspace cannot be read, built or pushed.
            AppExistsError: Another app has the id.
            SubmitUnknownError: The app may have started. It is safe to repeat the submit under its
                id.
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
        """Return the `Plan` that `submit` would send, without writing or asking a backend.

        It takes the arguments of `submit`, and raises the same errors about them.
        """
        async with (call := self._call("dryrun", scheduler=scheduler, app=app)) as engine:
            target = await engine.router.target(scheduler, cfg)
            plan = await engine.planner.plan(app, target, app_id, workspace, after, parent_run_id)
            call.handle, call.app = plan.handle, plan.app
            return plan

    async def schedule(self, plan: Plan) -> str:
        """Build the workspaces of a plan from this Runner's `dryrun`, and submit its request.

        It returns the handle, and raises the errors of `submit`.
        """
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
        """Submit a run's app again, with its options and its code, and return the new handle.

        Args:
            cfg: Options to change.
            app_id: The new app's id.
            current_code: Take the code as it is now.

        Raises:
            WorkspaceError: The stored workspace is gone, or the code has changed where the app ran.
            UnknownAppError: There is no such app.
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
        """Build the app's workspaces now, and return a copy of the app that is pinned to them.

        The arguments are those of `submit`. It raises `WorkspaceError` if a build fails.
        """
        async with self._call("build_workspace", scheduler=scheduler, app=app) as engine:
            target = await engine.router.target(scheduler, cfg, partial=True)
            return await engine.planner.build_workspace(app, target, workspace)

    async def default_workspace(self, scheduler: str | None = None, cfg: Cfg = None) -> str | None:
        """Return the folder that `asyncjobx run` sends when no workspace is named, if any.

        `scheduler` and `cfg` are as for `submit`.
        """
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
        """Return the app's status now. In an outage that is the last one known, marked `stale`.

        Raises:
            UnknownAppError: There is no such app.
        """
        async with (call := self._call("status", handle)):
            backend, app_id = await call.route(handle, uid)
            status, _ = await backend.sight(app_id, uid, unsubmitted=True)
            call.app = status
            return addressed(status, handle)

    async def wait(
        self, handle: str, timeout: float | None = None, *, uid: str | None = None
    ) -> AppStatus:
        """Wait for the app to end, and return its final status, whether it succeeded or not.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            WaitTimeoutError: The time ran out. The app keeps running.
            UnknownAppError: There is no such app.
        """
        async with (call := self._call("wait", handle)):
            backend, app_id = await call.route(handle, uid)
            if timeout is None:
                status = await backend.wait(app_id, uid)
            else:
                status = await wait_at_most(timeout, backend, app_id, uid, handle)
            call.app = status
            return addressed(status, handle)

    async def result(
        self, handle: str, timeout: float | None = None, *, uid: str | None = None
    ) -> Any:
        """Wait for an app made by `function_app`, and return replica 0's value.

        It unpickles what the job wrote, so use it only on jobs that you trust. Like `pull`, it
        works after the app was deleted.

        Args:
            timeout: As for `wait`.

        Raises:
            Exception: The function's own exception. Its `__cause__` has the remote traceback.
            FunctionError: The value or the exception cannot be unpickled here.
            AppStatusError: The job ended with neither a value nor an exception.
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
        """Run a command where a replica runs, with its environment and working directory.

        Args:
            command: The program and its arguments. By default it is a shell.
            role: The replica's role. By default it is the first.
            replica: The replica's number.
            stdin: A file descriptor. By default the input is empty.
            stdout: A file descriptor. If it and `stdin` are terminals, the command has one too.
            stderr: A file descriptor.

        Returns:
            The command's exit code.

        Raises:
            UsageError: That replica is not running.
            UnsupportedError: The scheduler cannot run commands in a job.
        """
        from asyncjobx.runner.executing import execute

        async with (call := self._call("exec", handle)):
            backend, app_id = await call.route(handle, uid)
            streams = stdin, stdout, stderr
            return await execute(backend, app_id, uid, command, role, replica, streams)

    async def cancel(self, handle: str, *, uid: str | None = None) -> None:
        """Stop the app, and keep its record and logs. An app that has ended stays as it is.

        It returns once the backend has accepted the request; use `wait` to see the app end.

        Raises:
            UnknownAppError: There is no such app.
        """
        async with (call := self._call("cancel", handle)):
            backend, app_id = await call.route(handle, uid)
            status, _ = await backend.sight(app_id, uid, unsubmitted=True)
            call.app = status
            await backend.cancel(app_id, status)

    async def delete(
        self, handle: str, *, outputs: bool = False, uid: str | None = None
    ) -> str | None:
        """Cancel the app, and remove its record and logs. That frees its id, where possible.

        Args:
            outputs: Remove its outputs too. If no app has the id, remove what deleted ones have
                left.

        Returns:
            Where its outputs are kept, or None if there are none.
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
        """Copy the app's outputs to this machine, and skip the files that are here already.

        It works while the app runs, and after it was deleted.

        Args:
            to: The folder in which to make the folder `APP_ID`.
            include: Globs. Only the files whose path, name or folder matches one are copied.
            uid: An earlier run, whose id has been used again since.

        Returns:
            The folder `to/APP_ID`.

        Raises:
            OutputError: A file cannot be read or written, or would replace one of your own.
            UnsupportedError: The app has no output folder.
        """
        from asyncjobx.runner.outputs.pulling import pull
        from asyncjobx.runner.outputs.storage import RunOutputs

        async with (call := self._call("pull", handle)):
            run = await RunOutputs.latest(*await call.route(handle, uid), uid)
            call.app = run.status
            globs = [include] if isinstance(include, str) else [*include]
            return await pull(run, Path(to).expanduser(), globs, self._progress)  # noqa: ASYNC240

    async def metrics(self, handle: str) -> dict[str, Any]:
        """Return what the job gave to `add_metadata`, with the keys of its `metrics.json`.

        Raises:
            OutputError: `metrics.json` is not a JSON object, or the outputs cannot be read.
        """
        from asyncjobx.runner.outputs.metrics import read_metrics

        async with (call := self._call("metrics", handle)) as engine:
            await call.route(handle)
            return await read_metrics(engine, handle)

    async def describe(self, handle: str) -> AppDef:
        """Return the app as it was submitted.

        Raises:
            UnknownAppError: There is no such app.
            UnsupportedError: Another home submitted it, and the backend does not keep definitions.
        """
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
        """Return the statuses of this home's apps, or of one scheduler's, oldest first.

        Args:
            scheduler: List this scheduler's apps, whoever submitted them.
            cfg: The options that say where to look. They never filter.
            state: Keep the apps in these states.
            name: Keep the apps with this name, which may be a glob.
            since: Leave out the apps that are known to have been submitted before this time.
            metadata: Keep the apps that have all these values. An app whose metadata cannot be read
                is left out, with a logged warning.

        Raises:
            InvalidOptionError: `cfg` has an option that could be taken for a filter, such as
                `labels`.
        """
        async with self._call("list", scheduler=scheduler) as engine:
            wanted = Filter(state=state, name=name, since=since, metadata=metadata)
            return await (await Listing.of(engine, scheduler, cfg, wanted)).read()

    async def handles(self, *, since: datetime | None = None) -> builtins.list[str]:
        """The handles of this home's apps. Unlike `list`, it asks no backend.

        `since` keeps those submitted since then, under a new id or a reused one. It goes by the
        times of the home's files, so it may also name older apps whose state has changed.
        """
        async with self._call("handles") as engine:
            home, router, since = engine.home, engine.router, checked_since(since)
            if home and since:
                return await asyncio.to_thread(recent_handles, home, router, since.timestamp())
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
        """Follow many apps until all have ended. Use the result with `async with`.

        Each app's present status comes first, and its final one after its last line. A slow reader
        may miss the statuses in between. Trouble with one app is a `Notice`, and is not raised.

        Args:
            handles: The apps to follow.
            scheduler: In place of `handles`, follow the apps that `list` gives. Those that had
                ended before the watch began give only their final status.
            cfg: As for `list`.
            metadata: As for `list`.
            logs: Also yield the apps' lines.
            forever: Stay after all have ended, for the apps that are added or newly listed.
            regex: As for `logs`.
            last: As for `logs`.

        Returns:
            A stream of `StatusChange`, `LogLine` and `Notice`.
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
        """Read one app's lines. Use the result with `async with`.

        A line that a running replica has not finished comes once it has.

        Args:
            role: Only this role.
            replica: Only these replicas.
            attempt: Only this attempt. The first is 0.
            streams: `stdout`, `stderr` or `combined`.
            follow: Go on until the app ends.
            regex: Only the lines in which this is found.
            since: Only the lines from this time on.
            until: Only the lines up to this time.
            last: Begin with the last so many lines of each replica and stream.
            cursor: Go on from an earlier stream's `cursor`. It overrides `last`, and remembers
                that stream's `since`.

        Returns:
            A stream of `LogLine` and `Notice`.

        Raises:
            UnknownAppError: There is no such app. Entering the stream raises it.
            InvalidCursorError: The cursor is damaged.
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
        """Run many apps. Use the result with `async with`.

        Args:
            apps: The apps by key. Those of any other iterable are keyed by index.
            scheduler: As for `submit`, like `cfg`, `after` and `parent_run_id`.
            limit: The most apps that are unfinished at a time. If the scheduler enforces that
                itself, all are submitted at once.
            id_prefix: Makes the ids `PREFIX-KEY`, so that a second call goes on where the first
                stopped. A mapping or a sequence is then recorded as a sweep; see `trials`.
            rerun_failed: Run the apps that had failed or were cancelled once more, as
                `PREFIX-KEY-rerun1` and so on.
            workspace: The code to send. It is read once for all apps.
            wait: If false, each result is the status just after the submit.

        Returns:
            A stream of `(key, result)` as the apps end. A result is a status, or that app's error.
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
        """Refuse a second event loop: the Runner's tasks are on the first, so a call would hang."""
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
