"""Lists a scheduler's apps, or a home's on all schedulers."""

from __future__ import annotations

import asyncio
import contextlib
from datetime import UTC, datetime

from asyncjobx.model.errors import BackendUnavailableError
from asyncjobx.model.options import Cfg, option_set
from asyncjobx.model.status import AppState, AppStatus
from asyncjobx.plugins.contracts.scheduler import Scheduler
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.routing import Target
from asyncjobx.runner.statuses.filters import (
    USE_METADATA,
    Filter,
    refuse_label_options,
    submit_only_options,
)
from asyncjobx.runner.statuses.home_listing import home_statuses
from asyncjobx.runner.statuses.sightings import addressed
from asyncjobx.runner.tasks import log

_TIMEOUT = 600  # for one of a watch's listings
_NEVER = datetime.fromtimestamp(0, UTC)


class Listing:
    """The apps of one scheduler, or else of the home, that pass a filter."""

    def __init__(self, engine: Engine, target: Target | None, wanted: Filter) -> None:
        self._engine = engine
        self._target = target
        self._wanted = wanted
        self._unread: set[str] = set()
        self.prefix = target.backend.prefix if target else ""

    @classmethod
    async def of(cls, engine: Engine, scheduler: str | None, cfg: Cfg, wanted: Filter) -> Listing:
        if not (scheduler or cfg):
            return cls(engine, None, wanted)
        target = await engine.router.target(scheduler, cfg, partial=True)
        unused, warned = await unused_options(target), target.backend.unused_options
        refuse_label_options(target.name, unused)
        # The others are allowed, as programs pass one cfg to both `submit` and `list`.
        if keys := ", ".join(key for key in unused if key not in warned):
            warned.update(unused)
            log.warning("%s does not list by %s. %s", target.name, keys, USE_METADATA)
        engine.router.use(target)
        return cls(engine, target, wanted)

    @property
    def interval(self) -> float:
        """The seconds between two listings of a watch."""
        if self._target is None:
            return 1.0
        scheduler = self._target.backend.scheduler
        pacing = scheduler.capabilities
        if type(scheduler).changes is Scheduler.changes:
            return pacing.poll_interval
        # Its polls are only a fallback for its pushes, so they may be far apart.
        return min(pacing.poll_interval, 5.0 if pacing.remote else 1.0)

    async def read(self) -> list[AppStatus]:
        """Oldest first, and unsubmitted trials last."""
        if self._target:
            found = await self._target.backend.listing(self._wanted.metadata)
            statuses = [addressed(status, self.prefix + i) for i, status in found.items()]
        else:
            statuses = await home_statuses(self._engine, ended=self._wanted.keeps_ended)
        if self._wanted.metadata:
            self._warn_of_unread({s.handle for s in statuses if self._wanted.cannot_tell(s)})
        return sorted(
            statuses if self._wanted.keeps_all else filter(self._wanted.keeps, statuses),
            key=lambda s: (s.state is AppState.UNSUBMITTED, s.submit_time or _NEVER, s.handle),
        )

    async def read_in_time(self) -> list[AppStatus]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT):
                return await self.read()
        raise BackendUnavailableError("the listing did not come in time")

    def _warn_of_unread(self, handles: set[str]) -> None:
        new, self._unread = sorted(handles - self._unread), handles
        if new:
            more = f" and {len(new) - 5:,} more" if len(new) > 5 else ""
            log.warning("left out, as the metadata cannot be read: %s%s", ", ".join(new[:5]), more)


async def unused_options(target: Target) -> list[str]:
    """The keys of the scheduler's options that the caller gave, and that a listing ignores."""
    scheduler, explicit = target.backend.scheduler, target.resolved.explicit
    given = [
        spec
        for spec in option_set(scheduler.Options).options
        if not spec.connection and explicit.get(spec.key) not in (None, {}, [])
    ]
    if not given:
        return []
    return await asyncio.to_thread(submit_only_options, given, target.options, scheduler.locate)
