"""Tells the user how a batch goes. It all goes to stderr, so that stdout can be piped."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from asyncjobx import Plan


class Report:
    """A line for each trial that ends, and on a terminal a progress bar below them."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._said: set[str] = set()
        self._is_first_plan = True
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("trials"), TimeElapsedColumn()
        self._bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("")
        self._done = self._total = 0

    def say(self, text: str, style: str | None = None) -> None:
        # A job's error message must not be able to control the terminal.
        safe = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
        self._console.print(safe, style=style, soft_wrap=True)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def plan(self, plan: Plan) -> None:
        for role, files in plan.files.items() if self._is_first_plan else ():
            size = filesize.decimal(plan.sizes.get(role) or 0)
            self.say(f"Workspace: {len(files)} files, {size}")
        self._is_first_plan = False
        for warning in plan.warnings:
            self.say_once(f"warning: {warning}")

    def ended(self, text: str, *, ok: bool) -> None:
        self._done += 1
        self._bar.update(self._task, completed=self._done)
        self.say(f"[{self._done}/{self._total}] {text}", None if ok else "red")

    @contextmanager
    def batch(self, size: int) -> Iterator[None]:
        self._total += size
        self._bar.update(self._task, total=self._total)
        with ExitStack() as stack:
            stack.enter_context(_library_logs_to_stderr())
            stack.enter_context(warnings.catch_warnings())
            # Hydra's new sweep dir changes the workspace at each restart. The code was compared.
            warnings.filterwarnings("ignore", ".* was submitted with other workspace files")
            warnings.showwarning = lambda message, *_, **__: self.say_once(f"warning: {message}")
            if not self._bar.disable:
                stack.enter_context(self._bar)
            yield


@contextmanager
def _library_logs_to_stderr() -> Iterator[None]:
    """Hydra prints every INFO record on stdout, and an SSH client makes several for a command."""
    root = logging.getLogger()
    with ExitStack() as undo:
        if root.level == logging.INFO:
            undo.callback(root.setLevel, root.level)
            root.setLevel(logging.WARNING)
        for handler in root.handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stdout:
                undo.callback(handler.setStream, handler.stream)
                handler.setStream(sys.stderr)
        yield
