"""A home's apps and sweeps, on all schedulers."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from dataclasses import replace

from asyncjobx.home import summaries
from asyncjobx.home.catalog import Catalog, IndexCatalog
from asyncjobx.home.index import Index, Record
from asyncjobx.home.layout import Home, Place
from asyncjobx.home.summaries import Summaries
from asyncjobx.home.sweeps import Sweep, Sweeps
from asyncjobx.model.errors import AsyncJobXError, RunnerClosedError, UnknownAppError
from asyncjobx.model.status import AppState, AppStatus, other_run
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.routing import Router
from asyncjobx.runner.statuses.provenance import with_definition
from asyncjobx.runner.statuses.sightings import Sighting, addressed

_LOCAL = Place("local", "asyncjobx", "")


def home_handles(home: Home, router: Router, tree: str = "apps") -> list[str]:
    """With the trials that are not submitted yet. Asks no backend, and opens no app. Blocks."""
    handles = []
    for place in _places(home) if tree == "apps" else home.places(tree):
        trials = _trial_ids(home, place) if tree == "apps" else []
        prefix = router.prefix(place)
        handles += [prefix + app_id for app_id in sorted({*home.app_ids(place, tree), *trials})]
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


async def home_statuses(engine: Engine, *, ended: bool = True) -> list[AppStatus]:
    """Without `ended`, the apps that are known to have ended may be left out."""
    if (home := engine.home) is None:
        return []
    places = await asyncio.to_thread(_places, home)
    listings = [_PlaceListing(engine, home, place, ended) for place in places]
    groups = await asyncio.gather(*(listing.statuses() for listing in listings))
    return [status for group in groups for status in group]


def catalog_of(home: Home, place: Place) -> Catalog:
    """Blocks."""
    folder = home.folder(place)
    if Index(folder).exists():
        return IndexCatalog(str(folder))
    if place == _LOCAL:  # the scheduler itself is loaded only if there is an app to ask it about
        from asyncjobx.builtin.local.catalog import LocalCatalog

        return LocalCatalog(str(folder))
    return Catalog(str(folder))


class _PlaceListing:
    """One listing of the home's apps at one scheduler and location."""

    def __init__(self, engine: Engine, home: Home, place: Place, ended: bool) -> None:
        self._engine = engine
        self._home = home
        self._place = place
        self._wants_ended = ended
        self._summaries = Summaries(home, place)
        self._catalog = Catalog(str(home.folder(place)))
        self._prefix = ""
        self._has_index = False
        self._summarized: dict[str, AppStatus] = {}
        self._stamps: dict[str, str] = {}
        self._records: dict[str, Record | None] = {}
        """Of all other apps. None for a trial, or where the scheduler keeps the records."""

    async def statuses(self) -> list[AppStatus]:
        await asyncio.to_thread(self._read)
        statuses, final, unfinished = [], {}, set()
        sightings = await self._sight()
        for count, (app_id, record) in enumerate(self._records.items(), 1):
            sighting = sightings[app_id]
            if status := self._status(app_id, record, sighting):
                statuses.append(status)
            # Where the home has the record, only that tells: it may fail to keep what was seen.
            if self._has_index:
                has_ended, exists = bool(record and record.has_ended), bool(record)
            else:
                exists = bool(status) and not sighting.unsubmitted
                has_ended = bool(status and status.is_terminal()) and not any(sighting[1:])
            if exists and not has_ended:
                unfinished.add(app_id)
            elif exists and status and app_id in self._stamps:
                final[app_id] = status
            if count % 2000 == 0:
                await asyncio.sleep(0)
        await asyncio.to_thread(self._remember, final, unfinished)
        if not self._has_index:
            for count, (app_id, status) in enumerate(self._summarized.items(), 1):
                status.handle = self._prefix + app_id
                self._engine.state_changed(status)  # a tracker may still lack the outcome
                if count % 2000 == 0:
                    await asyncio.sleep(0)
        return [*self._summarized.values(), *statuses]

    def _read(self) -> None:
        home, place = self._home, self._place
        index, self._catalog = Index(home.folder(place)), catalog_of(home, place)
        self._prefix, self._has_index = self._engine.router.prefix(place), index.exists()
        # First, as a trial that is submitted meanwhile would be in neither group.
        if self._wants_ended:
            trials = _trial_ids(home, place)
        else:
            trials = Sweeps(home, place).maybe_unsubmitted()
        app_ids = self._catalog.candidates()
        if self._wants_ended or app_ids is None:
            app_ids = home.app_ids(place)
            if len(app_ids) > summaries.FEWEST:
                self._summarized, self._stamps = self._summaries.read(app_ids, self._catalog)
        others = [i for i in dict.fromkeys([*app_ids, *trials]) if i not in self._summarized]
        self._records = {i: index.read(i) if self._has_index else None for i in others}

    async def _sight(self) -> dict[str, Sighting]:
        # A recorded end is final, so a cluster that is long gone is not asked.
        records = self._records
        sightings = {i: Sighting(r.status) for i, r in records.items() if r and r.has_ended}
        if unfinished := [app_id for app_id in records if app_id not in sightings]:
            try:
                backend = await self._engine.router.reader(self._place, unfinished[0])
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
        return sightings

    def _status(self, app_id: str, record: Record | None, sighting: Sighting) -> AppStatus | None:
        status, problem = sighting[:2]
        if status is None and isinstance(problem, UnknownAppError):
            return None  # a submit that never arrived, or an app deleted meanwhile
        if status is None:
            known = (record and record.status) or AppStatus(AppState.UNKNOWN)
            status = replace(known, stale=True, msg=str(problem))
        status = addressed(status, record.handle if record else self._prefix + app_id)
        is_recorded = record and (record.status or not status.name)
        return with_definition(status, record) if record and is_recorded else status

    def _remember(self, final: dict[str, AppStatus], unfinished: Collection[str]) -> None:
        self._catalog.update(unfinished)
        self._summaries.add(final, self._stamps)


def _places(home: Home) -> list[Place]:
    return sorted({*home.places(), *home.places("sweeps")})


def _trial_ids(home: Home, place: Place) -> list[str]:
    return [trial.app_id for sweep in _sweeps(home, place) for trial in sweep.trials.values()]


def _sweeps(home: Home, place: Place) -> list[Sweep]:
    sweeps = Sweeps(home, place)
    return [sweep for sweep in map(sweeps.read, sweeps.ids()) if sweep and sweep.trials]
