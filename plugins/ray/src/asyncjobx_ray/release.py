"""Waits until the id of an ended job can be used again.

Ray's monitor of a job outlasts the job by some seconds. Until it ends, it would fail a new job
under that id, or bring a deleted one back as FAILED. It logs an event as it ends.
"""

from __future__ import annotations

import asyncio
import time

from asyncjobx import AppStatus, BackendError, BackendRefusedError
from asyncjobx.plugins import Batcher
from asyncjobx_ray import replies
from asyncjobx_ray.client import Client

_RECENT = 600.0  # seconds since a job's end: room for a stalled head, and for clocks that differ
_TIMEOUT = 120.0
_PAUSE = 0.25
_MAX_UNANSWERED = 20  # polls; on a head that is not busy, the monitor has ended by then
# A monitor ends without an event when it reports one of these.
_NEVER_STARTED = ("JOB_SUPERVISOR_ACTOR_START_TIMEOUT", "JOB_SUPERVISOR_ACTOR_START_FAILURE")


class Releases:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._is_released = Batcher(self._read_events)

    async def wait(self, job: replies.Job) -> None:
        status = replies.read_status(job, self._client.url)
        ended = status.end_time if isinstance(status, AppStatus) else None
        if not ended or time.time() - ended.timestamp() > _RECENT:
            return
        if job.get("error_type") in _NEVER_STARTED:
            return
        app_id, deadline, unanswered = job["submission_id"], time.monotonic() + _TIMEOUT, 0
        while not (released := await self._is_released(app_id)):
            if released is False and not await self._client.job(app_id, replies.uid_of(job)):
                return  # someone else has deleted it, and the open monitor may be a new run's
            unanswered = unanswered + 1 if released is None else 0
            if unanswered > _MAX_UNANSWERED:
                return
            if time.monotonic() > deadline:
                raise BackendRefusedError(
                    f"Ray is not done with the ended job {app_id}; delete it again later"
                )
            await asyncio.sleep(_PAUSE)

    async def close(self) -> None:
        await self._is_released.close()

    async def _read_events(self, app_ids: list[str]) -> list[bool | None]:
        """None where the events do not tell."""
        try:
            released = await self._client.released_ids()
        except BackendError:  # a gateway may pass only job calls
            released = {}
        return [released.get(app_id) for app_id in app_ids]
