"""From all runs to the rows of the list: filtered, grouped and sorted."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from asyncjobx import group_failures
from asyncjobx.plugins import natural_key
from asyncjobx_ui.model.fleet import Fleet
from asyncjobx_ui.model.runs import PHASES, Run
from asyncjobx_ui.model.text import plain

_STATES = {*PHASES, "stale", "submitted", "unsubmitted"}
_URGENCY = {phase: rank for rank, phase in enumerate(PHASES)}


class Group:
    """A sweep, or the failures of one cause. It sorts among runs as one of them."""

    def __init__(
        self, kind: str, id: str, runs: list[Run], replaced: Collection[Run] = (), title: str = ""
    ) -> None:
        self.kind, self.id, self.runs, self.replaced = kind, id, runs, replaced
        self.key, self.title = f"{kind} {id}", plain(title or id)
        self.counts = Counter(run.phase for run in runs)
        self.ended = all(run.ended for run in runs)
        self.submitted = max(run.submitted for run in runs)
        self.order = natural_key(id)
        self.scheduler = runs[0].scheduler
        phases = ("running", "unknown", "pending", "failed", "cancelled", "succeeded")
        self.phase = next(phase for phase in phases if self.counts[phase])

    @cached_property
    def newest(self) -> Run:
        return max(self.runs, key=lambda run: run.submitted)

    @cached_property
    def _span(self) -> tuple[float, float] | None:
        """The first start and the last end."""
        starts = [run.status.start_time for run in self.runs if run.status.start_time]
        if not starts:
            return None
        last = max(run.status.end_time or starts[0] for run in self.runs)
        return min(starts).timestamp(), last.timestamp()

    def seconds(self) -> float | None:
        if self._span is None:
            return None
        return (self._span[1] if self.ended else time.time()) - self._span[0]


@dataclass(slots=True)
class Row:
    key: str
    item: Run | Group
    parent: Group | None = None


ORDERS: dict[str, Callable[[Run | Group], Any]] = {
    "newest": lambda item: (item.ended, -item.submitted, item.order),
    "id": lambda item: item.order,
    "state": lambda item: (_URGENCY[item.phase], item.order),
    "run time": lambda item: (-(item.seconds() or 0), item.order),
}


def matching(fleet: Fleet, words: str) -> list[Run]:
    """The runs that have every word, and no `!word`. Of several states, any one will do."""
    runs, terms = list(fleet.runs.values()), words.lower().split()
    if states := _STATES.intersection(terms):
        runs = [run for run in runs if run.state in states or run.phase in states]
    for term in terms:
        word = term.removeprefix("!")
        if word and term not in _STATES:
            runs = [run for run in runs if _has(fleet, run, word) == (word == term)]
    return runs


def _has(fleet: Fleet, run: Run, word: str) -> bool:
    if word in _STATES:
        return word in (run.state, run.phase)
    if "=" in word.lstrip("="):  # `seed=1` is neither `seed=10` nor `data_seed=1`
        word = f" {word}" if word.endswith("=") else f" {word} "
    trial = fleet.trials.get(run.handle)
    return word in f" {run.words} {trial.label.lower() if trial else ''} "


def by_sweep(fleet: Fleet, runs: list[Run], order: str) -> list[Run | Group]:
    items: list[Run | Group] = []
    latest: dict[str, list[Run]] = defaultdict(list)
    replaced: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if trial := fleet.trials.get(run.handle):
            (replaced if trial.replaced else latest)[trial.sweep].append(run)
        else:
            items.append(run)
    items += [Group("sweep", sweep, latest[sweep], replaced.pop(sweep, ())) for sweep in latest]
    items += [run for rest in replaced.values() for run in rest]
    return sorted(items, key=ORDERS[order])


def by_cause(runs: Collection[Run]) -> list[Group]:
    """The most frequent first."""
    failed = {run.handle: run for run in runs if run.phase == "failed"}
    return [
        Group("cause", group.key, [failed[s.handle] for s in group.statuses], title=group.title)
        for group in group_failures(run.status for run in failed.values())
    ]


def unfold(
    fleet: Fleet, items: Collection[Run | Group], opened: Collection[str], order: str
) -> Iterator[Row]:
    def in_grid(run: Run) -> tuple[int, int]:
        return _URGENCY[run.phase], fleet.trials[run.handle].index

    for item in items:
        if isinstance(item, Run):
            yield Row(item.handle, item)
            continue
        yield Row(item.key, item)
        if item.key in opened:
            # A sweep's trials are submitted together, so their age says little.
            key = in_grid if order == "newest" and item.kind == "sweep" else ORDERS[order]
            for run in (*sorted(item.runs, key=key), *sorted(item.replaced, key=key)):
                yield Row(run.handle, run, item)
