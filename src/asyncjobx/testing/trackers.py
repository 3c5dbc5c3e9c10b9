"""What every tracker must do, as tests that its author inherits."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from asyncjobx import AppState, AppStatus
from asyncjobx.plugins import Tracker, TrackerArtifact, TrackerSource
from asyncjobx.plugins.tracking.runs import Run, RunReader, RunWriter, now

Open = Callable[[], Tracker[Any]]


class TrackerConformance:
    """Inherit it in a class named `Test...`, with a fixture `open_tracker`.

    That gives a function which makes a new tracker on the same store each time it is called.
    """

    @pytest.fixture
    def run(self) -> str:
        return f"slurm@acme://login%2Fa/run-{os.urandom(6).hex()}"

    def test_an_unknown_run_is_empty(self, open_tracker: Open, run: str) -> None:
        tracker = open_tracker()
        assert (dict(tracker.metadata(run)), dict(tracker.artifacts(run))) == ({}, {})
        assert [*tracker.sources(run), *tracker.descendants(run)] == []
        assert run not in tracker.run_ids()

    def test_metadata_keep_their_types_and_the_latest_wins(
        self, open_tracker: Open, run: str
    ) -> None:
        values = {"lr": 0.1, "text": "1", "it's/odd ☃": [None, {"a": True}], "long": "é" * 9000}
        writer = open_tracker()
        writer.add_metadata(run, {"lr": 1, "kept": 2})
        writer.add_metadata(run, values)
        assert open_tracker().metadata(run) == {"kept": 2, **values}

    def test_runs_with_like_ids_stay_apart(self, open_tracker: Open, run: str) -> None:
        run_ids, tracker = [run, f"{run}0", f"{run}#0", run.replace("/", "_")], open_tracker()
        for index, run_id in enumerate(run_ids):
            tracker.add_metadata(run_id, {f"key{index}": index})
        assert [tracker.metadata(i) for i in run_ids] == [{f"key{k}": k} for k in range(4)]

    def test_calls_may_come_from_any_thread(self, open_tracker: Open, run: str) -> None:
        tracker = open_tracker()
        tracker.add_metadata(run, {"first": 1})
        with ThreadPoolExecutor(1) as other:
            other.submit(tracker.add_metadata, run, {"second": 2}).result()
        assert tracker.metadata(run) == {"first": 1, "second": 2}

    def test_an_artifact_is_replaced_by_its_name(self, open_tracker: Open, run: str) -> None:
        best, data = (
            TrackerArtifact("model", "s3://b/2", {"step": 2}),
            TrackerArtifact("a/b", "/no"),
        )
        writer = open_tracker()
        for artifact in (TrackerArtifact("model", "s3://b/1"), best, data):
            writer.add_artifact(run, artifact)
        assert open_tracker().artifacts(run) == {"model": best, "a/b": data}

    def test_lineage_goes_both_ways(self, open_tracker: Open, run: str) -> None:
        child, long_id = f"{run}-child", f"{run}-'{'x' * 300}"
        sources = [TrackerSource(run), TrackerSource(run, "model"), TrackerSource(long_id, "data")]
        writer = open_tracker()
        for source in [*sources, *sources]:
            writer.add_source(child, source)
        writer.add_source(long_id, TrackerSource(run))
        reader = open_tracker()
        assert sorted(reader.sources(child), key=repr) == sorted(sources, key=repr)
        assert sorted(reader.descendants(run)) == sorted([child, long_id])
        assert list(reader.descendants(long_id)) == [child]
        assert {child, long_id} <= set(reader.run_ids())

    def test_an_outcome_is_metadata(self, open_tracker: Open, run: str) -> None:
        open_tracker().add_outcome(run, AppStatus(AppState.FAILED, msg="why"))
        recorded = open_tracker().metadata(run)
        assert (recorded["asyncjobx.state"], recorded["asyncjobx.msg"]) == ("FAILED", "why")

    def test_runs_of_one_handle_stay_apart(self, open_tracker: Open, run: str) -> None:
        old, new, child = Run(run, "1a"), Run(run, "2b"), Run(f"{run}-child", "3c")
        writer = RunWriter(tracker := open_tracker(), has_submits=True)
        for each in (old, child, new):
            tracker.add_metadata(writer.record(each, now()), {each.uid: 1})
        writer.add_source(child, TrackerSource(run), pin=False)
        tracker.add_outcome(writer.record(old), AppStatus(AppState.FAILED))
        reader = RunReader(open_tracker())
        assert (reader.metadata(run), reader.descendants(run)) == ({"2b": 1}, [])
        assert reader.metadata(str(old)).keys() >= {"1a", "asyncjobx.state"}
        assert reader.sources(child.handle) == [TrackerSource(str(old))]
        assert {run, str(old)} <= set(reader.run_ids())

    def test_replicas_that_write_at_once_make_one_run(self, open_tracker: Open, run: str) -> None:
        trackers = [open_tracker() for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda k: trackers[k].add_metadata(run, {f"rank{k}": k}), range(4)))
        assert open_tracker().metadata(run) == {f"rank{k}": k for k in range(4)}
        assert list(open_tracker().run_ids()).count(run) == 1
