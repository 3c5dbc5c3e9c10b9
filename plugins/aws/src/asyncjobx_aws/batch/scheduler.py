"""The calls to AWS Batch."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from typing import Any

from cachetools import LRUCache

from asyncjobx import (
    AppDef,
    AppState,
    AppStatus,
    BindMount,
    DeviceMount,
    Reason,
    RetryPolicy,
    UnsupportedError,
    VolumeMount,
)
from asyncjobx.plugins import (
    Capabilities,
    GangStopper,
    LogItem,
    LogRequest,
    LogSource,
    Scheduler,
    SchedulerContext,
    Submission,
    text_at,
    together,
)
from asyncjobx_aws.batch import render, status
from asyncjobx_aws.batch.jobs import Job, Jobs
from asyncjobx_aws.batch.options import BatchOptions
from asyncjobx_aws.batch.submitter import Submitter
from asyncjobx_aws.client import Client
from asyncjobx_aws.cloudwatch import CloudWatch, LogStream
from asyncjobx_aws.options import REMEMBERED, checked_region, find_region


class BatchScheduler(Scheduler[BatchOptions]):
    Options = BatchOptions
    capabilities = Capabilities(
        id_pattern=r"[A-Za-z0-9][A-Za-z0-9_-]*",
        id_rule="letters, digits, '_' and '-', starting with a letter or a digit",
        max_id_length=128,
        max_roles=5,
        mounts=(BindMount, VolumeMount, DeviceMount),
        after=True,
        needs_image=True,
        secret_advice=(
            "keep it in Secrets Manager or Parameter Store, name it under `secrets` in a "
            "ContainerProperties overlay, and set the option execution_role_arn "
            "(see docs/schedulers/aws_batch.md)"
        ),
        retry_policies=(RetryPolicy.APPLICATION,),
        time_limit=True,
        interruptions=True,
        reasons=True,
        workspace="docker",
        overlays="aws_batch",
        uids=True,
        outputs="root",
        poll_interval=3.0,
        min_poll_gap=0.2,
        listing_lag=15.0,
        log_lag=8.0,
    )

    def __init__(self, context: SchedulerContext[BatchOptions]) -> None:
        super().__init__(context)
        region, _, queue = context.location.partition(":")
        self._region = checked_region(region, context.options)
        self._client = Client("batch", self._region, context.options)
        self._cloudwatch = CloudWatch(self._region, context.options)
        self._jobs = Jobs(self._client, queue)
        self._submitter = Submitter(self._client, self._jobs, self.capabilities.listing_lag)
        self._stopper = GangStopper()
        self._streams: LRUCache[str, list[status.Stream]] = LRUCache(REMEMBERED)
        """By Batch's id of the job."""

    @classmethod
    def locate(cls, options: BatchOptions) -> str:
        region, queue = options.region_and_queue()
        return f"{region or find_region(options)}:{queue}"

    def plan(self, submission: Submission[BatchOptions]) -> dict[str, Any]:
        return render.render(submission)

    async def submit(self, submission: Submission[BatchOptions], request: Any) -> str:
        render.check(submission, request)
        return await self._submitter.submit(submission, request)

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus]:
        jobs = await self._jobs.find(app_ids)
        readings = await self._read(jobs)
        for app_id, reading in readings.items():
            self._streams[jobs[app_id]["jobId"]] = reading.streams
        # Batch lets a multi-node job run on after a child node has failed.
        stops = {
            app_id: partial(self._terminate, jobs[app_id], status.REPLICA_FAILED)
            for app_id, reading in readings.items()
            if reading.needs_stop
        }
        return await self._stopper.stop({i: r.status for i, r in readings.items()}, stops)

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        job = (await self._jobs.find([app_id])).get(app_id)
        if job and uid in (None, status.uid_of(job)):
            # CancelJob would do nothing to a job that has begun to start.
            await self._terminate(job, status.CANCELLED)

    async def list(self) -> Mapping[str, AppStatus]:
        readings = await self._read(await self._jobs.all())
        return {app_id: reading.status for app_id, reading in readings.items()}

    async def list_matching(self, metadata: Mapping[str, str]) -> Mapping[str, AppStatus]:
        """Batch cannot list by tags. Without its record, a job comes with no name or metadata."""
        jobs = await self._jobs.all()
        records = {app_id: status.record_of(job) for app_id, job in jobs.items()}
        wanted = {
            app_id: jobs[app_id]
            for app_id, record in records.items()
            if metadata.items() <= record.metadata.items() or not record.name
        }
        return {
            app_id: dataclasses.replace(reading.status, name=records[app_id].name)
            for app_id, reading in (await self._read(wanted)).items()
        }

    async def delete(self, app_id: str, uid: str | None = None) -> None:
        """Batch cannot delete a job, so we tag it as deleted, which frees its name."""
        own = (await self._jobs.find([app_id])).get(app_id)
        if not own or status.uid_of(own) != uid:
            return
        # Jobs that share the name while this one still holds it are duplicates from a race of
        # submits. They go first, or one of them would become the app.
        named = (await self._jobs.named([app_id])).get(app_id, [])
        jobs = {job["jobId"]: job for job in reversed(named)}
        if own["jobId"] not in jobs:
            jobs = {own["jobId"]: own}
        streams = [s for reading in (await self._read(jobs)).values() for s in reading.streams]
        await together(self._terminate(job, status.CANCELLED) for job in jobs.values())
        for job_id, job in jobs.items():
            tags = {status.DELETED_TAG: "true"}
            await self._client.call("TagResource", resourceArn=text_at(job, "jobArn"), tags=tags)
            self._streams.pop(job_id, None)
        # The logs go last, so that a user who may not delete logs can still free an id.
        await self._cloudwatch.delete([LogStream(s.group, s.name) for s in streams if s.group])

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        if not (job := await self._jobs.find_run(app_id, uid)):
            return None
        last = (await self._read({app_id: job}))[app_id].status
        if last.is_terminal():
            return last
        if status.is_app(job):
            return None
        return dataclasses.replace(
            last, state=AppState.CANCELLED, reason=Reason.CANCELLED, msg="it was deleted"
        )

    async def describe(self, app_id: str) -> AppDef | None:
        return status.record_of((await self._jobs.find([app_id])).get(app_id)).app()

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        job_id = status.native_id
        if job_id not in self._streams:
            present = (await self.poll([app_id])).get(app_id)
            if present and status.uid in (None, present.uid):
                job_id = present.native_id
        if (streams := self._streams.get(job_id or "")) is None and status.is_terminal():
            raise UnsupportedError("AWS Batch no longer has the job, nor the names of its logs")
        sources = []
        for key, role, replica, attempt, group, name in streams or ():
            if group is None:
                raise UnsupportedError(f"role {role} does not send its logs to CloudWatch")
            sources.append(LogSource(key, role, replica, attempt, ref=LogStream(group, name)))
        return sources

    def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        return self._cloudwatch.logs(request)

    async def close(self) -> None:
        await self._submitter.close()
        await self._cloudwatch.close()
        await self._client.close()

    async def _read(self, jobs: Mapping[str, Job]) -> dict[str, status.Reading]:
        nodes = await self._jobs.describe(
            id for job in jobs.values() for id in status.node_ids(job)
        )
        readings = {key: status.read_job(job, nodes, self._region) for key, job in jobs.items()}
        # A job may have been retried or stopped before its nodes were described. Read it again
        # then, or the nodes would be matched to the wrong attempt, or their stop read as a failure.
        unfinished = {
            key: job["jobId"]
            for key, job in jobs.items()
            if status.node_ids(job) and not status.has_ended(job)
        }
        now = await self._jobs.describe(unfinished.values())
        moved = {
            key: now[id]
            for key, id in unfinished.items()
            if id in now and status.progress(now[id]) > status.progress(jobs[key])
        }
        return readings | (await self._read(moved) if moved else {})

    async def _terminate(self, job: Job, reason: str) -> None:
        if not status.has_ended(job):
            await self._client.call("TerminateJob", jobId=job["jobId"], reason=reason)
