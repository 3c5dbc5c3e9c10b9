import collections
import dataclasses
import json
import os
import subprocess
import sys
import threading
import types

import numpy as np
import pytest

from asyncjobx import AppDef, ConfigError, OutputError, PlanWarning, Role, Runner
from asyncjobx.builtin.fsspec_tracker import FsspecOptions, FsspecTracker
from asyncjobx.plugins import (
    Provider,
    TrackerArtifact,
    TrackerContext,
    TrackerSource,
    hookimpl,
    sort_by_value,
)
from asyncjobx.testing import FakeScheduler, TrackerConformance
from asyncjobx.tracker import AppRun

APP = AppDef("train", [Role("worker", entrypoint="python", env={"TOKEN": "hunter2"})])


def tracker_at(root=None, **options):
    return FsspecTracker(TrackerContext(options=FsspecOptions(root=root and str(root), **options)))


def cli(*arguments, code=0):
    done = subprocess.run(["asyncjobx", *arguments], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr


class TestFsspec(TrackerConformance):
    @pytest.fixture(params=["", "memory://"])
    def open_tracker(self, request, tmp_path):
        return lambda: tracker_at(f"{request.param}{tmp_path}/runs")


def test_data_that_torchx_wrote_opens(tmp_path):
    # The layout and contents that TorchX 0.7 leaves for the run local_cwd://torchx/bb.
    run = tmp_path / "runs" / "NRXWGYLML5RXOZB2F4XXI33SMNUHQL3CMI======"
    for name, text in {
        "metadata/1798201703285636090": '{"metadata": {"lr": 0.1}}',
        "metadata/1798201703285636091": '{"metadata": {"to',
        "artifacts/1798201703286132832": '{"name":"model","path":"s3://x","metadata":{"a":1}}',
        "sources/NRXWGYLML5RXOZB2F4XXI33SMNUHQL3B": "model\n",
        "sources/NRXWGYLML5RXOZB2F4XXI33SMNUHQL3BME======": "\n",
    }.items():
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(text)
    (tmp_path / "conf").write_text(f"protocol=file\n# a comment\nroot_path = {run.parent}\n")
    tracker, run_id = tracker_at(config=str(tmp_path / "conf")), "local_cwd://torchx/bb"
    tracker.add_metadata(run_id, {"later": True})
    assert tracker.run_ids() == tracker.descendants("local_cwd://torchx/a") == [run_id]
    assert tracker.metadata(run_id) == {"lr": 0.1, "later": True}
    assert tracker.artifacts(run_id) == {"model": TrackerArtifact("model", "s3://x", {"a": 1})}
    assert tracker.sources(run_id) == [
        TrackerSource("local_cwd://torchx/a", "model"),
        TrackerSource("local_cwd://torchx/aa"),
    ]
    (run / "run.json").write_text('{"format": 2}')
    with pytest.raises(ConfigError, match="upgrade"):
        tracker.metadata(run_id)


def test_jobs_record_with_no_configuration():
    def job(app_id, code, *flags):
        source = f"from asyncjobx.tracker import app_run_from_env\nrun = app_run_from_env()\n{code}"
        cli("run", "--id", app_id, *flags, "--", "python", "-c", source)

    job("a", "run.add_metadata(lr=0.1); run.add_artifact('model', 's3://b/m', {'step': 3})")
    job("b", "run.add_source('local:///a', 'model'); assert len(run.sources()) == 1")
    cli("run", "--id", "c", "--parent_run_id", "local:///b", "--", "true")

    def lineage(*arguments):
        rows = cli("tracker", "list", "lineage", *arguments, "--json")
        return [(row["relation"], row["run_id"][-1], row["artifact"]) for row in rows]

    assert cli("tracker", "list", "metadata", "a", "--json") == {"lr": 0.1}
    assert "s3://b/m" in cli("tracker", "list", "artifacts", "local:///a")
    assert cli("tracker", "list", "jobs", "--parent-run-id", "a", "--json") == [
        {"run_id": "local:///b"}
    ]
    assert lineage("a") == [("descendant", "b", "model"), ("descendant", "c", None)]
    assert lineage("c") == [("source", "b", None), ("source", "a", "model")]
    assert lineage("b", "--sources-only") == [("source", "a", "model")]
    assert "no run 'z'" in cli("tracker", "list", "metadata", "z", code=2)


async def test_the_launcher_records_submits_and_outcomes(tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "60")
    fake, root = FakeScheduler(), tmp_path / "runs"
    options = {"root": str(root), "storage_options": {"secret": "hunter2"}}
    config = {"scheduler": "fake", "trackers": {"fsspec": options}}
    async with Runner(config, plugins=[fake]) as runner:
        urls = ["--db=postgres://me:hunter2@db/x", "https://host/data?v=1&token=hunter2"]
        args = [*urls, "--api-key", "hunter2", "--max-tokens", "5", "wandb.password=hunter2"]
        role = dataclasses.replace(APP.roles[0], args=args, image="docker://python:3@sha256:ab")
        app = AppDef("train", [role], metadata={"data": urls[1]})
        handle = await runner.submit(app, parent_run_id="sweep")
    assert "hunter2" not in fake[handle].submission.app.roles[0].env["ASYNCJOBX_TRACKERS"]
    assert tracker_at(root).metadata(handle)["asyncjobx.name"] == "train"
    fake[handle].finish(3)
    for _ in range(2):
        async with Runner(config, plugins=[fake]) as runner:
            await runner.status(handle)
    recorded = tracker_at(root).metadata(handle)
    assert (recorded["asyncjobx.state"], recorded["asyncjobx.exit_code"]) == ("FAILED", 3)
    assert recorded["asyncjobx.roles"][0]["image"] == role.image
    assert recorded["asyncjobx.roles"][0]["args"] == [
        *("--db=postgres://***@db/x", "https://host/data?v=1&token=***"),
        *("--api-key", "***", "--max-tokens", "5", "wandb.password=***"),
    ]
    assert tracker_at(root).descendants("sweep") == [handle]
    assert sum("asyncjobx.state" in f.read_text() for f in root.glob("*/metadata/*")) == 1
    assert not any("hunter2" in path.read_text() for path in root.rglob("*") if path.is_file())


@pytest.mark.parametrize("trouble", ["hangs", "raises"])
async def test_a_tracker_in_trouble_holds_nothing_up(tmp_path, monkeypatch, caplog, trouble):
    mended = threading.Event()

    class Troubled(FsspecTracker):
        def __init__(self, context):
            if not mended.wait(None if trouble == "hangs" else 0):
                raise ConnectionError("down")
            super().__init__(context)

    class Plugin:
        @hookimpl
        def asyncjobx_trackers(self):
            return [Provider("troubled", Troubled)]

    plugins = [FakeScheduler(on_submit=lambda job: job.finish()), Plugin()]
    config = {"scheduler": "fake", "trackers": {"troubled": {"root": str(tmp_path)}}}
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "0.5" if trouble == "hangs" else "60")
    async with Runner(config, plugins=plugins) as runner:
        (await runner.wait(handle := await runner.submit(APP))).raise_for_status()
    run = AppRun("job", {"troubled": lambda: Troubled(tracker_at(tmp_path).context)})
    for step in range(300):  # a second each would run into the test's time limit
        run.add_metadata(step=step)
    assert "tracker troubled" in caplog.text

    mended.set()
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "60")
    assert run.flush()
    if trouble == "raises":
        async with Runner(config, plugins=plugins) as runner:
            await runner.status(handle)
        recorded = tracker_at(tmp_path).metadata(handle)
        assert (recorded["asyncjobx.name"], recorded["asyncjobx.state"]) == ("train", "SUCCEEDED")


async def test_what_a_tracker_misses_is_kept_with_the_outputs(tmp_path):
    source = """if True:
        from asyncjobx.builtin.fsspec_tracker import FsspecTracker as Tracker
        from asyncjobx.tracker import app_run_from_env
        real, run = Tracker.add_metadata, app_run_from_env()
        def add(self, run_id, values):
            if "missed" in values and ".tracker" not in self.context.options.root:
                raise ConnectionError("down")
            real(self, run_id, values)
        Tracker.add_metadata = add
        for values in ({"lr": 1, "loss": 3}, {"missed": 1, "loss": 2}, {"loss": 1}):
            run.add_metadata(**values)
    """
    app = AppDef("job", [Role("main", entrypoint=sys.executable, args=["-c", source])])
    async with Runner({"trackers": {"fsspec": {"root": str(tmp_path)}}}) as runner:
        (await runner.wait(handle := await runner.submit(app))).raise_for_status()
        assert "missed" not in tracker_at(tmp_path).metadata(handle)
        assert await runner.metrics(handle) == {"lr": 1, "missed": 1, "loss": 1}


async def test_a_misconfigured_tracker_is_a_warning():
    config = {"scheduler": "fake", "trackers": {"fsspec": {"rot": "x"}}}
    async with Runner(config, plugins=[FakeScheduler()]) as runner:
        with pytest.warns(PlanWarning, match="did you mean 'root'"):
            await runner.submit(APP)


def test_a_forked_worker_records_too(tmp_path):
    source = """if True:
        import multiprocessing, asyncjobx.tracker as t
        def work():
            t.app_run_from_env().add_metadata(child=1)
            t.app_run_from_env().flush()
        t.app_run_from_env().add_metadata(parent=1)
        multiprocessing.get_context("fork").Process(target=work).start()
    """
    trackers = json.dumps({"fsspec": {"root": str(tmp_path)}})
    env = {"ASYNCJOBX_TRACKERS": trackers, "TORCHX_JOB_ID": "j", "ASYNCJOBX_TRACKER_TIMEOUT": "60"}
    subprocess.run([sys.executable, "-c", source], env={**os.environ, **env}, check=True)
    assert tracker_at(tmp_path).metadata("j") == {"parent": 1, "child": 1}


def test_a_fork_waits_for_the_import_of_a_slow_tracker(tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "0")  # or the write itself would wait
    (tmp_path / "slow.py").write_text(
        "from __main__ import *\nbegun.set(); forking.wait()\nMADE = 1"
    )
    source = """if True:
        import os, sys, threading, asyncjobx.tracker as t
        begun, forking = threading.Event(), threading.Event()
        t.AppRun("j", {"slow": lambda: __import__("slow")}).add_metadata(a=1)
        begun.wait()
        os.register_at_fork(before=forking.set)  # the last one registered runs first
        if not os.fork():
            os._exit(not hasattr(sys.modules["slow"], "MADE"))
        sys.exit(os.wait()[1] > 0)
    """
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setenv("ASYNCJOBX_TRACKER_TIMEOUT", "60")


def test_no_value_makes_a_write_raise(tmp_path):
    class Unprintable:
        def __repr__(self):
            raise RuntimeError

    loop = [1]
    loop.append(loop)
    cases = {
        "by_class": ({np.int64(1): np.float32(0.5)}, {"1": 0.5}),
        "confusion": ({(0, 1): 3}, {"[0, 1]": 3}),
        "dtype": (np.float32, "<class 'numpy.float32'>"),
        "wide": (np.array([1.5], np.longdouble), [1.5]),
        "config": (types.MappingProxyType({"sizes": collections.deque([1])}), {"sizes": [1]}),
        "loop": (loop, [1, "..."]),
        "self": (odd := Unprintable(), object.__repr__(odd)),
    }
    run = AppRun("r", {"t": lambda: tracker_at(tmp_path)})
    run.add_metadata(**{key: given for key, (given, _) in cases.items()})
    assert run.flush()
    assert tracker_at(tmp_path).metadata("r") == {key: kept for key, (_, kept) in cases.items()}


@pytest.mark.parametrize("target", ["epochs/best", "$PWD/epochs/2.json", "metrics.json", "../x"])
async def test_metrics_follow_a_link_within_the_outputs(target):
    script = f"""cd "$ASYNCJOBX_OUTPUT_DIR"; mkdir epochs; echo '{{"loss": 2}}' > epochs/2.json
        ln -s 2.json epochs/best; ln -s "{target}" metrics.json"""
    async with Runner() as runner:
        handle = await runner.submit(AppDef("a", [Role("r", entrypoint="sh", args=["-c", script])]))
        (await runner.wait(handle)).raise_for_status()
        if "epochs" in target:
            assert await runner.metrics(handle) == {"loss": 2}
        else:
            with pytest.raises(OutputError, match="not a file among the outputs"):
                await runner.metrics(handle)


def test_tensors_of_one_item_rank_as_their_numbers():
    losses = [[0.3], [float("nan")], [0.25], 0.2, [[0.05]], [], [-1.0]]
    order = sort_by_value(range(len(losses)), losses.__getitem__)
    assert order == [6, 4, 3, 2, 0, 1, 5]
