"""Chooses the ids of a sweep's trials, and keeps the sweep's record while they are submitted."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from asyncjobx.home.sweeps import Launch, Sweep, Trial, run_id
from asyncjobx.model.errors import AsyncJobXError, InvalidHandleError, UnknownAppError
from asyncjobx.model.status import AppState
from asyncjobx.plugins.kit.pacing import Batcher
from asyncjobx.runner.routing import Target
from asyncjobx.runner.statuses.filters import text_metadata
from asyncjobx.runner.submitting.capabilities import check_app_id

_RERUN = (AppState.FAILED, AppState.CANCELLED)
_ASKED_AT_ONCE = 1000
_CHECKED_AT_ONCE = 200


class Trials:
    def __init__(self, target: Target, sweep_id: str, *, rerun_failed: bool) -> None:
        self._target = target
        self._records = target.backend.records
        self._sweep_id = sweep_id
        self._rerun_failed = rerun_failed
        self._chosen: dict[str, str | AsyncJobXError] = {}
        self._earlier = Sweep(sweep_id)
        self._launch: Launch | None = None
        self._ending: asyncio.Future[None] | None = None
        self._checks = Batcher(self._are_withdrawn, size=_CHECKED_AT_ONCE)
        self.reused: set[str] = set()
        """The keys, as text, whose runs were submitted before."""

    async def record(
        self, apps: Mapping[Any, object], values: Mapping[Any, Mapping[str, str]], resume: str
    ) -> None:
        """Record all trials, before the first one starts."""
        if (sweeps := self._records.sweeps) is None:
            return
        await self._read_earlier()
        await self._choose_all(list(apps))
        trials = []
        for key, app in apps.items():
            # A trial that cannot be asked about, as in an outage, is still part of the sweep.
            chosen, before = self._chosen[f"{key}"], self._earlier.trials.get(f"{key}")
            if isinstance(chosen, InvalidHandleError):
                continue
            app_id = (
                chosen
                if isinstance(chosen, str)
                else run_id(self._sweep_id, key, self._reruns(key))
            )
            cancelled = bool(before and before.cancelled and before.app_id == app_id)
            shown, name = dict(values.get(key, {"key": f"{key}"})), str(getattr(app, "name", ""))
            cancelled = cancelled and not self._rerun_failed
            metadata = text_metadata(getattr(app, "metadata", None))
            trials.append(Trial(f"{key}", app_id, name, shown, cancelled, metadata))
        if trials:
            self._launch = await asyncio.to_thread(sweeps.begin, self._sweep_id, trials, resume)

    async def preview(self, keys: Iterable[str]) -> dict[str, str]:
        """The ids for a dry run, which asks the backend only where a rerun may be involved."""
        await self._read_earlier()
        ids = {key: run_id(self._sweep_id, key) for key in keys}
        asked = [key for key in ids if self._rerun_failed or self._reruns(key)]
        await self._choose_all(asked)
        return ids | {key: await self.app_id(key, self._target) for key in asked}

    async def app_id(self, key: object, target: Target) -> str:
        """The id of the key's latest run, or of its next one if that failed and is to be rerun."""
        if isinstance(chosen := self._chosen.pop(f"{key}", None), AsyncJobXError):
            raise chosen
        return chosen or await self._choose(key, target)

    async def is_withdrawn(self, app_id: str) -> bool:
        """Whether someone has cancelled or deleted the trial since it was recorded."""
        return self._launch is not None and await self._checks(app_id)

    def close(self) -> None:
        """Tell readers that no more trials are going to be submitted, in the background."""
        launch, self._launch = self._launch, None
        if launch:
            self._ending = self._records.end_sweep(launch)

    async def wait_closed(self) -> None:
        await self._checks.close()
        if self._ending and not self._ending.done():
            await asyncio.wait([self._ending])

    async def _are_withdrawn(self, app_ids: list[str]) -> list[bool]:
        """Concurrent checks share one read of the journal, which begins after all of them did."""
        found = await self._records.trials(app_ids)
        return [app_id not in found or found[app_id][1].cancelled for app_id in app_ids]

    async def _read_earlier(self) -> None:
        if sweeps := self._records.sweeps:
            earlier = await asyncio.to_thread(sweeps.read, self._sweep_id)
            self._earlier = earlier or self._earlier

    async def _choose_all(self, keys: Sequence[object]) -> None:
        async def choose(key: object) -> None:
            try:
                self._chosen[f"{key}"] = await self.app_id(key, self._target)
            except AsyncJobXError as error:
                self._chosen[f"{key}"] = error

        for start in range(0, len(keys), _ASKED_AT_ONCE):
            await asyncio.gather(*map(choose, keys[start : start + _ASKED_AT_ONCE]))

    def _reruns(self, key: object) -> int:
        before = self._earlier.trials.get(f"{key}")
        return self._earlier.reruns(before) if before else 0

    async def _choose(self, key: object, target: Target) -> str:
        check_app_id(run_id(self._sweep_id, key), target.name, target.capabilities)

        async def state(reruns: int) -> AppState | None:
            with contextlib.suppress(UnknownAppError):
                return (await target.backend.status(run_id(self._sweep_id, key, reruns))).state
            return None

        reruns = self._reruns(key)  # not from 0, as the failures before it may have been deleted
        while (found := await state(reruns)) in _RERUN:
            reruns += 1
        if found is None and reruns and not self._rerun_failed:
            found = await state(reruns - 1)
            reruns -= found is not None
        if found is not None:
            self.reused.add(f"{key}")
        return run_id(self._sweep_id, key, reruns)
