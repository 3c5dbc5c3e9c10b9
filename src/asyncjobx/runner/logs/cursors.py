"""A log cursor: the version, a check of the app's id, a position per source, and the run.

The run tells the app from a later one with its id. It is `r` and a check of the uid, or the submit
time where there is no uid, and is left out where neither is known.

Two more parts may follow, for the sources that have no position: `l` and the stream's `last` while
its tails are yet to be found, and `s` and its `since` in nanoseconds.
"""

from __future__ import annotations

import base64
import json
import re
import zlib
from typing import NamedTuple

from asyncjobx.model.errors import InvalidCursorError
from asyncjobx.model.status import AppStatus
from asyncjobx.runner.logs.splitter import START, Position

_VERSION = "1"
_FORMAT = re.compile(
    rf"{_VERSION}\.([^.]*)\.([^.]*)(?:\.(r[0-9a-f]{{8}}|-?[0-9]{{1,20}}))?"
    r"(?:\.l([0-9]{1,20}))?(?:\.s([0-9]{1,21}))?"
)


class Cursor(NamedTuple):
    positions: dict[str, Position]
    run: str | None = None
    last: int | None = None
    since_ns: int | None = None

    def is_of_another_run(self, status: AppStatus) -> bool:
        if self.run is None:
            return False
        if self.run.startswith("r"):
            return status.uid is not None and self.run != run_mark(status)
        return (_submitted_ms(status) or 0) > int(self.run)


def run_mark(status: AppStatus) -> str | None:
    if status.uid:
        return f"r{_check(status.uid)}"
    return str(submitted) if (submitted := _submitted_ms(status)) else None


def _submitted_ms(status: AppStatus) -> int | None:
    """The backend's own time. Until it has shown a replica, the time may be the submitter's."""
    if status.submit_time is None or not status.roles:
        return None
    return int(status.submit_time.timestamp() * 1000)


def encode_cursor(app_id: str, cursor: Cursor) -> str:
    moved = {key: position for key, position in cursor.positions.items() if position != START}
    body = base64.urlsafe_b64encode(json.dumps(moved, separators=(",", ":")).encode())
    optional = {"": cursor.run, "l": cursor.last, "s": cursor.since_ns}
    rest = "".join(f".{letter}{value}" for letter, value in optional.items() if value is not None)
    return f"{_VERSION}.{_check(app_id)}.{body.decode().rstrip('=')}{rest}"


def decode_cursor(app_id: str, text: str) -> Cursor:
    try:
        check, body, run, *numbers = _FORMAT.fullmatch(text).groups()  # type: ignore[union-attr]
        data = json.loads(base64.urlsafe_b64decode(body + "=" * (-len(body) % 4)))
        positions = {key: (time, count) for key, (time, count) in data.items()}
        sound = all(type(n) is int and 0 <= n < 2**63 for p in positions.values() for n in p)
        cursor = Cursor(positions, run, *(None if n is None else int(n) for n in numbers))
    except (ValueError, TypeError, AttributeError, RecursionError):
        sound = False
    if not sound:
        raise InvalidCursorError(f"{text!r:.80} is not a log cursor that this release can read")
    if check != _check(app_id):
        raise InvalidCursorError(f"this cursor is from the logs of another app than {app_id}")
    return cursor


def _check(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
