"""What the home keeps of deleted runs. Every function here blocks.

    deleted/outcomes/DAY/RUN                         its final status, for those who waited on it
    deleted/outputs/SCHEDULER@DIST/@LOCATION/ID/RUN  where its outputs are, until they are removed

Both are JSON. RUN is a hash, and DAY counts from 1970. An outcome goes after a week.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

from asyncjobx.home.layout import Home, Place, home_errors, write_atomically
from asyncjobx.model.status import AppStatus, status_from_json

KEPT_OUTPUTS = "deleted/outputs"
_DAYS_KEPT = 7
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


class KeptOutputs(NamedTuple):
    status: AppStatus
    location: str
    """Where the outputs are, as it is told to the user."""
    connection: dict[str, Any]
    """The options with which the run was submitted, as far as they are needed to reach them."""
    is_superseded: bool = False
    """A later run has had the id, so the id alone no longer names this one."""


class DeletedRuns:
    """Those of one scheduler at one location."""

    def __init__(self, home: Home, place: Place) -> None:
        self._home = home
        self._place = place
        self._outcomes = home.path / "deleted" / "outcomes"
        self._outputs = home.folder(place, KEPT_OUTPUTS)
        self._pruned_on: int | None = None

    def add_outcome(self, app_id: str, status: AppStatus) -> None:
        today = _today()
        self._write(self._outcomes / str(today) / self._name(app_id, status.uid), status.to_json())
        if self._pruned_on != today:
            self._pruned_on = today
            for day in self._outcomes.glob("*"):
                if day.name.isdecimal() and int(day.name) < today - _DAYS_KEPT:
                    shutil.rmtree(day, ignore_errors=True)

    def outcome(self, app_id: str, uid: str) -> AppStatus | None:
        name, today = self._name(app_id, uid), _today()
        for day in range(today - _DAYS_KEPT, today + 2):  # another host's clock may be ahead
            with contextlib.suppress(*_UNREADABLE):
                return status_from_json(json.loads((self._outcomes / str(day) / name).read_bytes()))
        return None

    def add_outputs(self, app_id: str, kept: KeptOutputs) -> None:
        data = {**kept._asdict(), "status": kept.status.to_json(), "deleted_at": time.time()}
        self._write(self._outputs / app_id / self._name(app_id, kept.status.uid), data)

    def outputs(self, app_id: str, uid: str | None = None) -> list[KeptOutputs]:
        """Of the run `uid`, or of all runs that have had this id, the last one first."""
        found = []
        for path in (self._outputs / app_id).glob(self._name(app_id, uid) if uid else "[!.]*"):
            with contextlib.suppress(*_UNREADABLE):
                data = json.loads(path.read_bytes())
                status = status_from_json(data["status"])
                is_superseded = bool(data.get("is_superseded"))
                kept = KeptOutputs(status, data["location"], {**data["connection"]}, is_superseded)
                found.append((float(data["deleted_at"]), kept))
        return [kept for _, kept in sorted(found, key=lambda pair: -pair[0])]

    def supersede(self, app_id: str, uid: str | None) -> None:
        """Record that the run `uid` has had the id after all those whose outputs are kept."""
        for path in (self._outputs / app_id).glob("[!.]*"):
            try:
                data = {**json.loads(path.read_bytes())}
            except _UNREADABLE:
                continue
            if path.name != self._name(app_id, uid) and not data.get("is_superseded"):
                self._write(path, {**data, "is_superseded": True})

    def forget_outputs(self, app_id: str, uid: str | None) -> None:
        with home_errors("remove the record"):
            (self._outputs / app_id / self._name(app_id, uid)).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # other runs with this id have outputs too
            (self._outputs / app_id).rmdir()

    def _name(self, app_id: str, uid: str | None) -> str:
        return hashlib.sha256(json.dumps([*self._place, app_id, uid]).encode()).hexdigest()[:32]

    def _write(self, path: Path, data: dict[str, Any]) -> None:
        if not self._home.exists:
            self._home.create()
        with home_errors("record the deleted run"):
            (self._home.path / "deleted").mkdir(0o700, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(data, default=str))


def _today() -> int:
    return int(time.time() // 86_400)
