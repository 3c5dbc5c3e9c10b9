"""Keeps the runs of one handle apart, in any tracker, through the tracker's ordinary methods.

A handle's first run is stored under the handle, and each later one under `HANDLE#UID`. The
metadata under the handle also list its runs, in keys that readers do not show:

    asyncjobx._owner        the uid of the run that is stored under the handle
    asyncjobx._seen.UID     when the run first wrote
    asyncjobx._submit.UID   when it was submitted, if its launcher has said so
    asyncjobx._cited        when the handle became a source, if it had recorded nothing by then

Nothing is moved or rewritten, so a late write of an earlier run stays with that run.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from asyncjobx.model.errors import InvalidHandleError
from asyncjobx.model.handles import parse_handle
from asyncjobx.plugins.contracts.tracker import Tracker, TrackerArtifact, TrackerSource

FINGERPRINT = "asyncjobx.fingerprint"
FIRST = "first"
"""In place of a uid: the run that was recorded under the bare handle without one."""
_HIDDEN = "asyncjobx._"
_OWNER, _CITED = f"{_HIDDEN}owner", f"{_HIDDEN}cited"
_SEEN, _SUBMIT = f"{_HIDDEN}seen.", f"{_HIDDEN}submit."


class Run(NamedTuple):
    handle: str
    uid: str = FIRST

    def __str__(self) -> str:
        return f"{self.handle}#{self.uid}"


def now() -> str:
    """A time that sorts as text."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


class _Index:
    """What the metadata under a handle say of its runs."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        def times(prefix: str) -> dict[str, str]:
            return {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}

        self.owner: str | None = metadata.get(_OWNER)
        self.submits = times(_SUBMIT)
        self.times = times(_SEEN) | self.submits
        self.uids = sorted(self.times, key=self.times.__getitem__)
        """Oldest first, and never empty."""
        cited = metadata.get(_CITED)
        if (
            not self.uids
            or self.owner == FIRST
            or (cited and cited < self.submits.get(self.uids[0], ""))
        ):
            self.uids.insert(0, FIRST)

    def uid_at(self, time: str) -> str:
        """The run that had the handle at that time, or else the first to have it."""
        earlier = [uid for uid in self.uids if self.times.get(uid, "") < time]
        return earlier[-1] if earlier else self.uids[0]


class RunReader:
    """Reads runs by name: a handle means its latest run, and `HANDLE#UID` any of them.

    It caches metadata, so make one for each query.
    """

    def __init__(self, tracker: Tracker[Any]) -> None:
        self._tracker = tracker
        self._metadata = functools.cache(tracker.metadata)
        self._index = functools.cache(self._read_index)

    def run_ids(self) -> list[str]:
        records = list(self._tracker.run_ids())
        reused = {handle for handle, uid in map(_split, records) if uid}
        names = (
            self._name(self._run_in(record)) if _split(record)[0] in reused else record
            for record in records
        )
        return list(dict.fromkeys(names))

    def uids(self, handle: str) -> list[str]:
        """Of the handle's runs, oldest first."""
        return self._index(handle).uids

    def name(self, name: str) -> str:
        """The spelling that this reader's answers use."""
        return self._name(self._run(name))

    def metadata(self, name: str) -> dict[str, Any]:
        records = map(self._metadata, self._records(self._run(name)))
        return {k: v for data in records for k, v in data.items() if not k.startswith(_HIDDEN)}

    def run_metadata(self, handle: str, uid: str | None) -> dict[str, Any]:
        """The metadata of the run with this uid. Jobs of 0.1.0 wrote under the bare handle."""
        by_handle = uid is None or self.uids(handle) == [FIRST]
        return self.metadata(handle if by_handle else f"{handle}#{uid}")

    def artifacts(self, name: str) -> dict[str, TrackerArtifact]:
        records = map(self._tracker.artifacts, self._records(self._run(name)))
        return {key: artifact for data in records for key, artifact in data.items()}

    def sources(self, name: str) -> list[TrackerSource]:
        found = self._sources(self._run(name))
        return [TrackerSource(self._name(run), artifact) for run, artifact in found]

    def descendants(self, name: str) -> list[str]:
        run = self._run(name)
        spellings = [run.handle, str(run)] if _is_handle(run.handle) else [run.handle]
        records = (record for text in spellings for record in self._tracker.descendants(text))
        return [
            self._name(child)
            for child in dict.fromkeys(map(self._run_in, records))
            if any(source == run for source, _ in self._sources(child))
        ]

    def pinned(self, source: str, child: Run) -> str:
        """A spelling of `source` that will always mean, for `child`, the run that it means now."""
        run = self._run(source)
        if len(self.uids(run.handle)) == 1 or self._source(source, child) == run:
            return source
        return str(run)

    def _read_index(self, handle: str) -> _Index:
        quick = self._tracker._run_index(handle) if _is_handle(handle) else {}
        return _Index(self._metadata(handle) if quick is None else quick)

    def _run(self, name: str) -> Run:
        handle, uid = _split(name)
        return Run(handle, uid or self.uids(handle)[-1])

    def _run_in(self, record: str) -> Run:
        handle, uid = _split(record)
        return Run(handle, uid or self._index(handle).owner or FIRST)

    def _name(self, run: Run) -> str:
        return run.handle if run.uid == self.uids(run.handle)[-1] else str(run)

    def _records(self, run: Run) -> list[str]:
        """The handle's owner may have two records: a writer that lost a race wrote to its uid."""
        bare = [run.handle] if self._run_in(run.handle) == run else []
        return bare if run.uid == FIRST else [*bare, str(run)]

    def _sources(self, run: Run) -> list[tuple[Run, str | None]]:
        found = (
            source for record in self._records(run) for source in self._tracker.sources(record)
        )
        pairs = ((self._source(each.source_run_id, run), each.artifact_name) for each in found)
        return list(dict.fromkeys(pairs))

    def _source(self, stored: str, child: Run) -> Run:
        """A bare handle among a run's sources means the run that had it when that run began."""
        handle, uid = _split(stored)
        began = self._index(child.handle).times.get(child.uid, "")
        return Run(handle, uid or self._index(handle).uid_at(began))


class RunWriter:
    """Chooses where a run writes. `has_submits` says that launchers record every submit here."""

    def __init__(self, tracker: Tracker[Any], has_submits: bool) -> None:
        self.tracker = tracker
        self._has_submits = has_submits
        self._records: dict[Run, str] = {}

    def record(self, run: Run, submit_time: str | None = None) -> str:
        """The id to give the tracker for this run, which is listed under its handle if need be."""
        if run.uid == FIRST:
            return run.handle
        if submit_time or run not in self._records:
            # Cache only the last run: a job has just one, and a launcher always passes the time.
            self._records = {run: self._register(run, submit_time)}
        return self._records[run]

    def add_source(self, run: Run, source: TrackerSource, *, pin: bool) -> None:
        """With `pin` a handle means its latest run, and otherwise the latest when `run` began."""
        record, name = self.record(run), source.source_run_id
        if not self._has_submits and _is_handle(name) and not self.knows(name):
            self.tracker.add_metadata(name, {_CITED: now()})
        if pin:
            name = RunReader(self.tracker).pinned(name, run)
        self.tracker.add_source(record, dataclasses.replace(source, source_run_id=name))

    def knows(self, handle: str) -> bool:
        tracker = self.tracker
        return bool(
            tracker._run_index(handle) or tracker.metadata(handle) or self._has_links(handle)
        )

    def _has_links(self, handle: str) -> bool:
        return bool(self.tracker.artifacts(handle) or list(self.tracker.sources(handle)))

    def _register(self, run: Run, submit_time: str | None) -> str:
        """Safe among concurrent writers: a run takes the handle only if, after listing itself,
        it finds no other run listed.
        """
        tracker, (handle, uid) = self.tracker, run
        index, used = _Index(tracker._run_index(handle) or {}), False
        if not index.owner:
            # Read links first. Their writer stored the owner before them, so we then see it too.
            has_links = not self._has_submits and self._has_links(handle)
            index = _Index(metadata := tracker.metadata(handle))
            if self._has_submits:  # anything else may be this run's, written by TorchX's library
                used = FINGERPRINT in metadata
            else:
                used = has_links or any(not key.startswith(_HIDDEN) for key in metadata)

        owner, entry = index.owner, {}
        if submit_time and uid not in index.submits:
            entry[_SUBMIT + uid] = submit_time
        elif uid not in index.times:
            entry[_SEEN + uid] = now()
        if used and not owner:
            owner = entry[_OWNER] = FIRST
        if entry:
            tracker.add_metadata(handle, entry)
        if not owner:
            index = _Index(tracker.metadata(handle))
            if not (owner := index.owner) and index.times.keys() <= {uid}:
                tracker.add_metadata(handle, {_OWNER: (owner := uid)})
        if owner == uid:
            return handle
        if entry:  # so that the tracker lists the run even if it records nothing else
            tracker.add_metadata(str(run), {f"{_HIDDEN}uid": uid})
        return str(run)


def _is_handle(text: str) -> bool:
    with contextlib.suppress(InvalidHandleError):
        return bool(parse_handle(text))
    return False


def _split(name: str) -> tuple[str, str | None]:
    """A handle and a uid. Other names, such as a group's, may have a `#` of their own."""
    handle, _, uid = name.partition("#")
    return (handle, uid) if uid and _is_handle(handle) else (name, None)
