"""An id can be used again, and every call stays with the run that it first saw."""

import asyncio
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from asyncjobx import (
    AppDef,
    AppExistsError,
    AppState,
    AppStatus,
    BackendUnavailableError,
    LogLine,
    Notice,
    Role,
    UnknownAppError,
    UsageError,
)
from asyncjobx.home.index import Index
from asyncjobx.runner.runner import engine_of
from asyncjobx.testing import FakeScheduler
from asyncjobx.testing.fake import _HINTS

RELEASED = Path(__file__).with_name("format-1")  # written by commit 0d3ee57
OTHER = AppDef("other", [Role("worker", entrypoint="other", env={"WHOSE": "theirs"})])


@pytest.fixture
def fake():
    """Pushes nothing and is not polled by the clock, so a test decides when a waiter looks."""
    fake = FakeScheduler(poll_interval=3600, max_poll_interval=3600)
    fake._changed = lambda *app_ids: None
    fake.on_submit = lambda job: job.start()
    cancel = fake._scheduler.cancel

    async def cancel_and_tell(self, *run):
        await cancel(self, *run)
        self.hints.add(run[0])
        self.waits.wake(_HINTS)

    fake._scheduler.cancel = cancel_and_tell
    return fake


@pytest.fixture(params=["the same home", "another home"])
async def other(request, new_runner, tmp_path):
    async with new_runner(tmp_path / ("home" if "same" in request.param else "other")) as other:
        yield other


@pytest.fixture
def waiting_on(runner):
    async def start(handle):
        waiting = asyncio.create_task(runner.wait(handle))
        for _ in range(2):  # the waiter has its first status by the second poll
            await runner.status(handle)
        return waiting

    return start


async def test_a_waiter_is_not_given_the_next_runs_success(runner, other, fake, app, waiting_on):
    handle = await runner.submit(app, app_id="a")
    first, waiting = await runner.status(handle), await waiting_on(handle)
    await other.delete(handle)
    await other.submit(OTHER, app_id="a")
    late = asyncio.create_task(runner.wait(handle))
    ended = await waiting
    assert (ended.state, ended.uid, ended.name) == (AppState.CANCELLED, first.uid, "train")
    fake[handle].finish()
    await runner.status(handle)
    assert ((await late).state, (await late).name) == (AppState.SUCCEEDED, "other")
    assert (await late).uid != first.uid


@pytest.mark.parametrize("reused", [False, True])
async def test_a_run_that_had_ended_keeps_its_outcome(
    runner, new_runner, fake, app, waiting_on, reused
):
    handle = await runner.submit(app, app_id="a")
    waiting = await waiting_on(handle)
    fake[handle].finish(3)
    async with new_runner() as other:
        await other.delete(handle)
        if reused:
            await other.submit(OTHER, app_id="a")
    [present] = await asyncio.gather(runner.status(handle), return_exceptions=True)
    assert present.name == "other" if reused else isinstance(present, UnknownAppError)
    assert (await waiting).msg == "worker[0] exited with code 3"


async def test_the_backend_tells_another_home_the_outcome(
    runner, fake, app, waiting_on, monkeypatch
):
    handle = await runner.submit(app, app_id="a")
    waiting = await waiting_on(handle)
    fake[handle].finish()
    answers = [fake[handle]._status(), BackendUnavailableError("not now")]

    async def final_status(self, app_id, uid):
        if isinstance(answer := answers.pop(), Exception):
            raise answer
        return answer

    monkeypatch.setattr(fake._scheduler, "final_status", final_status)
    fake.forget(handle)
    assert (await runner.status(handle)).stale
    assert not waiting.done()
    await runner.status(handle)
    assert (await waiting).state is AppState.SUCCEEDED
    assert [status.state for status in await runner.list()] == [AppState.SUCCEEDED]


async def test_a_followed_log_never_shows_the_next_run(runner, other, fake, app):
    handle = await runner.submit(app, app_id="a")
    fake[handle].write("first\n")
    async with runner.logs(handle, follow=True) as lines, runner.watch(handle, logs=True) as events:
        assert (await anext(lines)).text == "first"
        while not isinstance(await anext(events), LogLine):
            pass
        await other.delete(handle)
        await other.submit(OTHER, app_id="a")
        fake[handle].write("second life\n")
        await runner.status(handle)
        gap = Notice(handle, "gap", "lines may be missing: the app was deleted")
        assert [line async for line in lines] == [gap]
        notice, end = [event async for event in events]
    assert (notice, end.status.state) == (gap, AppState.CANCELLED)
    async with runner.logs(handle, cursor=lines.cursor) as again:
        notice, line = [item async for item in again]
    assert (notice.kind, line.text) == ("gap", "second life")


async def test_describe_gives_the_present_app(runner, other, fake, app):
    handle = await runner.submit(app, app_id="a")
    fake[handle].finish()
    await runner.wait(handle)
    await other.delete(handle)
    await other.submit(OTHER, app_id="a")
    assert await runner.describe(handle) == OTHER
    with pytest.raises(AppExistsError):
        await runner.submit(app, app_id="a")


async def test_a_home_lists_and_cleans_up_only_its_own_run(runner, new_runner, fake, app, tmp_path):
    handle = await runner.submit(app, app_id="a")
    async with new_runner(tmp_path / "other") as other:
        await other.delete(handle)
        await other.submit(OTHER, app_id="a")
    [listed] = await runner.list()
    assert (listed.name, listed.state) == ("train", AppState.CANCELLED)
    await runner.delete(handle, uid=listed.uid)
    assert (await runner.handles(), fake[handle].state) == ([], AppState.RUNNING)


async def test_a_submit_during_a_delete_keeps_its_record(
    runner, new_runner, fake, app, monkeypatch
):
    handle = await runner.submit(app, app_id="a")
    delete = fake._scheduler.delete

    async def delete_and_be_overtaken(self, *run):
        await delete(self, *run)
        async with new_runner() as other:
            await other.submit(OTHER, app_id="a")

    monkeypatch.setattr(fake._scheduler, "delete", delete_and_be_overtaken)
    await runner.delete(handle)
    assert [(s.name, s.state) for s in await runner.list()] == [("other", AppState.RUNNING)]


async def test_a_delete_during_a_submit_leaves_the_record(runner, fake, app, tmp_path):
    def remove_all_journals(job):
        index = Index(next((tmp_path / "home/apps").glob("*/@")))
        index.remove("a", "earlier", index.journals("a"), is_latest=True)

    fake.on_submit = remove_all_journals
    assert [await runner.submit(app, app_id="a")] == await runner.handles()


async def test_an_earlier_runs_end_seen_during_a_submit_is_not_the_new_runs(
    runner, fake, app, tmp_path
):
    def index():
        return Index(next((tmp_path / "home/apps").glob("*/@")))

    fake.on_submit = lambda job: index().note("a", AppStatus(AppState.FAILED, uid="earlier"))
    await runner.submit(app, app_id="a")
    record = index().read("a")
    assert (record.status.uid, record.has_ended) == (record.uid, False)


async def test_a_lagging_backend_does_not_cancel_the_new_run(new_runner, fake, app, monkeypatch):
    lagging = replace(fake._scheduler.capabilities, listing_lag=600)
    monkeypatch.setattr(fake._scheduler, "capabilities", lagging)
    async with new_runner() as runner:
        handle = await runner.submit(app, app_id="a")
        old = fake[handle]
        await runner.delete(handle)
        await runner.submit(OTHER, app_id="a")
        new, fake.jobs["a"] = fake[handle], old
        status = await runner.status(handle)
    assert (status.state, status.uid) == (AppState.SUBMITTED, new.submission.uid)


async def test_a_plan_that_is_scheduled_after_a_delete_is_a_new_run(runner, fake, app):
    plan = await runner.dryrun(app, cfg={"output_root": "/out"})
    plan.request["edited"] = [plan.app.roles[0].env["ASYNCJOBX_OUTPUT_DIR"]]
    first = await runner.status(await runner.schedule(plan))
    assert (await runner.status(await runner.schedule(plan))).uid == first.uid
    await runner.delete(plan.handle)
    second = await runner.status(await runner.schedule(plan))
    assert second.uid != first.uid
    assert fake[plan.handle].request["edited"] == [second.output_dir] != [first.output_dir]


@pytest.mark.parametrize("exit_code", [0, 1])
async def test_a_map_waits_for_one_run_throughout(runner, fake, app, exit_code):
    before = await runner.submit(app, app_id="before")
    async with runner.map([app] * 3, limit=1, id_prefix="t", after=before) as results:
        while "t-0" not in fake.jobs:
            await runner.status(before)
        fake[before].finish(exit_code)
        await runner.delete(before)
        await runner.submit(OTHER, app_id="before")
        fake["t-0"].finish()
        fake.on_submit = lambda job: job.finish()
        await runner.status("fake:///t-0")
        outcomes = [result async for _, result in results]
    if exit_code:
        assert [type(result) for result in outcomes[1:]] == [UsageError] * 2
    else:
        assert [fake[f"t-{n}"].submission.after for n in range(3)] == [["before"], [], []]


async def test_outcomes_of_deleted_runs_go_after_a_week(runner, app, tmp_path, monkeypatch):
    await runner.delete(await runner.submit(app))
    later = time.time() + 9 * 86_400
    monkeypatch.setattr("asyncjobx.home.deleted._today", lambda: int(later // 86_400))
    await runner.delete(await runner.submit(app))
    assert len([*(tmp_path / "home/deleted/outcomes").glob("*/*")]) == 1


async def test_a_scheduler_without_uids_is_called_as_before(new_runner, app):
    fake = FakeScheduler("old", uids=False, outputs=None, secrets=False)
    fake._scheduler.cancel = lambda self, app_id, cancel=fake._scheduler.cancel: cancel(
        self, app_id
    )
    async with new_runner(plugins=[fake]) as runner:
        handle = await runner.submit(app, "old")
        assert (await runner.status(handle)).uid is None
        assert await runner.delete(handle) is None
        assert (fake.jobs, await runner.handles()) == ({}, [])


async def test_a_released_home_and_cursor_open_whole(new_runner, fake, tmp_path):
    shutil.copytree(RELEASED / "home", tmp_path / "home")
    app = AppDef("train", [Role("worker", entrypoint="python", args=["train.py"], env={"A": "1"})])
    cfg, ended, running = {"cluster": "far", "queue": "q"}, "fake://far/ended", "fake://far/running"
    async with new_runner(home=False) as earlier:
        await earlier.submit(app, cfg=cfg, app_id="running")
    fake[running].write("one\ntwo\n")
    async with new_runner() as runner:
        failed = await runner.status(ended)
        assert (failed.msg, failed.roles[0].replicas[0].exit_code) == (
            "worker[0] exited with code 3",
            3,
        )
        fake[running]._fields["submit_time"] = failed.submit_time
        assert {s.handle: s.state for s in await runner.list()} == {
            ended: AppState.FAILED,
            running: AppState.RUNNING,
        }
        async with runner.logs(running, cursor=(RELEASED / "cursor").read_text().strip()) as lines:
            assert [line.text async for line in lines] == ["two"]
        for app_id in ("ended", "running"):
            handle = await runner.submit(app, cfg=cfg, app_id=app_id)
            assert await runner.describe(handle) == app
            await runner.delete(handle)
        assert (fake.calls["start"], await runner.handles()) == (1, [])


async def test_an_unknown_app_does_not_cost_its_place_the_recorded_options(new_runner, fake, app):
    async with new_runner() as runner:
        await runner.submit(app, cfg={"cluster": "far"})
    async with new_runner() as runner:
        backend, _ = await (await engine_of(runner)).router.route("fake://far/unknown")
    assert backend.scheduler.context.options.cluster == "far"


async def test_a_repeated_submit_runs_again_after_another_home_deleted_the_run(
    runner, new_runner, fake, app, tmp_path, monkeypatch
):
    handle = await runner.submit(app, app_id="a")
    fake[handle].finish()
    first = await runner.wait(handle)
    async with new_runner(tmp_path / "other") as other:
        await other.delete(handle)

    async def final_status(self, app_id, uid):
        return first if uid == first.uid else None

    monkeypatch.setattr(fake._scheduler, "final_status", final_status)
    await runner.submit(app, app_id="a")
    [second] = await runner.list()
    assert (fake.calls["start"], second.state) == (2, AppState.RUNNING)
    assert second.uid != first.uid
