"""The pane beside the list, with a tab for the log, the details and the results."""

from __future__ import annotations

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widget import Widget

from asyncjobx_ui.model.fleet import Fleet
from asyncjobx_ui.model.rows import Group, Row
from asyncjobx_ui.widgets.details_pane import DetailsPane
from asyncjobx_ui.widgets.log_pane import LogPane
from asyncjobx_ui.widgets.look import BLUE, DIM, FAINT, TEXT
from asyncjobx_ui.widgets.results_pane import ResultsPane

TABS = ("log", "details", "results")


class Inspector(Vertical):
    """Only the tab in view reads anything."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(id="inspector")
        self.log_pane = LogPane(fleet.runner)
        self.details = DetailsPane(fleet)
        self.results = ResultsPane(fleet)
        self.tab = "log"
        self._row: Row | None = None
        self._chosen = {"app": "log", "sweep": "results", "cause": "details"}
        self._borders: object = None

    def compose(self) -> ComposeResult:
        yield from (self.log_pane, self.details, self.results)

    @property
    def target(self) -> Widget:
        """What takes the keys."""
        targets = (self.log_pane, self.details, self.results.table)
        return targets[TABS.index(self.tab)]

    def choose(self, tab: str) -> None:
        """Remember it for this kind of row."""
        if tab in self._available():
            self._chosen[self._kind()] = tab
            self.show(self._row)

    def show(self, row: Row | None) -> None:
        self._row, had_focus = row, self.has_focus_within
        tab = self._chosen[self._kind()]
        tab = self.tab = tab if tab in self._available() else "log"
        for name, pane in zip(TABS, (self.log_pane, self.details, self.results), strict=True):
            pane.display = name == tab
        if had_focus and self.screen.focused is not self.target:
            self.screen.set_focus(self.target)
        item = row.item if row else None
        run = item.newest if isinstance(item, Group) else item
        self.log_pane.show(run if tab == "log" else None)
        self.details.show(item if tab == "details" else None)
        self.results.show(self._sweep() if tab == "results" else None)

        title = Text()
        for number, name in enumerate(TABS, 1):
            colour = DIM if name in self._available() else FAINT
            title.append(f"{number} {name.title()}  ", f"bold {BLUE}" if name == tab else colour)
        named = {"log": run, "details": item, "results": self._sweep()}[tab]
        if named and not (isinstance(named, Group) and named.kind == "cause"):
            title.append(named.id, f"bold {TEXT}")
        title.rstrip()
        summaries = {"log": self.log_pane.summary, "results": self.results.summary}
        summary = summaries.get(tab, Text)()
        if (title, summary) != self._borders:  # setting them redraws the whole pane
            self._borders = self.border_title, self.border_subtitle = title, summary

    def _kind(self) -> str:
        return self._row.item.kind if self._row and isinstance(self._row.item, Group) else "app"

    def _sweep(self) -> Group | None:
        group = self._row and (self._row.parent or self._row.item)
        return group if isinstance(group, Group) and group.kind == "sweep" else None

    def _available(self) -> tuple[str, ...]:
        return TABS if self._sweep() else TABS[:2]
