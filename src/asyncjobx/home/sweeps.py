"""The record of sweeps: which trials each has, submitted or not. Every function here blocks.

`sweeps/SCHEDULER@DISTRIBUTION/@LOCATION/ID` is a journal of JSON lines:

    begin      a launcher's trials, each with the id of its latest run; earlier trials stay
    end        that launcher will submit no more
    cancelled  a trial that must not be submitted
    deleted    a trial that is no longer part of the sweep

A launcher holds a shared lock on the file, so that readers can tell whether it is alive.
A sweep that may have unsubmitted trials has a marker in `.unfinished`; see `markers.py`.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from asyncjobx.home.layout import Home, Place, home_errors
from asyncjobx.home.markers import UNFINISHED, Markers, new_marker
from asyncjobx.model.errors import HomeError

_FORMAT = 1
_DAMAGED = (ValueError, LookupError, TypeError, OverflowError, RecursionError)
_RERUN = re.compile(r"-rerun[0-9]{1,6}")


@dataclass(slots=True)
class Trial:
    key: str
    app_id: str
    """Of its latest run."""
    name: str
    values: dict[str, str]
    cancelled: bool = False
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass
class Sweep:
    id: str
    trials: dict[str, Trial] = field(default_factory=dict)
    """By key, in the order of the grid."""
    resume: str = ""
    """How to submit the rest, for messages."""
    last_attended: float = 0.0
    """The latest time at which a launcher is known to have been at work."""
    is_attended: bool = False
    """Whether one was, when the journal was last read."""

    def trial(self, app_id: str) -> Trial | None:
        """The trial whose latest run has this id."""
        key = app_id.removeprefix(f"{self.id}-")
        trial = self.trials.get(key) or self.trials.get(key.rpartition("-rerun")[0])
        return trial if trial and trial.app_id == app_id else None

    def reruns(self, trial: Trial) -> int:
        """How many failed runs the trial's latest one has replaced."""
        suffix = trial.app_id.removeprefix(run_id(self.id, trial.key))
        return int(suffix.removeprefix("-rerun") or 0)

    def earlier_runs(self, trial: Trial) -> list[str]:
        return [run_id(self.id, trial.key, reruns) for reruns in range(self.reruns(trial))]


class Launch(NamedTuple):
    """A launcher's hold on its sweep."""

    sweep_id: str
    journal: IO[bytes]
    marker: str


def run_id(sweep_id: str, key: object, reruns: int = 0) -> str:
    return f"{sweep_id}-{key}" + (f"-rerun{reruns}" if reruns else "")


class Sweeps:
    """The sweeps of one scheduler at one location. A journal's lines are parsed only once."""

    def __init__(self, home: Home, place: Place) -> None:
        self._home, self._place = home, place
        self._folder = home.folder(place, "sweeps")
        self._markers = Markers(f"{self._folder}/{UNFINISHED}")
        self._parsed: dict[str, tuple[bytes, int, Sweep]] = {}  # the first bytes, and how many
        self._lock = threading.Lock()

    def ids(self) -> list[str]:
        return self._home.app_ids(self._place, "sweeps")

    def begin(self, sweep_id: str, trials: Collection[Trial], resume: str) -> Launch:
        """Record the trials. Give the result to `end` once they are submitted."""
        with home_errors("record the sweep"), contextlib.ExitStack() as on_failure:
            self._home.create()
            (self._home.path / "sweeps").mkdir(0o700, exist_ok=True)
            self._folder.mkdir(parents=True, exist_ok=True)
            while True:
                file = on_failure.enter_context(open(self._folder / sweep_id, "a+b"))
                fcntl.flock(file, fcntl.LOCK_SH)
                if os.fstat(file.fileno()).st_nlink:  # else its last trial was just deleted
                    break
            rows = [[t.key, t.app_id, t.name, t.values, t.cancelled, t.metadata] for t in trials]
            _append(file, "begin", format=_FORMAT, trials=rows, resume=resume)
            if not self._markers.add(marker := new_marker(sweep_id)):
                raise OSError(f"no file can be made in {self._markers.folder}")
            on_failure.pop_all()
        return Launch(sweep_id, file, marker)

    def end(self, launch: Launch) -> None:
        with contextlib.suppress(OSError), launch.journal:
            _append(launch.journal, "end")
        with contextlib.suppress(HomeError):
            if not self._unsubmitted(self.read(launch.sweep_id)):
                self._markers.remove([launch.marker])

    def maybe_unsubmitted(self) -> list[str]:
        """At least the ids of the trials that are neither submitted nor cancelled."""
        app_ids: list[str] = []
        for sweep_id, names in self._markers.read().items():
            if (sweep := self.read(sweep_id)) and sweep.is_attended:
                # A trial may have its folder before its submit is answered, or is refused.
                app_ids += (trial.app_id for trial in sweep.trials.values())
            elif unsubmitted := self._unsubmitted(sweep):
                app_ids += unsubmitted
            else:
                self._markers.remove(names)
        return app_ids

    def read(self, sweep_id: str) -> Sweep | None:
        with (
            self._lock,
            home_errors("read the sweep"),
            contextlib.suppress(FileNotFoundError),
            open(self._folder / sweep_id, "r+b") as file,  # NFS locks only what is open to write
        ):
            attended = not _try_lock(file)
            head = file.read(64)  # it holds a time, and so tells a new journal from a removed one
            known, offset, sweep = self._parsed.get(sweep_id, (None, 0, None))
            if sweep is None or known != head:
                offset, sweep = 0, Sweep(sweep_id)
            file.seek(offset)
            whole_lines = file.read().rpartition(b"\n")[0]
            for line in filter(None, whole_lines.split(b"\n")):
                with contextlib.suppress(*_DAMAGED):  # such as a torn line
                    _apply(sweep, json.loads(line))
            self._parsed[sweep_id] = head, offset + len(whole_lines), sweep
            sweep.is_attended = attended
            if attended:
                sweep.last_attended = time.time()
            return sweep
        return None

    def find(self, app_ids: Collection[str]) -> dict[str, tuple[Sweep, Trial]]:
        """The sweeps and trials of those apps that are a trial's latest run."""
        found: dict[str, tuple[Sweep, Trial]] = {}
        for sweep_id in self.ids():
            candidates = [app_id for app_id in app_ids if app_id.startswith(f"{sweep_id}-")]
            if candidates and (sweep := self.read(sweep_id)):
                found |= {i: (sweep, trial) for i in candidates if (trial := sweep.trial(i))}
        return found

    def mark(self, app_id: str, event: str) -> None:
        """Record that a trial is "cancelled" or "deleted". A sweep goes with its last trial."""
        for sweep, trial in self.find([app_id]).values():
            with home_errors("record the sweep"), open(self._folder / sweep.id, "ab") as file:
                _append(file, event, key=trial.key)
                if (left := self.read(sweep.id)) and not left.trials and _try_lock(file):
                    self._parsed.pop(sweep.id, None)
                    (self._folder / sweep.id).unlink(missing_ok=True)

    def _unsubmitted(self, sweep: Sweep | None) -> list[str]:
        apps, trials = self._home.folder(self._place), [*sweep.trials.values()] if sweep else []
        app_ids = (trial.app_id for trial in trials if not trial.cancelled)
        return [app_id for app_id in app_ids if not os.path.isdir(f"{apps}/{app_id}")]


def _apply(sweep: Sweep, entry: dict[str, Any]) -> None:
    match entry["type"]:
        case "begin":
            if entry["format"] > _FORMAT:
                raise HomeError(f"a newer release recorded the sweep {sweep.id}; upgrade asyncjobx")
            trials = (Trial(*row[:6]) for row in entry["trials"])
            sweep.trials |= {trial.key: trial for trial in trials if _is_sound(trial, sweep.id)}
            sweep.resume = entry["resume"]
        case "end":
            sweep.last_attended = float(entry["at"])
        case "cancelled":
            sweep.trials[entry["key"]].cancelled = True
        case "deleted":
            del sweep.trials[entry["key"]]


def _is_sound(trial: Trial, sweep_id: str) -> bool:
    if not (isinstance(trial.values, dict) and isinstance(trial.metadata, dict)):
        return False
    key, app_id = trial.key, trial.app_id
    if not (isinstance(key, str) and isinstance(app_id, str) and isinstance(trial.name, str)):
        return False
    if app_id == (first := run_id(sweep_id, key)):
        return True
    return app_id.startswith(first) and bool(_RERUN.fullmatch(app_id, len(first)))


def _append(file: IO[bytes], kind: str, **fields: object) -> None:
    # The newline in front keeps a torn entry from swallowing this one.
    file.write(f"\n{json.dumps({'type': kind, 'at': time.time(), **fields})}\n".encode())
    file.flush()


def _try_lock(file: IO[bytes]) -> bool:
    """Take the exclusive lock, until the file is closed. False while a launcher holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
