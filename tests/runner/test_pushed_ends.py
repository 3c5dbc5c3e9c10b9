"""`changes()` may push a run's final status. That saves a poll only where it cannot mislead."""

import asyncio
from dataclasses import replace

import pytest

from asyncjobx import AppDef, AppState, Role
from asyncjobx.testing import FakeScheduler

OTHER = AppDef("other", [Role("worker", entrypoint="other")])


@pytest.fixture
def fake():
    """It pushes only what a test gives to `push`, and `gate` holds back the replies to polls."""
    fake = FakeScheduler(poll_interval=3600, max_poll_interval=3600, on_submit=lambda j: j.start())
    fake.pushes, fake.gate, poll = asyncio.Queue(), asyncio.Lock(), fake._scheduler.poll

    async def changes(self):
        while True:
            yield await fake.pushes.get()
            fake.pushes.task_done()

    async def slow_poll(self, app_ids):
        replies = await poll(self, app_ids)
        async with fake.gate:
            return replies

    fake._scheduler.changes, fake._scheduler.poll = changes, slow_poll
    return fake


async def push(fake, changed):
    fake.pushes.put_nowait(changed)
    await fake.pushes.join()


@pytest.fixture
async def waiting(runner, app):
    """A wait that is bound to the first run of `a`."""
    task = asyncio.create_task(runner.wait(await runner.submit(app, app_id="a")))
    for _ in range(3):
        await runner.status("fake:///a")
    return task


@pytest.fixture
def reuse(fake, new_runner, tmp_path):
    """Fails `a`, has another home give its id to a new run, and returns the first one's end."""

    async def replace_run():
        fake["a"].finish(3)
        end = fake["a"]._status()
        fake.forget("a")
        async with new_runner(tmp_path / "other") as other:
            await other.submit(OTHER, app_id="a")
        return end

    return replace_run


@pytest.fixture
def hold_a_poll(runner, fake, until):
    """Starts a `status` whose reply is read now, and comes once `fake.gate` is released."""

    async def start(handle):
        await fake.gate.acquire()
        polls, asking = fake.calls["poll"], asyncio.create_task(runner.status(handle))
        await until(lambda: fake.calls["poll"] > polls)
        return asking

    return start


async def test_a_pushed_end_needs_no_poll(runner, fake, waiting):
    fake["a"].finish(3)
    fake.calls.clear()
    await push(fake, {"a": fake["a"]._status()})
    ended = await waiting
    assert not fake.calls["poll"]
    assert ended.state is AppState.FAILED
    assert ended == await runner.status("fake:///a")


@pytest.mark.parametrize(
    "edit",
    [
        lambda end: None,
        lambda end: replace(end, state=AppState.PENDING),
        lambda end: replace(end, state=AppState.FAILED, uid="another"),
        lambda end: replace(end, state=AppState.FAILED, uid=None),
    ],
)
async def test_anything_else_that_is_pushed_is_polled(fake, waiting, edit):
    fake["a"].finish()
    await push(fake, {"a": edit(fake["a"]._status())})
    assert (await waiting).state is AppState.SUCCEEDED


@pytest.mark.parametrize("push_is_first", [False, True])
@pytest.mark.parametrize("call", ["status", "wait"])
async def test_a_later_call_never_gets_the_pushed_run(
    runner, fake, app, waiting, reuse, hold_a_poll, call, push_is_first
):
    """The held poll makes the push and the call fall into one round."""
    held = await hold_a_poll(await runner.submit(app, app_id="b"))
    end = await reuse()
    fake["a"].finish()
    if push_is_first:
        await push(fake, {"a": end})
    late = asyncio.create_task(getattr(runner, call)("fake:///a"))
    await asyncio.sleep(0)
    if not push_is_first:
        await push(fake, {"a": end})
    fake.gate.release()
    await held
    assert ((await late).name, (await late).state) == ("other", AppState.SUCCEEDED)
    assert (await waiting).uid == end.uid


async def test_a_push_that_a_poll_has_overtaken_is_ignored(runner, fake, waiting, reuse):
    end = await reuse()
    late = asyncio.create_task(runner.wait("fake:///a"))
    await waiting
    await runner.status("fake:///a")
    await push(fake, {"a": end})
    assert (await runner.status("fake:///a")).state is AppState.RUNNING
    fake["a"].finish()
    await push(fake, {"a": fake["a"]._status()})
    assert ((await late).name, (await late).state) == ("other", AppState.SUCCEEDED)


async def test_a_late_push_does_not_hide_the_runners_own_next_run(new_runner, fake, app):
    """With no home, only the Runner's memory can answer in an outage."""
    async with new_runner(home=False) as runner, runner.watch([], forever=True) as events:
        events.add(handle := await runner.submit(app, app_id="a"))
        await anext(events)
        await runner.status(handle)
        fake["a"].finish(3)
        end = fake["a"]._status()
        fake.forget("a")
        await runner.submit(OTHER, app_id="a")
        await push(fake, {"a": end})
        assert (await anext(events)).status.uid == end.uid
        with fake.outage():
            assert (await runner.status(handle)).name == "other"


async def test_a_reply_that_a_push_has_overtaken_does_not_undo_the_end(
    runner, fake, waiting, hold_a_poll
):
    held = await hold_a_poll("fake:///a")
    fake["a"].finish()
    await push(fake, {"a": fake["a"]._status()})
    fake.gate.release()
    assert (await held).state is AppState.RUNNING
    assert (await waiting).state is AppState.SUCCEEDED
    fake.forget("a")
    assert (await runner.status("fake:///a")).state is AppState.SUCCEEDED
