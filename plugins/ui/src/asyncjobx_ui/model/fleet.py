"""Keeps the statuses of all apps up to date.

A stream follows the unfinished apps. A cheap scan of the home finds new and deleted ones, and
reused ids; given a scheduler or metadata, the stream finds new ones itself. A rarer full listing
repairs what those miss, as when a file server's clock is behind.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

from asyncjobx import AppState, AppStatus, AsyncJobXError, Notice, Runner, StatusChange
from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.model.text import plain

SCAN_PAUSE = 1.0
LIST_PAUSE = 10.0
_IDLE_RATIO = 30  # a pause is at least this many times as long as the work before it
_OVERLAP = timedelta(seconds=2)  # between scans, as a file's time may be coarse
_BATCH = 500  # apps that are handled between two turns of the screen


@dataclass(frozen=True)
class Trial:
    sweep: str
    index: int
    """Its place in the sweep's grid."""
    values: Mapping[str, str]
    replaced: bool = False
    """A failed run that `sweep --rerun-failed` has run again."""

    @cached_property
    def label(self) -> str:
        return plain(" ".join(f"{key}={value}" for key, value in self.values.items())[:500])


class Fleet:
    """This home's apps, or with a `scheduler` or `cfg` that scheduler's own."""

    def __init__(
        self,
        runner: Runner,
        scheduler: str | None = None,
        cfg: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.is_whole_home = not (scheduler or cfg or metadata)
        self.runs: dict[str, Run] = {}
        self.trials: dict[str, Trial] = {}
        self.version = 0
        """Grows with every change."""
        self.loaded = False
        self.problem = ""
        """Why the last listing failed, if it did."""
        self._cfg, self._metadata = cfg, metadata
        self._sweeps: Mapping[str, Mapping[str, Mapping[str, str]]] = {}
        self._stream = runner.watch(scheduler=scheduler, cfg=cfg, metadata=metadata, forever=True)
        self._watched: set[str] = set()
        self._scanned: set[str] = set()
        self._scanned_at = datetime.now(UTC)
        self._retries: dict[str, tuple[float, float]] = {}  # when, and the pause before it
        self._listing = asyncio.Lock()

    async def follow(self) -> None:
        """Runs until it is cancelled."""
        async with self._stream, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._repeat(self.reload, LIST_PAUSE))
            if self.is_whole_home:
                tasks.create_task(self._repeat(self._scan, SCAN_PAUSE))
            async for event in self._stream:
                if isinstance(event, StatusChange):
                    self._take_change(event.status)
                elif isinstance(event, Notice):
                    self._take_notice(event)

    async def reload(self) -> None:
        async with self._listing:
            before = dict(self.runs)
            statuses = await self.runner.list(self.scheduler, self._cfg, metadata=self._metadata)
            await self._read_sweeps()
            for count, status in enumerate(statuses, 1):
                # What was learnt of the same run while the listing was under way is newer.
                run = self.runs.get(status.handle)
                if before.pop(status.handle, None) is run or (run and _is_later_run(status, run)):
                    self._take(status)
                if count % _BATCH == 0:
                    await asyncio.sleep(0)
            for handle, run in before.items():
                if self.runs.get(handle) is run:
                    self._remove(handle)
            self.loaded, self.problem = True, ""
            self.version += 1

    async def learn(self, handle: str) -> None:
        """Show an app that may be new. The home names it a moment before its backend has it."""
        _, pause = self._retries.setdefault(handle, (0, SCAN_PAUSE / 4))  # in case of a timeout
        try:
            status = await self.runner.status(handle)
        except AsyncJobXError:
            pause = min(2 * pause, 300)
            self._retries[handle] = time.monotonic() + pause, pause
        else:
            self._retries.pop(handle, None)
            if handle not in self.runs or _is_later_run(status, self.runs[handle]):
                self._take(status)

    async def _repeat(self, work: Callable[[], Awaitable[None]], pause: float) -> None:
        while True:
            # Count CPU time only: waiting for a slow backend must not lengthen the pause.
            began = time.process_time()
            try:
                await work()
            except AsyncJobXError as error:
                self.problem = str(error)
                self.version += 1
            spent = time.process_time() - began
            await asyncio.sleep(min(max(pause, spent * _IDLE_RATIO), pause * 6))

    async def _scan(self) -> None:
        if not self.loaded:
            return
        since, began = self._scanned_at - _OVERLAP, datetime.now(UTC)
        handles = set(await self.runner.handles())
        # An id may have been deleted and used again between two scans.
        recent = await self.runner.handles(since=since)
        for handle in self._scanned - handles:
            self._remove(handle)
        if handles != self._scanned:
            await self._read_sweeps()
        self._scanned, self._scanned_at, now = handles, began, time.monotonic()
        unsure = handles.difference(self.runs).union(recent, self._retries.keys() & handles)
        new = [handle for handle in unsure if self._retries.get(handle, (0, 0))[0] <= now]
        for start in range(0, len(new), _BATCH):
            # A backend that is down must not keep the others' new apps from showing.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(5):
                    await asyncio.gather(*map(self.learn, new[start : start + _BATCH]))

    async def _read_sweeps(self) -> None:
        sweeps = await self.runner.sweeps()
        if sweeps == self._sweeps:
            return
        self._sweeps, self.trials = sweeps, {}
        for sweep, trials in sweeps.items():
            for index, (handle, values) in enumerate(trials.items()):
                self.trials[handle] = Trial(sweep, index, values)
                for earlier in _earlier_runs(handle):
                    self.trials.setdefault(earlier, Trial(sweep, index, values, replaced=True))
        self.version += 1

    def _take(self, status: AppStatus) -> None:
        old = self.runs.get(status.handle)
        if old is None or old.status != status:
            self.runs[status.handle] = Run(status)
            self.version += 1
        if not status.is_terminal() and status.handle not in self._watched:
            self._watched.add(status.handle)
            self._stream.add(status.handle, uid=status.uid)

    def _take_change(self, status: AppStatus) -> None:
        if status.is_terminal():
            self._watched.discard(status.handle)
        run = self.runs.get(status.handle)
        if run and run.status.uid not in (None, status.uid):
            # The stream stays with its run, whose id may belong to a later one by now.
            self._take(status if _is_later_run(status, run) else run.status)
        elif run or not self.is_whole_home:
            self._take(status)

    def _take_notice(self, notice: Notice) -> None:
        if notice.kind not in ("unknown", "error"):
            return
        self._watched.discard(notice.handle)  # the next listing tries again
        run = self.runs.get(notice.handle)
        if run and not run.ended and run.status.state is not AppState.UNSUBMITTED:
            self.runs[run.handle] = Run(replace(run.status, stale=True, msg=notice.message))
            self.version += 1

    def _remove(self, handle: str) -> None:
        self._retries.pop(handle, None)
        if self.runs.pop(handle, None):
            self.version += 1


def _is_later_run(status: AppStatus, than: Run) -> bool:
    run = Run(status)
    return run.identity != than.identity and run.submitted > than.submitted


def _earlier_runs(handle: str) -> list[str]:
    """`lr-1-rerun2` has replaced `lr-1` and `lr-1-rerun1`."""
    if not (found := re.fullmatch(r"(.+)-rerun(\d{1,3})", handle)):
        return []
    return [found[1], *(f"{found[1]}-rerun{count}" for count in range(1, int(found[2])))]
