"""Records belong to a run. `format-1` is a home's `trackers` folder as commit 0d3ee57 wrote it:
`a` has failed, and `b`, which drew on it, is still running.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from asyncjobx import AppDef, AppState, AppStatus, Role, Runner
from asyncjobx.builtin.fsspec_tracker import FsspecOptions, FsspecTracker
from asyncjobx.plugins import TrackerArtifact, TrackerContext, TrackerSource
from asyncjobx.plugins.tracking.runs import Run, RunReader, RunWriter
from asyncjobx.testing import FakeScheduler
from asyncjobx.tracker import app_run_from_env

APP = AppDef("train", [Role("worker", entrypoint="python", args=["train.py"])])
CONFIG = {"scheduler": "fake", "trackers": {"fsspec": {}}}
A, B = "fake:///a", "fake:///b"


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "60")
    return Path(os.environ["ASYNCJOBX_HOME"], "trackers")


@pytest.fixture
def tracker(folder):
    return FsspecTracker(TrackerContext(options=FsspecOptions(root=str(folder / "fsspec"))))


@pytest.fixture
def released(folder):
    shutil.copytree(Path(__file__).with_name("format-1"), folder)


@pytest.fixture
def fake():
    return FakeScheduler()


def inside(job):
    with mock.patch.dict(os.environ, job.submission.app.roles[0].env):
        return app_run_from_env.__wrapped__()


async def submit(fake, app_id, **arguments):
    async with Runner(CONFIG, plugins=[fake]) as runner:
        return fake[await runner.submit(APP, app_id=app_id, **arguments)]


async def look(fake, handle):
    async with Runner(CONFIG, plugins=[fake]) as runner:
        await runner.status(handle)


def check_released_a(tracker, name):
    reader = RunReader(tracker)
    recorded = reader.metadata(name)
    assert (recorded["loss"], recorded["asyncjobx.exit_code"], len(recorded)) == (0.5, 3, 13)
    model = TrackerArtifact("model", "s3://bucket/a.pt", {"step": 3})
    assert reader.artifacts(name) == {"model": model}
    assert reader.sources(B) == [TrackerSource(name), TrackerSource(name, "model")]
    assert reader.descendants(name) == [B]


async def test_released_records_stay_whole_when_their_id_is_reused(released, tracker, fake):
    check_released_a(tracker, A)
    job = inside(await submit(fake, "a"))
    job.add_metadata(new=1)
    assert job.flush()
    check_released_a(tracker, f"{A}#first")
    reader = RunReader(tracker)
    assert sorted(reader.run_ids()) == [A, f"{A}#first", B]
    assert reader.metadata(A).keys() & {"new", "loss", "asyncjobx.state"} == {"new"}
    assert (reader.artifacts(A), reader.descendants(A)) == ({}, [])


@pytest.mark.parametrize("repeated", [False, True])
async def test_a_job_that_ran_through_the_upgrade_gets_its_outcome(
    released, tracker, fake, folder, repeated
):
    async with Runner({"scheduler": "fake"}, home=False, plugins=[fake]) as runner:
        await runner.submit(APP, app_id="b")
    if repeated:
        await submit(fake, "b")
    fake[B].finish(4)
    for _ in range(2):
        await look(fake, B)
    reader = RunReader(tracker)
    assert (reader.run_ids(), reader.metadata(B)["asyncjobx.exit_code"]) == ([A, B], 4)
    assert len(list((folder / ".pending").iterdir())) == 1  # MLflow's


async def test_a_released_submit_does_not_take_a_later_outcome(released, tracker, fake):
    (await submit(fake, "b")).finish()
    for _ in range(2):
        await look(fake, B)
    reader = RunReader(tracker)
    assert reader.metadata(B)["asyncjobx.state"] == "SUCCEEDED"
    assert "asyncjobx.state" not in reader.metadata(f"{B}#first")


async def test_late_writes_and_outcomes_stay_with_their_run(tracker, fake):
    old = await submit(fake, "a")
    child = inside(await submit(fake, "b", parent_run_id=A))
    fake.forget(A)
    new = await submit(fake, "a")
    old_name = f"{A}#{old.submission.uid}"
    for job, key in ((new, "new"), (old, "old")):
        inside(job).add_metadata(**{key: 1})
        assert inside(job).children() == ([B] if job is old else [])
    async with Runner(CONFIG, plugins=[fake]) as runner:
        runner._engine.tracking.changed(
            AppStatus(AppState.FAILED, handle=A, uid=old.submission.uid)
        )
    reader, keys = RunReader(tracker), {"old", "new", "asyncjobx.state"}
    assert reader.metadata(A).keys() & keys == {"new"}
    assert reader.metadata(old_name).keys() & keys == {"old", "asyncjobx.state"}
    child.add_source(A, "model")
    assert child.sources() == [TrackerSource(old_name), TrackerSource(A, "model")]


async def test_a_repeated_submit_is_the_same_run(tracker, fake):
    for _ in range(2):
        await submit(fake, "a")
    assert tracker.run_ids() == [A]


def test_runs_that_start_at_once_never_share_a_record(tracker):
    def write(run, replica):
        own = FsspecTracker(tracker.context)
        own.add_metadata(RunWriter(own, False).record(run), {f"{run.uid}{replica}": 1})

    for number in range(20):
        runs = [Run(f"{A}{number}", uid) for uid in "xy"]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, runs * 2, [0, 0, 1, 1]))
        found = [sorted(RunReader(tracker).metadata(str(run))) for run in runs]
        assert found == [["x0", "x1"], ["y0", "y1"]]


def test_a_new_process_does_not_read_every_step(tracker, monkeypatch):
    record = RunWriter(tracker, False).record(Run(A, "x"))
    for step in range(50):
        tracker.add_metadata(record, {"step": step})
    monkeypatch.setattr(tracker._fs, "cat_file", reads := mock.Mock(wraps=tracker._fs.cat_file))
    assert RunWriter(tracker, False).record(Run(A, "x")) == record
    assert reads.call_count < 10


def test_a_reused_id_on_local_with_no_configuration(folder):
    def cli(*arguments):
        done = subprocess.run(["asyncjobx", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def listed(*arguments):
        return json.loads(cli("tracker", "list", *arguments, "--json"))

    code = "from asyncjobx.tracker import *; app_run_from_env().add_metadata(loss=0.5)"
    cli("run", "--id", "a", "--", "true")
    cli("run", "--id", "b", "--parent_run_id", "a", "--", "true")
    for command in ([sys.executable, "-c", code], ["true"]):
        cli("delete", "a")
        cli("run", "--id", "a", "--", *command)
    assert listed("metadata", "a*") == []
    [row] = listed("metadata", "a#*")
    assert listed("metadata", row["run_id"].removeprefix("local:///")) == {"loss": 0.5}
    assert listed("lineage", "a", row["run_id"]) == []
    assert [row["run_id"] for row in listed("lineage", "a#first")] == ["local:///b"]
