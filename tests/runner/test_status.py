import asyncio

import anyio
import pytest

from asyncjobx import (
    AppState,
    AppStatusError,
    BackendRefusedError,
    BackendUnavailableError,
    CallEvent,
    Notice,
    Runner,
    RunnerClosedError,
    StatusChange,
    UnknownAppError,
    UsageError,
    WaitTimeoutError,
)
from asyncjobx.plugins import hookimpl
from asyncjobx.testing import FakeScheduler


async def test_concurrent_calls_share_a_poll(runner, fake, app):
    handles = await asyncio.gather(*(runner.submit(app) for _ in range(300)))
    statuses = await asyncio.gather(*map(runner.status, handles))
    assert [status.handle for status in statuses] == handles
    assert fake.calls["poll"] <= 2


async def test_wait_gives_the_failure(runner, fake, app):
    handle = await runner.submit(app)
    for timeout in (0, 0.05):
        with pytest.raises(WaitTimeoutError, match=handle):
            await runner.wait(handle, timeout)
    waiting = asyncio.create_task(runner.wait(handle))
    fake[handle].finish(3)
    with pytest.raises(AppStatusError, match=r"FAILED: worker\[0\] exited with code 3"):
        (await waiting).raise_for_status()
    assert (await runner.wait(handle, 0)).state is AppState.FAILED


async def test_polls_repair_what_is_not_pushed(app, until):
    fake = FakeScheduler(poll_interval=0.01, max_poll_interval=0.02)
    async with Runner({}, False, [fake]) as runner:
        handle = await runner.submit(app, "fake")
        waiting = asyncio.create_task(runner.wait(handle))
        await until(lambda: fake.calls["poll"])
        fake[handle].state = AppState.SUCCEEDED
        assert (await waiting).state is AppState.SUCCEEDED


async def test_an_unknown_app_is_an_error_everywhere(runner):
    for call in (runner.status, runner.wait, runner.cancel, runner.delete, runner.describe):
        with pytest.raises(UnknownAppError, match="fake:///nope"):
            await call("fake:///nope")


async def test_an_outage_is_stale_even_in_a_new_process(new_runner, fake, app):
    async with new_runner() as runner:
        handle = await runner.submit(app)
        fake[handle].start()
        await runner.status(handle)
    with fake.outage():
        fake[handle].finish()
        async with new_runner() as runner:
            for status in (await runner.status(handle), *await runner.list()):
                assert (status.state, status.stale) == (AppState.RUNNING, True)
        async with new_runner(home=False) as runner:
            with pytest.raises(BackendUnavailableError):
                await runner.status(handle)


async def test_a_watch_goes_through_an_outage(runner, fake, app):
    handle = await runner.submit(app)
    async with runner.watch([handle]) as events:
        assert (await anext(events)).status.state is AppState.PENDING
        with fake.outage():
            stale, notice = await anext(events), await anext(events)
            fake[handle].finish()
        [final] = [event async for event in events]
    assert (stale.status.state, stale.status.stale) == (AppState.PENDING, True)
    assert notice == Notice(handle, "unavailable", "fake is down")
    assert (final.status.state, final.status.stale) == (AppState.SUCCEEDED, False)


@pytest.mark.parametrize("home", [{}, {"home": False}])
async def test_a_lost_outcome_is_a_failure(new_runner, fake, app, home):
    async with new_runner(**home) as runner:
        handle = await runner.submit(app)
        fake.forget(handle)
        status = await runner.wait(handle)
        assert status.state is AppState.FAILED
        assert "outcome" in status.msg
        assert await runner.status(handle) == status


async def test_an_app_that_is_not_listed_yet_is_not_lost(app):
    fake = FakeScheduler(listing_lag=600)
    async with Runner({}, False, [fake]) as runner:
        handle = await runner.submit(app, "fake")
        fake.forget(handle)
        assert (await runner.status(handle)).state is AppState.SUBMITTED


async def test_a_slow_reader_gets_the_first_status_and_the_last(runner, fake, app):
    handle = await runner.submit(app)
    async with runner.watch([handle, handle]) as events:
        for _ in range(50):
            await runner.status(handle)
            fake[handle].requeue()
        fake[handle].finish()
        seen = [event.status async for event in events]
    assert [(s.state, s.num_restarts) for s in (seen[0], seen[-1])] == [
        (AppState.PENDING, 0),
        (AppState.SUCCEEDED, 50),
    ]
    assert len(seen) <= 3


async def test_one_apps_trouble_is_a_notice(runner, fake, app):
    fake.on_submit = lambda job: job.finish()
    handle = await runner.submit(app)
    async with runner.watch(["fake:///nope", "absent:///a", handle]) as events:
        seen = {e.handle: e.kind if isinstance(e, Notice) else e.status.state async for e in events}
    assert seen == {"fake:///nope": "unknown", "absent:///a": "error", handle: AppState.SUCCEEDED}


async def test_forever_takes_more_apps(runner, fake, app):
    fake.on_submit = lambda job: job.finish()
    async with runner.watch(forever=True) as events:
        for _ in range(3):
            events.add(handle := await runner.submit(app))
            assert (await anext(events)).handle == handle
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.01)


async def test_delete_shows_watchers_a_cancellation(runner, fake, app):
    handle = await runner.submit(app)
    async with runner.watch([handle]) as events:
        await anext(events)
        await runner.delete(handle)
        assert [event.status.state async for event in events] == [AppState.CANCELLED]
    assert (fake.jobs, await runner.list()) == ({}, [])


async def test_list(runner, new_runner, fake, app):
    first = await runner.submit(app)
    app.name = "a[b]"
    second = await runner.submit(app, cfg={"cluster": "far"})
    await runner.cancel(first)
    async with new_runner(home=False) as other:
        third = await other.submit(app)

    async def handles(*args, **filters):
        return [status.handle for status in await runner.list(*args, **filters)]

    assert await handles() == [first, second]
    assert await handles(state="cancelled") == await handles(name="tr*") == [first]
    assert await handles(name="a[b]", state=[AppState.PENDING]) == [second]
    assert third in await handles("fake")
    with pytest.raises(UsageError, match="RUNNING"):
        await runner.list(state="running-ish")
    for call in (runner.list, runner.handles):
        with pytest.raises(UsageError, match="since: expected a datetime"):
            await call(since="2026-01-01")


async def test_list_survives_an_uninstalled_plugin_and_a_torn_journal(new_runner, app, tmp_path):
    async with new_runner() as runner:
        handle = await runner.submit(app)
    [journal] = (tmp_path / "home").rglob("*.jsonl")
    with journal.open("a") as file:
        file.write('\n{"type": "status", "at": 1e10, "sta')
    async with Runner({}, tmp_path / "home") as runner:
        [status] = await runner.list()
    assert (status.handle, status.state, status.stale) == (handle, AppState.SUBMITTED, True)


async def test_a_runner_is_entered_and_closed_in_different_tasks(new_runner, fake, app):
    before, runner = asyncio.all_tasks(), new_runner()
    await asyncio.create_task(runner.__aenter__())
    handle = await runner.submit(app)
    events = await runner.watch([handle], logs=True).__aenter__()
    await anext(events)
    pending = [asyncio.create_task(call) for call in (runner.wait(handle), anext(events))]
    await runner.status(handle)
    await asyncio.create_task(runner.aclose())
    for call in (*pending, runner.status(handle)):
        with pytest.raises(RunnerClosedError):
            await call
    assert asyncio.all_tasks() == before
    assert fake[handle].state is AppState.PENDING


async def test_leaving_by_exception_or_cancellation_cleans_up(new_runner, app):
    before = asyncio.all_tasks()
    with pytest.raises(KeyError):
        async with new_runner() as runner, runner.watch([await runner.submit(app)], logs=True):
            raise KeyError
    with anyio.CancelScope() as scope:
        async with (
            new_runner() as runner,
            runner.watch(await runner.handles(), logs=True) as events,
        ):
            async for _ in events:
                scope.cancel()
    assert scope.cancelled_caught
    assert asyncio.all_tasks() == before


async def test_closing_in_a_cancelled_scope_keeps_the_error_that_ended_the_block(new_runner, app):
    before = asyncio.all_tasks()
    with pytest.raises(KeyError), anyio.CancelScope() as scope:
        async with new_runner() as runner, runner.watch([await runner.submit(app)], logs=True):
            scope.cancel()
            raise KeyError
    assert asyncio.all_tasks() == before


async def test_the_event_hook_hears_calls_and_changes(new_runner, fake, app, caplog):
    heard = []

    class Listener:
        @hookimpl
        def asyncjobx_event(self, event):
            heard.append(event)

    class Faulty:
        @hookimpl
        def asyncjobx_event(self):
            raise RuntimeError

    async with new_runner(plugins=[Faulty(), Listener()]) as runner:
        handle = await runner.submit(app)
        fake[handle].finish()
        await runner.wait(handle)
        with pytest.raises(UnknownAppError) as error:
            await runner.cancel("fake:///nope")
    calls = [event for event in heard if isinstance(event, CallEvent)]
    assert [(c.api, c.scheduler, c.handle, c.error) for c in calls] == [
        ("submit", "fake", handle, None),
        ("wait", "fake", handle, None),
        ("cancel", "fake", "fake:///nope", error.value),
    ]
    assert all(call.duration > 0 for call in calls)
    assert [e.status.state for e in heard if isinstance(e, StatusChange)] == [AppState.SUCCEEDED]
    assert caplog.text.count("faulty") == 1


async def test_an_end_between_the_first_poll_and_the_first_push_is_seen(app, monkeypatch):
    fake = FakeScheduler(poll_interval=3600, max_poll_interval=3600)
    poll = fake._scheduler.poll

    async def poll_then_end(self, app_ids):
        statuses = await poll(self, app_ids)
        if fake.calls["poll"] == 2:
            fake["a"].finish()
        return statuses

    monkeypatch.setattr(fake._scheduler, "poll", poll_then_end)
    async with Runner({}, False, [fake]) as runner:
        handle = await runner.submit(app, "fake", app_id="a")
        async with asyncio.timeout(60), runner.logs(handle, follow=True) as lines:
            assert [line async for line in lines] == []


async def test_a_passing_refusal_ends_no_wait(app, monkeypatch):
    fake = FakeScheduler(poll_interval=0.001, max_poll_interval=0.001)
    poll, refusals = fake._scheduler.poll, asyncio.Queue()

    async def answers_once(self, app_ids):
        if not fake.calls["poll"]:
            return await poll(self, app_ids)
        refusals.put_nowait(1)
        raise BackendRefusedError("not now")

    monkeypatch.setattr(fake._scheduler, "poll", answers_once)
    async with Runner({"scheduler": "fake"}, home=False, plugins=[fake]) as runner:
        waiting = asyncio.create_task(runner.wait(await runner.submit(app)))
        for _ in range(5):
            await refusals.get()
        assert not waiting.done()
        monkeypatch.setattr("asyncjobx.runner.statuses.watched._REFUSAL_GRACE", 0)
        with pytest.raises(BackendRefusedError, match="not now"):
            await waiting
