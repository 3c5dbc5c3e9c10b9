"""Tells jobs about the configured trackers, and records submits and outcomes in them.

The submitter leaves a file in `trackers/.pending`. Whichever Runner first sees the app end finds
it and records the outcome, and the submit too if the tracker missed it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncjobx.config.settings import Config
from asyncjobx.home.layout import Home, write_atomically
from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.contracts.scheduler import Capabilities, Submission
from asyncjobx.plugins.contracts.tracker import Tracker, TrackerSource
from asyncjobx.plugins.loading.registry import Registry
from asyncjobx.plugins.tracking.runs import FINGERPRINT, FIRST, Run, RunReader, RunWriter, now
from asyncjobx.plugins.tracking.urls import without_credentials
from asyncjobx.plugins.tracking.writers import (
    DEFAULT_TRACKER,
    JOB_VARIABLE,
    SUBMITS_VARIABLE,
    TrackerSetup,
    Writer,
    flush_timeout,
    import_executors,
)

_Record = dict[str, Any]
_TIMEOUT = 5.0  # short, as what a launcher fails to write is tried again
_LOOKUP_TIMEOUT = 1.0


class Tracking:
    """Made in a thread. But for `metadata`, its methods run on the event loop, and never block."""

    def __init__(self, config: Config, registry: Registry, home: Home | None) -> None:
        self.warnings: list[str] = []
        self._configured = bool(config.trackers)
        self._writers: dict[str, Writer[RunWriter]] = {}
        self._env: dict[str, str] = {}
        self._first: Callable[[], Tracker[Any]] | None = None
        self._reading = threading.Lock()
        path = home.path if home else None
        self._pending = Writer("the home", functools.partial(_Pending, path))
        self._maybe_reused: list[tuple[Run, str]] = []  # with their submit times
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
                cause = without_credentials(str(error))
                self.warnings.append(f"nothing is recorded in tracker {name}: {cause}")
            else:
                self._first = self._first or functools.cache(setup.make)
                self._writers[name] = Writer(
                    f"tracker {name}", functools.partial(self._open, setup)
                )
        if for_jobs:
            self._env[JOB_VARIABLE] = json.dumps(for_jobs, default=str)
        if for_jobs and self._configured:
            self._env[SUBMITS_VARIABLE] = "1"
            import_executors()  # a Runner that is left open writes while Python exits
        # For jobs that still use TorchX's library.
        torchx = {name: o["config"] for name, o in for_jobs.items() if o.get("config") is not None}
        self._torchx_names = list(torchx)
        if torchx:
            self._env["TORCHX_TRACKERS"] = ",".join(torchx)
        self._env |= {f"TORCHX_TRACKER_{n.upper()}_CONFIG": str(c) for n, c in torchx.items() if c}

    def env(self, capabilities: Capabilities, parent_run_id: str | None) -> dict[str, str]:
        """Variables for every replica. A role's own `env` beats them."""
        env = self._env if self._configured or capabilities.in_place else {}
        if not capabilities.uids and "ASYNCJOBX_UID" in os.environ:
            # The launcher is itself a job, and its uid must not be inherited.
            env = {**env, "ASYNCJOBX_UID": ""}
        parent = _parent(parent_run_id)
        return {**env, "TORCHX_PARENT_RUN_ID": parent} if parent else env

    async def job_id(self, submission: Submission[Any], capabilities: Capabilities) -> str:
        """The value of `$TORCHX_JOB_ID`, which is all that TorchX's library knows of its run.

        It is the handle, unless a tracker of that library may hold an earlier run under it.
        """
        handle = submission.handle
        if submission.id_is_new or not (self._torchx_names and capabilities.uids):
            return handle
        known: dict[str, bool] = {}

        def look(runs: RunWriter, name: str) -> None:
            known[name] = bool(runs.tracker.metadata(handle))

        for name in self._torchx_names:
            self._writers[name].put(functools.partial(look, name=name))
        writers = [self._writers[name] for name in self._torchx_names]
        await asyncio.to_thread(_wait, writers, _LOOKUP_TIMEOUT)
        reused = any(known.get(name, True) for name in self._torchx_names)
        return str(Run(handle, submission.uid)) if reused else handle

    def submitted(
        self, submission: Submission[Any], parent_run_id: str | None, uid: str | None, new_id: bool
    ) -> None:
        """Called once the backend has the app as the run `uid`, also after a repeated submit."""
        parent = _parent(parent_run_id)
        if not self._writers:
            return
        # With no tracker configured the home is the record, but it knows nothing of lineage.
        if self._configured or parent:
            record = _submit_record(submission, parent, uid)
            for name, writer in self._writers.items():
                if self._configured:
                    self._pending.put(functools.partial(_Pending.add, name=name, record=record))
                writer.put(functools.partial(_write_submit, record=record))
        elif uid == submission.uid and not new_id:
            if not self._maybe_reused:  # a thread for each trial of a sweep would slow it down
                asyncio.get_running_loop().call_soon(self._hand_over_reuses)
            self._maybe_reused.append((Run(submission.handle, submission.uid), now()))

    def changed(self, status: AppStatus) -> None:
        """Called when this Runner first sees an app in a state."""
        if self._configured and self._writers and status.is_terminal():
            self._pending.put(functools.partial(self._record_outcome, status=status))

    def metadata(self, handle: str, uid: str | None) -> dict[str, Any]:
        """A run's metadata in the first tracker. It blocks."""
        with self._reading:  # a tracker need not be safe for several threads at once
            return RunReader(self._first()).run_metadata(handle, uid) if self._first else {}

    async def close(self) -> None:
        self._hand_over_reuses()
        writers: list[Writer[Any]] = [self._pending, *self._writers.values()]
        if any(writer.backlog for writer in writers):
            timeout = flush_timeout(_TIMEOUT)
            for writer in await asyncio.to_thread(_wait, writers, timeout):
                writer.report_backlog(timeout)

    def _open(self, setup: TrackerSetup) -> RunWriter:
        return RunWriter(setup.make(), self._configured)

    def _hand_over_reuses(self) -> None:
        submits, self._maybe_reused = self._maybe_reused, []
        if submits:
            self._pending.put(functools.partial(self._record_reuses, submits=submits))

    def _record_reuses(self, pending: _Pending, submits: list[tuple[Run, str]]) -> None:
        """Have each handle mean its new run in the home's tracker, even if that records nothing."""

        def write(runs: RunWriter, run: Run, submit_time: str) -> None:
            if runs.knows(run.handle):
                runs.record(run, submit_time)

        if pending.home and (pending.home / "trackers" / DEFAULT_TRACKER).exists():
            writer = self._writers[DEFAULT_TRACKER]
            for run, submit_time in submits:
                writer.put(functools.partial(write, run=run, submit_time=submit_time))

    def _record_outcome(self, pending: _Pending, status: AppStatus) -> None:
        def write(runs: RunWriter, name: str, record: _Record) -> None:
            uid = record.get("uid")
            if uid != status.uid and status.uid in RunReader(runs.tracker).uids(status.handle):
                return  # the record is of an earlier run, which was submitted without a uid
            runs.tracker.add_outcome(_write_submit(runs, record), status)
            pending.remove(name, status.handle, uid)

        for name, writer in self._writers.items():
            record = pending.get(name, status.handle, status.uid)
            if record := record or pending.get(name, status.handle, None):
                writer.put(functools.partial(write, name=name, record=record))


class _Pending:
    """The submits whose outcome a tracker has not got; in memory where there is no home."""

    def __init__(self, home: Path | None) -> None:
        self.home = home
        self._folder = home and home / "trackers" / ".pending"
        self._records: dict[str, _Record] = {}

    def add(self, name: str, record: _Record) -> None:
        key = _key(name, record["handle"], record["uid"])
        if self._folder is None:
            self._records[key] = record
        else:
            self._folder.mkdir(exist_ok=True)
            write_atomically(self._folder / key, json.dumps(record))

    def get(self, name: str, handle: str, uid: str | None) -> _Record | None:
        key = _key(name, handle, uid)
        if self._folder is None:
            return self._records.get(key)
        with contextlib.suppress(FileNotFoundError, ValueError):
            return dict(json.loads((self._folder / key).read_text()))
        return None

    def remove(self, name: str, handle: str, uid: str | None) -> None:
        key = _key(name, handle, uid)
        self._records.pop(key, None)
        if self._folder:
            (self._folder / key).unlink(missing_ok=True)


def _key(name: str, handle: str, uid: str | None) -> str:
    run = Run(handle, uid) if uid else handle
    return hashlib.sha256(f"{name} {run}".encode()).hexdigest()[:32]


def _wait(writers: list[Writer[Any]], timeout: float) -> list[Writer[Any]]:
    """Wait for all, in order and within one `timeout`, and return those that are not done."""
    deadline = time.monotonic() + timeout
    return [writer for writer in writers if not writer.wait(deadline - time.monotonic())]


def _parent(parent_run_id: str | None) -> str | None:
    return parent_run_id or os.environ.get("TORCHX_PARENT_RUN_ID")


def _submit_record(submission: Submission[Any], parent: str | None, uid: str | None) -> _Record:
    """A whole team may read a tracker, so `env`, overlays and options are left out."""
    from asyncjobx.config.display import masked  # not at the top: every `run` imports this module

    app = submission.definition
    kept = ("name", "image", "entrypoint", "args", "num_replicas", "resource")
    roles = [{key: role[key] for key in kept if key in role} for role in app["roles"]]
    for role in roles:
        role |= {key: masked("", role[key]) for key in ("entrypoint", "args") if key in role}
    labels = {k: v for k, v in app.get("metadata", {}).items() if isinstance(v, str)}
    metadata = {
        "name": app["name"],
        **({"uid": uid} if uid else {}),
        "scheduler": submission.handle.partition("://")[0],
        "submit_time": now(),
        "fingerprint": submission.fingerprint,
        "roles": roles,
        "metadata": masked("", labels),
    }
    prefixed = {f"asyncjobx.{key}": value for key, value in metadata.items()}
    return {
        "handle": submission.handle,
        "uid": uid,
        "repeat": uid not in (None, submission.uid),
        "metadata": prefixed,
        "parent": parent,
    }


def _write_submit(runs: RunWriter, record: _Record) -> str:
    """Returns the run's id in the tracker."""
    metadata, run = record["metadata"], Run(record["handle"], record.get("uid") or FIRST)
    if record.get("repeat"):
        reader = RunReader(runs.tracker)
        recorded = reader.metadata(run.handle).get(FINGERPRINT)
        if reader.uids(run.handle) == [FIRST] and recorded == metadata[FINGERPRINT]:
            run = Run(run.handle)  # the first submit of this run gave it no uid
    run_id = runs.record(run, metadata["asyncjobx.submit_time"])
    if record["parent"]:
        runs.add_source(run, TrackerSource(record["parent"]), pin=False)
    if runs.tracker.metadata(run_id).get(FINGERPRINT) != metadata[FINGERPRINT]:
        runs.tracker.add_metadata(run_id, metadata)
    return run_id
