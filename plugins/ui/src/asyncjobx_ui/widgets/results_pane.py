"""A sweep's results: a sortable table above a plot."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import ClassVar

from rich.cells import cell_len
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical
from textual.message import Message
from textual.widgets import Static

from asyncjobx_ui.model.fleet import Fleet
from asyncjobx_ui.model.results import Cell, Metrics, Result, sort_results
from asyncjobx_ui.model.rows import Group
from asyncjobx_ui.model.text import plain, plural
from asyncjobx_ui.widgets.keys import key
from asyncjobx_ui.widgets.look import BLUE, COLOURS, DIM, RED, SIGNS, YELLOW, fit
from asyncjobx_ui.widgets.plot import scatter
from asyncjobx_ui.widgets.table import Table

_MAX_COLUMN = 24
_value_cell = lru_cache(maxsize=4096)(Cell.of)


class ResultsTable(Table[Result]):
    class Chosen(Message):
        def __init__(self, handle: str) -> None:
            super().__init__()
            self.handle = handle

    class HeaderClicked(Message):
        def __init__(self, column: str) -> None:
            super().__init__()
            self.column = column

    def __init__(self) -> None:
        super().__init__(id="trials")
        self.widths: dict[str, int] = {}
        self.values: Sequence[str] = ()
        self.sort: str | None = None
        self.descending = False

    def draw_header(self) -> Text:
        header = Text(" ")
        for column, width in self.widths.items():
            if column == self.sort:
                title = Text(f"{'▼' if self.descending else '▲'}{column}", f"bold {BLUE}")
            else:
                title = Text(column, f"bold {DIM}")
            header += Text(" ") + fit(title, width, right=True)
        return header.append("  TRIAL", f"bold {DIM}")

    def draw_row(self, row: Result) -> Text:
        line = Text.assemble((SIGNS[row.run.phase], COLOURS[row.run.phase]))
        for column, width in self.widths.items():
            text = cell.text if (cell := row.cells.get(column)) else ""
            line += Text(" ") + fit(text, width, "bold" if column == self.sort else "", right=True)
        return line.append(f"  {row.run.id}", DIM)

    def action_choose(self) -> None:
        if self.current:
            self.post_message(self.Chosen(self.current.key))

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and offset.y == 0:
            x = offset.x + self.scroll_offset.x - 2
            for column, width in self.widths.items():
                if (x := x - width - 1) < 0:
                    self.post_message(self.HeaderClicked(column))
                    return


class ResultsPane(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("s", "sort"),
        key("S", "reverse"),
        key("x", "next_x"),
        key("y", "next_y"),
    ]

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(id="results")
        self.table = ResultsTable()
        self._plot = Static(id="plot", markup=False)
        self._fleet = fleet
        self._metrics = Metrics(fleet.runner)
        self._sweep: Group | None = None
        self._numeric: list[str] = []
        self._x: str | None = None
        self._y: str | None = None
        self._summary = Text()
        self._drawn: object = None
        self._rest_until = 0.0
        self._is_on_top = True  # until the user moves it, the cursor stays on the best trial

    def compose(self) -> ComposeResult:
        yield self.table
        yield self._plot

    def show(self, sweep: Group | None) -> None:
        before, self._sweep = self._sweep, sweep
        if (before and before.key) != (sweep and sweep.key):
            self.workers.cancel_group(self, "metrics")
            self._is_on_top, self._rest_until = True, 0.0
            if sweep:
                self.run_worker(self._read_metrics, group="metrics")  # type: ignore[arg-type]
        state = sweep, self._metrics.version
        if sweep and state != self._drawn and (began := time.monotonic()) >= self._rest_until:
            self._drawn = state
            self._rebuild()
            self._rest_until = began + 10 * (time.monotonic() - began)

    def summary(self) -> Text:
        return self._summary

    def action_sort(self) -> None:
        self._sort_by(_after(self.table.sort, self.table.widths))

    def action_reverse(self) -> None:
        self._sort_by(self.table.sort, descending=not self.table.descending)

    def action_next_x(self) -> None:
        self._x = _after(self._axes()[0], self.table.values)
        self._draw_plot()

    def action_next_y(self) -> None:
        self._y = _after(self._axes()[1], self._numeric)
        self._draw_plot()

    def on_results_table_header_clicked(self, event: ResultsTable.HeaderClicked) -> None:
        again = event.column == self.table.sort
        self._sort_by(event.column, descending=again and not self.table.descending)

    def on_table_moved(self) -> None:
        self._is_on_top = False
        self._draw_plot()

    def on_resize(self) -> None:
        self._draw_plot()

    async def _read_metrics(self) -> None:
        await asyncio.sleep(0.1)  # the user may only be passing by
        while self._sweep:
            await self._metrics.update(self._sweep.runs)
            await asyncio.sleep(0.5)

    def _sort_by(self, column: str | None, *, descending: bool = False) -> None:
        self.table.sort, self.table.descending, self._is_on_top = column, descending, True
        self._rebuild()

    def _rebuild(self) -> None:
        if self._sweep is None:
            return
        table, runs = self.table, sorted(self._sweep.runs, key=lambda run: run.order)
        trials = [self._fleet.trials.get(run.handle) for run in runs]
        values = {name: plain(name) for trial in trials if trial for name in trial.values}
        table.values = [*values.values()]
        results, widths = [], dict.fromkeys(table.values, 0)
        numeric: dict[str, None] = {}
        for run, trial in zip(runs, trials, strict=True):
            given = trial.values.items() if trial else ()
            cells = {values[name]: _value_cell(value) for name, value in given}
            for name, cell in self._metrics.of(run).items():
                column = f"metrics.{name}" if name in values else name
                cells[column] = cell
                if cell.number is not None:
                    numeric[column] = None
            for column, cell in cells.items():
                widths[column] = max(widths.get(column, 0), cell_len(cell.text))
            results.append(Result(run, cells))
        self._numeric = [*numeric]
        table.widths = {
            column: min(_MAX_COLUMN, max(width, cell_len(column) + 1))
            for column, width in widths.items()
        }
        if table.sort not in widths:
            table.sort, table.descending = next(iter(numeric), None), False
        if table.sort:
            results = sort_results(results, table.sort, descending=table.descending)
        width = sum(table.widths.values()) + len(widths) + 4 + max(len(run.id) for run in runs)
        table.set_rows(results, select=results[0].key if self._is_on_top else None, width=width)
        self._summarize(self._sweep)
        self._draw_plot()

    def _summarize(self, sweep: Group) -> None:
        parts = [Text(plural(len(sweep.runs), "trial"), DIM)]
        if unread := self._metrics.unread(sweep.runs):
            parts.append(Text(f"reading {unread:,} more", YELLOW))
        versions = {run.status.source.version for run in sweep.runs if run.status.source}
        if len(versions - {None}) > 1:
            parts.append(Text("the trials ran different code", YELLOW))
        if errors := [e for run in sweep.runs if (e := self._metrics.errors.get(run.identity))]:
            parts.append(Text(f"{len(errors):,} unreadable: {errors[0]}", RED))
        self._summary = Text(" · ", DIM).join(parts)

    def _axes(self) -> tuple[str | None, str | None]:
        """The user's choices, as far as this sweep has them, and else what it is sorted by."""
        table, numeric = self.table, self._numeric
        x = next((name for name in (self._x, *table.values) if name in table.values), None)
        y = next((name for name in (self._y, table.sort, *numeric) if name in numeric), None)
        return x, y

    def _draw_plot(self) -> None:
        (x, y), table = self._axes(), self.table
        height = min(14, self.size.height // 2)
        self._plot.display = bool(x and y) and height >= 5
        if x and y and height >= 5:
            marked = table.current.key if table.current else None
            self._plot.update(scatter(table.rows, x, y, marked, self.size.width - 2, height))


def _after(current: str | None, choices: Iterable[str]) -> str | None:
    names = [*choices]
    if current not in names:
        return next(iter(names), None)
    return names[(names.index(current) + 1) % len(names)]
