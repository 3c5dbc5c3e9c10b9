"""Tells an exit that a shutdown or a logout brought about from one that a program came to itself.

The system then sends SIGTERM to every process, and a program may answer with exit code 0. But the
supervisor may have been the only one to get it, as from `pkill -f asyncjobx`. So it stops nothing
on that signal, and keeps a canary: a `cat` that only a signal to every process would reach.
"""

from __future__ import annotations

import os
import select
import signal

from asyncjobx.builtin.local.records.owners import MARKER, SUPERVISOR
from asyncjobx.gang.processes import clock

_LONGEST = 120.0  # seconds; by default systemd kills what is left after 90
_CANARY_TIMEOUT = 5.0


class Shutdown:
    """Handles the signals in this process and its forks. Make it before becoming a subreaper."""

    def __init__(self, owner_id: str) -> None:
        self._began = float("-inf")
        self._canary = _start_canary(owner_id)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._begin)

    def may_have_begun(self, since: float) -> bool:
        """Whether this process was told to end after that time, and not long ago."""
        return since <= self._began and clock() < self._began + _LONGEST

    def interrupts(self, started: float) -> bool:
        """Whether a process that started at that time is ending because of a shutdown."""
        if not self.may_have_begun(started):
            return False
        if self._canary and not _echoes(*self._canary):
            self._canary = None
        return self._canary is None

    def _begin(self, *_: object) -> None:
        self._began = clock()


def _start_canary(owner_id: str) -> tuple[int, int] | None:
    """The pipes to it and from it. It ends when they close, and is no child of ours."""
    (its_input, to_it), (from_it, its_output) = os.pipe(), os.pipe()
    actions = [
        (os.POSIX_SPAWN_DUP2, its_input, 0),
        (os.POSIX_SPAWN_DUP2, its_output, 1),
        (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
    ]
    env = {"PATH": os.defpath, MARKER: f"{SUPERVISOR}canary-{owner_id}"}
    try:
        command = ["sh", "-c", "exec 9<&0; cat <&9 &"]
        os.waitpid(os.posix_spawn("/bin/sh", command, env, file_actions=actions), 0)
    except OSError:
        return None
    finally:
        os.close(its_input)
        os.close(its_output)
    return to_it, from_it


def _echoes(to_it: int, from_it: int) -> bool:
    """A process that has been sent a fatal signal answers no more, even before it has died."""
    try:
        os.write(to_it, b".")
    except BrokenPipeError:
        return False
    return bool(select.select([from_it], [], [], _CANARY_TIMEOUT)[0] and os.read(from_it, 1))
