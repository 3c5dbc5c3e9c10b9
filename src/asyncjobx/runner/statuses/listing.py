"""The apps in a home, on all schedulers."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from asyncjobx.home.index import Index, Record
from asyncjobx.home.layout import Home, Place
from asyncjobx.home.sweeps import Sweep, Sweeps
from asyncjobx.model.errors import AsyncJobXError, RunnerClosedError, UnknownAppError
from asyncjobx.model.status import AppState, AppStatus, other_run
from asyncjobx.runner.routing import Router
from asyncjobx.runner.statuses.sightings import Sighting, addressed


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
        if record and not status.name:
            status.name = str(record.definition.get("name", ""))
        statuses.append(status)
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
