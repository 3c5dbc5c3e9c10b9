import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from asyncjobx_mlflow.options import MlflowOptions, tracking_uri
from asyncjobx_mlflow.tracker import MlflowTracker

from asyncjobx import AppDef, Role, Runner
from asyncjobx.plugins import TrackerArtifact, TrackerContext, TrackerSource
from asyncjobx.plugins.tracking.runs import RunReader
from asyncjobx.testing import FakeScheduler, TrackerConformance

JOB = """
import pathlib
from asyncjobx.tracker import app_run_from_env
run = app_run_from_env()
pathlib.Path("model.txt").write_text("weights")
run.add_metadata(loss=0.25, optimizer="adam")
run.add_artifact("model", "model.txt")
raise SystemExit(3)
"""
# Two that create a run in the same instant may leave two, which readers merge.
AFTER_THE_LAUNCHER = """
import mlflow, time
client = mlflow.MlflowClient()
while not ((e := client.get_experiment_by_name("e2e")) and client.search_runs([e.experiment_id])):
    time.sleep(0.1)
"""
APP = AppDef("train", [Role("worker", entrypoint="python")])
SLOW_IMPORT = """
import sys, time
class Slow:
    def find_spec(self, name, path, target=None):
        time.sleep(1.5 if name == "mlflow" else 0)
sys.meta_path.insert(0, Slow())
from asyncjobx.tracker import app_run_from_env
app_run_from_env().add_metadata(loss=0.5)
"""


def tracker_of(experiment):
    return MlflowTracker(TrackerContext(options=MlflowOptions(experiment_name=experiment)))


async def options_in_job(**options):
    config = {"scheduler": "fake", "trackers": {"mlflow": options}}
    async with Runner(config, plugins=[FakeScheduler()]) as runner:
        plan = await runner.dryrun(APP)
    return json.loads(plan.app.roles[0].env["ASYNCJOBX_TRACKERS"])["mlflow"]


def asyncjobx(folder, *arguments, timeout):
    env = {**os.environ, "ASYNCJOBX_TRACKER_TIMEOUT": timeout}
    command = ["asyncjobx", *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=200)


@pytest.mark.service("mlflow")
class TestMlflow(TrackerConformance):
    @pytest.fixture
    def open_tracker(self):
        options = MlflowOptions(tracking_uri=os.environ["MLFLOW_TRACKING_URI"])
        return lambda: MlflowTracker(TrackerContext(options=options))

    @pytest.mark.parametrize("moment", ["before", "after"])
    def test_a_write_to_a_run_that_gives_way_is_kept(self, open_tracker, run, moment):
        """An older run appears late, so the creator drops its own, which another has found."""
        creator, other, client = open_tracker(), open_tracker(), open_tracker()._client

        def create_run(experiment, **fields):
            own = client.create_run(experiment, **fields)
            other._mlflow_id(run)
            client.create_run(experiment, own.info.start_time - 1, **fields)
            return own

        def delete_run(mlflow_id):
            if moment == "before":
                other.add_metadata(run, {"other": 2})
            client.delete_run(mlflow_id)
            if moment == "after":
                other.add_metadata(run, {"other": 2})

        creator._client.create_run, creator._client.delete_run = create_run, delete_run
        creator.add_metadata(run, {"creator": 1})
        assert open_tracker().metadata(run) == {"creator": 1, "other": 2}


@pytest.mark.service("mlflow")
def test_a_job_and_its_launcher_fill_one_run(tmp_path):
    from mlflow import MlflowClient

    (tmp_path / "asyncjobx.toml").write_text('[trackers.mlflow]\nexperiment_name = "e2e"\n')
    job = AFTER_THE_LAUNCHER + JOB
    done = asyncjobx(tmp_path, "run", "--id", "a", "--", "python", "-c", job, timeout="120")
    assert (done.returncode, done.stdout) == (1, "local:///a\n"), done.stderr

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    [run] = client.search_runs([client.get_experiment_by_name("e2e").experiment_id])
    assert (run.info.run_name, run.info.status) == ("local:///a", "FAILED")
    assert (run.data.metrics, run.data.tags["optimizer"]) == ({"loss": 0.25}, "adam")
    assert [file.path for file in client.list_artifacts(run.info.run_id, "model")] == [
        "model/model.txt"
    ]
    shown = asyncjobx(tmp_path, "tracker", "list", "metadata", "a", "--json", timeout="120")
    assert json.loads(shown.stdout)["asyncjobx.exit_code"] == 3


def test_a_server_that_never_answers_stops_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        (tmp_path / "asyncjobx.toml").write_text(f'[trackers.mlflow]\ntracking_uri = "{uri}"\n')
        done = asyncjobx(tmp_path, "run", "--", "python", "-c", JOB, timeout="1")
    assert "exited with code 3" in done.stderr
    assert "tracker mlflow has not taken" in done.stderr


@pytest.mark.service("mlflow")
def test_a_job_that_exits_during_the_import_keeps_its_record():
    name = os.urandom(6).hex()
    trackers = json.dumps({"mlflow": {"experiment_name": name}})
    env = {**os.environ, "ASYNCJOBX_TRACKERS": trackers, "TORCHX_JOB_ID": "j"}
    subprocess.run([sys.executable, "-c", SLOW_IMPORT], env=env, check=True)
    assert tracker_of(name).metadata("j") == {"loss": 0.5}


@pytest.mark.service("mlflow")
@pytest.mark.asyncio
async def test_released_runs_stay_whole_when_their_id_is_reused(monkeypatch):
    """`format-1.json` has the runs that commit 0d3ee57 wrote, as MLflow's client read them."""
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "120")
    tracker = tracker_of(name := os.urandom(6).hex())
    client = tracker._client
    experiment = client.create_experiment(name)
    for run in json.loads(Path(__file__).with_name("format-1.json").read_text()):
        created = client.create_run(experiment, tags=run["tags"], run_name=run["name"])
        client.update_run(created.info.run_id, status=run["status"])

    def check(old):
        reader = RunReader(tracker)
        recorded = reader.metadata(old)
        assert [recorded[k] for k in ("loss", "old", "asyncjobx.exit_code")] == [0.5, True, 3]
        model = TrackerArtifact("model", "s3://bucket/a.pt", {"step": 3})
        assert reader.artifacts(old) == {"model": model}
        assert set(reader.sources("fake:///b")) == {TrackerSource(old), TrackerSource(old, "model")}
        assert reader.descendants(old) == ["fake:///b"]

    check("fake:///a")
    config = {"scheduler": "fake", "trackers": {"mlflow": {"experiment_name": name}}}
    async with Runner(config, plugins=[FakeScheduler(on_submit=lambda j: j.finish())]) as runner:
        await runner.wait(await runner.submit(APP, app_id="a"))
    check("fake:///a#first")
    recorded = RunReader(tracker).metadata("fake:///a")
    assert (recorded["asyncjobx.state"], "loss" in recorded) == ("SUCCEEDED", False)
    named = client.search_runs([experiment], "attributes.run_name = 'fake:///a'")
    assert [run.info.status for run in named] == ["FINISHED", "FAILED"]


@pytest.mark.asyncio
async def test_jobs_get_torchx_settings_and_no_password(tmp_path):
    (tmp_path / ".torchxconfig").write_text("[tracker:mlflow]\ntracking_uri = https://u:p@host/x\n")
    assert await options_in_job(config=str(tmp_path)) == {"tracking_uri": "https://host/x"}


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("sqlite:///mlflow.db", "sqlite:///{}/mlflow.db"),
        ("sqlite:////data/mlflow.db", "sqlite:////data/mlflow.db"),
        ("./mlruns", "{}/mlruns"),
        ("file:mlruns", "file://{}/mlruns"),
        ("databricks", "databricks"),
        ("postgresql://me:pass/word@db/runs", "postgresql://me@db/runs"),
    ],
)
async def test_jobs_get_an_absolute_uri(tmp_path, monkeypatch, given, sent):
    monkeypatch.chdir(tmp_path)
    options = await options_in_job(tracking_uri=given, artifact_location="art")
    assert options == {
        "tracking_uri": sent.format(tmp_path),
        "artifact_location": f"{tmp_path}/art",
    }
    monkeypatch.setenv("MLFLOW_TRACKING_URI", given)
    assert await options_in_job() == {"tracking_uri": sent.format(tmp_path)}


@pytest.mark.parametrize(
    ("own", "used"),
    [("https://u:p@host/x", "https://u:p@host/x"), ("https://u:p@other/x", "https://host/x")],
)
def test_a_job_adds_its_own_credentials_for_the_same_server(monkeypatch, own, used):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", own)
    assert tracking_uri("https://host/x") == used


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    options = MlflowOptions(tracking_uri=str(tmp_path / "mlruns"))
    return MlflowTracker(TrackerContext(options=options))


def test_a_whole_number_replaces_a_metric(in_folder):
    in_folder.add_metadata("r", {"acc": 0.9})
    in_folder.add_metadata("r", {"acc": 1, "done": True, "seed": 10**400, "asyncjobx.exit_code": 3})
    assert in_folder._client.get_run(in_folder._mlflow_id("r")).data.metrics == {"acc": 1}


def test_artifacts_with_similar_names_are_all_uploaded(in_folder, tmp_path):
    names = ["model/1", "model.1", "model_1"]
    for name in names:
        (tmp_path / "model.pt").write_text(name)
        in_folder.add_artifact("r", TrackerArtifact(name, str(tmp_path / "model.pt")))
    assert {path.read_text() for path in (tmp_path / "mlruns").rglob("model.pt")} == set(names)


def test_names_that_mlflow_refuses_are_metrics_too(in_folder):
    tracker = in_folder
    values = {"loss": 0.5, "loss/train": 0.25, "val/acc@1": 0.75}
    tracker.add_metadata("r", values)
    assert tracker.metadata("r") == values
    shown = tracker._client.get_run(tracker._mlflow_id("r")).data.metrics
    assert shown == {"loss": 0.5, "loss.train": 0.25, "val.acc_1": 0.75}
