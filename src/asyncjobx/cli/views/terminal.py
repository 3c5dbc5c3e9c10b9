"""The live view: coloured, prefixed lines that scroll above a table or the jobs' progress bars."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, TextIO

from asyncjobx.cli.output import DIM, RED, YELLOW, has_colour, paint
from asyncjobx.cli.selection import app_id
from asyncjobx.cli.values import run_time
from asyncjobx.cli.views.base import View, is_last, source_name, state_text
from asyncjobx.cli.views.board import GROUPS, Board, group_of
from asyncjobx.cli.views.cells import clip, fit_name, preview, strip_controls
from asyncjobx.cli.views.screen import Screen

if TYPE_CHECKING:
    from asyncjobx.model.events import Notice
    from asyncjobx.model.status import AppStatus
    from asyncjobx.plugins.contracts.logs import LogSource
    from asyncjobx.runner.logs.lines import Lines

# Legible on dark and on light, and apart from the red and green of states.
_PALETTE = [f"38;5;{number}" for number in (39, 170, 178, 37, 141, 208, 69, 205, 107, 137)]
_CURSOR_UP = "\x1b[A"  # how nested progress bars get back to their row


@dataclass(slots=True)
class _App:
    name: str
    colour: str
    replicas: int = 0
    roles: int = 0
    bars: dict[LogSource, str] = field(default_factory=dict)
    """Each source's latest text that the job means to overwrite."""


class TerminalView(View):
    def __init__(self, out: TextIO, *, ids: bool, table: bool) -> None:
        super().__init__()
        self._ids = ids
        self._coloured = has_colour(out)
        self._colours = itertools.cycle(_PALETTE)
        self._apps: dict[str, _App] = {}
        self._label_width = 0
        self._has_lines = False
        self._board = Board(self._paint) if table else None
        self._screen = Screen(out, self._footer)

    def __enter__(self) -> Self:
        self._screen.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._board is None:  # otherwise the table, which stays on screen, shows them
            for app in self._apps.values():
                self._settle_bars(app)
        self._screen.close(keep_footer=self._board is not None)

    def lines(self, lines: Lines) -> None:
        app, source, texts = self._app(lines.handle), lines.source, lines.texts
        if lines.ends or source in app.bars:
            texts = _hold_back_bars(lines, app.bars)
        if self._board is not None:
            latest = app.bars.get(source) or next(filter(str.strip, reversed(texts)), "")
            if latest:
                self._board.set_output(lines.handle, latest[:1000])
        self._scroll(app, source, texts)

    def expect(self, status: AppStatus) -> None:
        app = self._app(status.handle)
        app.roles = len(status.roles)
        app.replicas = sum(len(role.replicas) for role in status.roles)
        if self._ids:  # room for a retry's `#1`, so that lines are aligned from the first
            self._label_width = max(self._label_width, len(app.name) + 2)
        for role in status.roles:
            last = max((replica.id for replica in role.replicas), default=0)
            self._label_width = max(self._label_width, len(self._label(app, f"{role.role}/{last}")))
        if self._board is not None:
            self._board.update(status, app.colour)

    def status(self, status: AppStatus, *, is_news: bool) -> None:
        self.expect(status)
        app = self._app(status.handle)
        if status.is_terminal():
            self._settle_bars(self._apps.pop(status.handle))
        if self._board is not None:  # the table shows the other states
            is_news = is_news and (status.is_terminal() or status.num_restarts > 0)
        if is_news:
            self._announce(app, status)
        self._screen.refresh()

    def notice(self, notice: Notice) -> None:
        if is_last(notice):
            self._apps.pop(notice.handle, None)
            if self._board is not None:
                self._board.remove(notice.handle)
        if text := self.notice_text(notice):
            label = ("error:", RED) if is_last(notice) else ("warning:", YELLOW)
            self._screen.scroll(f"{self._paint(*label)} {text}\n")

    def _announce(self, app: _App, status: AppStatus) -> None:
        sign, colour = GROUPS[group_of(status)]
        text = self._paint(f"{sign} {state_text(status)}", colour)
        if status.is_terminal() and (took := run_time(status)):
            text += self._paint(f" ({took})", DIM)
        name = self._paint(self._fit(app.name), app.colour) + " " if self._ids else ""
        self._screen.scroll(f"{name}{text}\n")

    def _scroll(self, app: _App, source: LogSource, texts: list[str]) -> None:
        if texts:
            prefix = self._prefix(app, source)[1]
            text = strip_controls("\n".join(texts), colours=self._coloured)
            self._screen.scroll(prefix + text.replace("\n", f"\n{prefix}") + "\n")
        self._screen.refresh()

    def _settle_bars(self, app: _App) -> None:
        while app.bars:
            source, text = app.bars.popitem()
            self._scroll(app, source, [text])

    def _footer(self) -> list[str]:
        columns, rows = self._screen.columns, self._screen.rows
        if self._board is not None:
            # Without lines to scroll, the table may have the whole screen.
            return self._board.render(columns, max(2, rows // 2 if self._has_lines else rows - 2))
        bars = ((app, *bar) for app in self._apps.values() for bar in app.bars.items())
        footer = []
        for app, source, text in itertools.islice(bars, rows // 2):
            size, prefix = self._prefix(app, source)
            footer.append(prefix + clip(preview(text), columns - size))
        return footer

    def _prefix(self, app: _App, source: LogSource) -> tuple[int, str]:
        """The width of a line's prefix, and the prefix."""
        self._has_lines = True
        label = self._fit(self._label(app, source_name(source)))
        colour = app.colour if self._ids else _PALETTE[(source.replica or 0) % len(_PALETTE)]
        return len(label) + 3, self._paint(f"{label} │", colour) + " "

    def _label(self, app: _App, source: str) -> str:
        """The shortest part of `ID/ROLE/REPLICA#ATTEMPT` that tells the app's lines apart."""
        if not self._ids:
            return source
        place, sign, attempt = source.partition("#")
        if app.replicas == 1:
            place = ""
        elif app.roles == 1:
            place = place.partition("/")[2]
        return app.name + (place and f"/{place}") + sign + attempt

    def _fit(self, label: str) -> str:
        self._label_width = max(self._label_width, len(label))
        return fit_name(label, min(self._label_width, max(8, self._screen.columns // 3)))

    def _app(self, handle: str) -> _App:
        if handle not in self._apps:
            self._apps[handle] = _App(app_id(handle), next(self._colours))
        return self._apps[handle]

    def _paint(self, text: str, style: str | None) -> str:
        return paint(text, style if self._coloured else None)


def _hold_back_bars(lines: Lines, bars: dict[LogSource, str]) -> list[str]:
    """The lines that stay. Text that the job goes on to overwrite is put in `bars` instead."""
    kept, bar = [], bars.pop(lines.source, "")
    for text, end in zip(lines.texts, lines.ends or itertools.repeat("\n"), strict=False):
        if end == "\r" or text.endswith(_CURSOR_UP):
            bar = text if preview(text) else bar
        else:
            kept.append(text or bar)
            bar = ""
    if bar:
        bars[lines.source] = bar
    return kept
