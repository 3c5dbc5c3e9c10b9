"""The calls to SageMaker."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from cachetools import LRUCache

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    AppStatus,
    AsyncJobXError,
    BackendUnavailableError,
    SubmitUnknownError,
    UnknownAppError,
)
from asyncjobx.plugins import (
    Capabilities,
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
    text_at,
    time_at,
    together,
)
from asyncjobx_aws.client import Client, common_prefix
from asyncjobx_aws.cloudwatch import CloudWatch, LogStream
from asyncjobx_aws.options import REMEMBERED, checked_region, find_region
from asyncjobx_aws.sagemaker import render
from asyncjobx_aws.sagemaker.options import SageMakerOptions
from asyncjobx_aws.sagemaker.status import (
    LOG_GROUP,
    log_sources,
    read_job,
    read_last_status,
    record_of,
    uid_of,
)

_JOBS_PER_PAGE_COST = 10  # a page of the listing takes as much of its quota as this many describes
_LISTED_DAYS = 30
_NOT_FOUND = ("not found", "could not find", "does not exist")


class _Seen(NamedTuple):
    version: tuple[object, ...]
    status: AppStatus | None


class SageMakerScheduler(Scheduler[SageMakerOptions]):
    Options = SageMakerOptions
    capabilities = Capabilities(
        id_pattern=r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?",
        id_rule="letters, digits and '-', which is neither first nor last",
        max_id_length=63,
        max_roles=1,
        needs_image=True,
        secret_advice=(
            "keep it in Secrets Manager, let the IAM role in the option `role` read it, and have "
            "the job fetch it (see docs/schedulers/aws_sagemaker.md)"
        ),
        time_limit=True,
        reasons=True,
        workspace="docker",
        overlays="aws_sagemaker",
        uids=True,
        outputs="root",
        poll_interval=5.0,
        min_poll_gap=0.2,
        listing_lag=5.0,
        log_lag=8.0,
        log_source_interval=5.0,
        max_concurrent_submits=4,
    )

    def __init__(self, context: SchedulerContext[SageMakerOptions]) -> None:
        super().__init__(context)
        self._region = checked_region(context.location, context.options)
        self._client = Client("sagemaker", self._region, context.options)
        self._s3 = Client("s3", self._region, context.options)
        self._cloudwatch = CloudWatch(self._region, context.options)
        self._seen: LRUCache[str, _Seen] = LRUCache(REMEMBERED)
        self._streams: LRUCache[str, tuple[AppStatus, dict[str, int]]] = LRUCache(REMEMBERED)
        self._own_buckets: set[str] = set()
        self._checking_bucket = asyncio.Lock()

    @classmethod
    def locate(cls, options: SageMakerOptions) -> str:
        return find_region(options)

    def plan(self, submission: Submission[SageMakerOptions]) -> dict[str, Any]:
        return render.render(submission, self._region)

    async def submit(self, submission: Submission[SageMakerOptions], request: Any) -> str | None:
        render.check(submission, request)
        # Look first: with a full quota, SageMaker would refuse the repeat of a job that exists.
        if not submission.id_is_new and (uid := await self._earlier(submission)):
            return uid
        await self._make_default_bucket(submission.options, request)
        try:
            with submit_errors(submission.handle):
                reply = await self._client.call("CreateTrainingJob", **request)
                if not text_at(reply, "TrainingJobArn"):
                    raise HttpUnavailableError("the reply to CreateTrainingJob names no job")
        except HttpRefusedError as error:
            if uid := await self._earlier(submission):
                return uid
            if error.code == "ResourceInUse":
                raise SubmitUnknownError(submission.handle, str(error)) from error
            raise
        return submission.uid

    async def poll(self, app_ids: Sequence[str]) -> Mapping[str, AppStatus | AsyncJobXError]:
        """With many apps, read the listing first and describe only the jobs that have changed."""
        times = {i: s.status.submit_time for i in app_ids if (s := self._seen.get(i)) and s.status}
        versions: dict[str, tuple[object, ...]] = {}
        if pages := len(times) // _JOBS_PER_PAGE_COST:
            earliest = min(filter(None, times.values()), default=datetime.now(UTC))
            prefix = common_prefix(times)
            versions = await self._versions(earliest - timedelta(seconds=1), prefix, pages)
        return await self._statuses(app_ids, versions)

    async def cancel(self, app_id: str, uid: str | None = None) -> None:
        # SageMaker stops and deletes by name alone, so the run is checked right before each.
        if not (job := await self._job_of_run(app_id, uid)):
            return
        try:
            await self._client.call_once("StopTrainingJob", TrainingJobName=app_id)
        except HttpRefusedError:
            job = await self._job_of_run(app_id, uid_of(job))
            if text_at(job, "TrainingJobStatus") == "InProgress":
                raise

    async def list(self) -> Mapping[str, AppStatus]:
        found = await self._recent_jobs()
        return {name: status for name, status in found.items() if isinstance(status, AppStatus)}

    async def list_matching(self, metadata: Mapping[str, str]) -> Mapping[str, AppStatus]:
        """A job that we may not describe could match, so it comes without a name or metadata."""
        return {
            name: s if isinstance(s, AppStatus) else AppStatus(AppState.UNKNOWN, msg=str(s))
            for name, s in (await self._recent_jobs()).items()
        }

    async def delete(self, app_id: str, uid: str | None = None) -> None:
        if uid is None:  # a submit is one call, so an interrupted one leaves nothing
            return
        # Listed before the check, so that none of them is a later run's.
        streams = await self._cloudwatch.streams(LOG_GROUP, f"{app_id}/")
        if read_job(await self._job_of_run(app_id, uid), self._region):
            # The job goes first: if SageMaker refuses, its logs must stay.
            await self._client.call_once("DeleteTrainingJob", TrainingJobName=app_id)
            self._seen.pop(app_id, None)
            self._streams.pop(app_id, None)
            await self._cloudwatch.delete([LogStream(LOG_GROUP, name) for name in streams])

    async def final_status(self, app_id: str, uid: str) -> AppStatus | None:
        job = await self._job_of_run(app_id, uid)
        return read_last_status(job, self._region) if job else None

    async def describe(self, app_id: str) -> AppDef | None:
        return record_of(await self._describe(app_id)).app()

    async def log_sources(self, app_id: str, status: AppStatus) -> Sequence[LogSource]:
        if status.state in (AppState.SUBMITTED, AppState.PENDING) and not status.num_restarts:
            return []
        then, streams = self._streams.get(app_id, (None, {}))
        sources = log_sources(streams, status)
        # Once every instance has its stream, only a change of status can bring another.
        expected = sum(len(role.replicas) for role in status.roles) * (status.num_restarts + 1)
        if then != status or not 0 < expected <= len(sources):
            known = streams if then and then.uid == status.uid else {}
            streams = await self._cloudwatch.streams(LOG_GROUP, f"{app_id}/")
            # A stream bears only the job's name, so a new one may be of a later run.
            job = await self._describe(app_id) if status.uid and streams != known else None
            if job and uid_of(job) != status.uid:
                raise UnknownAppError(status.handle)
            self._streams[app_id] = status, streams
        return log_sources(streams, status)

    def logs(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        return self._cloudwatch.logs(request)

    async def close(self) -> None:
        await self._cloudwatch.close()
        await self._client.close()
        await self._s3.close()

    async def _earlier(self, submission: Submission[SageMakerOptions]) -> str | None:
        """The uid of the run that an earlier submit of the same app started."""
        job = await self._describe(submission.app_id)
        if text_at(job, "TrainingJobStatus") == "Deleting":
            message = f"SageMaker is still deleting an earlier {submission.app_id}"
            raise BackendUnavailableError(message, retry_after=2.0)
        if job and record_of(job).fingerprint != submission.fingerprint:
            raise AppExistsError(submission.handle)
        return uid_of(job)

    async def _job_of_run(self, name: str, uid: str | None) -> dict[str, Any] | None:
        """None if the job of that name is another run's, or is not ours."""
        job = await self._describe(name)
        return job if (present := uid_of(job)) and uid in (None, present) else None

    async def _describe(self, name: str) -> dict[str, Any] | None:
        try:
            job = await self._client.call("DescribeTrainingJob", TrainingJobName=name)
        except HttpRefusedError as error:
            # The service answers ValidationException, although its model says ResourceNotFound.
            missing = any(words in str(error).lower() for words in _NOT_FOUND)
            invalid = error.code == "ValidationException"
            if error.code == "ResourceNotFound" or (invalid and missing):
                return None
            raise
        if not text_at(job, "TrainingJobStatus"):
            raise BackendUnavailableError(f"{self._client.title} gave no state for {name}")
        return job

    async def _recent_jobs(self) -> dict[str, AppStatus | AsyncJobXError]:
        # Each job must be described to see if it is ours, so a longer history would take hours.
        versions = await self._versions(datetime.now(UTC) - timedelta(days=_LISTED_DAYS))
        found = await self._statuses([*versions], versions)
        errors = [error for error in found.values() if isinstance(error, AsyncJobXError)]
        if errors and len(errors) == len(versions):  # A policy may hide some jobs.
            raise errors[0]
        return found

    async def _statuses(
        self, names: Sequence[str], versions: Mapping[str, tuple[object, ...]]
    ) -> dict[str, AppStatus | AsyncJobXError]:
        async def status_of(name: str) -> AppStatus | AsyncJobXError | None:
            seen = self._seen.get(name)
            if not seen or seen.version != versions.get(name):
                try:
                    job = await self._describe(name)
                except HttpRefusedError as error:  # a policy may hide single jobs
                    return error
                seen = self._seen[name] = _Seen(_version(job), read_job(job, self._region))
            return seen.status

        statuses = await together(map(status_of, names))
        return {name: status for name, status in zip(names, statuses, strict=True) if status}

    async def _versions(
        self, since: datetime, part_of_name: str = "", max_pages: int | None = None
    ) -> dict[str, tuple[object, ...]]:
        wanted: dict[str, Any] = {"CreationTimeAfter": since, "MaxResults": 100}
        if part_of_name:
            wanted["NameContains"] = part_of_name
        jobs, _ = await self._client.items(
            "ListTrainingJobs", "TrainingJobSummaries", max_pages, **wanted
        )
        return {name: _version(job) for job in jobs if (name := text_at(job, "TrainingJobName"))}

    async def _make_default_bucket(self, options: SageMakerOptions, request: object) -> None:
        """Anyone could have taken its predictable name, so its owner is checked."""
        bucket = render.default_bucket(options, self._region)
        path = text_at(request, "OutputDataConfig", "S3OutputPath")
        if options.output_path or not path.startswith(f"s3://{bucket}/"):
            return
        async with self._checking_bucket:
            if bucket in self._own_buckets:
                return
            try:
                await self._find_or_create(bucket, render.account_of(options))
            except HttpRefusedError as error:
                advice = f"cannot use the bucket {bucket}; set the option output_path. {error}"
                raise HttpRefusedError(advice) from error
            self._own_buckets.add(bucket)

    async def _find_or_create(self, bucket: str, account: str) -> None:
        with ignoring(404):
            await self._s3.call("HeadBucket", Bucket=bucket, ExpectedBucketOwner=account)
            return
        place = {"CreateBucketConfiguration": {"LocationConstraint": self._region}}
        is_default = self._region == "us-east-1"  # S3 refuses this region as a constraint
        await self._s3.call("CreateBucket", Bucket=bucket, **({} if is_default else place))


def _version(job: object) -> tuple[object, ...]:
    """The fields that change with the job, and are in both its summary and its description."""
    times = (time_at(job, key) for key in ("CreationTime", "LastModifiedTime"))
    return text_at(job, "TrainingJobStatus"), text_at(job, "SecondaryStatus"), *times
