"""Tells when Ray has let go of an ended job's id.

Ray's monitor of a job outlasts the job by some seconds. Until it ends, it would fail a new job
under that id, or bring a deleted one back as FAILED. Its last act is to log an event.
"""

from __future__ import annotations

import asyncio
import time

from asyncjobx import AppStatus, BackendError, BackendRefusedError
from asyncjobx.plugins import Batcher
from asyncjobx_ray import replies
from asyncjobx_ray.client import Client

_RECENT = 600.0  # seconds since a job's end: room for a stalled head, and for clocks that differ
_PATIENCE = 120.0
_PAUSE = 0.25
_BLIND_LOOKS = 20  # with their pauses, they outlast the monitor on a head that is not busy
# A monitor ends without an event when it reports one of these.
_NEVER_STARTED = ("JOB_SUPERVISOR_ACTOR_START_TIMEOUT", "JOB_SUPERVISOR_ACTOR_START_FAILURE")


class Releases:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._is_released = Batcher(self._look)

    async def wait(self, job: replies.Job) -> None:
        status = replies.read_status(job, self._client.url)
        ended = status.end_time if isinstance(status, AppStatus) else None
        if not ended or time.time() - ended.timestamp() > _RECENT:
            return
        if job.get("error_type") in _NEVER_STARTED:
            return
        app_id, deadline, blind = job["submission_id"], time.monotonic() + _PATIENCE, 0
        while not (released := await self._is_released(app_id)):
            if released is False and not await self._client.job(app_id, replies.uid_of(job)):
                return  # someone else has deleted it, and the open monitor may be a new run's
            blind = blind + 1 if released is None else 0
            if blind > _BLIND_LOOKS:
                return
            if time.monotonic() > deadline:
                raise BackendRefusedError(
                    f"Ray is not done with the ended job {app_id}; delete it again later"
                )
            await asyncio.sleep(_PAUSE)

    async def close(self) -> None:
        await self._is_released.close()

    async def _look(self, app_ids: list[str]) -> list[bool | None]:
        """None where the events do not tell."""
        try:
            released = await self._client.released_ids()
        except BackendError:  # a gateway may pass only job calls
            released = {}
        return [released.get(app_id) for app_id in app_ids]
