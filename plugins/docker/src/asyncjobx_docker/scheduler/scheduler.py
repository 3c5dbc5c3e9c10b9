"""The `docker` scheduler: a container for each attempt of each replica."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from typing import Any

import anyio

from asyncjobx import (
    AppDef,
    AppState,
    AppStatus,
    AsyncJobXError,
    BackendError,
    BackendRefusedError,
    BackendUnavailableError,
    BindMount,
    DeviceMount,
    PlanWarning,
    Reason,
    RetryPolicy,
    Stream,
    SubmitUnknownError,
    VolumeMount,
)
from asyncjobx.plugins import (
    Capabilities,
    ExecRequest,
    LogItem,
    LogRequest,
    LogSource,
    Outputs,
    Scheduler,
    SchedulerContext,
    Submission,
    app_from_dict,
    check_utf8,
)
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.api.endpoint import DEFAULT_HOST, checked_host, find_host, is_configured
from asyncjobx_docker.api.formats import reading
from asyncjobx_docker.api.tasks import all_of
from asyncjobx_docker.apps import policy
from asyncjobx_docker.apps.lock import app_lock
from asyncjobx_docker.apps.state import App
from asyncjobx_docker.apps.store import Store
from asyncjobx_docker.options import DockerOptions
from asyncjobx_docker.outputs.run import RunOutputs
from asyncjobx_docker.scheduler.exec import run_command
from asyncjobx_docker.scheduler.launch import Launch
from asyncjobx_docker.scheduler.logs import Logs
from asyncjobx_docker.scheduler.request import render
from asyncjobx_docker.supervision.control import Control
from asyncjobx_docker.supervision.queue import GpuQueue
from asyncjobx_docker.supervision.spawning import spawn_supervisor

_STOP_WAIT = 2  # seconds that a cancel waits for the containers, which the daemon stops anyway
_NOT_RUN = (AppState.PENDING, AppState.CANCELLED)  # without a container: queued, or dropped


class DockerScheduler(Scheduler[DockerOptions]):
    Options = DockerOptions
    capabilities = Capabilities(
        mounts=(BindMount, VolumeMount, DeviceMount),
        needs_image=True,
        secrets=True,
        uids=True,
        outputs="own",
        inputs=True,
        retry_policies=tuple(RetryPolicy),
        elastic=True,
        time_limit=True,
        sidecars=True,
        interruptions=True,
        checkpoints=True,
        reasons=True,
        stderr_tail=True,
        workspace="docker",
        remote=False,
        max_poll_interval=10,
        min_poll_gap=0.05,
        max_concurrent_submits=8,
    )

    def __init__(self, context: SchedulerContext[DockerOptions]) -> None:
        super().__init__(context)
        host = checked_host(context.location or DEFAULT_HOST)
        self._daemon = Daemon(host, trusted=is_configured(host, context.options.docker_host))
        self._store = Store(self._daemon)
        self._control = Control(self._store)
        self._logs = Logs(self._store)
        self._queue = GpuQueue(self._store)
        self._gpu_uuids: list[str] = []
        self._spawning = anyio.Lock()

    @classmethod
    def locate(cls, options: DockerOptions) -> str:
        host = find_host(options.docker_host)
        return "" if host == DEFAULT_HOST else host

    def plan(self, submission: Submission[DockerOptions]) -> dict[str, Any]:
        return render(submission)

    async def submit(self, submission: Submission[DockerOptions], request: Any) -> str:
        for values in submission.secret_values.values():
            for name, value in values.items():
                check_utf8(value, f"the secret {name}")
        launch = Launch(self._store, submission, request)
        app = await launch.existing()
        if app is None:
            await launch.check_gpus()
            await launch.pull()
            await launch.check_images()
            await launch.count_gpus(self._gpu_uuids)
        elif not app.waiting():
            await self._ensure_supervised([app])
            return app.rules.uid
        may_exist = False
        if launch.rules().needs_supervisor:
            await self._spawn_supervisor()  # if that fails, nothing is started
        try:
            async with app_lock(self._daemon, submission.app_id):
                if not (earlier := await launch.existing()):
                    await launch.create()
                may_exist = True
                if not earlier:
                    await launch.record()
                await self._try_to_spawn_supervisor()  # an idle one may have left since
                app = await self._control.start(submission.app_id)
        except BackendUnavailableError as error:
            if may_exist:
                raise SubmitUnknownError(submission.handle, str(error)) from error
            raise
        if app and app.is_queued:
            with contextlib.suppress(BackendError):  # the supervisor tries again
                await self._queue.advance()
        for warning in sorted(launch.warnings):
            warnings.warn(f"Docker: {warning}", PlanWarning, stacklevel=1)
        return earlier.rules.uid if earlier else submission.uid

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus | AsyncJobXError]:
        return await self._statuses(await self._store.read(app_ids))

    async def list(self) -> Mapping[str, AppStatus]:
        return await self.list_matching({})

    async def list_matching(self, metadata: Mapping[str, str]) -> Mapping[str, AppStatus]:
        apps = await (self._store.read_matching(metadata) if metadata else self._store.read(None))
        statuses = await self._statuses(apps)
        return {
            app_id: s if isinstance(s, AppStatus) else AppStatus(AppState.UNKNOWN, msg=str(s))
            for app_id, s in statuses.items()
        }

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        app = await self._control.end(app_id, uid, Reason.CANCELLED)
        if app and app.step.verdict is AppState.CANCELLED:
            # Read again: a container may have started before the verdict was stored.
            app = await self._store.read_one(app_id, app.rules.uid)
            if app := app and await self._control.drop_waiting(app):
                with anyio.move_on_after(_STOP_WAIT):
                    await self._control.stop(app.running(), app.rules)
                    return
        await self._ensure_supervised([app])

    async def delete(self, app_id: str, uid: str | None = None) -> str | None:
        return await self._control.delete(app_id, uid)

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        app = await self._store.tombstone(app_id, uid)
        return policy.status(app) if app else None

    def outputs(self, app_id: str, status: AppStatus) -> Outputs:
        return RunOutputs(self._store, app_id, str(status.uid))

    async def describe(self, app_id: str) -> AppDef | None:
        if not (app := await self._store.read_one(app_id)):
            return None
        submission = await self._store.submission(app)
        with reading("the stored submission"):
            return app_from_dict(submission["definition"])

    async def image_ids(self, app_id: str, uid: str | None) -> Mapping[str, str]:
        containers = await self._store.containers(app_id)
        return {c.role: c.image_id for c in containers if c.image_id and c.belongs_to(uid)}

    def changes(self) -> AsyncGenerator[Collection[str], None]:
        return self._store.changes()

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        containers = {
            (c.role, c.replica, c.attempt): c
            for c in await self._store.containers(app_id)
            if c.belongs_to(status.uid)
        }
        sources = []
        for number, role in enumerate(status.roles):
            for replica in role.replicas:
                for attempt in range(replica.attempt + 1):
                    place = (role.role, replica.id, attempt)
                    container = containers.get(place)
                    unmade = replica.state in _NOT_RUN and attempt == replica.attempt
                    if container.waiting if container else unmade:
                        continue
                    key, ref = f"{number}.{replica.id}.{attempt}", container and container.id
                    sources += [
                        LogSource(f"{key}{letter}", *place, stream, ref)
                        for letter, stream in (("o", Stream.STDOUT), ("e", Stream.STDERR))
                    ]
        return sources

    def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        return self._logs.read(request)

    async def exec(self, request: ExecRequest) -> int:
        return await run_command(self._store, request)

    async def close(self) -> None:
        await self._daemon.close()

    async def _statuses(
        self, found: Mapping[str, App | AsyncJobXError]
    ) -> dict[str, AppStatus | AsyncJobXError]:
        apps: dict[str, App | AsyncJobXError | None] = {**found}

        async def record_verdict(app: App) -> None:
            """An app whose containers have all ended needs no supervisor for its verdict."""
            step = policy.next_step(app, self._daemon.now())
            try:
                # The supervisor may have heard a stop that the daemon has since forgotten.
                unseen = any(container.reason is Reason.LOST for container in app.containers)
                if step and step.verdict is not None and not unseen:
                    apps[app.id] = await self._store.write(app, step)
            except AsyncJobXError as error:
                apps[app.id] = error

        idle = [app for app in apps.values() if isinstance(app, App) and not app.running()]
        await all_of(record_verdict(app) for app in idle if app.step.verdict is None)
        await self._ensure_supervised(apps.values())
        return {
            app_id: policy.status(app) if isinstance(app, App) else app
            for app_id, app in apps.items()
            if app is not None
        }

    async def _ensure_supervised(self, apps: Collection[object]) -> None:
        if any(isinstance(app, App) and not app.has_ended for app in apps):
            await self._try_to_spawn_supervisor()

    async def _try_to_spawn_supervisor(self) -> None:
        with contextlib.suppress(BackendRefusedError):  # the next reader tries again
            await self._spawn_supervisor()

    async def _spawn_supervisor(self) -> None:
        async with self._spawning:  # or concurrent submits would each start a thread for it
            await spawn_supervisor(self._daemon)
