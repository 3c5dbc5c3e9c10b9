"""Finds the job behind an app id. Batch knows jobs by its own ids, and lets names repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from cachetools import LRUCache

from asyncjobx import InvalidHandleError
from asyncjobx.plugins import HttpRefusedError, int_at, text_at, together
from asyncjobx_aws.batch.status import is_app, is_run, uid_of
from asyncjobx_aws.client import Client, common_prefix, required_list
from asyncjobx_aws.options import REMEMBERED

Job = dict[str, Any]
_PER_CALL = 100
_LIST_FROM = 8  # names; fewer are asked for one by one


class Jobs:
    def __init__(self, client: Client, queue: str) -> None:
        self._client = client
        self._queue = queue
        self.ids: LRUCache[str, str] = LRUCache(REMEMBERED)
        """Batch's ids by app id, so that a poll needs no listing."""

    @contextlib.contextmanager
    def queue(self) -> Iterator[dict[str, str]]:
        """Yield the queue parameter for a call, and explain the error if the queue is missing."""
        if not self._queue:
            raise InvalidHandleError("a handle looks like aws_batch://REGION:QUEUE/APP_ID")
        try:
            yield {"jobQueue": self._queue}
        except HttpRefusedError as error:
            reason = str(error).lower()
            if "queue" in reason and ("not found" in reason or "not exist" in reason):
                raise HttpRefusedError(
                    f"{self._client.title} has no job queue {self._queue!r} for this account; "
                    "check the options queue, region and profile"
                ) from error
            raise

    async def describe(self, job_ids: Iterable[str]) -> dict[str, Job]:
        """By id. Batch leaves out those that it does not know."""
        ids = list(job_ids)
        replies = await together(
            self._client.call("DescribeJobs", jobs=ids[start : start + _PER_CALL])
            for start in range(0, len(ids), _PER_CALL)
        )
        jobs = (job for reply in replies for job in required_list(reply, "jobs"))
        return {job["jobId"]: job for job in jobs if text_at(job, "jobId")}

    async def find(self, app_ids: Collection[str]) -> dict[str, Job]:
        """The job of each app that has one."""
        known = {app_id: self.ids[app_id] for app_id in app_ids if app_id in self.ids}
        described = await self.describe(known.values())
        found = {a: described[id] for a, id in known.items() if is_app(described.get(id))}
        # An app may have been deleted elsewhere, and its id used again.
        named = await self.named([app_id for app_id in app_ids if app_id not in found])
        found |= {app_id: jobs[0] for app_id, jobs in named.items()}
        for app_id in app_ids:
            if app_id in found:
                self.ids[app_id] = found[app_id]["jobId"]
            else:
                self.ids.pop(app_id, None)
        return found

    async def find_run(self, app_id: str, uid: str) -> Job | None:
        """The job of one run, even a deleted one."""
        listed = await self._list(app_id) or ()
        ids = {self.ids.get(app_id, ""), *(text_at(summary, "jobId") for summary in listed)}
        jobs = filter(is_run, (await self.describe(ids - {""})).values())
        return min((job for job in jobs if uid_of(job) == uid), key=creation_order, default=None)

    async def named(self, names: Collection[str]) -> dict[str, list[Job]]:
        """Our jobs of each name, the earliest first. The earliest is the app, not its repeats."""
        summaries = None
        if len(names) >= _LIST_FROM:
            # One listing by prefix is cheaper, unless it has too many pages.
            summaries = await self._list(common_prefix(names) + "*", len(names) // 2)
        if summaries is None:
            lists = await together(self._list(name) for name in names)
            summaries = [summary for listed in lists for summary in listed or ()]
        wanted = set(names)  # the filter ignores case
        return await self._ours(s for s in summaries if text_at(s, "jobName") in wanted)

    async def all(self) -> dict[str, Job]:
        named = await self._ours(await self._list("*") or ())
        return {name: jobs[0] for name, jobs in named.items()}

    async def _ours(self, summaries: Iterable[object]) -> dict[str, list[Job]]:
        described = await self.describe({text_at(summary, "jobId") for summary in summaries} - {""})
        named: dict[str, list[Job]] = {}
        for job in sorted(filter(is_app, described.values()), key=creation_order):
            named.setdefault(text_at(job, "jobName"), []).append(job)
        return named

    async def _list(self, pattern: str, max_pages: int | None = None) -> list[object] | None:
        """None if it exceeds `max_pages`. With no filter, Batch lists only running jobs."""
        rule = {"name": "JOB_NAME", "values": [pattern]}
        if pattern == "*":
            rule = {"name": "AFTER_CREATED_AT", "values": ["1"]}
        with self.queue() as queue:
            wanted = {**queue, "filters": [rule], "maxResults": _PER_CALL}
            found, cut = await self._client.items("ListJobs", "jobSummaryList", max_pages, **wanted)
        return None if cut else found


def creation_order(job: Job) -> tuple[int, str]:
    return int_at(job, "createdAt") or 0, job["jobId"]
