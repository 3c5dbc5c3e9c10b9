"""Shows a workspace build that takes long. A quick one shows nothing."""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import AbstractContextManager

from asyncjobx.cli.output import is_terminal, one_line, say

_DELAY = 0.5
_REDRAW = 0.1
_REPEAT_IN_PIPE = 10.0
_BAR = 24


class BuildProgress(AbstractContextManager["BuildProgress"]):
    """A `Progress`, and a context manager that removes the bar."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._due: float | None = None
        self._drawn = False

    def __call__(self, label: str, done: int, total: int | None) -> None:
        with self._lock:
            now = time.monotonic()
            self._due = self._due or now + _DELAY
            if total is not None and done >= total:
                self._draw("")
            elif now >= self._due:
                live = is_terminal(sys.stderr)
                self._due = now + (_REDRAW if live else _REPEAT_IN_PIPE)
                share = f"{done * 100 // total}%" if total else f"{done:,}" if done else ""
                if not live:
                    say(f"{one_line(label)} {share}".rstrip())
                elif total:
                    filled = _BAR * done // total
                    self._draw(f"{'━' * filled:─<{_BAR}} {share:>3} {one_line(label)}")
                else:
                    self._draw(f"{one_line(label)} {share}")

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._draw("")

    def _draw(self, text: str) -> None:
        if text or self._drawn:
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"\r\x1b[K{text[: columns - 1]}", end="", file=sys.stderr, flush=True)
        self._drawn = bool(text)
