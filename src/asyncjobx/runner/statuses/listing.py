"""Lists a scheduler's apps, or a home's on all schedulers."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import replace
from datetime import UTC, datetime

from asyncjobx.home.index import Index, Record
from asyncjobx.home.layout import Home, Place
from asyncjobx.home.sweeps import Sweep, Sweeps
from asyncjobx.model.errors import (
    AsyncJobXError,
    BackendUnavailableError,
    RunnerClosedError,
    UnknownAppError,
)
from asyncjobx.model.options import Cfg, option_set
from asyncjobx.model.status import AppState, AppStatus, other_run
from asyncjobx.plugins.contracts.scheduler import Scheduler
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.routing import Router, Target
from asyncjobx.runner.statuses.filters import (
    USE_METADATA,
    Filter,
    refuse_owner_options,
    submit_only_options,
)
from asyncjobx.runner.statuses.provenance import with_definition
from asyncjobx.runner.statuses.sightings import Sighting, addressed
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
        refuse_owner_options(target.name, unused)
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
            home = self._engine.home
            statuses = await home_statuses(home, self._engine.router) if home else []
        self._warn_of_unread({s.handle for s in statuses if self._wanted.cannot_tell(s)})
        return sorted(
            filter(self._wanted.keeps, statuses),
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


def home_handles(home: Home, router: Router, tree: str = "apps") -> list[str]:
    """Asks no backend, and opens no app's folder. Blocks."""
    handles = []
    for place in _places(home) if tree == "apps" else home.places(tree):
        app_ids = _app_ids(home, place) if tree == "apps" else home.app_ids(place, tree)
        prefix = router.prefix(place)
        handles += [prefix + app_id for app_id in sorted(app_ids)]
    return handles


def home_sweeps(home: Home, router: Router) -> list[tuple[str, Sweep]]:
    """Each with the start of its trials' handles. Blocks."""
    places = home.places("sweeps")
    return [(router.prefix(place), sweep) for place in places for sweep in _sweeps(home, place)]


async def home_trials(engine: Engine) -> dict[str, dict[str, dict[str, str]]]:
    """By sweep, the values of each trial by the handle of its latest run."""
    home, trials = engine.home, dict[str, dict[str, dict[str, str]]]()
    for prefix, sweep in await asyncio.to_thread(home_sweeps, home, engine.router) if home else ():
        found = {prefix + trial.app_id: dict(trial.values) for trial in sweep.trials.values()}
        trials.setdefault(sweep.id, {}).update(found)
    return trials


async def home_statuses(home: Home, router: Router) -> list[AppStatus]:
    places = await asyncio.to_thread(_places, home)
    groups = await asyncio.gather(*(_statuses_at(home, router, place) for place in places))
    return [status for group in groups for status in group]


async def _statuses_at(home: Home, router: Router, place: Place) -> list[AppStatus]:
    prefix, records = await asyncio.to_thread(_read_records, home, router, place)
    # A recorded end is final, so a cluster that is long gone is not asked.
    sightings = {
        app_id: Sighting(record.status)
        for app_id, record in records.items()
        if record and record.status and record.status.is_terminal()
    }
    if unfinished := [app_id for app_id in records if app_id not in sightings]:
        try:
            backend = await router.reader(place, unfinished[0])
            sightings = {**await backend.observer.query(unfinished), **sightings}
            for app_id in unfinished:
                record, status = records[app_id], sightings[app_id].status
                if record and status and other_run(record.run, status.uid):
                    # Another home has used the id since, and its run is not ours to list.
                    sightings[app_id] = Sighting(await backend.status(app_id, record.run))
        except RunnerClosedError:
            raise
        except AsyncJobXError as error:  # such as a plugin that is no longer installed
            sightings |= dict.fromkeys(unfinished, Sighting(None, error))
    statuses = []
    for count, (app_id, record) in enumerate(records.items(), 1):
        status, problem = sightings[app_id][:2]
        if status is None and isinstance(problem, UnknownAppError):
            continue  # a submit that never arrived, or an app deleted meanwhile
        if status is None:
            known = (record and record.status) or AppStatus(AppState.UNKNOWN)
            status = replace(known, stale=True, msg=str(problem))
        status = addressed(status, record.handle if record else prefix + app_id)
        is_recorded = record and (record.status or not status.name)
        statuses.append(with_definition(status, record) if record and is_recorded else status)
        if count % 2000 == 0:
            await asyncio.sleep(0)
    return statuses


def _read_records(home: Home, router: Router, place: Place) -> tuple[str, dict[str, Record | None]]:
    index, app_ids = Index(home.folder(place)), _app_ids(home, place)
    records = {i: index.read(i) for i in app_ids} if index.exists() else dict.fromkeys(app_ids)
    return router.prefix(place), records


def _places(home: Home) -> list[Place]:
    return sorted({*home.places(), *home.places("sweeps")})


def _app_ids(home: Home, place: Place) -> list[str]:
    """With the trials that are not submitted yet."""
    trials = (trial.app_id for sweep in _sweeps(home, place) for trial in sweep.trials.values())
    return list(dict.fromkeys([*home.app_ids(place), *trials]))


def _sweeps(home: Home, place: Place) -> list[Sweep]:
    sweeps = Sweeps(home, place)
    return [sweep for sweep in map(sweeps.read, sweeps.ids()) if sweep and sweep.trials]
