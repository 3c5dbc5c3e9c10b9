"""Tells jobs about the configured trackers, and records submits and outcomes in them.

Whichever Runner first sees an app end records its outcome. It knows to from a file that the
submitter left in `trackers/.pending`, which also repairs a submit that the tracker missed.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from asyncjobx.config.settings import Config
from asyncjobx.home.layout import Home
from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.registry import Registry
from asyncjobx.plugins.scheduler import Capabilities, Submission
from asyncjobx.plugins.tracker import Tracker, TrackerSource
from asyncjobx.plugins.trackers import (
    DEFAULT_TRACKER,
    JOB_VARIABLE,
    TrackerSetup,
    Writer,
    flush_all,
    flush_timeout,
)

_Record = dict[str, Any]


class Tracking:
    """Made in a thread. Its other methods run on the event loop, and never block or raise."""

    def __init__(self, config: Config, registry: Registry, home: Home | None) -> None:
        self.warnings: list[str] = []
        self._configured = bool(config.trackers)
        self._writers: dict[str, Writer[Tracker[Any]]] = {}
        self._env: dict[str, str] = {}
        path = home.path if home else None
        self._pending = Writer("the home", functools.partial(_Pending, path))
        available = registry.offers("trackers").keys() - config.disabled_trackers
        implicit: dict[str, Any] = (
            {DEFAULT_TRACKER: {}} if home and DEFAULT_TRACKER in available else {}
        )
        for_jobs = {}
        for name, options in (config.trackers or implicit).items():
            try:
                setup = TrackerSetup(registry, name, options, path)
                for_jobs[name] = setup.for_jobs()
            except AsyncJobXError as error:
                self.warnings.append(f"nothing is recorded in tracker {name}: {error}")
            else:
                self._writers[name] = Writer(f"tracker {name}", setup.make)
        if for_jobs:
            self._env[JOB_VARIABLE] = json.dumps(for_jobs, default=str)
        # For jobs that still use TorchX's library.
        theirs = {name: o["config"] for name, o in for_jobs.items() if o.get("config") is not None}
        if theirs:
            self._env["TORCHX_TRACKERS"] = ",".join(theirs)
        self._env |= {f"TORCHX_TRACKER_{n.upper()}_CONFIG": str(c) for n, c in theirs.items() if c}

    def env(self, capabilities: Capabilities, parent_run_id: str | None) -> dict[str, str]:
        """Variables for every replica. A role's own `env` beats them."""
        env = self._env if self._configured or capabilities.in_place else {}
        parent = _parent(parent_run_id)
        return {**env, "TORCHX_PARENT_RUN_ID": parent} if parent else env

    def submitted(
        self, submission: Submission[Any], parent_run_id: str | None, uid: str | None
    ) -> None:
        """The backend has the app as the run `uid`; it may have had it before."""
        parent = _parent(parent_run_id)
        # With no tracker configured the home is the record, but it knows nothing of lineage.
        if not (self._writers and (self._configured or parent)):
            return
        handle, record = submission.handle, _submit_record(submission, parent)
        for name, writer in self._writers.items():
            if self._configured:
                self._pending.put(functools.partial(_Pending.add, name=name, record=record))
            writer.put(functools.partial(_write_submit, handle=handle, record=record))

    def changed(self, status: AppStatus) -> None:
        """This Runner sees an app in a state for the first time."""
        if self._configured and self._writers and status.is_terminal():
            self._pending.put(functools.partial(self._record_outcome, status=status))

    async def close(self) -> None:
        writers: list[Writer[Any]] = [self._pending, *self._writers.values()]
        if any(writer.backlog for writer in writers):
            await asyncio.to_thread(flush_all, writers, flush_timeout())

    def _record_outcome(self, pending: _Pending, status: AppStatus) -> None:
        def write(tracker: Tracker[Any], name: str, record: _Record) -> None:
            _write_submit(tracker, record["handle"], record)
            tracker.add_outcome(record["handle"], status)
            pending.remove(name, status.handle)

        for name, writer in self._writers.items():
            if record := pending.get(name, status.handle):
                writer.put(functools.partial(write, name=name, record=record))


class _Pending:
    """The submits whose outcome a tracker has not got; in memory where there is no home."""

    def __init__(self, home: Path | None) -> None:
        self._folder = home and home / "trackers" / ".pending"
        self._records: dict[str, _Record] = {}

    def add(self, name: str, record: _Record) -> None:
        key = _key(name, record["handle"])
        if self._folder is None:
            self._records[key] = record
        else:
            self._folder.mkdir(exist_ok=True)
            draft = self._folder / f".{os.urandom(8).hex()}"
            draft.write_text(json.dumps(record))
            draft.rename(self._folder / key)

    def get(self, name: str, handle: str) -> _Record | None:
        if self._folder is None:
            return self._records.get(_key(name, handle))
        with contextlib.suppress(FileNotFoundError, ValueError):
            return dict(json.loads((self._folder / _key(name, handle)).read_text()))
        return None

    def remove(self, name: str, handle: str) -> None:
        self._records.pop(_key(name, handle), None)
        if self._folder:
            (self._folder / _key(name, handle)).unlink(missing_ok=True)


def _key(name: str, handle: str) -> str:
    return hashlib.sha256(f"{name} {handle}".encode()).hexdigest()[:32]


def _parent(parent_run_id: str | None) -> str | None:
    return parent_run_id or os.environ.get("TORCHX_PARENT_RUN_ID")


def _submit_record(submission: Submission[Any], parent: str | None) -> _Record:
    """Leaves out all that can hold an env value: `env` itself, overlays and options."""
    app = submission.definition
    kept = ("name", "image", "entrypoint", "args", "num_replicas", "resource")
    metadata = {
        "name": app["name"],
        "scheduler": submission.handle.partition("://")[0],
        "submit_time": datetime.now(UTC).isoformat(),
        "fingerprint": submission.fingerprint,
        "roles": [{key: role[key] for key in kept if key in role} for role in app["roles"]],
        "metadata": {k: v for k, v in app.get("metadata", {}).items() if isinstance(v, str)},
    }
    prefixed = {f"asyncjobx.{key}": value for key, value in metadata.items()}
    return {"handle": submission.handle, "metadata": prefixed, "parent": parent}


def _write_submit(tracker: Tracker[Any], handle: str, record: _Record) -> None:
    if record["parent"]:
        tracker.add_source(handle, TrackerSource(record["parent"]))
    key = "asyncjobx.fingerprint"
    if tracker.metadata(handle).get(key) != record["metadata"][key]:
        tracker.add_metadata(handle, record["metadata"])
