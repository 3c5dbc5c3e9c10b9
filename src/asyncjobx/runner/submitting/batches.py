"""Gathers the submits of one `map`, for a scheduler that takes many in one call."""

from __future__ import annotations

import asyncio
import itertools
from typing import Any, NamedTuple

from asyncjobx.model.errors import AsyncJobXError, PluginError
from asyncjobx.plugins.contracts.scheduler import Scheduler, Submission
from asyncjobx.runner.tasks import Tasks, translated


class _Entry(NamedTuple):
    place: int
    submission: Submission[Any]
    request: object
    result: asyncio.Future[str | None]


class Batches:
    """Sends a batch once every expected app has joined it or has failed on the way.

    No timer is involved, so the size of a batch does not depend on how fast apps are planned.
    """

    def __init__(self, scheduler: Scheduler[Any], size: int, tasks: Tasks) -> None:
        self._scheduler = scheduler
        self._size = size
        self._tasks = tasks
        self._expected = 0
        self._waiting: list[_Entry] = []
        self._places = itertools.count()
        self._is_sending = False
        self._accepted: set[int] = set()  # the places of accepted apps that are not released yet
        self._all_released = asyncio.Event()

    def expect(self) -> int:
        """An app is on its way. It may `join` in this place several times, and is then released."""
        self._expected += 1
        return next(self._places)

    def go_to(self, scheduler: Scheduler[Any]) -> bool:
        return scheduler is self._scheduler

    def release(self, place: int) -> None:
        self._expected -= 1
        self._accepted.discard(place)
        if not self._accepted:
            self._all_released.set()
        self._send_if_complete()

    async def wait_for_accepted(self) -> None:
        """Wait until every accepted app is released, so that one poll can serve them all."""
        if self._accepted:
            await self._all_released.wait()

    def close(self) -> None:
        """Expect no more. Apps that have joined are still sent, as a single submit would be."""
        self._expected = 0
        self._send_if_complete()

    async def join(self, place: int, submission: Submission[Any], request: object) -> str | None:
        result: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Entry(place, submission, request, result))
        self._send_if_complete()
        return await result

    def _send_if_complete(self) -> None:
        if self._waiting and len(self._waiting) >= self._expected and not self._is_sending:
            self._is_sending = True
            self._tasks.spawn(self._send())

    async def _send(self) -> None:
        self._waiting.sort(key=lambda entry: entry.place)  # the caller's order
        batch, self._waiting = self._waiting[: self._size], self._waiting[self._size :]
        try:
            outcomes = await self._scheduler.submit_batch(
                [(e.submission, e.request) for e in batch]
            )
            if len(outcomes) != len(batch):
                raise PluginError(f"submit_batch gave {len(outcomes)} results for {len(batch)}")
        except Exception as error:
            outcomes = [translated(error, "submit_batch")] * len(batch)
        for (place, *_, result), outcome in zip(batch, outcomes, strict=True):
            if result.cancelled():
                continue
            if isinstance(outcome, AsyncJobXError):
                result.set_exception(outcome)
            else:
                self._accepted.add(place)
                self._all_released.clear()
                result.set_result(outcome)
        self._is_sending = False
        self._send_if_complete()
