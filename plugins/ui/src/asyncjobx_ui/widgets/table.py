"""A table that draws only the rows in view, and whose cursor stays on a row while rows move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from asyncjobx_ui.widgets.keys import key
from asyncjobx_ui.widgets.look import BLUE, DIM, RAISED, SELECTED


class Keyed(Protocol):
    @property
    def key(self) -> str: ...


R = TypeVar("R", bound=Keyed)


class Table(ScrollView, Generic[R], can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("up,k", "move(-1)"),
        key("down,j", "move(1)"),
        key("pageup,ctrl+u", "page(-1)"),
        key("pagedown,ctrl+d", "page(1)"),
        key("home,g", "jump(0)"),
        key("end,G", "jump(-1)"),
        key("enter,space", "choose"),
    ]

    class Moved(Message):
        """The user has moved the cursor."""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.rows: Sequence[R] = ()
        self.cursor = 0
        self.placeholder = ""
        """Shown while there are no rows."""

    @property
    def current(self) -> R | None:
        return self.rows[self.cursor] if self.rows else None

    def draw_header(self) -> Text:
        raise NotImplementedError

    def draw_row(self, row: R) -> Text:
        raise NotImplementedError

    def action_choose(self) -> None:
        raise NotImplementedError

    def set_rows(self, rows: Sequence[R], *, select: str | None = None, width: int = 0) -> None:
        wanted, before = select or (self.current and self.current.key), self.cursor
        was_in_view = 0 <= before - self.scroll_offset.y < self._page
        found = (index for index, row in enumerate(rows) if row.key == wanted)
        self.rows, self.cursor = rows, next(found, max(0, min(before, len(rows) - 1)))
        self.virtual_size = Size(width, len(rows) + 1)
        if self.scroll_offset.y and was_in_view:  # the cursor keeps its place on the screen
            self._scroll_to_row(self.scroll_offset.y + self.cursor - before)
        if was_in_view or select:
            self._show_cursor()
        self.refresh()

    def action_move(self, step: int) -> None:
        self.cursor = max(0, min(self.cursor + step, len(self.rows) - 1))
        self._show_cursor()
        self.refresh()
        self.post_message(self.Moved())

    def action_page(self, direction: int) -> None:
        self.action_move(direction * self._page)

    def action_jump(self, index: int) -> None:
        self.action_move(len(self.rows) if index else -len(self.rows))

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset and offset.y and (index := self.scroll_offset.y + offset.y - 1) < len(self.rows):
            self.action_move(index - self.cursor)
            if event.chain == 2:
                self.action_choose()

    def on_resize(self) -> None:
        self._show_cursor()

    def render_line(self, y: int) -> Strip:
        index, style = self.scroll_offset.y + y - 1, self.rich_style
        if not self.rows:
            lines = Text(self.placeholder, DIM).wrap(self.app.console, max(1, self.size.width - 4))
            text = Text("  ") + lines[y - 1] if 0 < y <= len(lines) else Text()
        elif y == 0:
            text = Text(" ") + self.draw_header()
        elif index < len(self.rows):
            selected = index == self.cursor
            text = Text.assemble(("▌" if selected else " ", BLUE), self.draw_row(self.rows[index]))
            if selected:
                style += Style(bgcolor=SELECTED if self.has_focus else RAISED)
        else:
            text = Text()
        left = self.scroll_offset.x
        strip = Strip(text.render(self.app.console)).apply_style(style)
        return strip.crop_extend(left, left + self.size.width, style)

    @property
    def _page(self) -> int:
        return max(1, self.scrollable_content_region.height - 1)

    def _show_cursor(self) -> None:
        top = self.scroll_offset.y
        self._scroll_to_row(min(max(top, self.cursor - self._page + 1), self.cursor))

    def _scroll_to_row(self, top: int) -> None:
        if top != self.scroll_offset.y:
            self.scroll_to(y=top, animate=False, immediate=True, force=True)
