"""Confirmations, a choice from a list, and the help."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from rich.table import Table as Grid
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.widgets.look import BLUE, COLOURS, DIM, SIGNS, key_hints

T = TypeVar("T")
_MAX_NAMED = 6
_KEYS = {
    "Everywhere": {
        "tab": "Switch between the list and the pane beside it",
        "1 2 3": "Show the log, the details or the sweep's results",
        "/": "Filter the list, or search the log",
        "f": "Group the failures by cause, or show all apps again",
        "c r p": "Cancel, rerun or pull the selected app or group",
        "o t": "Choose the log's replica, or its attempt",
        "z": "Zoom in on this pane, or out again",
        "esc": "Clear the search or the filter, or go back",
        "ctrl+r": "List the apps again now",
        "q": "Quit. Jobs keep running",
    },
    "List": {
        "j k g G": "Move; so do the arrows, page keys and the mouse",
        "enter": "Open or close a sweep or a cause",
        "s": "Sort by age, id, state or run time",
    },
    "Filter": {
        "WORD": "In the id, scheduler, message, metadata or values",
        "failed": "A state. !WORD leaves apps out",
    },
    "Log": {
        "g G": "Go to the start, or follow the end",
        "n N": "Go to the next or the previous match",
        "a": "Show only the matches, from the whole log",
    },
    "Results": {
        "s S": "Sort by the next column, or the other way round",
        "x y": "Plot against the next value, or the next metric",
        "enter": "Go to that trial",
    },
}


class Dialog(ModalScreen[T | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "answer(None)")]

    def action_answer(self, answer: T | None) -> None:
        if self.is_active:  # a second key may arrive before the dialog has closed
            self.dismiss(answer)


class Confirm(Dialog[str]):
    """Names the runs, and answers with a key of `answers`, or with the `folder` as edited."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "answer(None)"),
        Binding("y", "key('y')"),
        Binding("t", "key('t')"),
    ]

    def __init__(
        self,
        question: str,
        runs: Sequence[Run],
        note: str,
        answers: dict[str, str],
        folder: str | None = None,
    ) -> None:
        super().__init__()
        self._question, self._runs, self._note = question, runs, note
        self._answers, self._folder = answers, folder

    def compose(self) -> ComposeResult:
        names = [
            Text.assemble((f"{SIGNS[run.phase]} ", COLOURS[run.phase]), run.handle)
            for run in self._runs[:_MAX_NAMED]
        ]
        if len(self._runs) > _MAX_NAMED:
            names.append(Text(f"  and {len(self._runs) - _MAX_NAMED:,} more", DIM))
        with Vertical(classes="dialog") as box:
            box.border_title = Text(self._question, "bold")
            box.border_subtitle = key_hints([*self._answers.items(), ("esc", "go back")], 100)
            yield Static(Text("\n").join([*names, Text(), Text(self._note, DIM)]))
            if self._folder is not None:
                yield Input(self._folder, compact=True)

    def action_key(self, key: str) -> None:
        if key in self._answers:
            self.action_answer(key)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.action_answer(event.value or ".")


class Chooser(Dialog[int]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("j", "move(1)"), Binding("k", "move(-1)")]

    def __init__(self, title: str, labels: Sequence[str], current: int) -> None:
        super().__init__()
        self._options = OptionList(*map(Text, labels), classes="dialog")
        self._options.border_title = Text(title, "bold")
        self._options.highlighted = current

    def compose(self) -> ComposeResult:
        yield self._options

    def action_move(self, step: int) -> None:
        (self._options.action_cursor_down if step > 0 else self._options.action_cursor_up)()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.action_answer(event.option_index)


class Help(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("question_mark", "answer(None)")]

    def compose(self) -> ComposeResult:
        grid = Grid.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        for title, keys in _KEYS.items():
            grid.add_row(Text(f"\n{title}" if grid.rows else title, "bold"))
            for key, effect in keys.items():
                grid.add_row(Text(f" {key}", f"bold {BLUE}"), Text(effect))
        with VerticalScroll(classes="dialog") as box:
            box.border_title = Text("Keys", "bold")
            box.border_subtitle = key_hints([("esc", "close")], 100)
            yield Static(grid)
