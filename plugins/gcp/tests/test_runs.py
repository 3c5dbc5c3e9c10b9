"""Runs, outputs and secrets. `released/` holds the request that commit 0d3ee57 rendered."""

import json
from pathlib import Path

import pytest
from google.cloud import batch_v1

from asyncjobx import (
    AppDef,
    AppState,
    BindMount,
    Role,
    Secret,
    UnsupportedError,
    VolumeMount,
    set_overlay,
)


async def test_a_running_job_of_the_last_release_is_read_whole(gcp, bench, until):
    async def start():
        request = json.loads((Path(__file__).parent / "released/gcp_batch.json").read_text())
        await until(lambda: not gcp.batch.jobs)
        with gcp.lock:
            gcp.batch.add(
                "old", batch_v1.Job.pb(batch_v1.Job.from_json(json.dumps(request["job"])))
            )

    role = Role("main", "busybox", entrypoint="sh", args=["-c", "echo up; exec sleep 900"])
    app = AppDef("old", [role], {"team": "vision"})
    name, handle = "gcp_batch", "gcp_batch://lab:us-central1/old"
    await start()
    async with bench.stranger() as other:
        await bench.until_line(handle, "up", other)
        [listed] = await other.list(name, bench.subject.cfg, metadata={"team": "vision"})
        assert await other.list(name, bench.subject.cfg, metadata={"team": "audio"}) == []
    status = await bench.runner.status(handle)
    assert (status.state, status.name) == (AppState.RUNNING, "old")
    assert (status.metadata, status.output_dir) == ({"team": "vision"}, None)
    assert (listed.handle, listed.uid, len(status.uid)) == (handle, status.uid, 16)
    assert await bench.runner.describe(handle) == app

    assert await bench.submit(app, app_id="old") == handle
    await bench.runner.cancel(handle)
    outcome = await bench.outcome(handle)
    assert (outcome.status.state, outcome.status.uid) == (AppState.CANCELLED, status.uid)
    assert outcome.texts == ["up"]

    await bench.runner.delete(handle)
    await start()
    assert (await bench.runner.status(handle)).uid not in (None, status.uid)
    await bench.runner.delete(handle)
    assert await bench.runner.list(name, bench.subject.cfg) == []


async def test_late_calls_for_a_deleted_run_leave_its_successor_alone(bench, scheduler):
    old = (await bench.run(bench.app("echo old"), app_id="x")).status
    await bench.runner.delete(old.handle)
    await bench.submit(bench.app("echo new; exec sleep 900"), app_id="x")
    await bench.until_line(old.handle, "new")

    await scheduler.cancel("x", old.uid)
    await scheduler.delete("x", old.uid)
    await scheduler.delete("x", None)
    with pytest.raises(UnsupportedError, match="no longer has the job"):
        await scheduler.log_sources("x", old)
    new = await bench.runner.status(old.handle)
    assert (new.state, new.msg, new.uid == old.uid) == (AppState.RUNNING, "", False)
    await bench.until_line(old.handle, "new")


@pytest.mark.parametrize(
    ("script", "state"),
    [("true", "SUCCEEDED"), ("exit 3", "FAILED"), ("echo up; exec sleep 900", "CANCELLED")],
)
async def test_a_job_that_is_being_deleted_tells_how_it_ended(gcp, bench, scheduler, script, state):
    handle = await bench.submit(bench.app(script), app_id="x")
    await (bench.until_line(handle, "up") if "up" in script else bench.wait(handle))
    before = await bench.runner.status(handle)
    assert await scheduler.final_status("x", before.uid) is None
    gcp.batch.run_jobs = False
    await scheduler.delete("x", before.uid)
    assert await scheduler.poll(["x"]) == {}
    last = await scheduler.final_status("x", before.uid)
    assert (last.state.name, last.msg, last.uid) == (state, before.msg, before.uid)
    assert await scheduler.final_status("x", "0" * 16) is None


@pytest.mark.parametrize(
    ("root", "mounts", "warns"),
    [
        ("/data/runs", [VolumeMount("gs://bucket", "/data")], False),
        ("/mnt/disks/own/runs", [], False),
        ("/data/own", [BindMount("/mnt/disks", "/data")], False),
        ("/data/runs", [BindMount("/scratch", "/data")], True),
        ("/data/runs", [VolumeMount("gs://bucket", "/data", read_only=True)], True),
        ("/data/runs", [], True),
    ],
)
async def test_outputs_on_no_volume_are_warned_of(dryrun, root, mounts, warns):
    role = Role("main", "busybox", entrypoint="true", mounts=mounts)
    volume = {"gcs": {"remotePath": "own"}, "mountPath": "/mnt/disks/own"}
    set_overlay(role, "gcp_batch", "TaskSpec", {"volumes": [volume]})
    plan = await dryrun({"output_root": root}, app=AppDef("train", [role]))
    assert ["outputs are lost" in warning for warning in plan.warnings] == [True] * warns


async def test_a_secret_is_refused_and_comes_from_the_store_by_an_overlay(gcp, bench):
    with pytest.raises(UnsupportedError, match=r"secret HF_TOKEN.*Secret Manager.*secretVariables"):
        await bench.submit(bench.app("true", env={"HF_TOKEN": Secret.from_env("HF_TOKEN")}))
    version = "projects/lab/secrets/hf-token/versions/latest"
    gcp.batch.secrets[version] = "canary"
    app = bench.app("echo $HF_TOKEN")
    secrets = {"environment": {"secretVariables": {"HF_TOKEN": version}}}
    set_overlay(app.roles[0], "gcp_batch", "TaskSpec", secrets)
    assert (await bench.run(app)).texts == ["canary"]
    assert "canary" not in str([job.message for job in gcp.batch.jobs.values()])
