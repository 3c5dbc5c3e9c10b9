"""TorchX's trackers under our Runner."""

import os
import sys
from pathlib import Path

import pytest
from acme_torchx import notes
from asyncjobx_torchx.tracker import Options, tracker_class

from asyncjobx import AppDef, Role, Runner
from asyncjobx.plugins import TrackerContext
from asyncjobx.plugins.tracking.runs import RunReader
from asyncjobx.testing import TrackerConformance


class TestConformance(TrackerConformance):
    @pytest.fixture
    def open_tracker(self):
        return lambda: tracker_class(notes.create)(TrackerContext(options=Options()))


@pytest.mark.parametrize("options", [{"config": "named.jsonl"}, {}])
async def test_the_launcher_and_both_libraries_write_to_one_run(options):
    job = "from {}.tracker import app_run_from_env as run; run().add_metadata({}=1)"
    roles = [
        Role(name, entrypoint=sys.executable, args=["-c", job.format(name, name)])
        for name in ("torchx", "asyncjobx")
    ]
    async with Runner({"trackers": {"acme_notes": options}}) as runner:
        handle = await runner.submit(AppDef("tracked", roles), parent_run_id="parent")
        (await runner.wait(handle)).raise_for_status()
    tracker = notes.create(options.get("config"))
    recorded = tracker.metadata(handle)
    assert [recorded[k] for k in ("torchx", "asyncjobx", "asyncjobx.state")] == [1, 1, "SUCCEEDED"]
    assert tracker.sources(handle)[0].source_run_id == "parent"


async def test_runs_of_one_id_stay_apart_with_torchx_s_library(monkeypatch):
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "60")
    job = "from torchx.tracker import app_run_from_env as run; run().add_metadata(lr=1, {}=1)"
    names = []
    for key in ("old", "new"):
        role = Role("main", entrypoint=sys.executable, args=["-c", job.format(key)])
        async with Runner({"trackers": {"acme_notes": {}}}) as runner:
            handle = await runner.submit(AppDef("tracked", [role]), app_id="reused")
            names.append(f"{handle}#{(await runner.wait(handle)).uid}")
            await runner.delete(handle)
    reader = RunReader(tracker_class(notes.create)(TrackerContext(options=Options())))
    found = [reader.metadata(name).keys() & {"lr", "old", "new"} for name in (names[0], handle)]
    assert found == [{"lr", "old"}, {"lr", "new"}]


async def test_a_config_that_is_a_relative_path_reaches_jobs_resolved():
    Path("runs.jsonl").touch()
    async with Runner({"trackers": {"acme_notes": {"config": "runs.jsonl"}}}) as runner:
        plan = await runner.dryrun(AppDef("a", [Role("main", entrypoint="true")]))
    assert plan.app.roles[0].env["TORCHX_TRACKER_ACME_NOTES_CONFIG"] == os.path.abspath(
        "runs.jsonl"
    )


async def test_a_tracker_named_by_its_module_is_warned_of(monkeypatch):
    monkeypatch.setenv("TORCHX_TRACKERS", "acme_torchx.notes:create")
    async with Runner() as runner:
        plan = await runner.dryrun(AppDef("a", [Role("main", entrypoint="true")]))
    assert "needs an entry point" in plan.warnings[0]
