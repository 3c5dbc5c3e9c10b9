"""Fetching jobs and their tasks in few calls. Batch has no bulk get."""

from __future__ import annotations

from collections.abc import Sequence

from asyncjobx import BackendUnavailableError
from asyncjobx.plugins import ignoring, together
from asyncjobx_gcp.client import Client, Message
from asyncjobx_gcp.options import Place
from asyncjobx_gcp.render import ID_LABEL, OURS_LABEL

_IDS_PER_FILTER = 50
_LIST_FROM = 4  # ids; fewer are asked for one by one


class Jobs:
    def __init__(self, client: Client, place: Place) -> None:
        self._client = client
        self._place = place
        self._may_filter = True

    def name(self, job_id: str) -> str:
        return f"{self._place.parent}/jobs/{job_id}"

    async def get(self, job_id: str) -> Message | None:
        with ignoring("NOT_FOUND"):
            job = await self._client.call("GetJob", name=self.name(job_id))
            if _id(job) != job_id or not job.uid:
                raise BackendUnavailableError(f"Batch gave no readable reply about {job_id}")
            return job
        return None

    async def find(self, job_ids: Sequence[str]) -> dict[str, Message]:
        """The jobs that exist, by id."""
        found: dict[str, Message] = {}
        if len(job_ids) >= _LIST_FROM and self._may_filter:
            starts = range(0, len(job_ids), _IDS_PER_FILTER)
            for jobs in await together(self._among(job_ids[s:][:_IDS_PER_FILTER]) for s in starts):
                found |= jobs
        # A listing may lag, so only GetJob can say that a job is not there.
        rest = [job_id for job_id in job_ids if job_id not in found]
        found.update(zip(rest, await together(map(self.get, rest)), strict=True))
        return {job_id: found[job_id] for job_id in job_ids if found[job_id] is not None}

    async def ours(self) -> dict[str, Message]:
        return await self._list(f'labels.{OURS_LABEL}="true"')

    async def tasks(self, job: Message) -> list[Message]:
        parent = f"{self.name(_id(job))}/taskGroups/group0"
        with ignoring("NOT_FOUND"):
            pages = self._client.pages("ListTasks", parent=parent, pageSize=500)
            return [task async for page in pages for task in page.tasks]
        return []

    async def _among(self, job_ids: Sequence[str]) -> dict[str, Message]:
        with ignoring("INVALID_ARGUMENT"):
            return await self._list(" OR ".join(f'labels.{ID_LABEL}="{id}"' for id in job_ids))
        self._may_filter = False  # Google refused the filter, for which it documents no limits.
        return {}

    async def _list(self, rule: str) -> dict[str, Message]:
        found: dict[str, Message] = {}
        wanted = {"parent": self._place.parent, "filter": rule, "pageSize": 100}
        async for page in self._client.pages("ListJobs", **wanted):
            if page.unreachable:
                raise BackendUnavailableError(f"Google cannot reach {page.unreachable[0]}")
            found |= {_id(job): job for job in page.jobs if job.uid}
        return found


def _id(job: Message) -> str:
    return str(job.name.rpartition("/")[2])
