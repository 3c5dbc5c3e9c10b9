"""One id, several runs: across homes, across an upgrade, and in the middle of a call."""

import asyncio
import contextlib
from dataclasses import replace

import pytest
from aiohttp import web

from asyncjobx import (
    AppDef,
    AppState,
    BackendRefusedError,
    BindMount,
    StatusChange,
    SubmitUnknownError,
    UnknownAppError,
)

pytestmark = [
    pytest.mark.service("kubernetes"),
    pytest.mark.filterwarnings("ignore::asyncjobx.PlanWarning"),
]
HELD = {"kueue_queue": "team"}
LONG = "echo started; sleep 900"


async def next_status(events, holds):
    async with asyncio.timeout(120):
        async for event in events:
            if isinstance(event, StatusChange) and holds(event.status):
                return event.status
    raise AssertionError("the watch ended")


async def test_an_app_of_the_first_release_is_read_repeated_cancelled_and_deleted(cluster, runner):
    app = await cluster.restore("jobs")
    [listed] = await runner.list("kubernetes")
    handle, uid = listed.handle, listed.uid
    await cluster.printed(runner, handle, "started", times=2)
    assert await runner.submit(app, "kubernetes", app_id="old") == handle
    async with cluster.runner() as stranger:
        status = await stranger.status(handle)
        assert await stranger.describe(handle) == app
    assert (status.state, status.name, status.metadata) == (AppState.RUNNING, "old", {"team": "a"})
    assert (len(uid), status.uid, status.native_id, status.output_dir) == (16, uid, "old", None)
    await runner.cancel(handle)
    status = await cluster.ended(runner, handle)
    assert (status.state, status.uid) == (AppState.CANCELLED, uid)
    assert await cluster.log(runner, handle) == (["started"] * 2, [])
    await runner.delete(handle)
    assert await cluster.jobs() == await cluster.list("services") == []
    await cluster.until_none("pods")


async def test_a_launch_that_the_first_release_began_is_completed(cluster, runner):
    app = await cluster.restore("jobs", cut_after=2)
    [before] = await runner.list("kubernetes")
    await runner.submit(app, "kubernetes", app_id="old")
    await cluster.printed(runner, before.handle, "started", times=2)
    assert (await runner.status(before.handle)).uid == before.uid


async def test_describe_gives_the_present_app_after_another_home_has_replaced_it(cluster, tmp_path):
    async with cluster.runner(home=tmp_path / "a") as a, cluster.runner(home=tmp_path / "b") as b:
        handle = await a.submit(cluster.app("true", env={"OF": "a"}), cfg=HELD, app_id="train")
        first = await a.status(handle)
        assert (await a.describe(handle)).roles[0].env == {"OF": "a"}
        await b.delete(handle)
        await b.submit(cluster.app("true", env={"OF": "b"}), cfg=HELD, app_id="train")
        assert (await a.describe(handle)).roles[0].env == {"OF": "b"}
        assert (await a.status(handle)).uid == (await b.status(handle)).uid != first.uid


@pytest.mark.parametrize("route", ["event", "watch"])
async def test_a_waiter_in_another_home_learns_how_a_deleted_run_ended(cluster, proxy, route):
    """The waiter is answered only once each run has ended and is deleted."""
    folder, answering = cluster.folder, asyncio.Event()
    gate = {"mounts": [BindMount(str(folder), "/in")]}
    script = "until [ -e /in/go ]; do sleep 0.1; done; exit "
    apps = {
        "good": AppDef("two", [cluster.role(script + "0", name, **gate) for name in "ab"]),
        "bad": cluster.app(script + "3", env={"PRIVATE": "not-for-traces"}, **gate),
        "endless": cluster.app(LONG),
    }

    async def stall(request):
        if "watch" in request.query:
            return web.Response(status=403) if route == "event" else None
        await answering.wait()
        if route == "watch" and request.path.endswith("/events"):
            return web.Response(status=403)
        return None

    answering.set()
    proxy.intercept = stall
    async with (
        cluster.runner(home=folder / "a", kubeconfig=proxy.kubeconfig) as waiter,
        cluster.runner(home=folder / "b", cluster_url=proxy.url) as owner,
    ):
        handles = [await owner.submit(app, app_id=app_id) for app_id, app in apps.items()]
        async with waiter.watch(handles) as events:
            latest = {}

            def all_are(holds):
                def note(status):
                    latest[status.handle] = status
                    return len(latest) == 3 and all(map(holds, latest.values()))

                return note

            await next_status(events, all_are(lambda status: status.state is AppState.RUNNING))
            if route == "watch":
                await proxy.watched("jobs", "pods")
            answering.clear()
            proxy.flowing.clear()
            (folder / "go").touch()
            ends = [await cluster.ended(owner, handle) for handle in handles[:2]]
            await asyncio.gather(*map(owner.delete, handles))
            await owner.submit(cluster.app("true"), cfg=HELD, app_id="bad")
            proxy.flowing.set()
            answering.set()
            await next_status(events, all_are(lambda status: status.is_terminal()))
    good, bad, endless = map(latest.get, handles)
    assert [good, bad] == [replace(end, options=None, source=None) for end in ends]
    assert (good.state, bad.msg) == (AppState.SUCCEEDED, "main[0] exited with code 3")
    assert endless.state is AppState.CANCELLED
    traces = await cluster.list("events", fieldSelector="reason=Deleted")
    assert len(traces) == 3
    assert "not-for-traces" not in str(traces)


async def test_an_app_that_is_half_deleted_keeps_its_outcome(cluster, proxy):
    async def refuse_the_second_job(request):
        if request.method == "DELETE" and "/jobs/two-" in request.path:
            return web.Response(status=403)
        return None

    async with cluster.runner(kubeconfig=proxy.kubeconfig) as runner:
        app = AppDef("two", [cluster.role("true", name) for name in "ab"])
        handle = await runner.submit(app, app_id="two")
        ended = await cluster.ended(runner, handle)
        proxy.intercept = refuse_the_second_job
        with pytest.raises(BackendRefusedError, match="403"):
            await runner.delete(handle)
    proxy.intercept = None
    assert len(await cluster.jobs()) == 1
    async with cluster.runner(kubeconfig=proxy.kubeconfig) as stranger:
        assert await stranger.status(handle) == replace(ended, options=None, source=None)
        await stranger.delete(handle)
    assert await cluster.jobs() == await cluster.list("services") == []


@pytest.mark.parametrize(
    ("call", "method"),
    [("cancel", "PATCH"), ("delete", "GET"), ("delete", "PATCH"), ("delete", "DELETE")],
)
async def test_an_id_that_changes_hands_during_a_call_is_left_alone(cluster, proxy, call, method):
    """The other app is the same one, so that only uids tell the two apart."""
    app, successor = cluster.app("true"), []

    async def objects():
        found = [*await cluster.jobs(), *await cluster.list("services")]
        keys = ("uid", "labels", "annotations")
        return [(each["spec"], *map(each["metadata"].get, keys)) for each in found]

    async def hand_over(request):
        due = request.method == method and (method != "GET" or request.path.endswith("/services"))
        if due and not successor:
            successor.append(None)
            await other.delete(handle)
            await other.submit(app, cfg=HELD, app_id="app")
            successor[:] = await objects()

    async with (
        cluster.runner(kubeconfig=proxy.kubeconfig) as runner,
        cluster.runner(cluster_url=proxy.url) as other,
    ):
        handle = await runner.submit(app, cfg=HELD, app_id="app")
        if call == "delete":
            await runner.cancel(handle)
            await cluster.ended(runner, handle)
        proxy.intercept = hand_over
        await getattr(runner, call)(handle)
        assert len(successor) == 2
        assert await objects() == successor
        assert (await other.status(handle)).state is AppState.PENDING


async def test_deleting_an_unknown_id_spares_a_launch_that_ends_meanwhile(cluster, proxy, runner):
    app = cluster.app("true")

    async def lose_the_job(request):
        is_job = request.method == "POST" and request.path.endswith("/jobs")
        return web.Response(status=503, headers={"Retry-After": "0"}) if is_job else None

    async def finish_the_launch(request):
        if request.method == "DELETE":
            await runner.submit(app, cfg=HELD, app_id="app")

    async with cluster.runner(kubeconfig=proxy.kubeconfig) as flaky:
        proxy.intercept = lose_the_job
        with pytest.raises(SubmitUnknownError) as cut:
            await flaky.submit(app, cfg=HELD, app_id="app")
        proxy.intercept = finish_the_launch
        with contextlib.suppress(UnknownAppError):
            await flaky.delete(cut.value.handle)
    assert len(await cluster.jobs()) == len(await cluster.list("services")) == 1


async def test_a_lagging_watch_does_not_bring_back_an_earlier_run(cluster, proxy):
    async with (
        cluster.runner(kubeconfig=proxy.kubeconfig) as reader,
        cluster.runner(cluster_url=proxy.url) as other,
    ):
        handle = await other.submit(cluster.app("true"), cfg=HELD, app_id="app")
        async with reader.watch([handle]) as events:
            first = await next_status(events, lambda status: True)
            await proxy.watched("jobs", "pods")
        proxy.frozen = True
        await other.delete(handle)
        await other.submit(cluster.app("true"), cfg=HELD, app_id="app")
        [listed] = await reader.list("kubernetes")
        assert (await reader.status(handle)).uid == listed.uid != first.uid
