"""The selected app's log: followed, wrapped and searchable."""

from __future__ import annotations

import asyncio
import re
from itertools import accumulate
from typing import ClassVar

from rich.cells import chop_cells
from rich.text import Text
from textual import events
from textual.binding import BindingType
from textual.strip import Strip
from textual.widget import Widget

from asyncjobx import Runner
from asyncjobx_ui.model.logs import Choice, LogWindow, first_choice, search_pattern
from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.model.text import plain, plural
from asyncjobx_ui.widgets.dialogs import Chooser
from asyncjobx_ui.widgets.keys import key
from asyncjobx_ui.widgets.look import BACKGROUND, BLUE, CYAN, DIM, RED, YELLOW, colour_of

_ALARMING = re.compile(r"^Traceback\b.*|\b\w*(?:Error|Exception)\b(?=:)|\b(?:ERROR|FATAL)\b")
_SETTLE = 0.1  # seconds, so that moving through the list opens no log on the way

Place = tuple[int, int]
"""A line's number, and one of the rows into which it wraps."""


class LogPane(Widget, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("up,k", "step(-1)"),
        key("down,j", "step(1)"),
        key("pageup,ctrl+u", "page(-1)"),
        key("pagedown,ctrl+d,space", "page(1)"),
        key("home,g", "start"),
        key("end,G", "end"),
        key("n", "find(1)"),
        key("N", "find(-1)"),
        key("a", "all_matches"),
    ]

    def __init__(self, runner: Runner) -> None:
        super().__init__(id="log")
        self.window: LogWindow | None = None
        self.words = ""
        self._runner = runner
        self._run: Run | None = None
        self._choice = Choice()
        self._pattern: re.Pattern[str] | None = None
        self._match: int | None = None
        self._top: Place | None = None  # None while it follows the end
        self._drawn: object = None
        self._rows: list[Text] = []

    def show(self, run: Run | None) -> None:
        before, self._run = self._run, run
        if (before and before.identity) != (run and run.identity):
            self._choice = first_choice(run) if run else Choice()
            self._open(settle=True)
        self._draw()

    def search(self, words: str) -> None:
        """Go to the last match. If the lines at hand have none, search the whole log."""
        self.words, self._pattern, self._match = words, search_pattern(words), None
        if (self.window and self.window.only) or (words and not self._find(-1)):
            self._open(only=self._pattern)
        self._draw()

    def choose_replica(self) -> None:
        if self._run:
            options = [("All replicas", self._choice._replace(role=None, replica=None))]
            for role in self._run.status.roles:
                for replica in role.replicas:
                    label = f"{plain(role.role)}/{replica.id}  {replica.state.name.lower()}"
                    options.append((label, Choice(role.role, replica.id, self._choice.attempt)))
            self._ask("Show the log of", options)

    def choose_attempt(self) -> None:
        if self._run:
            status = self._run.status
            attempts = [replica.attempt for role in status.roles for replica in role.replicas]
            last = max(attempts, default=status.num_restarts)
            options = [("All attempts", self._choice._replace(attempt=None))]
            for attempt in range(last, -1, -1):
                label = f"Attempt {attempt}{'  latest' if attempt == last else ''}"
                options.append((label, self._choice._replace(attempt=attempt)))
            self._ask("Show the log of", options)

    def summary(self) -> Text:
        """What is shown and where the user is, for the pane's border."""
        window, (role, replica, attempt) = self.window, self._choice
        if window is None:
            return Text()
        parts = [Text(f"{plain(role)}/{replica}", BLUE)] if role else []
        parts += [] if attempt is None else [Text(f"attempt {attempt}", BLUE)]
        if window.only:
            found = plural(window.end, "line") + ("+" if window.paused else "")
            doing = "searching the whole log" if window.state == "searching" else "whole log"
            parts.append(Text(f"/{self.words} {doing}: {found}", YELLOW))
        elif self._pattern:
            count = sum(bool(self._pattern.search(line.text)) for line in window.lines)
            found = f"in {count:,} of {plural(len(window.lines), 'line')} at hand"
            parts.append(Text(f"/{self.words} {found}", YELLOW))
        if window.has_skipped:
            parts.append(Text("skipped lines that came too fast", YELLOW))
        if self._top is not None:
            parts.append(Text("G goes to the end", DIM))
        elif window.state == "reading":
            parts.append(Text("following", CYAN))
        return Text(" · ", DIM).join(parts)

    def action_step(self, rows: int) -> None:
        if window := self.window:
            end, place = self._last_page(), self._moved(self._top or self._last_page(), rows)
            follows = place >= end and not (window.paused or window.from_start)
            self._go(None if follows else min(place, end))

    def action_page(self, direction: int) -> None:
        self.action_step(direction * max(1, self.size.height - 1))

    def action_start(self) -> None:
        if self.window and not (self.window.from_start and self.window.first == 0):
            self._open(from_start=True, only=self.window.only)
        self._go((0, 0))

    def action_end(self) -> None:
        window = self.window
        if window and not window.only and (window.from_start or window.paused):
            self._open()
        self._go(None)

    def action_find(self, direction: int) -> None:
        if self._pattern and not self._find(direction):
            self.notify("No more matches in the lines at hand. Press a to search the whole log.")

    def action_all_matches(self) -> None:
        if self.window and self._pattern:
            self._open(only=None if self.window.only else self._pattern)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.action_step(-3)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.action_step(3)

    def on_resize(self) -> None:
        self._draw()

    def render_line(self, y: int) -> Strip:
        segments = self._rows[y].render(self.app.console) if y < len(self._rows) else ()
        style = self.rich_style
        return Strip(segments).apply_style(style).crop_extend(0, self.size.width, style)

    def _ask(self, title: str, options: list[tuple[str, Choice]]) -> None:
        asked_for = self._run and self._run.identity

        def chosen(index: int | None) -> None:
            if index is not None and self._run and self._run.identity == asked_for:
                self._choice = options[index][1]
                self._open(only=self.window.only if self.window else None)

        current = next((i for i, (_, choice) in enumerate(options) if choice == self._choice), 0)
        self.app.push_screen(Chooser(title, [label for label, _ in options], current), chosen)

    def _open(
        self, *, from_start: bool = False, only: re.Pattern[str] | None = None, settle: bool = False
    ) -> None:
        self.workers.cancel_group(self, "log")
        self.window, self._match = None, None
        if self._run:
            window = self.window = LogWindow(
                self._runner, self._run, self._choice, from_start=from_start, only=only
            )

            async def read() -> None:
                await asyncio.sleep(_SETTLE if settle else 0)
                await window.read()

            self.run_worker(read, group="log")  # type: ignore[arg-type]
        self._go((0, 0) if from_start or only else None)

    def _go(self, top: Place | None) -> None:
        self._top = top
        if self.window:
            self.window.keep_from(None if top is None else top[0])
        self._draw()

    def _find(self, direction: int) -> bool:
        window, pattern = self.window, self._pattern
        if not (window and pattern):
            return False
        at = self._match
        if at is None:
            at = window.end if direction < 0 else (self._top or self._last_page())[0] - 1
        numbered = list(enumerate(window.lines, window.first))[::direction]
        for number, line in numbered:
            if (number - at) * direction > 0 and pattern.search(line.text):
                self._match = number
                self._go(min(self._moved((number, 0), -self.size.height // 3), self._last_page()))
                return True
        return False

    def _last_page(self) -> Place:
        return self._moved((self.window.end, 0), -self.size.height) if self.window else (0, 0)

    def _moved(self, place: Place, rows: int) -> Place:
        assert self.window
        number, row = max(place, (self.window.first, 0))
        row += rows
        while row < 0 and number > self.window.first:
            number -= 1
            row += len(self._wrapped(number))
        while number < self.window.end and row >= (height := len(self._wrapped(number))):
            number, row = number + 1, row - height
        return number, max(0, row)

    def _wrapped(self, number: int) -> list[Text]:
        assert self.window
        line = self.window.lines[number - self.window.first]
        text = Text(line.text, f"italic {YELLOW}" if line.is_notice else "")
        text.highlight_regex(_ALARMING, RED)
        if self._pattern:
            colour = "#ff9e64" if number == self._match else YELLOW
            text.highlight_regex(self._pattern, f"{BACKGROUND} on {colour}")
        prefix = Text()
        if line.source:
            prefix.append(f"{line.source} ", colour_of(line.source))
            prefix.truncate(max(1, self.size.width // 3), overflow="ellipsis")
        width = max(2, self.size.width - prefix.cell_len)
        if text.cell_len <= width:
            return [prefix + text]
        first, *rest = text.divide(accumulate(map(len, chop_cells(line.text, width)[:-1])))
        return [prefix + first, *(Text(" " * prefix.cell_len) + row for row in rest)]

    def _draw(self) -> None:
        window = self.window
        state = (window, window and window.version, self._top, self._match, self.words, self.size)
        if (state, self._run) == self._drawn:
            return
        self._drawn, self._rows = (state, self._run), []
        if window and window.lines:
            number, skip = self._moved(self._top or self._last_page(), 0)
            while number < window.end and len(self._rows) < self.size.height:
                self._rows += self._wrapped(number)[skip:]
                number, skip = number + 1, 0
        elif window and self._run:
            self._rows = [Text(), Text(f" {_why_empty(window, self._run)}", DIM)]
        self.refresh()


def _why_empty(window: LogWindow, run: Run) -> str:
    if window.only:
        return "Searching…" if window.state == "searching" else "No line matches."
    if run.phase == "pending":
        return f"Not started{': ' if run.message else '.'}{run.message}"
    if window.state == "ended":
        return "It printed nothing."
    return "Reading…" if run.ended else "Nothing yet."
