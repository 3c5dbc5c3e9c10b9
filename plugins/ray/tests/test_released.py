"""Commit 0d3ee57 submitted two jobs, and `released/jobs.json` holds what Ray said of them."""

import json
from pathlib import Path

import pytest
from aiohttp import test_utils, web
from asyncjobx_ray import release

from asyncjobx import AppDef, AppExistsError, AppState, Role, Runner


def app(script):
    role = Role("main", entrypoint="sh", args=["-c", script], env={"A": "1"})
    return AppDef("old", [role], metadata={"team": "vision"})


RUNNING = app("echo out; echo err >&2; exec sleep 3000")


@pytest.fixture
def jobs():
    return json.loads(Path(__file__).with_name("released").joinpath("jobs.json").read_text())


@pytest.fixture
async def runner(jobs, monkeypatch):
    """A Runner on a server that replays those jobs."""

    async def serve(request):
        app_id, _, action = request.match_info["rest"].partition("/")
        if not app_id:
            return web.json_response([saved["job"] for saved in jobs.values()])
        if app_id not in jobs:
            return web.Response(status=404, text=f"Job {app_id} does not exist")
        if action == "stop":
            jobs[app_id]["job"]["status"] = "STOPPED"
            return web.json_response({"stopped": True})
        saved = jobs.pop(app_id) if request.method == "DELETE" else jobs[app_id]
        return web.json_response(saved["log" if action else "job"])

    async def accept(request):
        return web.Response()

    monkeypatch.setattr(release, "_MAX_UNANSWERED", 0)
    head = web.Application()
    head.router.add_route("*", "/api/jobs/{rest:.*}", serve)
    head.router.add_route("*", "/api/packages/{rest:.*}", accept)
    async with test_utils.TestServer(head) as server:
        options = {"dashboard_address": f"127.0.0.1:{server.port}"}
        async with Runner({"scheduler": "ray", "schedulers": {"ray": options}}) as runner:
            yield runner


async def listed(runner):
    return {status.native_id: status for status in await runner.list("ray")}


async def test_they_are_read_whole(runner):
    found = await listed(runner)
    running, failed = found["running"], found["failed"]
    assert (running.state, running.metadata) == (AppState.RUNNING, {"team": "vision"})
    assert (failed.state, failed.msg) == (AppState.FAILED, "main[0] exited with code 3")
    assert await runner.status(running.handle) == running
    assert await runner.describe(running.handle) == RUNNING
    async with runner.logs(running.handle) as lines:
        assert sorted([line.text async for line in lines]) == ["err", "out"]


async def test_one_that_still_runs_keeps_one_uid_to_its_end(runner, jobs):
    before = (await listed(runner))["running"]
    assert before.uid == "85881fcf20f0d688"
    with pytest.raises(AppExistsError):
        await runner.submit(app("true"), app_id="running")
    assert await runner.submit(RUNNING, app_id="running") == before.handle

    await runner.cancel(before.handle)
    after = await runner.wait(before.handle)
    assert (after.state, after.uid) == (AppState.CANCELLED, before.uid)
    await runner.delete(before.handle)
    assert list(jobs) == ["failed"]
