"""The record of apps that run elsewhere. Every function here blocks.

Every journal in an app's folder has one writer, so no lock is needed, even on NFS.

    RANDOM.jsonl      `begin`, written before the backend is called, and renamed once it answers
    RUNNER.RUN.jsonl  `begin` and `accepted`, if that Runner submitted; a `status` for each state

RUN stands for the run's uid. So deleting one run removes no record of the next with its id.

Each app that may be unfinished has a marker in `.unfinished`; see `markers.py`. That of an accepted
run is `ID RANDOM RUN ORIGIN STATE`. Runs with the same name, metadata, source and options have the
same ORIGIN, and STATE is the last one that was noted.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from asyncjobx.home.layout import home_errors, list_names
from asyncjobx.home.markers import UNFINISHED, Markers, new_marker
from asyncjobx.model.status import (
    AppState,
    AppStatus,
    other_run,
    provenance_fields,
    status_from_json,
)

FIRST_RELEASE = ".index"
"""The file by which the first release told an index from other folders."""
SUFFIX = ".jsonl"
_MARKER = re.compile(r"[\w.,:+=-]+( [\w-]+){3}", re.ASCII)
_MANY = 20  # runs, for which listing the markers is quicker than reading each record
_BUFFER = 8192  # given a size, `open` makes fewer system calls
_encode = json.JSONEncoder(default=str).encode


@dataclass
class Record:
    """What the journals of one app add up to."""

    handle: str
    fingerprint: str
    definition: dict[str, Any]
    connection: dict[str, Any]
    status: AppStatus | None = None
    """The last one seen. None as long as nothing shows that the backend has the app."""
    uid: str | None = None
    """Of the run that `definition` belongs to, if the backend has told it."""
    provenance: dict[str, Any] | None = None
    """The run's code and options. The first release recorded none."""
    marker: str | None = None
    """The name of the run's marker, but for its state."""

    @property
    def has_ended(self) -> bool:
        return bool(self.status and self.status.is_terminal())

    @property
    def run(self) -> str | None:
        """The uid of the run that `status` is of."""
        return self.uid or (self.status.uid if self.status else None)


class Begun(NamedTuple):
    """A submit whose answer has not come."""

    app_id: str
    journal: str
    marker: str
    entry: dict[str, Any]
    earlier: Record | None
    """What was recorded under the id before."""


class Index:
    """The records of one scheduler at one location."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)  # joining a Path takes longer than most of the calls on it
        self._writer = os.urandom(8).hex()
        self._markers = Markers(f"{folder}/{UNFINISHED}")
        self._noted: dict[tuple[str, str | None], str] = {}  # by run, from the last `origins`
        self._listed: dict[str, list[str]] = {}

    def exists(self) -> bool:
        """False for the folder of a scheduler that keeps its own records."""
        return any(os.path.exists(f"{self._folder}/{name}") for name in (UNFINISHED, FIRST_RELEASE))

    def begin(self, app_id: str, record: Record) -> Begun:
        """Note that a submit is about to be sent."""
        fields = ("handle", "fingerprint", "definition", "connection", "provenance")
        entry = _entry("begin", **{key: getattr(record, key) for key in fields})
        journal = f"{os.urandom(8).hex()}{SUFFIX}"
        with home_errors("record the app"):
            if not self.exists():
                os.makedirs(self._markers.folder, exist_ok=True)
                if list_names(self._folder) == [UNFINISHED]:
                    self._markers.set_complete()
            earlier = None if self._make_folder(app_id) else self.read(app_id)
            self._create(app_id, journal, entry)
        self._markers.add(marker := new_marker(app_id))
        return Begun(app_id, journal, marker, entry, earlier)

    def accept(self, begun: Begun, uid: str | None) -> None:
        """The journal gets a new name, so that a delete of the id's last run cannot take it."""
        app_id, entry = begun.app_id, begun.entry
        # After a repeated submit, the record keeps the origin of the first.
        origin = _origin(entry["definition"], entry["provenance"])
        marker = f"{new_marker(app_id)} {_run(uid)} {'-' if begun.earlier else origin}"
        accepted = _entry("accepted", fingerprint=entry["fingerprint"], uid=uid, marker=marker)
        journal = self._journal(uid)
        with home_errors("record the app"):
            if self._rename(app_id, begun.journal, journal):
                self._create(app_id, journal, accepted)
            else:  # this Runner has noted the run before, or such a delete came first
                self._create(app_id, journal, entry, accepted)
                self._unlink(app_id, [begun.journal])
            if not self._markers.rename(begun.marker, f"{marker} {AppState.SUBMITTED}"):
                self._markers.add(f"{marker} {AppState.SUBMITTED}")

    def withdraw(self, begun: Begun) -> None:
        """The submit has started nothing."""
        with home_errors("record the app"):
            self._unlink(begun.app_id, [begun.journal])
            self._remove_if_empty(begun.app_id)
        self._markers.remove([begun.marker])

    def is_noted(self, app_id: str, status: AppStatus) -> bool:
        """Whether the last `origins` saw the run in this state. It tells once, and does no I/O."""
        return self._noted.pop((app_id, status.uid), None) == status.state.name

    def note(self, app_id: str, status: AppStatus) -> None:
        """Keep a new state of the run that is recorded here."""
        if self.is_noted(app_id, status):
            return
        record = self.read(app_id)
        if record is None or other_run(record.run, status.uid):
            return
        if not record.status or record.status.state is not status.state or status.uid != record.run:
            with home_errors("record a status"), contextlib.suppress(FileNotFoundError):
                entry = _entry("status", status=status.to_json())
                self._append(app_id, self._journal(status.uid), entry)
                self._mark(app_id, record, status)

    def origins(self, uids: Mapping[str, str | None]) -> dict[str, Record]:
        """For each run that is recorded, its record or that of another with the same origin."""
        # A large poll asks in many parts, which share one listing. Each marker is used once.
        if len(uids) >= _MANY and self._listed.keys().isdisjoint(uids):
            self._listed = dict(self._markers.read())
        found: dict[str, Record] = {}
        by_origin: dict[str, Record] = {}
        self._noted = {}
        for app_id, uid in uids.items():
            names, origin = self._listed.pop(app_id, ()), None
            words = names[0].split(" ") if uid and len(names) == 1 else ()
            if len(words) == 5 and words[2] == _run(uid):
                origin, self._noted[app_id, uid] = words[3:]
            if origin in by_origin:
                found[app_id] = by_origin[origin]
            elif (record := self.read(app_id)) and not other_run(record.run, uid):
                found[app_id] = record
                if origin and record.status:
                    by_origin[_origin(record.definition, record.provenance)] = record
        return found

    def journals(self, app_id: str) -> list[str]:
        return [name for name in list_names(f"{self._folder}/{app_id}") if name.endswith(SUFFIX)]

    def remove(
        self, app_id: str, uid: str | None, earlier: Collection[str], *, is_latest: bool
    ) -> None:
        """Remove a run's journals. `earlier` are those that were there before it was deleted.

        If it was the id's latest run, all of those go. If not, some may belong to a later run.
        """
        outdated = [name for name in earlier if is_latest or name.count(".") == 1]
        with home_errors("remove the record"):
            while True:  # a watcher may be adding the run's last status
                self._unlink(app_id, outdated)
                if self._remove_if_empty(app_id):
                    return
                outdated = [name for name in self.journals(app_id) if name.endswith(_ending(uid))]
                if not outdated:
                    return

    def read(self, app_id: str) -> Record | None:
        begun: dict[tuple[str, str], Record] = {}
        current: Record | None = None
        for at, journal, entry in sorted(self._entries(app_id), key=lambda found: found[0]):
            with contextlib.suppress(LookupError, TypeError, ValueError):  # a damaged entry
                current = _fold(current, begun, at, journal, entry)
        return current or next(reversed(begun.values()), None)

    def _mark(self, app_id: str, before: Record, status: AppStatus) -> None:
        """A marker that this misses stays until the next listing."""
        is_sound = _MARKER.fullmatch(str(before.marker))
        old = f"{before.marker} {before.status.state}" if before.status and is_sound else None
        if status.is_terminal():
            self._markers.remove([old] if old else [])
        elif before.has_ended:  # without uids, another home has used the id
            self._markers.add(new_marker(app_id))
        elif old:
            self._markers.rename(old, f"{before.marker} {status.state}")

    def _entries(self, app_id: str) -> Iterator[tuple[float, str, dict[str, Any]]]:
        folder = f"{self._folder}/{app_id}"
        with home_errors("read the record"):
            for journal in self.journals(app_id):
                with (
                    contextlib.suppress(FileNotFoundError),
                    open(f"{folder}/{journal}", "rb", buffering=0) as file,
                ):
                    for line in filter(bytes.strip, file.read().split(b"\n")):
                        try:
                            entry = json.loads(line)
                            yield float(entry["at"]), journal, entry
                        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
                            continue  # torn by a crash or a full disk

    def _journal(self, uid: str | None) -> str:
        return self._writer + _ending(uid)

    def _make_folder(self, app_id: str) -> bool:
        """Returns whether it is new."""
        try:
            os.mkdir(f"{self._folder}/{app_id}", 0o700)
        except FileExistsError:
            return False
        return True

    def _create(self, app_id: str, journal: str, *entries: dict[str, Any]) -> None:
        while True:
            try:
                return self._append(app_id, journal, *entries)
            except FileNotFoundError:  # another process took the empty folder
                self._make_folder(app_id)

    def _append(self, app_id: str, journal: str, *entries: dict[str, Any]) -> None:
        # The newline comes first, so that a torn entry cannot swallow the next one.
        text = "".join(f"\n{_encode(entry)}" for entry in entries)
        with open(f"{self._folder}/{app_id}/{journal}", "ab", _BUFFER) as file:
            file.write(text.encode())

    def _rename(self, app_id: str, old: str, new: str) -> bool:
        """Returns whether there was `old`, and no `new`."""
        folder = f"{self._folder}/{app_id}"
        if os.access(f"{folder}/{new}", os.F_OK):
            return False
        try:
            os.rename(f"{folder}/{old}", f"{folder}/{new}")
        except FileNotFoundError:
            return False
        return True

    def _unlink(self, app_id: str, journals: Collection[str]) -> None:
        for journal in journals:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/{app_id}/{journal}")

    def _remove_if_empty(self, app_id: str) -> bool:
        try:
            os.rmdir(f"{self._folder}/{app_id}")
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True


def _entry(kind: str, **fields: object) -> dict[str, Any]:
    return {"type": kind, "at": time.time(), **fields}


def _run(uid: str | None) -> str:
    return hashlib.sha256(str(uid).encode()).hexdigest()[:12]


def _ending(uid: str | None) -> str:
    return f".{_run(uid)}{SUFFIX}"


def _origin(definition: Mapping[str, Any], provenance: Mapping[str, Any] | None) -> str:
    parts = [*map(definition.get, ("name", "metadata"))]
    parts += map((provenance or {}).get, ("source", "options"))
    return hashlib.sha256(_encode(parts).encode()).hexdigest()[:16]


def _fold(
    current: Record | None,
    begun: dict[tuple[str, str], Record],
    at: float,
    journal: str,
    entry: dict[str, Any],
) -> Record | None:
    match entry["type"]:
        case "begin":
            begun[journal, entry["fingerprint"]] = Record(
                str(entry["handle"]),
                entry["fingerprint"],
                dict(entry["definition"]),
                dict(entry["connection"]),
                uid=entry.get("uid"),
                provenance=dict(entry.get("provenance") or ()) or None,
                marker=entry.get("marker"),
            )
        case "refused":
            del begun[journal, entry["fingerprint"]]
        case "accepted":
            record = begun[journal, entry["fingerprint"]]
            # `current` may be this record, with the status of a run that had the id before.
            run = current.run if current else None
            # Older journals have these in `begin`.
            record.uid = entry.get("uid", record.uid)
            record.marker = entry.get("marker", record.marker)
            same_app = current and current.fingerprint == record.fingerprint
            if current and same_app and not other_run(run, record.uid):
                current.uid = current.uid or record.uid
                return current
            metadata = dict(record.definition.get("metadata") or ())
            record.status = AppStatus(
                AppState.SUBMITTED,
                name=str(record.definition["name"]),
                metadata={key: value for key, value in metadata.items() if isinstance(value, str)},
                submit_time=datetime.fromtimestamp(min(max(at, 0), 2**33), UTC),
                uid=record.uid,
                **provenance_fields(record.provenance),
            )
            return record
        case "status" if current or begun:
            # With no `accepted`, the submitter died waiting for the reply, and the app did start.
            record = current or next(reversed(begun.values()))
            status = status_from_json(entry["status"])
            if not other_run(record.run, status.uid):
                record.status = status
                return record
    return current
