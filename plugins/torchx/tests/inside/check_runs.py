"""Runs, outputs and secrets on TorchX's schedulers."""

import json
from pathlib import Path

import pytest
from acme_torchx import cluster
from asyncjobx_torchx import scheduler
from torchx import specs

from asyncjobx import AppDef, AppState, Role, Secret, UnknownAppError, UnsupportedError
from asyncjobx.model.options import option_set
from asyncjobx.plugins import SchedulerContext

CFG = {"queue": "q"}
UP = "echo up; until [ -e go ]; do sleep 0.05; done"


def sh(script, **fields):
    return AppDef("job", [Role("main", entrypoint="sh", args=["-c", script], **fields)])


def instance(factory, name, directory):
    cls = scheduler.scheduler_class(factory, name)
    options = option_set(cls.Options).build({}, partial=True)
    return cls(SchedulerContext(location="", options=options, directory=directory))


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / ".home/apps/acme@acme-torchx/@"
    (tmp_path / "go").touch()


async def test_a_running_job_of_the_last_release_is_read_whole(runner, output, folder, tmp_path):
    # Commit 0d3ee57 wrote the entry. A fresh job is given the name that it records.
    entry = Path(__file__).with_name("released_ledger.jsonl").read_text()
    job_id = json.loads(entry.splitlines()[-1])["job_id"]
    fresh = await runner.status(await runner.submit(sh(UP), "acme", CFG))
    async with runner.logs(fresh.handle, follow=True) as lines:
        await anext(lines)
    (tmp_path / ".acme" / fresh.native_id).rename(tmp_path / ".acme" / job_id)
    (folder / ".torchx/old").write_text(entry)

    status = await runner.status("acme:///old")
    assert (status.state, status.name, status.native_id) == (AppState.RUNNING, "job", job_id)
    assert (status.handle, status.uid) in [(s.handle, s.uid) for s in await runner.list("acme")]
    assert await runner.submit(sh(UP), "acme", CFG, app_id="old") == status.handle
    assert len([*tmp_path.glob(".acme/*")]) == 1
    await runner.cancel(status.handle)
    ended = await runner.wait(status.handle)
    assert (ended.state, ended.uid, len(ended.uid)) == (AppState.CANCELLED, status.uid, 16)
    assert await output(status.handle) == ["up"]
    await runner.delete(status.handle)
    assert not (folder / ".torchx/old").exists()


async def test_late_calls_for_a_deleted_run_leave_its_successor_alone(runner, output, folder):
    handle = await runner.submit(sh("echo $ASYNCJOBX_UID"), "acme", CFG, app_id="x")
    old = await runner.wait(handle)
    assert await output(handle) == [old.uid]
    await runner.delete(handle)
    late = instance(cluster.create_scheduler, "acme", folder)
    await late.cancel("x", old.uid)
    assert not [*folder.glob(".torchx/*")]

    await runner.submit(sh(UP), "acme", CFG, app_id="x")
    await late.cancel("x", old.uid)
    await late.delete("x", old.uid)
    await late.delete("x", None)
    with pytest.raises(UnknownAppError):
        await late.log_sources("x", old)
    new = await runner.status(handle)
    assert (new.state, new.uid == old.uid) == (AppState.RUNNING, False)


@pytest.mark.parametrize(("name", "cfg"), [("acme", CFG), ("local_cwd@acme-torchx", {})])
async def test_outputs_are_pulled_from_the_users_root(runner, tmp_path, name, cfg):
    root = str(tmp_path / "it's kept")
    app = sh('echo "$0" >"$ASYNCJOBX_OUTPUT_DIR/$ASYNCJOBX_REPLICA_ID"', num_replicas=2)
    app.roles[0].args.append("$$ ${replica_id}")
    handle = await runner.submit(app, name, {**cfg, "output_root": root, "output_url": root})
    status = await runner.wait(handle)
    status.raise_for_status()
    assert await runner.delete(handle)
    pulled = await runner.pull(handle, tmp_path / "pulled")
    for place in (pulled, Path(status.output_dir)):
        assert {p.name: p.read_text() for p in place.iterdir()} == {"0": "$$ 0\n", "1": "$$ 1\n"}


@pytest.mark.parametrize("spelt_out", ["", "$${app_id}"])
async def test_a_secret_in_a_torchx_app_stays_one(runner, output, monkeypatch, spelt_out):
    monkeypatch.setenv("SOURCE", "canary-$$")
    env = {"TOKEN": Secret.from_env("SOURCE"), "OTHER": spelt_out}
    app = specs.AppDef(
        "a", [specs.Role("main", "", entrypoint="printenv", args=["TOKEN"], env=env)]
    )
    with pytest.raises(UnsupportedError, match=r"secret TOKEN.*secret store"):
        await runner.dryrun(app, "acme", CFG)
    handle = await runner.submit(app, "local")
    assert await output(handle) == ["canary-$$"]
    assert (await runner.describe(handle)).roles[0].env["TOKEN"] == env["TOKEN"]


async def test_an_id_that_names_a_host_reaches_no_ray_scheduler():
    class RayScheduler(cluster.Bare):
        """TorchX's own connects to the address with which an id begins."""

    calls = []
    cluster.hooks.append(calls.append)
    ray = instance(lambda session_name: RayScheduler("ray", session_name), "ray", None)
    app_id = "host.invalid:8265-job"
    assert await ray.poll([app_id]) == {}
    await ray.cancel(app_id)
    await ray.delete(app_id)
    assert calls == []
