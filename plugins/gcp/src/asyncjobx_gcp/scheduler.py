"""The calls to Google Cloud Batch."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from cachetools import LRUCache

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    AppStatus,
    BackendUnavailableError,
    BindMount,
    DeviceMount,
    RetryPolicy,
    SubmitUnknownError,
    UnsupportedError,
    VolumeMount,
)
from asyncjobx.plugins import (
    Backoff,
    Capabilities,
    GangStopper,
    HttpRefusedError,
    HttpUnavailableError,
    LogItem,
    LogRequest,
    LogSource,
    Scheduler,
    SchedulerContext,
    Submission,
    ignoring,
    submit_errors,
    together,
)
from asyncjobx_gcp import render
from asyncjobx_gcp.client import BATCH, LOGGING, Client, Message
from asyncjobx_gcp.cloud_logging import CloudLogging, TaskLog
from asyncjobx_gcp.credentials import Credentials
from asyncjobx_gcp.jobs import Jobs
from asyncjobx_gcp.options import BatchOptions, Place
from asyncjobx_gcp.status import (
    Reading,
    before_deletion,
    enum_name,
    is_being_deleted,
    nanoseconds,
    needs_tasks,
    read_job,
    record_of,
    uid_of,
)

_REMEMBERED = 50_000  # apps: a long-lived service must not grow
_TASKS_FRESH_FOR = 30.0  # seconds; a retry can come and go without a trace on the job
_DELETION_PATIENCE = 180.0


class _Seen(NamedTuple):
    version: int
    good_until: float
    reading: Reading
    created_ns: int
    has_logs: bool


class BatchScheduler(Scheduler[BatchOptions]):
    Options = BatchOptions
    capabilities = Capabilities(
        id_pattern=r"[a-z]([a-z0-9-]*[a-z0-9])?",
        id_rule="lowercase letters, digits and '-', starting with a letter and not ending in '-'",
        max_id_length=63,
        max_roles=1,
        max_replicas=1000,  # what Batch's hosts file holds
        mounts=(BindMount, VolumeMount, DeviceMount),
        needs_image=True,
        secret_advice=(
            "keep it in Secret Manager, and name it under `environment.secretVariables` in a "
            "TaskSpec overlay (see docs/schedulers/gcp_batch.md)"
        ),
        retry_policies=(RetryPolicy.REPLICA,),
        time_limit=True,
        reasons=True,
        workspace="docker",
        overlays="gcp_batch",
        uids=True,
        outputs="root",
        poll_interval=3.0,
        min_poll_gap=0.2,
        listing_lag=5.0,
        log_lag=10.0,
        log_poll_interval=2.0,
    )

    def __init__(self, context: SchedulerContext[BatchOptions]) -> None:
        super().__init__(context)
        self._place = place = Place.parse(context.location)
        self._credentials = credentials = Credentials()
        self._client = Client(BATCH, place, context.options, credentials)
        self._jobs = Jobs(self._client, place)
        logging = Client(LOGGING, place, context.options, credentials)
        self._logging = CloudLogging(logging, place.project)
        self._stopper = GangStopper()
        self._seen: LRUCache[str, _Seen] = LRUCache(_REMEMBERED)

    @classmethod
    def locate(cls, options: BatchOptions) -> str:
        return str(Place.of(options))

    def capabilities_for(self, options: BatchOptions) -> Capabilities:
        return dataclasses.replace(self.capabilities, interruptions=options.spot)

    def plan(self, submission: Submission[BatchOptions]) -> dict[str, Any]:
        return render.render(submission, self._place)

    async def submit(self, submission: Submission[BatchOptions], request: Any) -> str:
        # The job's id already prevents duplicates. With a request_id, Batch would also ignore
        # a new submit for an hour after a delete.
        render.check(submission, self._place, request)
        # Look first: with a full quota, Batch would refuse the repeat of a job that exists.
        if not submission.id_is_new and (uid := await self._earlier(submission)):
            return uid
        with ignoring("ALREADY_EXISTS"), submit_errors(submission.handle):
            if not (await self._client.call("CreateJob", **request)).uid:
                raise HttpUnavailableError("the reply to CreateJob names no job")
            return submission.uid
        if uid := await self._earlier(submission):
            return uid
        raise SubmitUnknownError(submission.handle, "its id was taken, but no job has it now")

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus]:
        readings = await self._read(await self._jobs.find(app_ids))
        for app_id in set(app_ids) - readings.keys():
            self._seen.pop(app_id, None)
        stops = {
            app_id: partial(self.cancel, app_id, reading.status.uid)
            for app_id, reading in readings.items()
            if reading.needs_stop
        }
        return await self._stopper.stop({i: r.status for i, r in readings.items()}, stops)

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        # Batch cancels and deletes by id alone, so the run is checked right before each.
        if not (job := await self._job_of_run(app_id, uid)):
            return
        try:
            await self._change("CancelJob", app_id)
        except HttpRefusedError:
            job = await self._job_of_run(app_id, uid_of(job))
            if job is not None and enum_name(job.status) in ("QUEUED", "SCHEDULED", "RUNNING"):
                raise

    async def list(self) -> Mapping[str, AppStatus]:
        readings = await self._read(await self._jobs.ours())
        return {app_id: reading.status for app_id, reading in readings.items()}

    async def delete(self, app_id: str, uid: str | None = None) -> None:
        """Cloud Logging cannot delete single entries. A new job of this id has another uid."""
        if uid and _is_app(await self._job_of_run(app_id, uid)):
            await self._change("DeleteJob", app_id)
            self._seen.pop(app_id, None)

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        job = await self._job_of_run(app_id, uid)
        if job is None or not is_being_deleted(job):
            return None
        return read_job(before_deletion(job), await self._jobs.tasks(job), self._place).status

    async def describe(self, app_id: str) -> AppDef | None:
        job = await self._jobs.get(app_id)
        return record_of(job).app() if _is_app(job) else None

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        if status.state in (AppState.SUBMITTED, AppState.PENDING) and not status.start_time:
            return []
        if not self._seen_run(app_id, status.uid):
            await self.poll([app_id])
        if not (seen := self._seen_run(app_id, status.uid)):
            raise UnsupportedError("Google Cloud Batch no longer has the job, nor its logs' names")
        if not seen.has_logs:
            raise UnsupportedError("the job does not send its logs to Cloud Logging")
        return [
            LogSource(
                str(replica.id),
                role=replica.role,
                replica=replica.id,
                ref=TaskLog.of(str(seen.reading.status.native_id), seen.created_ns, replica.id),
            )
            for role in seen.reading.status.roles
            for replica in role.replicas
        ]

    def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        seen = self._seen_run(request.app_id, request.uid)
        running = seen is not None and not seen.reading.status.is_terminal()
        return self._logging.logs(request, running=running)

    async def close(self) -> None:
        await self._logging.close()
        await self._client.close()
        await self._credentials.close()

    def _seen_run(self, app_id: str, uid: str | None) -> _Seen | None:
        seen = self._seen.get(app_id)
        return seen if seen and uid in (None, seen.reading.status.uid) else None

    async def _job_of_run(self, app_id: str, uid: str | None) -> Message | None:
        """None if the job of that id is another run's, or is not ours."""
        job = await self._jobs.get(app_id)
        ours = job is not None and record_of(job).fingerprint
        return job if ours and uid in (None, uid_of(job)) else None

    async def _earlier(self, submission: Submission[BatchOptions]) -> str | None:
        """The uid of the run that an earlier submit of the same app started.

        A job that is being deleted still holds its id, so it is waited for.
        """
        backoff, deadline = Backoff(0.2, 5), time.monotonic() + _DELETION_PATIENCE
        while (job := await self._jobs.get(submission.app_id)) and is_being_deleted(job):
            if time.monotonic() > deadline:
                message = f"Google Cloud Batch is still deleting an earlier {submission.app_id}"
                raise HttpRefusedError(message)
            await backoff.sleep()
        if job and record_of(job).fingerprint != submission.fingerprint:
            raise AppExistsError(submission.handle)
        return uid_of(job) if job else None

    async def _change(self, method: str, app_id: str) -> None:
        """Starts a long-running operation. Polls show how it ends."""
        with ignoring("NOT_FOUND"):
            operation = await self._client.call(method, name=self._jobs.name(app_id))
            if operation.error.code:
                raise BackendUnavailableError(f"{method} failed: {operation.error.message}")

    async def _read(self, jobs: Mapping[str, Message]) -> dict[str, Reading]:
        """Tasks cost a call for each job, so they are read again only when the job has changed."""
        readings, changed = {}, {}
        for app_id, job in jobs.items():
            version = hash((job.uid, job.status.SerializeToString(deterministic=True)))
            seen = self._seen.get(app_id)
            if seen and seen.version == version and time.monotonic() < seen.good_until:
                readings[app_id] = seen.reading
            elif _is_app(job):
                changed[app_id] = version

        async def read_again(app_id: str, version: int) -> None:
            job = jobs[app_id]
            tasks = await self._jobs.tasks(job) if needs_tasks(job) else []
            readings[app_id] = reading = read_job(job, tasks, self._place)
            fresh_for = _TASKS_FRESH_FOR if tasks and not reading.status.is_terminal() else math.inf
            self._seen[app_id] = _Seen(
                version,
                time.monotonic() + fresh_for,
                reading,
                nanoseconds(job.create_time),
                enum_name(job.logs_policy, "destination") == "CLOUD_LOGGING",
            )

        await together(read_again(*entry) for entry in changed.items())
        return readings


def _is_app(job: Message | None) -> bool:
    return job is not None and bool(record_of(job).fingerprint) and not is_being_deleted(job)
