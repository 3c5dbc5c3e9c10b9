"""The values and metrics of a sweep's trials."""

from __future__ import annotations

import asyncio
import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from asyncjobx import AsyncJobXError, Runner
from asyncjobx.plugins import sort_by_value
from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.model.text import plain

_AT_ONCE = 4
_REREAD_AFTER = 5.0  # seconds, for a trial that runs or whose metrics could not be read
_MAX_METRICS = 100
_MAX_CELL = 40


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    number: float | None
    """None unless it is a finite number."""

    @classmethod
    def of(cls, value: object) -> Cell:
        while isinstance(value, list) and len(value) == 1:  # a tensor of one item
            [value] = value
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        try:
            number = float(text)
        except ValueError:
            return cls(plain(text[:_MAX_CELL]), None)
        text = f"{value:#.5g}".rstrip(".") if isinstance(value, float) else plain(text[:_MAX_CELL])
        return cls(text, number if math.isfinite(number) else None)


@dataclass(slots=True)
class Result:
    run: Run
    cells: dict[str, Cell]

    @property
    def key(self) -> str:
        return self.run.handle


def sort_results(results: Sequence[Result], column: str, *, descending: bool) -> list[Result]:
    def value_of(result: Result) -> object:
        cell = result.cells.get(column)
        if cell is None or cell.text == "null":
            return None
        return cell.text if cell.number is None else cell.number

    return sort_by_value(results, value_of, descending=descending)


class Metrics:
    """Reads an ended trial's metrics once, and a running one's again and again."""

    def __init__(self, runner: Runner) -> None:
        self.version = 0
        self.errors: dict[object, str] = {}
        self._runner = runner
        self._cells: dict[object, dict[str, Cell]] = {}
        self._due: dict[object, float] = {}
        self._final: set[object] = set()

    def of(self, run: Run) -> dict[str, Cell]:
        return self._cells.get(run.identity, {})

    def unread(self, runs: Sequence[Run]) -> int:
        return sum(_may_have_metrics(run) and run.identity not in self._due for run in runs)

    async def update(self, runs: Sequence[Run]) -> None:
        now = time.monotonic()
        waiting = (run for run in runs if _may_have_metrics(run) and self._is_due(run, now))

        async def work() -> None:
            for run in waiting:
                await self._read(run)

        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

    def _is_due(self, run: Run, now: float) -> bool:
        key = run.identity
        just_ended = run.ended and key not in self.errors
        return key not in self._final and (just_ended or self._due.get(key, 0) <= now)

    async def _read(self, run: Run) -> None:
        key = run.identity
        try:
            metrics = await self._runner.metrics(run.handle)
        except AsyncJobXError as error:
            self.errors[key] = plain(str(error))
        else:
            self.errors.pop(key, None)
            kept = islice(metrics.items(), _MAX_METRICS)
            self._cells[key] = {plain(name[:200]): Cell.of(value) for name, value in kept}
            if run.ended:
                self._final.add(key)
        self._due[key] = time.monotonic() + _REREAD_AFTER
        self.version += 1


def _may_have_metrics(run: Run) -> bool:
    return run.phase != "pending" and run.state != "stale" and bool(run.submitted or run.status.uid)
