"""Runs as MLflow runs, found by the tag `asyncjobx._run`.

Metadata, artifacts and sources are kept whole as JSON in tags of our own. Metadata are plain tags
too, and numbers are metrics, for MLflow's pages. MLflow chooses run ids itself, so two processes
can create a run at once: all then write to the oldest, and readers merge whatever went elsewhere.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from asyncjobx import AppState, AppStatus, ConfigError
from asyncjobx.plugins import Tracker, TrackerArtifact, TrackerContext, TrackerSource
from asyncjobx_mlflow.options import MlflowOptions, absolute, read_torchx_config, tracking_uri

if TYPE_CHECKING:
    from mlflow.entities import Run

_FORMAT = "1"
_OWN = "asyncjobx._"  # the prefix of tags that are not a user's metadata
_RUN_TAG, _ID_TAG, _FORMAT_TAG = f"{_OWN}run", f"{_OWN}id", f"{_OWN}format"
_TAG_KEY = re.compile(r"(?!mlflow\.|asyncjobx\._)\w[\w. -]{0,199}")
_DATABASE_FILE = re.compile(r"sqlite(?:\+\w+)?:///([^?]+)")
_TAG_SIZE, _BATCH = 5000, 100  # the smallest limits of the servers in use
_STATES = {AppState.SUCCEEDED: "FINISHED", AppState.FAILED: "FAILED", AppState.CANCELLED: "KILLED"}


class MlflowTracker(Tracker[MlflowOptions]):
    Options = MlflowOptions

    def __init__(self, context: TrackerContext[MlflowOptions]) -> None:
        from mlflow import MlflowClient

        super().__init__(context)
        options = context.options
        if options.config:
            options = dataclasses.replace(options, **read_torchx_config(options.config))
        uri = tracking_uri(options.tracking_uri)
        if not uri:
            raise ConfigError("tracker mlflow needs tracking_uri or $MLFLOW_TRACKING_URI")
        self._options = options
        self._artifact_location = options.artifact_location and absolute(options.artifact_location)
        database = _DATABASE_FILE.match(uri)
        folder = Path(database[1]).absolute().parent if database else None
        if folder and not options.artifact_location:
            # MLflow would choose `./mlruns`, which in a job is a folder that `delete` removes.
            name = quote(options.experiment_name, safe=" ")
            self._artifact_location = str(folder / "mlruns" / name)
        # A client creates a new database's tables, which a launcher and its job must not both do.
        with _locked(folder) if folder else contextlib.nullcontext():
            self._client = MlflowClient(uri)
        self._experiments: list[str] = []
        self._mlflow_id = functools.lru_cache(maxsize=1000)(self._find_or_create)

    @classmethod
    def options_for_jobs(cls, values: dict[str, Any], directory: Path | None) -> dict[str, Any]:
        values = dict(values)
        if folder := values.pop("config", None):
            values |= read_torchx_config(folder)
        if uri := tracking_uri(values.get("tracking_uri")):
            values["tracking_uri"] = uri
        if location := values.get("artifact_location"):
            values["artifact_location"] = absolute(location)
        return values

    def add_metadata(self, run_id: str, metadata: Mapping[str, Any]) -> None:
        from mlflow.entities import Metric

        tags: dict[str, str] = {}
        metrics = []
        for key, value in metadata.items():
            tags |= _packed(f"m.{_hash(key)}", [key, value, time.time_ns()])
            # MLflow refuses `acc@1`, and its file store cannot hold both `loss` and `loss/train`.
            name = re.sub(r"[^\w. -]", "_", key.replace("/", "."))
            if _TAG_KEY.fullmatch(name):  # once more, as MLflow's own pages and searches show it
                tags[name] = (value if isinstance(value, str) else json.dumps(value))[:_TAG_SIZE]
                if _is_metric(key, value):
                    metrics.append(Metric(name, float(value), int(time.time() * 1000), 0))
        self._tag(run_id, tags)
        if metrics:
            self._client.log_batch(self._mlflow_id(run_id), metrics=metrics)

    def metadata(self, run_id: str) -> Mapping[str, Any]:
        entries = sorted(self._unpacked(run_id, "m"), key=lambda entry: entry[2])
        return {key: value for key, value, _ in entries}

    def add_artifact(self, run_id: str, artifact: TrackerArtifact) -> None:
        self._tag(run_id, _packed(f"a.{_hash(artifact.name)}", dataclasses.asdict(artifact)))
        if self._options.upload_artifacts and os.path.exists(artifact.path):
            client = self._client
            upload = client.log_artifacts if os.path.isdir(artifact.path) else client.log_artifact
            folder = _folder_of(artifact.name)
            # `model/1` and `model.1` must not overwrite each other's files.
            if folder in map(_folder_of, self.artifacts(run_id).keys() - {artifact.name}):
                folder += f"-{_hash(artifact.name)[:8]}"
            upload(self._mlflow_id(run_id), artifact.path, folder)

    def artifacts(self, run_id: str) -> Mapping[str, TrackerArtifact]:
        return {entry["name"]: TrackerArtifact(**entry) for entry in self._unpacked(run_id, "a")}

    def add_source(self, run_id: str, source: TrackerSource) -> None:
        tags = _packed(f"s.{_hash(repr(dataclasses.astuple(source)))}", dataclasses.asdict(source))
        self._tag(run_id, {**tags, f"{_OWN}from.{_hash(source.source_run_id)}": "1"})

    def sources(self, run_id: str) -> list[TrackerSource]:
        return list(dict.fromkeys(TrackerSource(**entry) for entry in self._unpacked(run_id, "s")))

    def run_ids(self) -> list[str]:
        return self._ids(_FORMAT_TAG, _FORMAT)

    def descendants(self, run_id: str) -> list[str]:
        return self._ids(f"{_OWN}from.{_hash(run_id)}", "1")

    def add_outcome(self, run_id: str, status: AppStatus) -> None:
        super().add_outcome(run_id, status)
        # Not `set_terminated`, which prints links to the launcher's stdout.
        self._client.update_run(self._mlflow_id(run_id), status=_STATES[status.state])

    def _tag(self, run_id: str, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag
        from mlflow.exceptions import MlflowException

        entries = [RunTag(key, value) for key, value in tags.items()]
        while True:
            mlflow_id = self._mlflow_id(run_id)
            try:
                for start in range(0, len(entries), _BATCH):
                    self._client.log_batch(mlflow_id, tags=entries[start : start + _BATCH])
                return
            except MlflowException as error:
                self._mlflow_id.cache_clear()
                # The run may have been deleted, as by its creator on finding an older one.
                refused = error.error_code == "INVALID_PARAMETER_VALUE"
                if not refused or self._mlflow_id(run_id) == mlflow_id:
                    raise

    def _unpacked(self, run_id: str, kind: str) -> Iterator[Any]:
        for run in self._search(_RUN_TAG, _hash(run_id)):
            tags = run.data.tags
            for key in [key for key in tags if re.fullmatch(rf"{re.escape(_OWN)}{kind}\.\w+", key)]:
                count, _, first = tags[key].partition(":")
                with contextlib.suppress(KeyError, ValueError):  # still being written
                    yield json.loads(
                        first + "".join(tags[f"{key}.{n}"] for n in range(1, int(count)))
                    )

    def _ids(self, tag: str, value: str) -> list[str]:
        return sorted({run.data.tags[_ID_TAG] for run in self._search(tag, value)})

    def _search(self, tag: str, value: str) -> list[Run]:
        """Oldest first."""
        if not self._experiments:
            experiment = self._client.get_experiment_by_name(self._options.experiment_name)
            self._experiments = [experiment.experiment_id] if experiment else []
        runs: list[Run] = []
        token, query = None, f"tags.`{tag}` = '{value}'"
        while self._experiments:
            page = self._client.search_runs(self._experiments, query, page_token=token)
            runs += page
            if not (token := page.token):
                break
        return sorted(runs, key=lambda run: (run.info.start_time, run.info.run_id))

    def _find_or_create(self, run_id: str) -> str:
        from mlflow.exceptions import MlflowException

        if runs := self._search(_RUN_TAG, _hash(run_id)):
            return str(runs[0].info.run_id)
        if not self._experiments:
            name, location = self._options.experiment_name, self._artifact_location
            try:
                self._experiments = [self._client.create_experiment(name, location)]
            except MlflowException as error:
                if (
                    error.error_code != "RESOURCE_ALREADY_EXISTS"
                    or not self._client.get_experiment_by_name(name)
                ):
                    raise
                return self._find_or_create(run_id)
        tags = {_RUN_TAG: _hash(run_id), _ID_TAG: run_id, _FORMAT_TAG: _FORMAT}
        handle = run_id.partition("#")[0] if "://" in run_id else run_id
        own = self._client.create_run(self._experiments[0], tags=tags, run_name=handle[-250:])
        first = str(self._search(_RUN_TAG, _hash(run_id))[0].info.run_id)
        if first != own.info.run_id:
            # Delete first, so that nobody can write to our run after we have found it unused.
            self._client.delete_run(own.info.run_id)
            if self._client.get_run(own.info.run_id).data.tags.keys() - own.data.tags.keys():
                self._client.restore_run(own.info.run_id)
        return first


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS may refuse to lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # a forked child's copy would keep the lock
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _is_metric(key: str, value: object) -> bool:
    """An accuracy of exactly 1 may be an int, and must replace the 0.9 before it."""
    is_whole = type(value) is int and abs(value) <= sys.float_info.max
    return (is_whole or isinstance(value, float)) and not key.startswith("asyncjobx.")


def _folder_of(artifact_name: str) -> str:
    return re.sub(r"[^\w-]", "_", artifact_name)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _packed(name: str, data: object) -> dict[str, str]:
    """JSON over as many tags as it needs; the first says how many."""
    text, size = json.dumps(data), _TAG_SIZE - 10
    first, *rest = (text[start : start + size] for start in range(0, len(text), size))
    pieces = {f"{_OWN}{name}.{number}": piece for number, piece in enumerate(rest, 1)}
    return {**pieces, f"{_OWN}{name}": f"{len(rest) + 1}:{first}"}
