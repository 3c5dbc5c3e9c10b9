"""The list of apps, sweeps and causes."""

from __future__ import annotations

import time
from collections import Counter
from typing import ClassVar

from rich.text import Text
from textual.binding import BindingType

from asyncjobx_ui.model.fleet import Fleet
from asyncjobx_ui.model.rows import ORDERS, Group, Row, by_cause, by_sweep, matching, unfold
from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.model.text import duration
from asyncjobx_ui.widgets.keys import key
from asyncjobx_ui.widgets.look import (
    BLUE,
    COLOURS,
    DIM,
    RED,
    SIGNS,
    YELLOW,
    fit,
    progress_bar,
    shorten_id,
    tally,
)
from asyncjobx_ui.widgets.table import Table

_STATE = 11


class AppList(Table[Row]):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("right,l", "fold(True)"),
        key("left,h", "fold(False)"),
        key("s", "sort"),
    ]

    def __init__(self, fleet: Fleet, words: str) -> None:
        super().__init__(id="apps")
        self.words = words
        self.failures = False
        """Whether it shows the failures by cause, and not all apps."""
        self.order = "newest"
        self.counts: Counter[str] = Counter()
        """Of the apps that pass the filter."""
        self._fleet = fleet
        self._opened: set[str] = set()
        self._longest_id = self._longest_scheduler = 0

    def rebuild(self, select: str | None = None) -> None:
        fleet = self._fleet
        runs = matching(fleet, self.words)
        items = by_cause(runs) if self.failures else by_sweep(fleet, runs, self.order)
        rows = list(unfold(fleet, items, self._opened, self.order))
        self.counts = Counter(run.phase for run in runs)
        self._longest_id = max((self._id_width(row) for row in rows), default=0)
        schedulers = {run.scheduler for run in runs}
        self._longest_scheduler = max(map(len, schedulers)) if len(schedulers) > 1 else 0
        self.placeholder = self._why_empty()
        self.border_title = self._title()
        self.border_subtitle = Text("" if self.failures else f"by {self.order}", DIM)
        self.set_rows(rows, select=select)

    def reveal(self, handle: str) -> None:
        """Put the cursor on a sweep's trial."""
        if trial := self._fleet.trials.get(handle):
            self.failures = False
            self._opened.add(f"sweep {trial.sweep}")
        self.rebuild(select=handle)
        self.post_message(self.Moved())

    def action_choose(self) -> None:
        if (row := self.current) and isinstance(row.item, Group):
            self.action_fold(row.key not in self._opened)
        else:
            self.screen.focus_next()

    def action_fold(self, open: bool) -> None:
        row = self.current
        if row and isinstance(group := row.item if open else row.parent or row.item, Group):
            (self._opened.add if open else self._opened.discard)(group.key)
            self.rebuild(select=group.key)
            self.post_message(self.Moved())

    def action_sort(self) -> None:
        orders = [*ORDERS]
        self.order = orders[(orders.index(self.order) + 1) % len(orders)]
        self.rebuild()

    def draw_header(self) -> Text:
        name = "CAUSE" if self.failures else "APP"
        cells = [Text(title, f"bold {DIM}") for title in (name, "STATE", "TIME", "AGE", "ON", "")]
        if self.failures and not any(row.parent for row in self._in_view()):
            return Text("  ") + cells[0]
        return self._line(Text("  "), *cells)

    def draw_row(self, row: Row) -> Text:
        item = row.item
        arrow = Text("▾ " if row.key in self._opened else "▸ ", COLOURS[item.phase])
        if isinstance(item, Group) and item.kind == "cause":
            count = Text(f"{len(item.runs):,}\N{MULTIPLICATION SIGN} ", f"bold {RED}")
            return fit(Text.assemble(arrow, count, item.title), self._width)
        if isinstance(item, Group):
            sign, name = arrow, Text(item.title, "bold")
            state, note = progress_bar(item.counts, _STATE - 1), tally(item.counts)
        else:
            sign = Text(f"{'  ' if row.parent else ''}{SIGNS[item.phase]} ", COLOURS[item.phase])
            name = Text(shorten_id(self._name_of(row), self._name_width - len(sign)))
            state, note = Text(item.state, COLOURS[item.phase]), self._note(item)
        seconds = item.seconds()
        age = duration(time.time() - item.submitted, short=True) if item.submitted else ""
        dim = ("" if seconds is None else duration(seconds), age, item.scheduler)
        run_time, since, scheduler = (Text(cell, DIM) for cell in dim)
        return self._line(sign, name, state, run_time, since, scheduler, note)

    def _line(self, sign: Text, *cells: Text) -> Text:
        name, state, run_time, age, scheduler, note = cells
        width = self._width
        parts = [fit(Text.assemble(sign, name), self._name_width)]
        # The sign tells the state too, so a narrow list gives its room to the note.
        if width >= 56:
            parts.append(fit(state, _STATE))
        parts.append(fit(run_time, 6, right=True))
        if width >= 70:
            parts.append(fit(age, 4, right=True))
        if width >= 60 and self._longest_scheduler:
            parts.append(fit(scheduler, self._longest_scheduler + 1, right=True))
        return fit(Text(" ").join(parts) + Text("  ") + note, width)

    def _name_of(self, row: Row) -> str:
        """A trial's values say more than its id, which ends in a hash."""
        if row.parent and (trial := self._fleet.trials.get(row.key)) and trial.label:
            return trial.label if row.parent.kind == "sweep" else f"{trial.sweep} {trial.label}"
        return row.item.id

    def _note(self, run: Run) -> Text:
        note, trial = Text(), self._fleet.trials.get(run.handle)
        if trial and trial.replaced:
            note.append("replaced ", DIM)
        if run.status.num_restarts:
            note.append(f"↻{run.status.num_restarts} ", YELLOW)
        if run.phase == "failed":
            return note.append(run.cause, RED)
        return note.append(run.message, DIM)

    @property
    def _width(self) -> int:
        return self.scrollable_content_region.width - 2

    @property
    def _name_width(self) -> int:
        return max(8, min(self._longest_id + 1, self._width * 2 // 5))

    def _in_view(self) -> list[Row]:
        return list(self.rows[self.scroll_offset.y : self.scroll_offset.y + self.size.height])

    def _id_width(self, row: Row) -> int:
        if row.parent:
            return len(self._name_of(row)) + 4
        return 0 if self.failures else len(row.item.id) + 2

    def _title(self) -> Text:
        title = Text("Failures by cause" if self.failures else "Apps", "bold")
        if self.words:
            shown = f"{self.counts.total():,} of {len(self._fleet.runs):,}"
            title.append(f" /{self.words}", BLUE).append(f" {shown}", DIM)
        return title

    def _why_empty(self) -> str:
        if not self._fleet.loaded:
            return "Reading the apps…"
        if not self._fleet.runs:
            return "No apps yet. They appear here as you submit them."
        if self.words and not self.counts:
            return "No app matches. Esc clears the filter."
        return "No app has failed. Press f to see all apps."
