"""Adapts a TorchX tracker to our contract."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from asyncjobx.plugins import Tracker, TrackerArtifact, TrackerContext, TrackerSource, option

_UNKNOWN_RUN = (KeyError, FileNotFoundError)  # TorchX does not say how a tracker reports one


@dataclass(frozen=True)
class Options:
    config: str | None = option(None, help="The string that the tracker's factory is given.")


@functools.cache
def tracker_class(factory: Callable[[str | None], Any]) -> type[BridgedTracker]:
    if not callable(factory):
        raise TypeError(f"{factory!r:.80} is not a factory")
    return type("BridgedTracker", (BridgedTracker,), {"factory": staticmethod(factory)})


class BridgedTracker(Tracker[Options]):
    Options = Options
    factory: ClassVar[Any]

    def __init__(self, context: TrackerContext[Any]) -> None:
        super().__init__(context)
        self._theirs = self.factory(context.options.config or None)

    @classmethod
    def options_for_jobs(cls, values: dict[str, Any], directory: Path | None) -> dict[str, Any]:
        config = values.get("config", "")
        # Only the factory knows what the string means, so it is a path only if it clearly is one.
        is_file = os.path.isfile(config) or config.startswith(("./", "../"))
        if is_file or (os.path.isdir(config) and not config.isidentifier()):
            config = os.path.abspath(config)
        return {"config": config}  # having one marks it for jobs that use TorchX's library

    def add_metadata(self, run_id: str, metadata: Mapping[str, Any]) -> None:
        self._theirs.add_metadata(run_id, **metadata)

    def metadata(self, run_id: str) -> Mapping[str, Any]:
        with contextlib.suppress(*_UNKNOWN_RUN):
            return dict(self._theirs.metadata(run_id) or {})
        return {}

    def add_artifact(self, run_id: str, artifact: TrackerArtifact) -> None:
        self._theirs.add_artifact(run_id, artifact.name, artifact.path, artifact.metadata)

    def artifacts(self, run_id: str) -> Mapping[str, TrackerArtifact]:
        with contextlib.suppress(*_UNKNOWN_RUN):
            found = (self._theirs.artifacts(run_id) or {}).items()
            return {name: TrackerArtifact(a.name, a.path, a.metadata or None) for name, a in found}
        return {}

    def add_source(self, run_id: str, source: TrackerSource) -> None:
        self._theirs.add_source(run_id, source.source_run_id, source.artifact_name)

    def sources(self, run_id: str) -> Iterable[TrackerSource]:
        with contextlib.suppress(*_UNKNOWN_RUN):
            found = self._theirs.sources(run_id) or ()
            return [*dict.fromkeys(TrackerSource(s.source_run_id, s.artifact_name) for s in found)]
        return []

    def run_ids(self) -> Iterable[str]:
        return list(self._theirs.run_ids())
