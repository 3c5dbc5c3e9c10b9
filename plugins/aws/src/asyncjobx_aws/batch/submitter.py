"""Starts a job once, although SubmitJob has no idempotency token and names may repeat."""

from __future__ import annotations

import asyncio
import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache

from asyncjobx import (
    AppExistsError,
    AppState,
    BackendError,
    BackendRefusedError,
    BackendUnavailableError,
    SubmitUnknownError,
    UnknownAppError,
    UnsupportedError,
)
from asyncjobx.plugins import (
    Backoff,
    Batcher,
    HttpRefusedError,
    HttpUnavailableError,
    Submission,
    int_at,
    submit_errors,
    text_at,
    together,
)
from asyncjobx_aws.batch.jobs import Job, Jobs, creation_order
from asyncjobx_aws.batch.options import BatchOptions
from asyncjobx_aws.batch.render import DEFINITION, JOB
from asyncjobx_aws.batch.status import DUPLICATE, has_ended, is_app, node_ids, read_job, uid_of
from asyncjobx_aws.client import Client
from asyncjobx_aws.options import REMEMBERED
from asyncjobx_aws.render import FINGERPRINT_TAG


class Submitter:
    def __init__(self, client: Client, jobs: Jobs, listing_lag: float) -> None:
        self._client = client
        self._jobs = jobs
        self._listing_lag = listing_lag
        self._definitions: LRUCache[str, str] = LRUCache(1000)
        self._registering = asyncio.Lock()
        self._listed_by: LRUCache[str, float] = LRUCache(REMEMBERED)
        """For apps that may have been sent: when the listing would show them at the latest."""
        self._lookup = Batcher(self._look_up)

    async def submit(self, submission: Submission[BatchOptions], request: dict[str, Any]) -> str:
        """Returns the uid of the run that has the id."""
        app_id = submission.app_id
        if not submission.id_is_new and (earlier := await self._earlier(app_id)):
            return await self._settle(submission, earlier)
        job = dict(request[JOB])
        if after := await self._dependencies(submission, request.get("after", ())):
            job["dependsOn"] = [*job.get("dependsOn", ()), *after]
        job_id = await self._send(submission, request[DEFINITION], job)
        if not submission.id_is_new:
            # Another process may have sent the same name meanwhile.
            try:
                if competing := await self._competing(app_id, job_id):
                    return await self._settle(submission, competing)
            except BackendError as error:
                raise SubmitUnknownError(submission.handle, str(error)) from error
        self._accept(app_id, job_id)
        return submission.uid

    async def close(self) -> None:
        await self._lookup.close()

    async def _send(
        self, submission: Submission[BatchOptions], definition: dict[str, Any], job: dict[str, Any]
    ) -> str:
        content = json.dumps(definition, sort_keys=True, default=str)
        name = f"asyncjobx-{hashlib.sha256(content.encode()).hexdigest()[:40]}"
        remembered = name in self._definitions
        job = {**job, "jobDefinition": await self._definition_arn(name, definition)}
        unsure = True
        try:
            with self._jobs.queue() as queue, submit_errors(submission.handle):
                reply = await self._client.call("SubmitJob", **job | queue)
                if not (job_id := text_at(reply, "jobId")):
                    raise HttpUnavailableError("the reply to SubmitJob names no job")
                return job_id
        except (BackendRefusedError, BackendUnavailableError) as error:
            unsure = False
            refused = isinstance(error, HttpRefusedError)
            if not (remembered and refused and "definition" in str(error).lower()):
                raise
        finally:
            if unsure:
                self._listed_by[submission.app_id] = time.monotonic() + self._listing_lag
        self._definitions.pop(name, None)  # someone has deregistered it
        return await self._send(submission, definition, job)

    async def _definition_arn(self, name: str, definition: dict[str, Any]) -> str:
        if arn := self._definitions.get(name):
            return arn
        async with self._registering:
            if not (arn := self._definitions.get(name)):
                arn = self._definitions[name] = await self._find_or_register(name, definition)
        return arn

    async def _find_or_register(self, name: str, definition: dict[str, Any]) -> str:
        active, _ = await self._client.items(
            "DescribeJobDefinitions", "jobDefinitions", jobDefinitionName=name, status="ACTIVE"
        )
        # The first revision is ours. A later one may be somebody's edit in the console.
        found = min(active, key=lambda d: int_at(d, "revision") or 0, default=None)
        if not found:
            named = {**definition, "jobDefinitionName": name}
            found = await self._client.call("RegisterJobDefinition", **named)
        if arn := text_at(found, "jobDefinitionArn"):
            return arn
        raise BackendUnavailableError(f"{self._client.title} gave no ARN for {name}")

    async def _dependencies(
        self, submission: Submission[BatchOptions], app_ids: Sequence[str]
    ) -> list[dict[str, str]]:
        jobs = await self._jobs.find(app_ids)
        for app_id in app_ids:
            handle = submission.handle.removesuffix(submission.app_id) + app_id
            if app_id not in jobs:
                raise UnknownAppError(handle)
            await self._check_dependency(handle, jobs[app_id])
        return [{"jobId": jobs[app_id]["jobId"]} for app_id in app_ids]

    async def _check_dependency(self, handle: str, job: Job) -> None:
        """Refuse a job that Batch may count as a success although its app fails."""
        if text_at(job, "status") == "SUCCEEDED":
            status = read_job(job, await self._jobs.describe(node_ids(job)), region="").status
            if status.state is AppState.SUCCEEDED:
                return
            if status.is_terminal():
                raise UnsupportedError(
                    f"after: {handle} failed ({status.msg}), but AWS Batch counts it as a "
                    "success and would start this app"
                )
        elif has_ended(job) or "nodeProperties" not in job:
            return
        raise UnsupportedError(
            f"after: {handle} has several replicas, and AWS Batch would start this app even if "
            "one other than rank 0 failed. Wait for it to succeed, and then submit"
        )

    async def _earlier(self, app_id: str) -> list[Job]:
        """The jobs of that name, once the listing has had time to show what we may have sent."""
        backoff = Backoff(0.1, 2)
        while True:
            last_try = time.monotonic() >= self._listed_by.get(app_id, 0)
            if jobs := await self._lookup(app_id):
                return jobs
            if app_id in self._jobs.ids and (known := await self._jobs.find([app_id])):
                return [known[app_id]]
            if last_try:
                return []
            await backoff.sleep()

    async def _competing(self, app_id: str, job_id: str) -> list[Job]:
        """The jobs of that name, once ours is listed: by then, so are all earlier ones."""
        backoff = Backoff(0.1, 2)
        while True:
            last_try = time.monotonic() >= self._listed_by.get(app_id, 0)
            jobs = await self._lookup(app_id)
            if any(job["jobId"] == job_id for job in jobs):
                return jobs
            own = (await self._jobs.describe([job_id])).get(job_id)
            if own and not is_app(own) and jobs:  # Another submitter has stopped our job.
                return jobs
            if last_try:
                return sorted([*jobs, own] if own else jobs, key=creation_order)
            await backoff.sleep()

    async def _look_up(self, app_ids: list[str]) -> list[list[Job]]:
        named = await self._jobs.named(set(app_ids))
        return [named.get(app_id, []) for app_id in app_ids]

    async def _settle(self, submission: Submission[BatchOptions], jobs: list[Job]) -> str:
        """Accept the earliest job as the app, and terminate the later ones."""
        winner, *later = jobs
        await together(
            self._client.call("TerminateJob", jobId=job["jobId"], reason=DUPLICATE)
            for job in later
            if not has_ended(job)
        )
        self._accept(submission.app_id, winner["jobId"])
        if text_at(winner, "tags", FINGERPRINT_TAG) != submission.fingerprint:
            raise AppExistsError(submission.handle)
        return uid_of(winner)

    def _accept(self, app_id: str, job_id: str) -> None:
        self._jobs.ids[app_id] = job_id
        self._listed_by.pop(app_id, None)
