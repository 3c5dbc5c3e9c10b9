"""What the observer keeps of one app that has subscribers."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from asyncjobx.model.errors import AsyncJobXError, BackendRefusedError, BackendUnavailableError
from asyncjobx.model.status import AppStatus
from asyncjobx.runner.statuses.packing import Packed, pack, unpack
from asyncjobx.runner.statuses.sightings import Sighting

_REFUSAL_GRACE = 60  # a restarting server refuses some calls, and that must not end a wait

Subscriber = Callable[[Sighting], None]
Joining = tuple[str | None, int]
"""The uid that a subscriber wants, if any, and the last poll that had begun when it came."""


class Watched(dict[Subscriber, Joining | None]):
    """An app's subscribers: with None those of the run that `last` describes, and with their
    `Joining` new ones, until a poll tells which run has the id.

    It is itself the dict, so that a packed app is one object to the garbage collector.
    """

    __slots__ = ("_answered_at", "_error", "_last", "_packed", "unsubmitted")

    def __init__(self) -> None:
        self.unsubmitted = False
        self._answered_at = -math.inf
        self._last: Sighting | None = None
        self._packed: Packed | None = None
        self._error: AsyncJobXError | None = None

    @property
    def last(self) -> Sighting | None:
        """The latest sighting, which never ends a run. While packed, it is a new copy each time."""
        if self._last or self._packed is None:
            return self._last
        return Sighting(unpack(self._packed), self._error, unsubmitted=self.unsubmitted)

    @last.setter
    def last(self, sighting: Sighting | None) -> None:
        self._last, self._packed = sighting, None
        self._error = sighting.error if sighting else None
        self.unsubmitted = bool(sighting and sighting.unsubmitted)

    @property
    def status(self) -> AppStatus | None:
        return last.status if (last := self.last) else None

    def pack(self) -> None:
        if self._last and self._last.status:
            self._packed = self._packed or pack(self._last.status)
            self._last = None

    def unpack(self) -> None:
        self._last = self.last

    def joining(self) -> list[tuple[Subscriber, Joining]]:
        return [(subscriber, joining) for subscriber, joining in self.items() if joining]

    def softened(self, sighting: Sighting) -> Sighting:
        """Treat a refusal that comes soon after a good answer as an outage."""
        if sighting.error is None:
            self._answered_at = time.monotonic()
        elif isinstance(sighting.error, BackendRefusedError) and (
            time.monotonic() < self._answered_at + _REFUSAL_GRACE
        ):
            return Sighting(sighting.status, BackendUnavailableError(str(sighting.error)))
        return sighting
