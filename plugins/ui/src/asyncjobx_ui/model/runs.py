"""One run as the UI holds it."""

from __future__ import annotations

import time
from functools import cached_property

from asyncjobx import AppStatus, group_failures
from asyncjobx.plugins import natural_key
from asyncjobx_ui.model.text import plain

PHASES = ("failed", "unknown", "running", "pending", "cancelled", "succeeded")
"""The states that the screen tells apart, the most urgent first."""


class Run:
    """A status, and what sorting and filtering need of it. A change makes a new `Run`."""

    def __init__(self, status: AppStatus) -> None:
        self.status = status
        self.handle = status.handle
        self.id = status.handle.rpartition("/")[2]
        self.scheduler = status.handle.partition("://")[0].partition("@")[0]
        self.ended = status.is_terminal()
        self.submitted = status.submit_time.timestamp() if status.submit_time else 0.0
        self.order = natural_key(self.id)
        self.state = "stale" if status.stale and not self.ended else status.state.name.lower()
        phase = "unknown" if self.state == "stale" else self.state
        self.phase = phase if phase in PHASES else "pending"

    @property
    def identity(self) -> tuple[str, object]:
        """Differs for each use of an id. With no uid, the submit time tells runs apart."""
        return self.handle, self.status.uid or self.submitted

    @cached_property
    def cause(self) -> str:
        """Of a run that has failed."""
        return plain(group_failures([self.status])[0].title)

    @cached_property
    def message(self) -> str:
        return plain(self.status.msg[:500])

    @cached_property
    def words(self) -> str:
        """What the filter looks in."""
        status = self.status
        metadata = (f"{key}={value}" for key, value in status.metadata.items())
        known = (self.handle, status.name, status.native_id or "", status.reason or "")
        return " ".join([*known, self.message, *metadata]).lower()

    def seconds(self) -> float | None:
        """How long it ran or has been running, where that is known."""
        start, end = self.status.start_time, self.status.end_time
        if start is None or (self.ended and end is None):
            return None
        return (end.timestamp() if end else time.time()) - start.timestamp()
