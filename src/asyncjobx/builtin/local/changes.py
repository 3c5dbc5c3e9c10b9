"""Tells which apps to poll again.

A supervisor touches an app's folder after each change, so one inotify watch hears of them all.
Sweeps find the rest: a supervisor's death, and journals whose writes inotify does not see.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Collection, Iterable
from functools import partial
from typing import Any

from asyncjobx.builtin.local import inotify
from asyncjobx.builtin.local.records import owners
from asyncjobx.builtin.local.store import Progress, read_progress
from asyncjobx.builtin.local.sweep import Sweep

# A sweep reports an app after this long, changed or not. If it is still watched, its next poll
# adds it again. That is how apps that nobody watches any more are forgotten.
_LEASE = 90.0
_MANY_APPS = 100
_PAUSE_PER_APP = 25e-6
_LONGEST_PAUSE = 0.025


class Changes:
    def __init__(
        self,
        directory: str,
        here: dict[str, Any],
        events: inotify.Inotify,
        journals: Sweep,
        supervisors: Sweep,
    ) -> None:
        self._directory = directory
        self._here = here
        self._events = events
        self._journals = journals
        self._supervisors = supervisors
        self._listening = False
        self._watch: int | None = None
        self._unfinished: dict[str, set[str]] = {}  # by owner
        self._changed: set[str] = set()
        self._wake = asyncio.Event()

    async def stream(self) -> AsyncGenerator[Collection[str], None]:
        self._listening = True
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                changed, self._changed = self._changed, set()
                yield changed
                if pause := self._pause():
                    await asyncio.sleep(pause)
        finally:
            self._listening = False
            self._unwatch()

    def before_poll(self) -> None:
        """The watch begins here, as the folder may not have existed before."""
        if self._listening and self._watch is None:
            mask = inotify.ATTRIB | inotify.MOVED_FROM | inotify.DELETE
            self._watch = self._events.watch(self._directory, mask, self._on_event)

    def running(self, app_id: str, owner: dict[str, Any], progress: Progress) -> None:
        if not self._listening:
            return
        expiry, is_here = time.monotonic() + _LEASE, owners.is_here(owner, self._here)
        if self._watch is None or not is_here:
            folder = f"{self._directory}/{app_id}"
            self._journals.add(
                app_id,
                lambda: read_progress(folder) != progress or time.monotonic() > expiry,
                partial(self._report, [app_id]),
            )
        if is_here:
            if owner["id"] not in self._unfinished:
                gone = partial(owners.is_gone, self._directory, owner, self._here)
                self._supervisors.add(
                    owner["id"],
                    lambda: gone() or time.monotonic() > expiry,
                    lambda: self._report(self._unfinished.pop(owner["id"], ())),
                )
            self._unfinished.setdefault(owner["id"], set()).add(app_id)

    def ended(self, app_id: str, owner: dict[str, Any]) -> None:
        self._journals.discard(app_id)
        if app_ids := self._unfinished.get(owner["id"]):
            app_ids.discard(app_id)
            if not app_ids:
                del self._unfinished[owner["id"]]
                self._supervisors.discard(owner["id"])

    def _pause(self) -> float:
        """How long to gather changes after a report. One that comes alone is never held back.

        With many apps, a poll for every start and every exit would cost more than the jobs do.
        """
        followed = sum(map(len, self._unfinished.values()))
        return min(followed * _PAUSE_PER_APP, _LONGEST_PAUSE) if followed >= _MANY_APPS else 0.0

    def _on_event(self, name: bytes | None) -> None:
        if name is None:
            asyncio.get_running_loop().call_soon(self._start_over)
        elif not name.startswith(b"."):
            self._report([os.fsdecode(name)])

    def _start_over(self) -> None:
        self._unwatch()
        for app_ids in self._unfinished.values():
            self._report(app_ids)

    def _unwatch(self) -> None:
        if self._watch is not None:
            self._events.unwatch(self._watch, self._on_event)
            self._watch = None

    def _report(self, app_ids: Iterable[str]) -> None:
        self._changed.update(app_ids)
        self._wake.set()
