"""Chooses the ids of a sweep's trials, and keeps the sweep's record while they are submitted."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import IO, Any

from asyncjobx.home.sweeps import Trial, run_id
from asyncjobx.model.errors import AsyncJobXError, InvalidHandleError, UnknownAppError
from asyncjobx.model.status import AppState
from asyncjobx.runner.routing import Target
from asyncjobx.runner.submitting.capabilities import check_app_id

_RERUN = (AppState.FAILED, AppState.CANCELLED)
_ASKED_AT_ONCE = 1000


class Trials:
    def __init__(self, target: Target, sweep_id: str, *, rerun_failed: bool) -> None:
        self._target = target
        self._records = target.backend.records
        self._sweep_id = sweep_id
        self._rerun_failed = rerun_failed
        self._chosen: dict[str, str | AsyncJobXError] = {}
        self._journal: IO[bytes] | None = None
        self.reused: set[str] = set()
        """The keys, as text, whose runs were submitted before."""

    async def record(
        self, apps: Mapping[Any, object], values: Mapping[Any, Mapping[str, str]], resume: str
    ) -> None:
        """Record all trials, before the first one starts."""
        if (sweeps := self._records.sweeps) is None:
            return
        trials, keys = [], list(apps)

        async def choose(key: object) -> None:
            try:
                self._chosen[f"{key}"] = await self.app_id(key)
            except AsyncJobXError as error:
                self._chosen[f"{key}"] = error

        for start in range(0, len(keys), _ASKED_AT_ONCE):
            await asyncio.gather(*map(choose, keys[start : start + _ASKED_AT_ONCE]))
        for key, app in apps.items():
            # A trial that cannot be asked about, as in an outage, is still part of the sweep.
            chosen = self._chosen[f"{key}"]
            app_id = chosen if isinstance(chosen, str) else run_id(self._sweep_id, key)
            if not isinstance(chosen, InvalidHandleError):
                shown = dict(values.get(key, {"key": f"{key}"}))
                trials.append(Trial(f"{key}", app_id, str(getattr(app, "name", "")), shown))
        if trials:
            self._journal = await asyncio.to_thread(sweeps.begin, self._sweep_id, trials, resume)

    async def app_id(self, key: object) -> str:
        """The id of the key's latest run, or of its next one if that failed and is to be rerun."""
        if isinstance(chosen := self._chosen.pop(f"{key}", None), AsyncJobXError):
            raise chosen
        return chosen or await self._choose(key)

    async def is_withdrawn(self, app_id: str) -> bool:
        """Whether someone has cancelled or deleted the trial since it was recorded."""
        if self._journal is None:
            return False
        found = (await self._records.trials([app_id])).get(app_id)
        return found is None or found[1].cancelled

    def close(self) -> None:
        """Tell readers that no more trials are going to be submitted."""
        journal, self._journal = self._journal, None
        if journal and self._records.sweeps:
            self._records.sweeps.end(journal)

    async def _choose(self, key: object) -> str:
        target, reruns = self._target, 0
        check_app_id(run_id(self._sweep_id, key), target.name, target.capabilities)
        while True:
            try:
                status = await target.backend.status(run_id(self._sweep_id, key, reruns))
            except UnknownAppError:
                if self._rerun_failed or not reruns:
                    return run_id(self._sweep_id, key, reruns)
                reruns -= 1
                break
            if status.state not in _RERUN:
                break
            reruns += 1
        self.reused.add(f"{key}")
        return run_id(self._sweep_id, key, reruns)
