"""The contract of a tracker, which keeps what is known of runs.

A run's id is its app's handle, or `HANDLE#UID` if an earlier run had that handle.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from asyncjobx.model.options import NoOptions
from asyncjobx.model.status import AppStatus

OptionsT = TypeVar("OptionsT")


@dataclass(frozen=True)
class TrackerArtifact:
    """A file or a folder that a run made. `path` is a URL or a local path."""

    name: str
    path: str
    metadata: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class TrackerSource:
    """A run that another drew on, and which of its artifacts if that is known."""

    source_run_id: str
    artifact_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrackerContext(Generic[OptionsT]):
    """What a tracker is made with."""

    options: OptionsT
    directory: Path | None = None
    """This tracker's folder in the home. It may not exist; None in a job or without a home."""


class Tracker(abc.ABC, Generic[OptionsT]):
    """Its methods block. They are called one at a time, though not always from the same thread.

    Several processes write to one run at once, and a write that raised is tried again. A run
    that is not known reads as empty.
    """

    Options: ClassVar[type] = NoOptions
    """A dataclass; see `option`. TorchX's configuration string has the key `config`."""

    def __init__(self, context: TrackerContext[OptionsT]) -> None:
        self.context = context

    @classmethod
    def options_for_jobs(cls, values: dict[str, Any], directory: Path | None) -> dict[str, Any]:
        """The configured values as a job needs them, in another folder or on another machine.

        They travel in the job's environment, so `secret` options are already left out. Make paths
        absolute here. Afterwards the launcher resolves relative `file:` and `sqlite:///` URLs, and
        takes credentials out of URLs and tables.
        """
        return values

    @abc.abstractmethod
    def add_metadata(self, run_id: str, metadata: Mapping[str, Any]) -> None:
        """Values are of JSON's types, and replace earlier ones of their key."""

    @abc.abstractmethod
    def metadata(self, run_id: str) -> Mapping[str, Any]:
        """The latest value of each of the run's keys. An unknown run has none."""

    @abc.abstractmethod
    def add_artifact(self, run_id: str, artifact: TrackerArtifact) -> None:
        """Store an artifact of the run."""

    @abc.abstractmethod
    def artifacts(self, run_id: str) -> Mapping[str, TrackerArtifact]:
        """The latest artifact of each name."""

    @abc.abstractmethod
    def add_source(self, run_id: str, source: TrackerSource) -> None:
        """Store that the run was made from another."""

    @abc.abstractmethod
    def sources(self, run_id: str) -> Iterable[TrackerSource]:
        """Each source once, however often it was added."""

    @abc.abstractmethod
    def run_ids(self) -> Iterable[str]:
        """The ids of all runs."""

    def descendants(self, run_id: str) -> Iterable[str]:
        """The runs that have this one as a source."""
        return [
            other
            for other in self.run_ids()
            if any(source.source_run_id == run_id for source in self.sources(other))
        ]

    def add_outcome(self, run_id: str, status: AppStatus) -> None:
        """The launcher has seen the run end."""
        replicas = [replica for role in status.roles for replica in role.replicas]
        outcome = {
            "state": status.state.name,
            "msg": status.msg,
            "exit_code": next((r.exit_code for r in replicas if r.state is status.state), None),
            "num_restarts": status.num_restarts,
            "end_time": status.end_time and status.end_time.isoformat(),
        }
        self.add_metadata(run_id, {f"asyncjobx.{key}": value for key, value in outcome.items()})

    def _run_index(self, run_id: str) -> Mapping[str, Any] | None:
        """The metadata whose keys start with `asyncjobx._`, if they are quicker to read alone."""
        return None
