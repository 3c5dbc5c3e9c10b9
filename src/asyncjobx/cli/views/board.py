"""The table under `watch`. A frame costs the same with three apps and with ten thousand."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from asyncjobx.cli.output import BOLD, CYAN, DIM, GREEN, RED, YELLOW, one_line, width
from asyncjobx.cli.selection import app_id
from asyncjobx.cli.values import plural, run_time
from asyncjobx.cli.views.cells import clip, fit_name, preview
from asyncjobx.model.status import AppState, AppStatus
from asyncjobx.plugins.kit.sorting import natural_key

Paint = Callable[[str, str | None], str]
Span = tuple[str, str | None]
SortKey = tuple[str, str]

# Each group's sign and colour, in the table's order.
GROUPS = {
    "failed": ("✗", RED),
    "unknown": ("?", YELLOW),
    "running": ("●", CYAN),
    "pending": ("○", DIM),
    "cancelled": ("■", YELLOW),
    "succeeded": ("✓", GREEN),
}
_ENDED = ("succeeded", "cancelled", "failed")
_ENDED_ROWS_KEPT = 500  # of each group; more than any terminal shows


@dataclass(slots=True)
class Row:
    status: AppStatus
    colour: str
    group: str
    replicas: str = ""
    output: str = ""


def group_of(status: AppStatus) -> str:
    if status.stale and not status.is_terminal():
        return "unknown"
    name = status.state.name.lower()
    return name if name in GROUPS else "pending"


class Board:
    def __init__(self, paint: Paint) -> None:
        self._paint = paint
        self._group_of: dict[str, str] = {}
        self._groups: dict[str, dict[str, Row]] = {group: {} for group in GROUPS}
        # The handles of unfinished apps, kept sorted so that no frame has to sort them all.
        self._order: dict[str, list[SortKey]] = {g: [] for g in GROUPS if g not in _ENDED}
        self._counts: Counter[str] = Counter()
        self._schedulers: set[str] = set()

    def update(self, status: AppStatus, colour: str) -> None:
        handle, group = status.handle, group_of(status)
        old = self._row(handle)
        if self._group_of.get(handle) != group:
            self.remove(handle)
            self._group_of[handle] = group
            self._counts[group] += 1
            if group in self._order:
                insort(self._order[group], _sort_key(handle))
        reused_id = old and old.group in _ENDED and old.status.submit_time != status.submit_time
        output = old.output if old and not reused_id else ""
        members = self._groups[group]
        members[handle] = Row(status, colour, group, _replicas(status), output)
        self._schedulers.add(_scheduler(handle))
        if group in _ENDED and len(members) > _ENDED_ROWS_KEPT:
            del members[next(iter(members))]

    def remove(self, handle: str) -> None:
        if group := self._group_of.pop(handle, None):
            self._groups[group].pop(handle, None)
            self._counts[group] -= 1
            if order := self._order.get(group):
                del order[bisect_left(order, _sort_key(handle))]

    def set_output(self, handle: str, text: str) -> None:
        if row := self._row(handle):
            row.output = text

    def render(self, columns: int, height: int) -> list[str]:
        total = self._counts.total()
        rows = self._choose(height - 1 if total < height else height - 2)
        lines = [self._header(columns), *self._table(rows, columns)]
        if len(rows) < total and height > 1:
            hidden = self._counts - Counter(row.group for row in rows)
            rest = ", ".join(f"{hidden[group]:,} {group}" for group in GROUPS if hidden[group])
            lines.append([(f"  … {rest}", DIM)])
        return [self._join(spans, columns) for spans in lines]

    def _row(self, handle: str) -> Row | None:
        group = self._group_of.get(handle)
        return self._groups[group].get(handle) if group else None

    def _choose(self, room: int) -> list[Row]:
        """Failures first, but they leave half the room to what still runs.

        Each group is in the natural order of its ids. Of ended apps, the latest are shown.
        """
        going = sum(len(rows) for group, rows in self._groups.items() if group not in _ENDED)
        chosen: list[Row] = []
        for group, members in self._groups.items():
            share = room - (min(going, room // 2) if group == "failed" else len(chosen))
            if group in _ENDED:
                keys = sorted(map(_sort_key, islice(reversed(members), max(0, share))))
            else:
                keys = self._order[group][: max(0, share)]
            chosen += (members[handle] for _, handle in keys)
        return chosen

    def _header(self, columns: int) -> list[Span]:
        counts, total = self._counts, self._counts.total()
        if not total:
            return [("── ", DIM), ("waiting for apps ", None), ("─" * (columns - 20), DIM)]
        present = [(group, *GROUPS[group]) for group in GROUPS if counts[group]]
        title: list[Span] = [("── ", DIM), (plural(total, "app"), BOLD)]
        spans = title + [(f"  {counts[g]:,} {g}", colour) for g, _, colour in present]
        if _width(spans) > columns - 3:
            spans = title + [(f"  {sign} {counts[g]:,}", colour) for g, sign, colour in present]
        spans.append((" ", None))
        room, ended, drawn = columns - _width(spans), 0, 0
        for group in _ENDED:  # the rest of the rule is a progress bar
            ended += counts[group]
            end = -(-room * ended // total) if ended == total else (room - 1) * ended // total
            end = max(end, drawn + bool(counts[group]))
            spans.append(("━" * (min(end, room) - drawn), GROUPS[group][1]))
            drawn = end
        return [*spans, ("─" * (room - drawn), DIM)]

    def _table(self, rows: list[Row], columns: int) -> list[list[Span]]:
        if not rows:
            return []
        names = [app_id(row.status.handle) for row in rows]
        name_width = min(max(map(len, names)), max(8, columns // 3))
        states = ["stale" if r.status.stale else r.status.state.name.lower() for r in rows]
        # Each of these columns needs a terminal of so many columns; the signs tell the state too.
        extras = [
            (60, states, str.ljust, 9),
            (30, [run_time(row.status) for row in rows], str.rjust, 3),
            (72, [row.replicas for row in rows], str.ljust, 0),
        ]
        if len(self._schedulers) > 1:
            extras.append((90, [_scheduler(row.status.handle) for row in rows], str.ljust, 0))
        table: list[list[Span]] = [
            [(f"{GROUPS[r.group][0]} ", GROUPS[r.group][1]), (fit_name(name, name_width), r.colour)]
            for r, name in zip(rows, names, strict=True)
        ]
        for needs, cells, justify, least in extras:
            if columns >= needs and (size := max(least, *map(len, cells))):
                for spans, row, cell in zip(table, rows, cells, strict=True):
                    colour = GROUPS[row.group][1] if cells is states else DIM
                    spans.append((f"  {justify(cell, size)}", colour))
        for spans, row in zip(table, rows, strict=True):
            spans.append(_detail(row))
        return table

    def _join(self, spans: list[Span], columns: int) -> str:
        parts = []
        for text, style in spans:
            text = clip(text, columns)
            columns -= width(text)
            parts.append(self._paint(text, style))
        return "".join(parts)


def _detail(row: Row) -> Span:
    """Why the app is where it is, or else the last thing that it printed."""
    message = one_line(row.status.msg[:1000])
    if message and not (row.output and row.group in ("running", "succeeded")):
        return f"  {message}", RED if row.group == "failed" else DIM
    output = preview(row.output)
    return output and f"  {output}", None if row.group == "running" else DIM


def _replicas(status: AppStatus) -> str:
    """How many of several replicas are running or done, and the restarts."""
    states = [replica.state for role in status.roles for replica in role.replicas]
    well = states.count(AppState.RUNNING) + states.count(AppState.SUCCEEDED)
    share = f"{well}/{len(states)}" if len(states) > 1 else ""
    return f"{share} ↻{status.num_restarts}".strip() if status.num_restarts else share


def _sort_key(handle: str) -> SortKey:
    return natural_key(app_id(handle)), handle


def _scheduler(handle: str) -> str:
    return handle.partition("://")[0].partition("@")[0]


def _width(spans: list[Span]) -> int:
    return sum(len(text) for text, _ in spans)
