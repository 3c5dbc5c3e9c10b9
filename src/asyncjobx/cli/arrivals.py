"""Finds the apps that appear in the home, for `watch --forever`.

While nothing is submitted, a scan costs one `stat` per scheduler, however many apps there are.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Callable

from asyncjobx.cli.session import Session
from asyncjobx.home.layout import Home
from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.model.handles import is_app_id
from asyncjobx.model.status import AppStatus

_PAUSE = 0.3
_COARSEST_CLOCK = 2.0  # seconds within which two changes may give a folder the same mtime
_SUBMIT_TIMEOUT = 600.0
_CLOCK_SKEW = 60.0


class Arrivals:
    def __init__(self, session: Session, wanted: Callable[[str], object]) -> None:
        self._runner, self._engine = session
        self._wanted = wanted
        self._stamps: dict[str, tuple[int, float]] = {}
        self._apps: dict[str, dict[str, int]] = {}
        self._first_seen: dict[str, float] = {}
        self._began = 0  # in nanoseconds, by the file system's clock

    async def begin(self) -> None:
        """Start counting apps as new. It reads no app that has ended."""
        if home := self._engine.home:
            await asyncio.to_thread(self._begin, home)

    async def report(self, add: Callable[[AppStatus], None]) -> None:
        """Call `add` with the status of each new app, until cancelled."""
        async with asyncio.TaskGroup() as checks:
            while True:
                await asyncio.sleep(_PAUSE)
                with contextlib.suppress(AsyncJobXError):  # the home may be back for the next scan
                    for handle, is_new in (await asyncio.to_thread(self._scan)).items():
                        checks.create_task(self._check(handle, is_new, add))

    async def _check(self, handle: str, is_new: bool, add: Callable[[AppStatus], None]) -> None:
        """Retry until the backend has the app, since its folder in the home appears earlier."""
        pause = _PAUSE
        while pause < _SUBMIT_TIMEOUT:
            try:
                status = await self._runner.status(handle)
            except AsyncJobXError:
                await asyncio.sleep(pause)
                pause *= 1.5
                continue
            submitted, ended = status.submit_time, status.end_time
            if is_new and ended and ended.timestamp() < self._began / 1e9 - _CLOCK_SKEW:
                is_new = False  # a repeated submit has touched an old app's folder
            if is_new or (submitted and submitted.timestamp() > self._first_seen[handle]):
                self._first_seen[handle] = time.time()
                add(status)
            return

    def _begin(self, home: Home) -> None:
        from asyncjobx.runner.statuses.home_listing import catalog_of

        self._began, now = _file_system_time(home), time.time()
        for place in home.places():
            folder, prefix = str(home.folder(place)), self._engine.router.prefix(place)
            with contextlib.suppress(OSError):
                changed = os.stat(folder).st_mtime_ns
                if changed < self._began - _COARSEST_CLOCK * 1e9:
                    self._stamps[folder] = changed, float("inf")
            # The folders of unfinished apps will change, and that does not make them new.
            unfinished = catalog_of(home, place).candidates()
            for app_id in home.app_ids(place) if unfinished is None else unfinished:
                self._first_seen[prefix + app_id] = now

    def _scan(self) -> dict[str, bool]:
        """The handles whose folders have changed since the last scan, and whether each is new."""
        found: dict[str, bool] = {}
        if (home := self._engine.home) is None:
            return found
        for place in home.places():
            folder, now = str(home.folder(place)), time.time()
            with contextlib.suppress(OSError):
                if not self._may_have_changed(folder):
                    continue
                before, prefix = self._apps.get(folder, {}), self._engine.router.prefix(place)
                apps = self._apps[folder] = _times(folder, since=self._began)
                for name, changed in apps.items():
                    if before.get(name) != changed and self._wanted(prefix + name):
                        found[prefix + name] = prefix + name not in self._first_seen
                        self._first_seen.setdefault(prefix + name, now)
        return found

    def _may_have_changed(self, folder: str) -> bool:
        changed, now = os.stat(folder).st_mtime_ns, time.monotonic()
        known, recheck_at = self._stamps.get(folder, (None, 0.0))
        if changed != known:
            self._stamps[folder] = changed, now + _COARSEST_CLOCK
        elif now > recheck_at:
            self._stamps[folder] = changed, float("inf")
        return changed != known or now > recheck_at


def _file_system_time(home: Home) -> int:
    """A file server's clock may differ from ours. 0 for a home that has yet to be made."""
    try:
        with tempfile.TemporaryFile(dir=home.path) as file:
            return os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return 0
    except OSError:
        return time.time_ns()


def _times(folder: str, since: int) -> dict[str, int]:
    times = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if (changed := entry.stat().st_mtime_ns) >= since and is_app_id(entry.name):
                    times[entry.name] = changed
    return times
