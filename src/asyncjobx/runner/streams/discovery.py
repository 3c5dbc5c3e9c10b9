"""Finds the apps for `watch(scheduler=...)`, by listing them again and again."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable

from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.model.status import AppStatus
from asyncjobx.runner.statuses.listing import Listing

_REST_FACTOR = 9  # a slow listing takes at most a tenth of the time
_ABSENT_KEPT = 1000  # runs remembered after they left the listing, as a lagging one may repeat them

Run = tuple[str, str | None]
"""A handle and a uid."""


class Discovery:
    """Tells which listed runs are new. It remembers little more than the latest listing."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._began = time.time()
        self._rest = 0.0
        self._has_listed = False
        self._seen: dict[Run, float | None] = {}
        """The submit time of each run that has ended (0 if unknown), and None for the others."""

    async def news(self) -> list[tuple[AppStatus, bool]]:
        """The runs not yet given to `note`, each with whether it ended before the watch began."""
        began = time.monotonic()
        try:
            statuses = await self.listing.read_in_time()
        except AsyncJobXError as error:
            self._rest = getattr(error, "retry_after", None) or 0.0
            raise
        self._rest = (time.monotonic() - began) * _REST_FACTOR
        is_first, self._has_listed = not self._has_listed, True
        self._forget_absent(statuses)
        return [(s, is_first and self._ended_earlier(s)) for s in statuses if self.is_new(s)]

    async def pause(self) -> None:
        await asyncio.sleep(max(self.listing.interval, self._rest))

    def note(self, status: AppStatus) -> None:
        ended = _submit_time(status) if status.is_terminal() else None
        self._seen[status.handle, status.uid] = ended

    def forget(self, run: Run) -> None:
        self._seen.pop(run, None)

    def is_new(self, status: AppStatus) -> bool:
        if (run := (status.handle, status.uid)) not in self._seen:
            return True
        if status.uid or (earlier := self._seen[run]) is None:
            return False
        # Without uids, an id was used again if its app is unfinished again, or is a later one.
        return not status.is_terminal() or _submit_time(status) > earlier > 0

    def _ended_earlier(self, status: AppStatus) -> bool:
        ended = status.end_time.timestamp() if status.end_time else 0
        return status.is_terminal() and ended < self._began

    def _forget_absent(self, statuses: Iterable[AppStatus]) -> None:
        listed = {(status.handle, status.uid) for status in statuses}
        absent = [run for run in self._seen if run not in listed]
        for run in absent[:-_ABSENT_KEPT]:
            del self._seen[run]


def _submit_time(status: AppStatus) -> float:
    return status.submit_time.timestamp() if status.submit_time else 0
