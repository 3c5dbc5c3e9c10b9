"""Tells an exit that a shutdown or a logout brought about from one that a program came to itself.

The system then sends SIGTERM to every process, and a program may answer with exit code 0. A
supervisor stops nothing on that signal: it may have been the only one to get it, as from `pkill`.
"""

from __future__ import annotations

import signal

from asyncjobx.gang.processes import clock

_LONGEST = 120.0  # seconds; by default systemd kills what is left after 90


class Shutdown:
    """Handles the signals in this process and its forks."""

    def __init__(self) -> None:
        self._began = float("-inf")
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._begin)

    def interrupts(self, started: float) -> bool:
        """Whether a process that started at that time may be ending because of a shutdown."""
        return started <= self._began and clock() < self._began + _LONGEST

    def _begin(self, *_: object) -> None:
        self._began = clock()
