"""Lines that scroll above a footer that is redrawn.

Between frames the cursor rests at the footer's top, so one "erase below" removes it however the
terminal has rewrapped it. rich's `Live` counts rows upward, and leaves debris after a resize.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import termios
import threading
import time
from collections.abc import Callable
from typing import Any, TextIO

_FRAME = 0.04  # seconds between frames while lines come
_TICK = 0.5  # and while none do, for the clocks
_BUFFERED = 128 * 1024
_FLOOD = 300  # lines in one frame
_LEAVING = (signal.SIGTSTP, signal.SIGTERM, signal.SIGQUIT)


class Screen:
    def __init__(self, out: TextIO, footer: Callable[[], list[str]]) -> None:
        self._out = out
        self._footer = footer
        self._pending: list[str] = []
        self._buffered = 0
        self._shown: list[str] = []
        self._drawn_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._soon = False
        self._at_bottom = False
        self._modes: list[Any] | None = None
        self._signals: list[signal.Signals] = []
        self._loop = asyncio.get_running_loop()
        self._measure()

    def open(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._signals = [s for s in _LEAVING if signal.getsignal(s) is signal.SIG_DFL]
            for number in self._signals:
                self._loop.add_signal_handler(number, self._restore_and_signal, number)
        self._take_terminal()
        self.refresh()

    def close(self, *, keep_footer: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._soon = False
        for number in self._signals:
            self._loop.remove_signal_handler(number)
        if keep_footer:
            self._measure()  # the terminal may have been resized since the last frame
            self._pending += [f"{line}\n" for line in self._footer()]
        self._release_terminal()

    def scroll(self, text: str) -> None:
        """Add whole lines. A flood is written at once, so a slow terminal slows the reading."""
        self._pending.append(text)
        self._buffered += len(text)
        if self._buffered > _BUFFERED:
            self._draw()
        else:
            self.refresh()

    def refresh(self) -> None:
        if not self._soon:
            self._schedule(max(0.002, self._drawn_at + _FRAME - time.monotonic()))
            self._soon = True

    def _schedule(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._draw)

    def _measure(self) -> tuple[int, int]:
        try:
            columns, rows = os.get_terminal_size(self._out.fileno())
        except OSError:
            columns = rows = 0
        self.columns, self.rows = columns or 80, rows or 24
        return self.columns, self.rows

    def _draw(self) -> None:
        resized = (self.columns, self.rows) != self._measure()
        footer = self._footer()[: self.rows - 1] if self._in_front() else []
        if self._pending or resized or footer != self._shown:
            up = f"\x1b[{len(footer) - 1}A" if len(footer) > 1 else ""
            unwrapped = "\x1b[?7l" + "\n".join(footer) + f"\x1b[?7h\r{up}"
            text = self._flush()
            lines, above = text.count("\n"), self.rows - len(footer)
            in_place = self._at_bottom and not resized and len(footer) == len(self._shown)
            if in_place and footer and above > 1 and lines > _FLOOD:
                # Erased first, the footer would be gone for most of a flood. Only then does it get
                # a scrolling region, since some terminals keep no history of such a region.
                fenced = f"\x1b[1;{above}r\x1b[{above};1H\n{text[:-1]}\x1b[r"
                frame = f"{fenced}\x1b[{above + 1};1H{self._erase()}{unwrapped}"
            else:
                frame = self._erase() + text + unwrapped
            self._write(f"\x1b[?2026h{frame}\x1b[?2026l")  # synchronized output, where supported
            self._at_bottom = in_place or lines >= self.rows
            self._shown = footer
        self._drawn_at, self._soon = time.monotonic(), False
        self._schedule(_TICK)

    def _erase(self) -> str:
        # tmux takes an "erase below" in the top left corner for a clear, and saves the screen.
        return "\r\x1b[K\x1b[C\x1b[J\r" if self._shown else ""

    def _flush(self) -> str:
        text, self._pending, self._buffered = "".join(self._pending), [], 0
        return text

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal has hung up
            self._out.write(text)
            self._out.flush()

    def _in_front(self) -> bool:
        try:
            return os.tcgetpgrp(self._out.fileno()) == os.getpgrp()
        except OSError:  # it is not our controlling terminal, so there is no shell to disturb
            return True

    def _take_terminal(self) -> None:
        """Hide the cursor and typed keys, whose echo would move the footer."""
        if self._in_front():
            with contextlib.suppress(termios.error):
                self._modes = termios.tcgetattr(self._out)
                quiet = list(self._modes)
                quiet[3] &= ~termios.ECHO
                termios.tcsetattr(self._out, termios.TCSANOW, quiet)
            self._write("\x1b[?25l")

    def _release_terminal(self) -> None:
        self._write(f"{self._erase()}{self._flush()}\x1b[?25h")
        self._shown, self._at_bottom = [], False
        if self._modes:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self._out, termios.TCSANOW, self._modes)
            self._modes = None

    def _restore_and_signal(self, number: signal.Signals) -> None:
        """Leave the terminal as it was, and let the signal do what it would have done."""
        self._release_terminal()
        self._loop.remove_signal_handler(number)
        signal.raise_signal(number)
        self._loop.add_signal_handler(number, self._restore_and_signal, number)  # back from Ctrl-Z
        self._take_terminal()
        self.refresh()
