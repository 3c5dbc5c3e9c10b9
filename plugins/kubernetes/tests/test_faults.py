"""The real cluster behind a proxy that misbehaves, under load, and across a restart."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import pytest
from aiohttp import web

from asyncjobx import (
    AppDef,
    AppState,
    BackendRefusedError,
    BackendUnavailableError,
    BindMount,
    LogLine,
    Notice,
    Secret,
    StatusChange,
    SubmitUnknownError,
    UnknownAppError,
)

pytestmark = [
    pytest.mark.service("kubernetes"),
    pytest.mark.filterwarnings("ignore::asyncjobx.PlanWarning"),
]
HELD = {"kueue_queue": "team"}  # a suspended Job has no pods, so it costs next to nothing
RACE = """
import asyncio, json, multiprocessing, sys
import kubernetes_asyncio  # once, rather than in each of the eight
from asyncjobx import AppDef, AppExistsError, Role, Runner
cfg, image = json.loads(sys.argv[1])
cfg["helper_image"] = image
forking = multiprocessing.get_context("fork")
start = forking.Barrier(8)
async def submit(script):
    app = AppDef("race", [Role(n, image, entrypoint="sh", args=["-c", script]) for n in "ab"])
    async with Runner({}, home=False) as runner:
        await runner.list("kubernetes", cfg)
        start.wait()
        try:
            return script, await runner.submit(app, "kubernetes", cfg, app_id="prize")
        except AppExistsError as error:
            return "taken", error.handle
def race(script):
    return asyncio.run(submit(script))
with forking.Pool(8) as pool:
    print(json.dumps(pool.map(race, ["pwd", "id"] * 4, 1)))
"""


@pytest.fixture
async def runner(cluster, proxy):
    async with cluster.runner(kubeconfig=proxy.kubeconfig) as runner:
        yield runner


async def move(cluster, app_id, queue):
    """Changes a held app's `msg`."""
    patch = {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": queue}}}
    await cluster.call("PATCH", cluster.path("jobs", app_id, "batch/v1"), patch)


async def next_status(events, holds):
    async with asyncio.timeout(120):
        async for event in events:
            if isinstance(event, StatusChange) and holds(event.status):
                return event.status
    raise AssertionError("the watch ended")


async def control(*arguments):
    process = await asyncio.create_subprocess_exec(os.environ["ASYNCJOBX_TEST_CONTROL"], *arguments)
    assert await process.wait() == 0


async def test_one_list_and_watch_per_kind_serves_every_app(cluster, proxy, runner):
    ids = [f"app-{n}" for n in range(101)]  # too many to name in a selector
    async with cluster.runner(cluster_url=proxy.url) as other:
        submits = (other.submit(cluster.app("true"), cfg=HELD, app_id=i) for i in ids)
        handles = await asyncio.gather(*submits)

    async def no_custom_kinds(request):  # which other tests install meanwhile
        if "volcano" in request.path or "jobset" in request.path:
            return web.Response(status=404)

    proxy.intercept = no_custom_kinds
    statuses = await asyncio.gather(*map(runner.status, handles))
    assert {status.state for status in statuses} == {AppState.PENDING}
    assert sorted(request.path.rpartition("/")[2] for request in proxy.requests) == ["jobs", "pods"]

    async with runner.watch(handles) as events:
        unseen = set(handles)
        await next_status(events, lambda status: unseen.discard(status.handle) or not unseen)
        await proxy.watched("jobs", "pods")
        for app_id in ids[:5]:
            if app_id == ids[1]:  # by now every watch is up
                proxy.requests.clear()
            await move(cluster, app_id, "other")
            status = await next_status(events, lambda status: status.msg.endswith("other"))
            assert status.handle.endswith(f"/{app_id}")
        assert proxy.count("jobs") == proxy.count("pods") == 0


@pytest.mark.parametrize("in_stream", [True, False])
async def test_an_expired_watch_lists_again_and_misses_nothing(cluster, proxy, runner, in_stream):
    handles = [await runner.submit(cluster.app("true"), cfg=HELD, app_id=i) for i in ("a", "b")]
    expired = set()

    async def expire(request):
        if "watch" not in request.query or request.query["resourceVersion"] not in expired:
            return None
        gone = {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old"}
        if in_stream:
            return web.Response(text=json.dumps({"type": "ERROR", "object": gone}) + "\n")
        return web.json_response(gone, status=410)

    async with runner.watch(handles) as events:
        await next_status(events, lambda status: True)
        await proxy.watched("jobs", "pods")
        proxy.frozen = True
        await move(cluster, "a", "other")
        path = cluster.path("jobs", "b", "batch/v1")
        await cluster.call("DELETE", path, propagationPolicy="Background")
        now = await cluster.call("GET", cluster.path("jobs", api="batch/v1"))
        expired.update(map(str, range(int(now["metadata"]["resourceVersion"]))))
        proxy.intercept = expire
        proxy.end_streams()
        proxy.frozen, seen = False, {}

        def both_changed(status):
            seen[status.handle] = status
            a, b = (seen.get(handle) for handle in handles)
            return a and b and a.msg.endswith("other") and b.state is AppState.FAILED

        await next_status(events, both_changed)
        await proxy.watched("jobs", "pods")
        await move(cluster, "a", "third")
        await next_status(events, lambda status: status.msg.endswith("third"))


async def test_a_long_list_is_read_to_its_end(cluster, runner, monkeypatch):
    monkeypatch.setattr("asyncjobx_kubernetes.api.client._OBJECTS_PER_REPLY", 2)
    handles = [await runner.submit(cluster.app("true"), cfg=HELD) for _ in range(5)]
    assert {status.handle for status in await runner.list("kubernetes")} == set(handles)


async def test_the_server_filters_by_metadata(cluster, proxy, runner):
    await cluster.restore("jobs", cut_after=2)  # of team a, with no label for that
    odd = {"a key/ü": "x" * 70_000, "empty": ""}
    many = {"team": "a"} | {f"key-{n}": "" for n in range(40)}
    apps = {"a": {"team": "a"} | odd, "b": {"team": "b"}, "many": many}
    for app_id, metadata in apps.items():
        app = AppDef("test", [cluster.role("true")], metadata=metadata)
        handle = await runner.submit(app, cfg=HELD, app_id=app_id)
    sent = set()

    async def note_what_is_sent(request):
        if request.path == cluster.path("jobs", api="batch/v1") and request.method == "GET":
            reply = await proxy.forward(request)
            sent.update(job["metadata"]["name"] for job in json.loads(reply.body)["items"])
            return reply
        return web.Response(status=403) if request.method == "DELETE" else None

    proxy.intercept = note_what_is_sent
    async with cluster.runner(kubeconfig=proxy.kubeconfig) as deleter:
        with pytest.raises(BackendRefusedError):  # it leaves an outcome too long for the metadata
            await deleter.delete(handle.removesuffix("many") + "a")
    sent.clear()

    async def found(metadata):
        async with cluster.runner(kubeconfig=proxy.kubeconfig) as stranger:
            statuses = await stranger.list("kubernetes", metadata=metadata)
        return sorted(status.handle.rpartition("/")[2] for status in statuses)

    assert await found({"team": "a"}) == ["a", "many", "old"]
    assert await found(odd) == ["a"]
    assert await found({"team": "a,b"}) == []
    assert sent == {"a", "many", "old"}


async def test_throttling_is_waited_out(cluster, proxy, runner):
    loop, refused, waits = asyncio.get_running_loop(), {}, []

    async def throttle_each_once(request):
        key = request.method, request.path, "watch" in request.query
        if key not in refused:
            refused[key] = loop.time()
            hint = {"Retry-After": "1"} if request.path.endswith("services") else {}
            return web.Response(status=429, text="Too many requests.\n", headers=hint)
        if key[:2] == ("POST", cluster.path("services")):
            waits.append(loop.time() - refused[key])
        return None

    proxy.intercept = throttle_each_once
    handle = await runner.submit(cluster.app("echo one; echo two"))
    assert (await cluster.ended(runner, handle)).state is AppState.SUCCEEDED
    assert await cluster.log(runner, handle, follow=True) == (["one", "two"], [])
    assert min(waits) >= 0.99
    assert any(path.endswith("/log") for _, path, _ in refused)
    await proxy.watched("jobs", "pods")


async def test_a_reply_lost_at_any_step_starts_the_app_once(cluster, proxy, runner, monkeypatch):
    lost = set()

    async def lose_each_once(request):
        if request.method == "GET":
            return None
        key = (
            request.path,
            (await request.json())["metadata"].get("name"),
            "dryRun" in request.query,
        )
        if key in lost:
            return None
        lost.add(key)
        await proxy.forward(request)
        return web.Response(status=504, text="<html>Gateway Timeout</html>")

    proxy.intercept = lose_each_once
    monkeypatch.setenv("WORD", "b")
    env = {"WORD": Secret.from_env("WORD")}
    app = AppDef("two", [cluster.role("echo a", "a"), cluster.role("echo $WORD", "b", env=env)])
    with contextlib.suppress(SubmitUnknownError):  # eight writes may outlast one call's tries
        await runner.submit(app, app_id="once")
    handle = await runner.submit(app, app_id="once")
    assert len(lost) == 8
    assert (await cluster.ended(runner, handle)).state is AppState.SUCCEEDED
    assert await cluster.log(runner, handle) == (["a", "b"], [])
    [service] = await cluster.list("services")
    assert len(service["metadata"]["ownerReferences"]) == 2


async def test_a_claim_taken_back_under_a_launch_is_restored(cluster, proxy, runner):
    async def take_back(request):
        if request.method == "POST" and request.path.endswith("/jobs"):
            await cluster.call("DELETE", cluster.path("services", "peers-app"))

    proxy.intercept = take_back
    await runner.submit(cluster.app("true"), cfg=HELD, app_id="app")
    [service] = await cluster.list("services")
    assert [owner["name"] for owner in service["metadata"]["ownerReferences"]] == ["app"]


async def test_a_lagging_watch_hides_neither_a_submit_nor_a_delete(cluster, proxy, runner):
    first = await runner.submit(cluster.app("true"), cfg=HELD, app_id="first")
    async with runner.watch([first]) as events:
        await next_status(events, lambda status: True)
        await proxy.watched("jobs", "pods")
        await runner.cancel(first)
        await next_status(events, lambda status: status.state is AppState.CANCELLED)
    proxy.frozen = True
    await runner.delete(first)
    with pytest.raises(UnknownAppError):
        await runner.status(first)
    await runner.submit(cluster.app("false"), cfg=HELD, app_id="first")
    assert (await runner.status(first)).state is AppState.PENDING


@pytest.mark.parametrize("body", ["<html>Sign in</html>", "{}", '{"items": 7}'])
async def test_a_reply_that_is_no_list_changes_no_state(cluster, proxy, runner, body):
    handle = await runner.submit(cluster.app("true"), cfg=HELD)
    await runner.status(handle)

    async def nonsense(request):
        return web.Response(text=body)

    proxy.intercept = nonsense
    status = await runner.status(handle)
    assert (status.state, status.stale) == (AppState.PENDING, True)
    with pytest.raises((BackendUnavailableError, SubmitUnknownError)):
        await runner.submit(cluster.app("true"), cfg=HELD)


@pytest.mark.parametrize("code", [401, 403])
async def test_a_denial_is_an_outage_until_it_has_lasted(cluster, proxy, runner, monkeypatch, code):
    handle = await runner.submit(cluster.app("true"), cfg=HELD)
    await runner.status(handle)

    async def deny(request):
        return web.Response(status=code)

    proxy.intercept = deny
    status = await runner.status(handle)
    assert (status.state, status.stale) == (AppState.PENDING, True)
    async with cluster.runner(kubeconfig=proxy.kubeconfig) as never_allowed:
        with pytest.raises(BackendRefusedError, match=str(code)):
            await never_allowed.status(handle)
    monkeypatch.setattr("asyncjobx_kubernetes.api.client._DENIAL_GRACE", 0)
    with pytest.raises(BackendRefusedError, match=str(code)):
        await runner.status(handle)


async def test_300_followers_block_no_other_call(cluster, proxy, runner):
    handle = await runner.submit(cluster.app("echo started; sleep 900"))
    await cluster.printed(runner, handle, "started")
    [pod] = await cluster.list("pods")
    path = cluster.path("pods", f"{pod['metadata']['name']}/log")
    async with cluster.session.get(f"{cluster.url}{path}?timestamps=true&container=main") as reply:
        log = await reply.read()
    held = set()

    # The proxy holds the streams: kubelet would take an inotify instance of this machine for each.
    async def hold(request):
        if "follow" in request.query:
            reply = web.StreamResponse()
            await reply.prepare(request)
            held.add(id(request))
            try:
                while True:  # a silent stream would be given up, and so make room
                    await reply.write(log)
                    await asyncio.sleep(20)
            finally:
                held.discard(id(request))

    proxy.intercept = hold
    async with asyncio.timeout(120), contextlib.AsyncExitStack() as stack:
        opening = (stack.enter_async_context(runner.logs(handle, follow=True)) for _ in range(300))
        lines = await asyncio.gather(*map(anext, await asyncio.gather(*opening)))
        assert [line.text for line in lines] == ["started"] * 300
        other = await runner.submit(cluster.app("true"), cfg=HELD)
        assert (await runner.status(other)).state is AppState.PENDING
        assert await cluster.log(runner, handle) == (["started"], [])
        assert len(held) == 300


async def test_a_node_that_cannot_follow_is_polled(cluster, proxy, runner):
    async def out_of_watchers(request):
        if "follow" not in request.query:
            return None
        query = {key: value for key, value in request.query.items() if key != "follow"}
        async with cluster.session.get(cluster.url + request.path, params=query) as reply:
            complaint = b"failed to create fsnotify watcher: too many open files"
            return web.Response(body=await reply.read() + complaint)

    proxy.intercept = out_of_watchers
    handle = await runner.submit(cluster.app("echo one; sleep 1; echo two; sleep 900"))
    async with asyncio.timeout(120), runner.logs(handle, follow=True) as lines:
        assert [getattr(await anext(lines), "text", None) for _ in range(2)] == ["one", "two"]


async def test_eight_processes_race_for_one_id(cluster):
    command = [sys.executable, "-Wignore", "-c", RACE, json.dumps([cluster.cfg, cluster.image])]
    replies = json.loads(await asyncio.to_thread(subprocess.check_output, command))
    outcomes, handles = zip(*replies, strict=True)
    assert outcomes in (("pwd", "taken") * 4, ("taken", "id") * 4)
    [handle] = set(handles)
    async with cluster.runner() as runner:
        assert (await cluster.ended(runner, handle)).state is AppState.SUCCEEDED
    commands = [pod["spec"]["containers"][0]["command"][-1] for pod in await cluster.list("pods")]
    assert commands == 2 * list(set(outcomes) - {"taken"})


@pytest.mark.alone
@pytest.mark.timeout(600)  # it first waits for the others
async def test_a_watch_and_its_log_outlast_a_restart_of_the_api_server(cluster, tmp_path):
    script = "i=0; until [ -e /in/stop ]; do echo $i; i=$((i+1)); sleep 0.05; done; echo end $i"
    app = cluster.app(script, mounts=[BindMount(str(tmp_path), "/in")])
    texts, statuses, notices = [], [], []

    async def read(events, until):
        async with asyncio.timeout(200):
            async for event in events:
                if isinstance(event, LogLine):
                    texts.append(event.text)
                elif isinstance(event, Notice):
                    notices.append(event.kind)
                else:
                    statuses.append(event.status)
                if until():
                    return

    async with (
        cluster.runner() as runner,
        runner.watch([await runner.submit(app)], logs=True) as events,
    ):
        await read(events, lambda: len(texts) >= 3 and statuses[-1].state is AppState.RUNNING)
        try:
            await control("stop", "kube-apiserver")
            await read(events, lambda: statuses[-1].stale)
            assert statuses[-1].state is AppState.RUNNING
        finally:
            await control("start", "kube-apiserver")
        before = len(texts)
        await read(events, lambda: len(texts) > before + 20)
        (tmp_path / "stop").touch()
        await read(events, lambda: False)
    assert texts == [*map(str, range(len(texts) - 1)), f"end {len(texts) - 1}"]
    assert (statuses[-1].state, statuses[-1].stale) == (AppState.SUCCEEDED, False)
    assert "gap" not in notices
