"""The client against the real head's API, and under faults. No job here starts a process."""

import asyncio
import json
import os
import socket
import time
import uuid
from pathlib import Path

import pytest
from asyncjobx_ray import release
from asyncjobx_ray.options import RayOptions
from asyncjobx_ray.packages import _requirements
from asyncjobx_ray.scheduler import RayScheduler

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    BackendRefusedError,
    BackendUnavailableError,
    InvalidOptionError,
    Role,
    Runner,
    SubmitUnknownError,
    UnknownAppError,
    WorkspaceError,
    set_overlay,
)
from asyncjobx.plugins import SchedulerContext

pytestmark = pytest.mark.service("ray")

SUBMIT = "POST /api/jobs/"
UPLOAD = "PUT /api/packages/.*"
EVENTS = r"GET /api/v0/logs/file\?.*"
MISSING = {"py_modules": ["gcs://_ray_pkg_missing.zip"]}


def doomed(name="doomed", **job):
    """Ray accepts it, and fails it while setting up its environment."""
    app = AppDef(name, [Role("main", entrypoint="true")])
    set_overlay(app, "ray", "job", {"runtime_env": MISSING, **job})
    return app


@pytest.fixture
async def runner(config):
    """It leaves nothing to cancel: these jobs fail by themselves."""
    async with Runner(config) as runner:
        yield runner


@pytest.fixture
def app_id():
    return f"Api_{uuid.uuid4().hex}.v1"


async def test_the_submission_id_is_the_app_id(runner, proxy, ask_ray, app_id):
    app = doomed(metadata={"team": "vision"})
    handle = await runner.submit(app, app_id=app_id)
    job = ask_ray(f"/api/jobs/{app_id}")
    assert (job["submission_id"], job["metadata"]["team"]) == (app_id, "vision")

    status = await runner.wait(handle)
    assert status.state is AppState.FAILED
    assert "runtime_env setup failed" in status.msg
    assert "_ray_pkg_missing" in status.msg
    assert "\n" not in status.msg
    assert status.ui_url == f"http://{proxy.address}/#/jobs/{app_id}"
    async with runner.logs(handle) as lines:
        assert [line async for line in lines] == []

    await runner.delete(handle)
    assert app_id not in [job["submission_id"] for job in ask_ray("/api/jobs/")]


async def test_another_home_lists_and_describes_only_our_jobs(
    runner, config, ask_ray, app_id, tmp_path
):
    ask_ray("/api/jobs/", {"submission_id": app_id, "entrypoint": "true", "runtime_env": MISSING})
    handle = await runner.submit(doomed("ours"))
    with pytest.raises(AppExistsError):
        await runner.submit(doomed(), app_id=app_id)
    async with Runner(config, tmp_path) as stranger:
        listed = {status.handle: status.name for status in await stranger.list("ray")}
        assert await stranger.describe(handle) == doomed("ours")
    assert listed[handle] == "ours"
    assert not any(app_id in handle for handle in listed)


async def test_many_statuses_cost_one_call(runner, proxy):
    handles = await asyncio.gather(*(runner.submit(doomed()) for _ in range(12)))
    proxy.requests.clear()
    unknown = handles[0].rpartition("/")[0] + "/nothing"
    *found, missing = await asyncio.gather(
        *map(runner.status, [*handles, unknown]), return_exceptions=True
    )
    assert [status.handle for status in found] == handles
    assert isinstance(missing, UnknownAppError)
    assert proxy.requests == ["GET /api/jobs/"]


async def test_a_workspace_is_uploaded_once(runner, config, proxy, tmp_path):
    code = tmp_path / "code"
    code.mkdir()
    (code / "train.py").write_text(f"# {uuid.uuid4()}")
    await asyncio.gather(*(runner.submit(doomed(), workspace=code) for _ in range(3)))
    async with Runner(config, tmp_path / "home") as stranger:
        await stranger.submit(doomed(), workspace=code)
    assert proxy.count(UPLOAD) == 4 + 1  # each job's driver, and the workspace

    (code / "train.py").write_text(f"# {uuid.uuid4()}")
    await runner.submit(doomed(), workspace=code)
    assert proxy.count(UPLOAD) == 5 + 2


async def test_every_upload_has_a_reference_that_expires(runner, proxy, tmp_path):
    """Ray keeps a package for ever if nothing has referred to it, as after a refused submit."""
    (tmp_path / "train.py").write_text(f"# {uuid.uuid4()}")
    with pytest.raises(BackendRefusedError):
        await runner.submit(doomed(entrypoint_num_cpus="many"), workspace=tmp_path)
    asked, sent = proxy.requests[0:4:2], proxy.requests[1:4:2]
    assert [request.replace("GET", "PUT") for request in asked] == sent
    assert proxy.count(UPLOAD) == 2


async def test_a_changed_snapshot_is_not_uploaded(runner, proxy, tmp_path):
    (tmp_path / "train.py").write_text(f"# {uuid.uuid4()}")
    app = await runner.build_workspace(doomed(), "ray", workspace=tmp_path)
    plan = await runner.dryrun(app)
    Path(app.roles[0].workspace.directory, "train.py").write_text("edited")
    with pytest.raises(WorkspaceError, match="changed"):
        await runner.schedule(plan)
    assert proxy.count(UPLOAD) == 0


@pytest.mark.parametrize(
    ("option", "packages"),
    [(None, ["--no-index", "a==1  --hash=x"]), ("other.txt", ["b"]), ("none", None)],
)
async def test_requirements(runner, proxy, app_id, tmp_path, monkeypatch, option, packages):
    (tmp_path / "requirements.txt").write_text("# pins\n--no-index\n\na==1 \\\n--hash=x  # why\n")
    (tmp_path / "other.txt").write_text("b\n")
    monkeypatch.chdir(tmp_path)
    cfg = {"requirements": option} if option else {}
    proxy.answer(SUBMIT, 200, json.dumps({"submission_id": app_id}))  # Ray would run pip
    await runner.submit(doomed(), "ray", cfg, app_id=app_id, workspace=".")
    assert json.loads(proxy.last_body)["runtime_env"].get("pip", {}).get("packages") == packages


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_requirements_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "requirements.txt").write_bytes("# é\r\na==1 \\\r\n--hash=x\r\n".encode(encoding))
    assert _requirements(None, [str(tmp_path)]) == ["a==1  --hash=x"]


async def test_missing_requirements_start_nothing(runner, proxy):
    with pytest.raises(InvalidOptionError, match=r"absent\.txt"):
        await runner.submit(doomed(), "ray", {"requirements": "absent.txt"})
    assert proxy.count(SUBMIT) == 0


async def test_a_request_that_ray_refuses_gives_its_reason(runner, proxy):
    with pytest.raises(BackendRefusedError, match="entrypoint_num_cpus") as refusal:
        await runner.submit(doomed(entrypoint_num_cpus="many"))
    assert "Traceback" not in str(refusal.value)
    assert proxy.count(SUBMIT) == 1
    assert await runner.handles() == []


async def test_a_launchers_cluster_is_found_by_rays_command(tmp_path, monkeypatch):
    (tmp_path / "cluster.yaml").write_text("cluster_name: 'lab'\n")
    (tmp_path / "ray").write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/args; echo hi; echo 127.0.0.1')
    (tmp_path / "ray").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    async with Runner() as runner:
        cfg = {"cluster_config_file": str(tmp_path / "cluster.yaml")}
        status = await runner.status(await runner.submit(doomed(), "ray", cfg))
    assert status.ui_url.startswith("http://127.0.0.1:8265/")
    asked = (tmp_path / "args").read_text()
    assert asked == f"get-head-ip --cluster-name=lab {tmp_path}/cluster.yaml\n"


# Runs


@pytest.fixture
async def scheduler(proxy):
    """A scheduler of another home."""
    options = RayOptions(dashboard_address=proxy.address)
    context = SchedulerContext(location=proxy.address, options=options, directory=None)
    yield (scheduler := RayScheduler(context))
    await scheduler.close()


async def test_another_home_learns_how_a_deleted_run_ended(runner, scheduler, app_id):
    status = await runner.wait(await runner.submit(doomed(), app_id=app_id))
    assert await scheduler.final_status(app_id, status.uid) is None
    await runner.delete(status.handle)
    final = await scheduler.final_status(app_id, status.uid)
    assert (final.state, final.uid) == (AppState.FAILED, status.uid)


async def test_a_run_that_takes_the_id_during_a_delete_is_left_alone(
    runner, scheduler, proxy, app_id, monkeypatch
):
    async def replace(job):
        await runner.delete(old.handle)
        await runner.wait(await runner.submit(doomed("new"), app_id=app_id))

    old = await runner.wait(await runner.submit(doomed(), app_id=app_id))
    monkeypatch.setattr(scheduler._releases, "wait", replace)
    await scheduler.delete(app_id, old.uid)
    await scheduler.delete(app_id, None)
    await scheduler.cancel(app_id, old.uid)
    assert (proxy.count("DELETE .*"), proxy.count("POST .*/stop")) == (1, 0)
    assert (await scheduler.poll([app_id]))[app_id].name == "new"


# Access


@pytest.mark.parametrize(
    ("token", "problem"), [("", "needs a token"), ("wr0ng", "does not accept the token")]
)
async def test_a_bad_token_is_one_clear_error(runner, proxy, monkeypatch, tmp_path, token, problem):
    right = os.environ["RAY_AUTH_TOKEN"]
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    with pytest.raises(BackendRefusedError, match=f"{problem}.*RAY_AUTH_TOKEN") as refusal:
        await runner.submit(doomed())
    assert "wr0ng" not in str(refusal.value)
    assert len(proxy.requests) == 1
    with pytest.raises(BackendRefusedError, match=problem):
        await runner.list("ray")

    monkeypatch.delenv("RAY_AUTH_TOKEN")
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text(f"{right}\n")
    assert await runner.submit(doomed())  # the same Runner picks the new one up


async def test_the_token_option_wins_and_is_not_stored(config, monkeypatch, ask_ray, app_id):
    token = os.environ["RAY_AUTH_TOKEN"]
    with monkeypatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "wrong")
        async with Runner(config) as runner:
            handle = await runner.submit(doomed(), "ray", {"token": token}, app_id=app_id)
    assert token not in handle + json.dumps(ask_ray(f"/api/jobs/{app_id}"))
    files = filter(Path.is_file, Path(os.environ["ASYNCJOBX_HOME"]).rglob("*"))
    stored = "".join(file.read_text() for file in files)
    assert app_id in stored
    assert token not in stored


async def test_an_unreachable_head_is_one_clear_error(monkeypatch):
    monkeypatch.setattr("asyncjobx.plugins.Backoff.delay", lambda *_: 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        async with Runner() as runner:
            with pytest.raises(BackendUnavailableError, match=f"cannot reach Ray at .*{address}"):
                await runner.submit(doomed(), "ray", {"dashboard_address": address})
            assert await runner.handles() == []


# Faults


async def test_a_lost_reply_starts_no_second_job(runner, proxy):
    proxy.lose_reply(SUBMIT)
    handle = await runner.submit(doomed())
    assert (await runner.status(handle)).name == "doomed"
    assert proxy.count(SUBMIT) == 1


async def test_a_request_that_arrives_late_starts_no_second_job(runner, proxy, ask_ray, app_id):
    arrival = proxy.delay(SUBMIT)
    await runner.submit(doomed(), app_id=app_id)
    started = ask_ray(f"/api/jobs/{app_id}")["start_time"]
    arrival.set()
    while not proxy.count("delay done"):
        await asyncio.sleep(0.02)
    assert proxy.count(SUBMIT) == 2
    assert ask_ray(f"/api/jobs/{app_id}")["start_time"] == started


@pytest.mark.parametrize("same", [True, False])
async def test_a_rival_between_the_look_and_the_submit(runner, config, proxy, app_id, same):
    handle = await runner.submit(doomed(), app_id=app_id)
    proxy.answer(f"GET /api/jobs/{app_id}", 404, f"Job {app_id} does not exist")
    async with Runner(config, home=False) as rival:
        if same:
            assert await rival.submit(doomed(), app_id=app_id) == handle
        else:
            with pytest.raises(AppExistsError):
                await rival.submit(doomed("another"), app_id=app_id)
    assert proxy.count(SUBMIT) == 2


async def test_a_submit_in_doubt_says_so_and_can_be_repeated(runner, proxy, app_id, monkeypatch):
    monkeypatch.setattr("asyncjobx.plugins.Backoff.delay", lambda *_: 0)
    proxy.answer(SUBMIT, 504, "Gateway Timeout", times=5)
    with pytest.raises(SubmitUnknownError, match="504") as doubt:
        await runner.submit(doomed(), app_id=app_id)
    assert await runner.submit(doomed(), app_id=app_id) == doubt.value.handle


async def test_a_throttled_submit_waits_as_long_as_it_is_told(runner, proxy):
    proxy.answer(SUBMIT, 429, "slow down", header="Retry-After: 1")
    began = time.monotonic()
    await runner.submit(doomed())
    assert time.monotonic() - began >= 1
    assert proxy.count(SUBMIT) == 2


def events(app_id, *words):
    fields = {"custom_fields": {"submission_id": app_id}}
    return "\n".join(json.dumps({"message": f"{w} a ray job {app_id}.", **fields}) for w in words)


async def test_delete_waits_for_as_long_as_ray_watches_the_id(runner, proxy, app_id, monkeypatch):
    monkeypatch.setattr(release, "_PAUSE", 0)
    handle = await runner.submit(doomed(), app_id=app_id)
    await runner.wait(handle)
    looks = release._MAX_UNANSWERED + 5
    proxy.answer(EVENTS, 200, events(app_id, "Started", "Completed", "Started"), times=looks)
    proxy.answer(EVENTS, 503, "busy")
    proxy.answer(EVENTS, 200, events(app_id, "Started", "Completed"))
    await runner.delete(handle)
    assert proxy.count(EVENTS) == looks + 2
    assert proxy.requests[-1] == f"DELETE /api/jobs/{app_id}"


async def test_delete_keeps_a_job_that_ray_does_not_let_go(runner, proxy, app_id, monkeypatch):
    handle = await runner.submit(doomed(), app_id=app_id)
    await runner.wait(handle)
    monkeypatch.setattr(release, "_TIMEOUT", -1)
    proxy.answer(EVENTS, 200, events(app_id, "Started"))
    with pytest.raises(BackendRefusedError, match="delete it again"):
        await runner.delete(handle)
    assert (proxy.count("DELETE .*"), await runner.handles()) == (0, [handle])


@pytest.mark.parametrize("reply", [(403, "jobs only"), (200, "<html>")])
async def test_delete_works_where_rays_events_cannot_be_read(runner, proxy, monkeypatch, reply):
    monkeypatch.setattr(release, "_PAUSE", 0)
    handle = await runner.submit(doomed())
    await runner.wait(handle)
    proxy.answer("GET /api/v0/.*", *reply, times=100)
    await runner.delete(handle)
    assert (proxy.count("GET /api/v0/.*"), proxy.count("DELETE .*")) == (
        release._MAX_UNANSWERED + 1,
        1,
    )


async def test_too_large_an_upload_says_what_to_do(runner, proxy):
    proxy.answer("PUT .*", 413, "Request Entity Too Large")
    with pytest.raises(BackendRefusedError, match="ignore file"):
        await runner.submit(doomed())


@pytest.mark.parametrize(
    ("code", "body"),
    [(404, "no route"), (429, ""), (502, "<html>"), (200, "<html>"), (200, "{}")],
)
async def test_a_gateways_reply_is_never_taken_for_a_lost_job(runner, proxy, code, body):
    handle = await runner.submit(doomed())
    proxy.answer("GET .*", code, body)
    status = await runner.status(handle)
    assert (status.state, status.stale) == (AppState.SUBMITTED, True)
    assert not (await runner.status(handle)).stale
