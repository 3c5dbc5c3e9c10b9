"""The `ray` scheduler: one Ray job per app, whose driver runs the replicas."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    AppStatus,
    AsyncJobXError,
    BackendError,
    BackendUnavailableError,
    RetryPolicy,
    SubmitUnknownError,
)
from asyncjobx.plugins import (
    Capabilities,
    HttpUnavailableError,
    LogItem,
    LogRequest,
    LogSource,
    Scheduler,
    SchedulerContext,
    Submission,
    parse_json,
    text_at,
)
from asyncjobx_ray import endpoint, replies, traces
from asyncjobx_ray.client import Client
from asyncjobx_ray.logs import Logs
from asyncjobx_ray.options import RayOptions
from asyncjobx_ray.packages import Packages
from asyncjobx_ray.release import Releases
from asyncjobx_ray.request import check, render


class RayScheduler(Scheduler[RayOptions]):
    Options = RayOptions
    capabilities = Capabilities(
        id_pattern=r"(?![0-9a-f]{4}0000$)[A-Za-z0-9][A-Za-z0-9_.-]*",
        id_rule="letters, digits, '_', '.' and '-', starting with a letter or a digit, "
        "and unlike Ray's own job ids (02000000)",
        retry_policies=tuple(RetryPolicy),
        elastic=True,
        time_limit=True,
        sidecars=True,
        interruptions=True,
        checkpoints=True,
        reasons=True,
        stderr_tail=True,
        workspace="dir",
        overlays="ray",
        uids=True,
        outputs="root",
        secret_advice="Ray has no secret store, so put it in the environment of the cluster's "
        "nodes, which replicas inherit (on KubeRay, from a Kubernetes Secret with `envFrom`)",
        poll_interval=1.0,
        max_poll_interval=5.0,
        max_concurrent_submits=8,
    )

    def __init__(self, context: SchedulerContext[RayOptions]) -> None:
        super().__init__(context)
        self._client = Client(context.location, context.options)
        self._packages = Packages(self._client)
        self._logs = Logs(self._client)
        self._releases = Releases(self._client)

    @classmethod
    def locate(cls, options: RayOptions) -> str:
        return endpoint.locate(options)

    def plan(self, submission: Submission[RayOptions]) -> dict[str, Any]:
        return render(submission)

    async def submit(self, submission: Submission[RayOptions], request: Any) -> str:
        check(request["job"], submission)
        if not submission.id_is_new and (earlier := await self._client.job(submission.app_id)):
            if replies.read_record(earlier).fingerprint != submission.fingerprint:
                raise AppExistsError(submission.handle)
            return replies.uid_of(earlier)
        job = await self._packages.attach(submission, request)
        try:
            reply = await self._client.call("POST", "/api/jobs/", json=job)
            if text_at(parse_json(reply or b""), "submission_id") != submission.app_id:
                raise BackendUnavailableError(f"Ray answered with another id: {reply!r:.100}")
        except BackendUnavailableError as error:
            if isinstance(error, HttpUnavailableError) and not error.sent:
                raise
            raise SubmitUnknownError(submission.handle, str(error)) from error
        except BackendError as refusal:
            if "already exists" not in str(refusal):
                raise
            # Another submitter took the id first. The Runner's next call compares the two apps.
            raise SubmitUnknownError(submission.handle, str(refusal)) from refusal
        return submission.uid

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus | AsyncJobXError]:
        if len(app_ids) == 1:  # the listing has no filter, and holds every job of the cluster
            job = await self._client.job(app_ids[0])
            jobs = {app_ids[0]: job} if job else {}
        else:
            jobs = await self._client.jobs()
        return await asyncio.to_thread(self._statuses, {i: jobs[i] for i in app_ids if i in jobs})

    async def list(self) -> Mapping[str, AppStatus]:
        jobs = await self._client.jobs()
        ours = {i: job for i, job in jobs.items() if replies.read_record(job).fingerprint}
        statuses = await asyncio.to_thread(self._statuses, ours)
        return {
            i: s if isinstance(s, AppStatus) else AppStatus(AppState.UNKNOWN, msg=str(s))
            for i, s in statuses.items()
        }

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        reply = await self._client.call_on_run("POST", app_id, uid, "/stop")
        if reply is not None and not replies.read_json(reply, dict).get("stopped"):
            job = await self._client.job(app_id, uid)
            status = job and replies.read_status(job, self._client.url)
            if isinstance(status, AppStatus) and not status.is_terminal():
                raise BackendUnavailableError("Ray cannot stop the job yet", retry_after=1)

    async def delete(self, app_id: str, uid: str | None = None) -> None:
        if uid is None or not (job := await self._client.job(app_id, uid)):
            return
        await self._releases.wait(job)
        status = replies.read_status(job, self._client.url)
        if isinstance(status, AppStatus) and status.is_terminal():
            await traces.store(self._client, uid, status)
        await self._client.call_on_run("DELETE", app_id, uid)

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        return await traces.find(self._client, uid)

    async def describe(self, app_id: str) -> AppDef | None:
        job = await self._client.job(app_id)
        return replies.read_definition(job) if job else None

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        return self._logs.sources(app_id, status)

    def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        return self._logs.read(request)

    async def close(self) -> None:
        await self._releases.close()
        await self._logs.close()
        await self._client.close()

    def _statuses(self, jobs: Mapping[str, replies.Job]) -> dict[str, AppStatus | AsyncJobXError]:
        return {i: replies.read_status(job, self._client.url) for i, job in jobs.items()}
