"""Keeps a built workspace while a submit or a run needs it, and removes it afterwards."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from asyncjobx.home.layout import home_errors
from asyncjobx.model.errors import AsyncJobXError, HomeError, PluginError, SubmitUnknownError
from asyncjobx.runner.submitting.workspace_uses import Uses
from asyncjobx.runner.tasks import SharedCalls, Tasks, log

T = TypeVar("T")
Record = dict[str, Any]
_LOCK_POLL = 0.02


class Cleanup:
    """`remove` takes the record that a build was first held with."""

    def __init__(self, folder: Path, remove: Callable[[Record], Awaitable[None]]) -> None:
        self._uses = Uses(folder)
        self._remove = remove
        self._holders: Counter[str] = Counter()
        self._locks: dict[str, int] = {}  # one descriptor a build, however many submits hold it
        self._locking = SharedCalls()
        self._removals = Tasks()
        self._swept = False

    async def hold(self, key: str, record: Record | None) -> None:
        """Keep the build, made or not, until `release` or the end of this process."""
        self._holders[key] += 1
        try:
            while key not in self._locks:
                await self._locking.call(key, self._lock, key, record)
        except BaseException:
            self.release(key)
            raise

    def release(self, key: str) -> None:
        self._holders[key] -= 1
        self._unlock_if_free(key)

    async def pin(self, keys: list[str]) -> None:
        await _in_home(self._uses.pin, keys)

    async def submit(
        self, handle: str, uid: str, keys: list[str], send: Callable[[], Awaitable[str | None]]
    ) -> str | None:
        """Call `send`, and make the run whose uid it returns a user of these held builds."""
        pending = f"before {uid}"  # in case this process is killed while the backend has the call
        await _in_home(self._uses.add, handle, pending, keys)

        async def settle(run: str | None) -> None:
            with contextlib.suppress(HomeError):  # then the pending use keeps the builds
                await _in_home(self._uses.replace, handle, pending, run, keys)

        try:
            started = await send()
        except AsyncJobXError as error:
            await settle(uid if isinstance(error, SubmitUnknownError | PluginError) else None)
            raise
        await settle(started or uid)
        return started

    async def deleted(
        self, handle: str, uid: str | None, is_taken: Callable[[], Awaitable[bool]]
    ) -> None:
        """Remove what only this run used. `is_taken` tells whether another run has its id now."""
        # Listed first, so that none can belong to a run that takes the id after the question.
        uses = await _in_home(self._uses.of, handle, None)
        if uses and await is_taken():
            uses = await _in_home(self._uses.of, handle, uid) if uid else []
        keys = await _in_home(self._uses.drop, handle, uses) if uses else set()
        if not self._swept:  # for what a killed submit or a failed removal has left
            self._swept = True
            keys |= await _in_home(self._uses.unused)
        await self._removals.join()
        for key in keys:
            await asyncio.shield(self._removals.spawn(self._collect(key)))

    async def close(self) -> None:
        await self._locking.finish()
        for key in list(self._locks):
            del self._holders[key]
            self._unlock_if_free(key)
        await self._removals.finish()

    async def _lock(self, key: str, record: Record | None) -> None:
        descriptor = await _in_home(lambda: self._uses.lock(key, exclusive=False))
        if descriptor is None:
            await asyncio.sleep(_LOCK_POLL)  # the build is being removed
            return
        try:
            if record:
                await _in_home(self._uses.write_record, key, record)
        except BaseException:
            self._uses.unlock(descriptor)
            raise
        self._locks[key] = descriptor
        self._unlock_if_free(key)  # the callers may have been cancelled

    def _unlock_if_free(self, key: str) -> None:
        if self._holders[key] <= 0:
            del self._holders[key]
            if key in self._locks:
                self._uses.unlock(self._locks.pop(key))
                # Its submit may have been refused, or its last run deleted while it was held.
                self._removals.spawn(self._collect(key))

    async def _collect(self, key: str) -> None:
        """A failure fails no call: the record stays, and a later delete tries again."""
        try:
            if key in self._holders or await asyncio.to_thread(self._uses.is_used, key):
                return
            descriptor = await asyncio.to_thread(self._uses.lock, key, exclusive=True)
            if descriptor is None:
                return  # whoever holds it collects it afterwards
            try:
                if not await asyncio.to_thread(self._uses.is_used, key):
                    if record := await asyncio.to_thread(self._uses.read_record, key):
                        await self._remove(record)
                    await asyncio.to_thread(self._uses.forget, key)
            finally:
                self._uses.unlock(descriptor)
        except Exception as error:
            log.warning("cannot remove a workspace that no app uses: %s", error)


async def _in_home(work: Callable[..., T], *arguments: object) -> T:
    with home_errors("record which apps use a workspace"):
        return await asyncio.to_thread(work, *arguments)
