"""What a job imports to record its metadata, artifacts and sources.

run = app_run_from_env()
run.add_metadata(lr=0.1)
run.add_artifact("model", "s3://bucket/model.pt")
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncjobx._torchx.results import FsspecResultTracker, ResultTracker
from asyncjobx.plugins.contracts.tracker import Tracker, TrackerArtifact, TrackerSource
from asyncjobx.plugins.tracking.runs import FIRST, Run, RunReader, RunWriter
from asyncjobx.plugins.tracking.writers import (
    DEFAULT_TRACKER,
    IN_OUTPUTS,
    JOB_VARIABLE,
    SUBMITS_VARIABLE,
    TrackerSetup,
    Writer,
    flush_all,
    flush_timeout,
    import_executors,
)

__all__ = [
    "AppRun",
    "FsspecResultTracker",
    "ResultTracker",
    "TrackerArtifact",
    "TrackerSource",
    "app_run_from_env",
]

_BRIEF_WAIT = 1.0
_FIRST_WAIT = 5.0  # the first write also connects, and creates the run
_TIMEOUT = 60.0
_IMPORT_PATIENCE = 30.0

import_executors()


class AppRun:
    """One run in all its trackers.

    A write waits briefly, so that it survives a kill if the tracker works. After that it goes on
    in the background, and later writes do not wait until the tracker has caught up. The process
    waits for what is left before it exits. Failures are logged, never raised. Once the first
    tracker has missed a write, `spare` gets that write and all later ones.
    """

    def __init__(
        self,
        id: str,
        trackers: Mapping[str, Callable[[], Tracker[Any]]],
        uid: str | None = None,
        has_submits: bool = False,
        spare: Callable[[], Tracker[Any]] | None = None,
    ) -> None:
        self.id = id
        self._run = Run(id, uid or FIRST)
        self._trackers = trackers
        self._has_submits = has_submits
        self._make_spare = spare
        self._pid = os.getpid()
        self._wait = _FIRST_WAIT
        self._start()
        os.register_at_fork(before=self._finish_imports, after_in_child=self._start)
        # Hooks of `atexit` run after thread pools have shut down, and trackers' libraries use them.
        with contextlib.suppress(RuntimeError):  # Python is exiting already
            threading._register_atexit(self._drain)  # type: ignore[attr-defined]

    def job_id(self) -> str:
        """The run's id in its trackers. In a job that is the app's handle."""
        return self.id

    def add_metadata(self, /, **metadata: Any) -> None:
        """Record values, such as metrics. Each replaces what any process wrote under its key.

        Arrays and tensors are stored as lists or numbers, and any mapping or sequence as one.
        Anything else that JSON has no type for is stored as its `str`.
        """
        plain = _plain(metadata)
        self._write(lambda runs: runs.tracker.add_metadata(runs.record(self._run), plain))

    def add_artifact(
        self, name: str, path: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Record where an artifact of this run is. The file itself is not copied.

        Args:
            name: A later artifact with the same name replaces this one.
            path: A URL or a local path. One that exists is made absolute.
            metadata: Any details that can be stored as JSON.
        """
        path = os.path.abspath(path) if os.path.exists(path) else os.fspath(path)
        artifact = TrackerArtifact(name, path, metadata and _plain(metadata))
        self._write(lambda runs: runs.tracker.add_artifact(runs.record(self._run), artifact))

    def add_source(self, source_id: str, artifact_name: str | None = None) -> None:
        """Record that this run builds on another.

        Args:
            source_id: The other run's id or handle. A handle is resolved to its current run, so
                reusing the id does not change the source.
            artifact_name: The artifact of that run which this one uses, if it is only one.
        """
        source = TrackerSource(source_id, artifact_name)
        self._write(lambda runs: runs.add_source(self._run, source, pin=True))

    def sources(self) -> list[TrackerSource]:
        """From the first tracker; empty if that does not answer in time."""
        return self._read(RunReader.sources)

    def children(self) -> list[str]:
        """The ids of the runs that have this one as a source, read as in `sources`."""
        return self._read(RunReader.descendants)

    def flush(self, timeout: float | None = None) -> bool:
        """Wait for writes that are still under way. False if time ran out."""
        timeout = flush_timeout(_TIMEOUT) if timeout is None else timeout
        return flush_all(self._writers + self._spare, timeout)

    def _start(self) -> None:
        def open_runs(name: str) -> RunWriter:
            return RunWriter(self._trackers[name](), self._has_submits)

        self._writers = [
            Writer(f"tracker {name}", functools.partial(open_runs, name)) for name in self._trackers
        ]
        make = self._make_spare
        self._spare = (
            [Writer("the output folder", lambda: RunWriter(make(), False))] if make else []
        )

    def _drain(self) -> None:
        for writer in self._writers + self._spare:
            writer.drain(flush_timeout(_TIMEOUT))

    def _may_skip_exit_hook(self) -> bool:
        """True in worker processes, which their pools kill, and once the hook has run."""
        multiprocessing = sys.modules.get("multiprocessing")
        return (
            os.getpid() != self._pid
            or bool(multiprocessing and multiprocessing.parent_process())
            or not threading.main_thread().is_alive()
        )

    def _finish_imports(self) -> None:
        """A module that a writer is importing would stay half made in a forked child."""
        deadline = time.monotonic() + _IMPORT_PATIENCE
        while (
            any(w.is_importing() for w in self._writers + self._spare)
            and time.monotonic() < deadline
        ):
            time.sleep(0.01)

    def _write(self, write: Callable[[RunWriter], object]) -> None:
        prompt = [writer for writer in self._writers if not (writer.backlog or writer.failing)]
        fallback = functools.partial(self._spare[0].put, write) if self._spare else None
        for writer in self._writers:
            writer.put(write, fallback if writer is self._writers[0] else None)
        if self._may_skip_exit_hook():
            for writer in self._writers + self._spare:
                if not writer.failing:
                    writer.drain(flush_timeout(_TIMEOUT))
            return
        timeout, self._wait = min(self._wait, flush_timeout(_TIMEOUT)), _BRIEF_WAIT
        for writer in prompt:
            writer.wait(timeout)

    def _read(self, read: Callable[[RunReader, str], list[Any]]) -> list[Any]:
        answer: list[Any] = []
        name = self.id if self._run.uid == FIRST else str(self._run)
        for writer in self._writers[:1]:
            writer.put(lambda runs: answer.extend(read(RunReader(runs.tracker), name)))
            writer.drain(flush_timeout(_TIMEOUT))
        return answer[:]


@functools.cache
def app_run_from_env() -> AppRun:
    """This job's run, with the launcher's trackers. Outside a job, with the configured ones."""
    from asyncjobx.config.policy import PluginPolicy
    from asyncjobx.config.settings import Config
    from asyncjobx.home.layout import default_home
    from asyncjobx.plugins.loading.registry import Registry

    def make(name: str, options: Mapping[str, Any]) -> Tracker[Any]:
        return TrackerSetup(Registry(policy), name, options, home).make()

    home, policy, spare = None, PluginPolicy(), None
    if JOB_VARIABLE in os.environ or "ASYNCJOBX_HANDLE" in os.environ:
        trackers = json.loads(os.environ.get(JOB_VARIABLE) or "{}")
        has_submits = SUBMITS_VARIABLE in os.environ
        if outputs := os.environ.get("ASYNCJOBX_OUTPUT_DIR"):
            in_outputs = {"root": os.path.join(outputs, IN_OUTPUTS)}
            spare = functools.partial(make, DEFAULT_TRACKER, in_outputs) if trackers else None
            trackers = trackers or {DEFAULT_TRACKER: in_outputs}
        for name, options in trackers.items():
            # The job may have been given its own, with the credentials that the launcher left out.
            if "config" in options:
                variable = f"TORCHX_TRACKER_{name.upper()}_CONFIG"
                options["config"] = os.environ.get(variable) or options["config"]
    else:
        config = Config.load(home=(home := default_home()))
        trackers, policy = config.trackers or {DEFAULT_TRACKER: {}}, config.plugins
        has_submits = bool(config.trackers)

    handle, own = os.environ.get("ASYNCJOBX_HANDLE"), os.environ.get("TORCHX_JOB_ID", "<UNDEFINED>")
    # A program that has set TORCHX_JOB_ID itself is writing to another run than its own.
    uid = os.environ.get("ASYNCJOBX_UID") if own.partition("#")[0] == handle else None
    makers = {name: functools.partial(make, name, trackers[name]) for name in trackers}
    run = AppRun(handle if handle and uid else own, makers, uid, has_submits, spare)
    if parent := os.environ.get("TORCHX_PARENT_RUN_ID"):
        run._write(lambda runs: runs.add_source(run._run, TrackerSource(parent), pin=False))
    return run


def _plain(data: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(_for_json(dict(data), ()))))


def _for_json(value: Any, within: tuple[int, ...]) -> Any:
    """It never raises: a value that cannot be recorded must not end a training run."""
    if value is None or isinstance(value, str | int | float):
        return value
    if id(value) in within:
        return "..."
    within = (*within, id(value))
    try:
        if isinstance(value, Mapping):
            return {_key(key): _for_json(item, within) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray | range):
            return [_for_json(item, within) for item in value]
        if hasattr(value, "tolist"):  # NumPy, PyTorch
            listed = value.tolist()
            return float(value) if type(listed) is type(value) else _for_json(listed, within)
    except Exception:  # such as the class `numpy.float32`, or a config with a missing value
        pass
    try:
        return str(value)
    except Exception:
        return object.__repr__(value)


def _key(key: object) -> object:
    plain = _for_json(key, ())
    return str(plain) if isinstance(plain, list | dict) else plain
