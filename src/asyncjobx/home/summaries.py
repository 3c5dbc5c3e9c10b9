"""A cache of ended apps' statuses, which spares `list` their records. Every function here blocks.

`summaries/SCHEDULER@DISTRIBUTION/@LOCATION/NUMBER` holds the share of the apps whose ids hash to
that number, as one JSON object. Each status has the stamp that its record had before it was read,
and is used only while the record has that stamp. So it does not matter who changes the records,
and any of these files may be removed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import zlib
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any, cast

from asyncjobx.home.catalog import Catalog
from asyncjobx.home.layout import Home, Place, write_atomically
from asyncjobx.model.status import AppState, AppStatus, Reason, ReplicaStatus, RoleStatus, Source

FEWEST = 1000
"""With no more apps than this at a place, the records themselves are quick enough to read."""
_FILES = 64
_FIELDS = [field.name for field in dataclasses.fields(AppStatus)]
_TIMES = ("submit_time", "start_time", "end_time")
_STATES = tuple(AppState)
_parse_time = datetime.fromisoformat
# Raise the number when the same record would give another status. Other formats are ignored.
_FORMAT = [2, *_FIELDS]
_UNUSABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)

Row = list[Any]
"""A stamp, and a status's fields."""


class Summaries:
    """Those of one scheduler at one location."""

    def __init__(self, home: Home, place: Place) -> None:
        self._root = home.path / "summaries"
        self._folder = home.folder(place, "summaries")

    def read(
        self, app_ids: Collection[str], catalog: Catalog
    ) -> tuple[dict[str, AppStatus], dict[str, str]]:
        """Given all apps' ids: the statuses that still hold, and the other apps' stamps."""
        statuses: dict[str, AppStatus] = {}
        listed = set(app_ids)
        source = functools.cache(Source)  # most runs share theirs with others
        for number in range(_FILES):
            rows = self._load(number)
            with contextlib.suppress(*_UNUSABLE):
                valid = {
                    i: row
                    for i, row in rows.items()
                    if i in listed and catalog.is_unchanged(i, row[0])
                }
                if len(valid) < len(rows):
                    self._store(number, valid)
                statuses |= {i: _decode(row, source) for i, row in valid.items()}
        others = listed.difference(statuses)
        return statuses, {i: stamp for i in others if (stamp := catalog.stamp(i))}

    def add(self, statuses: Mapping[str, AppStatus], stamps: Mapping[str, str]) -> None:
        """Of two processes that add at once, one may lose its work."""
        shares: dict[int, list[str]] = {}
        for app_id in statuses:
            shares.setdefault(_number(app_id), []).append(app_id)
        for number, app_ids in shares.items():
            added = {i: _encode(stamps[i], statuses[i]) for i in app_ids}
            self._store(number, self._load(number) | added)

    def forget(self, app_id: str) -> None:
        """Keep nothing of a deleted app."""
        with contextlib.suppress(OSError):
            os.unlink(f"{self._folder}/{_number(app_id)}")

    def _load(self, number: int) -> dict[str, Row]:
        size = 1 + len(_FIELDS)
        with contextlib.suppress(*_UNUSABLE):
            data = json.loads((self._folder / str(number)).read_bytes())
            if data["format"] == _FORMAT:
                return {i: row for i, row in data["apps"].items() if row[0] and len(row) == size}
        return {}

    def _store(self, number: int, rows: dict[str, Row]) -> None:
        with contextlib.suppress(OSError):  # a full disk, or a home that is only for reading
            self._root.mkdir(0o700, exist_ok=True)
            self._folder.mkdir(parents=True, exist_ok=True)
            text = json.dumps({"format": _FORMAT, "apps": rows}, separators=(",", ":"))
            write_atomically(self._folder / str(number), text)


def _number(app_id: str) -> int:
    return zlib.crc32(app_id.encode()) % _FILES


def _encode(stamp: str, status: AppStatus) -> Row:
    fields = vars(status).copy()
    fields["roles"] = [[r.role, [[*vars(x).values()] for x in r.replicas]] for r in status.roles]
    fields["source"] = status.source and [*vars(status.source).values()]
    for key in _TIMES:
        fields[key] = fields[key] and fields[key].isoformat()
    return [stamp, *map(fields.get, _FIELDS)]


def _decode(row: Row, source: Callable[..., Source]) -> AppStatus:
    """This is the inner loop of `list`, so it reuses the row's lists."""
    status: Any = AppStatus(*row[1:])
    status.state, roles = _STATES[status.state], status.roles
    for index, (role, replicas) in enumerate(roles):
        for number, replica in enumerate(replicas):
            replica[1] = _STATES[replica[1]]
            replicas[number] = ReplicaStatus(*replica)
        roles[index] = RoleStatus(role, replicas)
    status.submit_time = status.submit_time and _parse_time(status.submit_time)
    status.start_time = status.start_time and _parse_time(status.start_time)
    status.end_time = status.end_time and _parse_time(status.end_time)
    status.reason = status.reason and Reason(status.reason)
    status.source = status.source and source(*status.source)
    return cast(AppStatus, status)
