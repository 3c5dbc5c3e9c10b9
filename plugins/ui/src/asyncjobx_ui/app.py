"""The screen as a whole: its layout, the keys that work everywhere, and its redrawing."""

from __future__ import annotations

import asyncio
import time
import traceback
import warnings
from collections import Counter
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal
from textual.screen import Screen
from textual.widgets import Input, Static

from asyncjobx import AsyncJobXError
from asyncjobx_ui.confirming import Confirmations
from asyncjobx_ui.model.fleet import Fleet
from asyncjobx_ui.model.rows import Group
from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.model.text import plain, plain_lines, plural
from asyncjobx_ui.widgets.app_list import AppList
from asyncjobx_ui.widgets.dialogs import Help
from asyncjobx_ui.widgets.inspector import Inspector
from asyncjobx_ui.widgets.keys import key
from asyncjobx_ui.widgets.look import BLUE, DIM, THEME, YELLOW, key_hints, tally
from asyncjobx_ui.widgets.results_pane import ResultsTable

_FRAME = 0.1
_ACTIONS = [("c", "cancel"), ("r", "rerun"), ("p", "pull")]
_HINTS = {
    "apps": [("/", "filter"), ("f", "failures"), ("enter", "open"), ("s", "sort")],
    "log": [("/", "search"), ("o", "replica"), ("t", "attempt"), ("g G", "start, end")],
    "search": [("n N", "next, previous"), ("a", "all matches"), ("esc", "clear")],
    "details": [],
    "results": [("s", "sort"), ("S", "reverse"), ("x y", "axes"), ("enter", "go to trial")],
}


class MainScreen(Screen[None]):
    AUTO_FOCUS = "#apps"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (120, "-wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        key("q", "app.quit"),
        key("question_mark", "help"),
        key("slash", "prompt"),
        key("escape", "back"),
        key("tab,shift+tab", "switch"),
        key("1", "tab('log')"),
        key("2", "tab('details')"),
        key("3", "tab('results')"),
        key("f", "failures"),
        key("z", "zoom"),
        key("o", "choose('replica')"),
        key("t", "choose('attempt')"),
        key("c", "act('cancel')"),
        key("r", "act('rerun')"),
        key("p", "act('pull')"),
        key("ctrl+r", "reload"),
        Binding("escape", "close_prompt(False)"),
        Binding("tab,shift+tab", "close_prompt(True)"),
    ]

    def __init__(self, fleet: Fleet, *, read_only: bool, words: str) -> None:
        super().__init__()
        self.apps = AppList(fleet, plain(words))
        self.inspector = Inspector(fleet)
        self.confirmations = Confirmations(self, fleet)
        self._fleet, self._read_only = fleet, read_only
        self._input = Input(compact=True, select_on_focus=False)
        self._prompt = Horizontal(Static(id="label"), self._input, id="prompt")
        self._prompt.display = False
        self._is_searching = self._is_zoomed = False
        self._version, self._second, self._rest_until = -1, 0, 0.0
        self._counts: Counter[str] = Counter()
        self._bars: dict[str, Text] = {}

    def compose(self) -> ComposeResult:
        yield Static(id="header")
        yield Static(id="problem")
        yield Container(self.apps, self.inspector, id="body")
        yield Static(id="hints")
        yield self._prompt

    def on_mount(self) -> None:
        self.run_worker(self._fleet.follow())
        self.set_interval(_FRAME, self._tick)
        self._tick()

    def on_table_moved(self) -> None:
        self.inspector.show(self.apps.current)

    def on_results_table_chosen(self, event: ResultsTable.Chosen) -> None:
        self._focus(on_list=True)
        self.apps.reveal(event.handle)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._prompt.display and not self._is_searching:
            self._filter(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self._close_prompt(event.value)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """While the prompt is open, all keys are its text."""
        return self._prompt.display == (action == "close_prompt")

    def action_close_prompt(self, accept: bool) -> None:
        self._close_prompt(self._input.value if accept else "")

    def action_prompt(self) -> None:
        self._is_searching = self.focused is self.inspector.log_pane
        self.query_one("#label", Static).update("Search" if self._is_searching else "Filter")
        self._input.value = "" if self._is_searching else self.apps.words
        self._input.cursor_position = len(self._input.value)
        self._show_prompt(True)
        self.set_focus(self._input)

    def action_back(self) -> None:
        log = self.inspector.log_pane
        if self.focused is log and log.words:
            log.search("")
        elif self._is_zoomed:
            self.action_zoom()
        elif self.focused is not self.apps:
            self._focus(on_list=True)
        elif self.apps.words:
            self._filter("")
        elif self.apps.failures:
            self.action_failures()

    def action_switch(self) -> None:
        self._focus(on_list=self.focused is not self.apps)

    def action_tab(self, tab: str) -> None:
        self.inspector.show(self.apps.current)
        self.inspector.choose(tab)
        if self._is_zoomed:
            self._focus(on_list=False)

    def action_failures(self) -> None:
        self.apps.failures = not self.apps.failures
        self.apps.rebuild()
        self.apps.action_jump(0)
        self._focus(on_list=True)

    def action_zoom(self) -> None:
        self._is_zoomed = not self._is_zoomed
        self._focus(on_list=self.focused is self.apps)

    def action_choose(self, what: str) -> None:
        self.action_tab("log")
        log = self.inspector.log_pane
        (log.choose_replica if what == "replica" else log.choose_attempt)()

    def action_act(self, action: str) -> None:
        if self._read_only:
            self.notify(f"This UI was opened with --read-only, so it does not {action}.")
        elif selected := self._selected():
            self.confirmations.ask(action, selected)

    def action_reload(self) -> None:
        async def reload() -> None:
            try:
                await self._fleet.reload()
            except AsyncJobXError as error:
                self._fleet.problem = str(error)

        self.run_worker(reload())

    def on_descendant_focus(self) -> None:
        if self._prompt.display and self.focused is not self._input:  # a click elsewhere
            self._show_prompt(False)

    def action_help(self) -> None:
        self.app.push_screen(Help())

    def _selected(self) -> Run | Group | None:
        results = self.inspector.results.table
        if self.focused is results and results.current:
            return results.current.run
        return self.apps.current.item if self.apps.current else None

    def _focus(self, *, on_list: bool) -> None:
        self.inspector.show(self.apps.current)
        self.apps.display = on_list or not self._is_zoomed
        self.inspector.display = not on_list or not self._is_zoomed
        self.set_focus(self.apps if on_list else self.inspector.target)

    def _show_prompt(self, shown: bool) -> None:
        self._prompt.display, self.query_one("#hints").display = shown, not shown

    def _close_prompt(self, words: str) -> None:
        self._show_prompt(False)
        self._focus(on_list=not self._is_searching)
        if self._is_searching:
            self.inspector.log_pane.search(plain(words))
        else:
            self._filter(words)

    def _filter(self, words: str) -> None:
        if (words := plain(words).strip()) != self.apps.words:
            self.apps.words, self._version, self._rest_until = words, -1, 0.0
            if not self._prompt.display:  # while the user types, each frame takes the latest text
                self._tick()

    def _tick(self) -> None:
        fleet, began = self._fleet, time.monotonic()
        if fleet.version != self._version and began >= self._rest_until:
            self._version = fleet.version
            self._counts = Counter(run.phase for run in fleet.runs.values())
            self.apps.rebuild()
            # However fast thousands of apps change, sorting them takes a tenth of the time.
            self._rest_until = began + 10 * (time.monotonic() - began)
        elif int(began) != self._second:  # run times and ages move on
            self._second = int(began)
            self.apps.refresh()
        self.inspector.show(self.apps.current)
        problem = Text(plain(fleet.problem))
        for name, text in (
            ("header", self._header()),
            ("problem", problem),
            ("hints", self._keys()),
        ):
            if text != self._bars.get(name):
                self._bars[name] = text
                self.query_one(f"#{name}", Static).update(text, layout=False)
        self.query_one("#problem").display = bool(problem)

    def _header(self) -> Text:
        left = Text.assemble(("asyncjobx", f"bold {BLUE}"), "  ")
        if self._fleet.scheduler:
            left.append(f"{plain(self._fleet.scheduler)}  ", "bold")
        left.append(f"{plural(self._counts.total(), 'app')}  ", DIM)
        right = Text("read-only" if self._read_only else self.confirmations.busy, YELLOW)
        room = self.size.width - 2 - len(left) - len(right)
        counts = tally(self._counts, words=True)
        if len(counts) >= room:
            counts = tally(self._counts)
        counts.truncate(max(0, room), pad=True)
        return Text.assemble(left, counts, right)

    def _keys(self) -> Text:
        pane = self.inspector.tab if self.inspector.has_focus_within else "apps"
        if pane == "log" and self.inspector.log_pane.words:
            pane = "search"
        hints = [*_HINTS[pane], *([] if self._read_only else _ACTIONS)]
        hints += [("tab", "switch"), ("z", "zoom"), ("q", "quit"), ("?", "help")]
        return key_hints(hints, self.size.width)


class Dashboard(App[None]):
    CSS_PATH = "app.tcss"
    TITLE = "asyncjobx"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]

    def __init__(self, fleet: Fleet, *, read_only: bool = False, words: str = "") -> None:
        super().__init__()
        self.register_theme(THEME)
        self.theme = THEME.name
        self.main = MainScreen(fleet, read_only=read_only, words=words)
        self._was_warned = False

    def get_default_screen(self) -> Screen[None]:
        return self.main

    def on_load(self) -> None:
        # Textual makes all tasks start eagerly, which the Runner and its plugins do not expect.
        asyncio.get_running_loop().set_task_factory(None)

    def on_mount(self) -> None:
        self._showwarning, warnings.showwarning = warnings.showwarning, self._show_warning

    def on_unmount(self) -> None:
        warnings.showwarning = self._showwarning

    async def action_quit(self) -> None:
        if (busy := self.main.confirmations.busy) and not self._was_warned:
            self._was_warned = True
            self.notify(f"Still {busy} Quit again to leave that unfinished.", severity="warning")
        else:
            self.exit()

    def _fatal_error(self) -> None:
        # Textual's own report prints local variables, which may hold a job's environment.
        self.panic(Text(plain_lines(traceback.format_exc())))

    def _show_warning(self, message: Warning | str, *args: object, **kwargs: object) -> None:
        self.notify(plain(str(message)), severity="warning", markup=False)
