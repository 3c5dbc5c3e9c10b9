"""What must stay flat as apps multiply, counted and never timed. See benchmarks/ for the rest."""

import asyncio
import gc
from collections import Counter
from types import SimpleNamespace

import pytest

from asyncjobx import AppState, LogLine, StatusChange
from asyncjobx.plugins import LogIdle
from asyncjobx.plugins.tracking.writers import Writer
from asyncjobx.runner import tasks
from asyncjobx.runner.logs import followed, outbox
from asyncjobx.runner.statuses import observer, packing, publisher
from asyncjobx.testing import FakeScheduler

APPS = 300


@pytest.fixture
async def runner(new_runner):
    async with new_runner(home=False) as runner:
        yield runner


@pytest.fixture
async def handles(runner, app):
    return await asyncio.gather(*(runner.submit(app) for _ in range(APPS)))


@pytest.fixture
async def busiest_turn(fake):
    """The most calls of each kind that the backend got in one turn of the event loop."""
    most, loop = {}, asyncio.get_running_loop()

    def count(before):
        nonlocal next_count
        for method, calls in (fake.calls - before).items():
            most[method] = max(calls, most.get(method, 0))
        next_count = loop.call_soon(count, fake.calls.copy())

    next_count = loop.call_soon(count, fake.calls.copy())
    yield most
    next_count.cancel()


async def read_lines(events, count):
    while count:
        count -= isinstance(await anext(events), LogLine)


async def test_quiet_logs_hold_no_task(runner, fake, handles, until):
    before = len(asyncio.all_tasks())
    async with runner.watch(handles, logs=True) as events:
        for _ in range(2):
            for handle in handles:
                fake[handle].write("line\n")
            await read_lines(events, APPS)
            await until(lambda: len(asyncio.all_tasks()) <= before + 2)  # the observer's


@pytest.fixture
def as_with_thousands(monkeypatch):
    monkeypatch.setattr(packing, "KEPT_WHOLE", 0)
    monkeypatch.setattr(publisher, "_REMEMBERED", 0)
    monkeypatch.setattr(followed, "_IDLE_KEPT_WHOLE", 0)


async def test_a_quiet_app_is_few_objects(runner, fake, handles, as_with_thousands, until):
    def census():
        for _ in range(2):  # nested tuples are let go one level at a time
            gc.collect()
        return len(gc.get_objects())

    for handle in handles:
        fake[handle].write("one\ntw")
    await runner.list()
    before, running = census(), len(asyncio.all_tasks())
    async with runner.watch(handles, logs=True) as events:
        await read_lines(events, APPS)
        await until(lambda: fake.calls["logs"] >= 2 * APPS)
        await until(lambda: len(asyncio.all_tasks()) <= running + 2)
        assert census() - before < 5 * APPS  # three for each app, with the scheduler's future
        for handle in handles:
            fake[handle].write("o\nthree")
            fake[handle].finish()
        rest = {handle: [] for handle in handles}
        async for event in events:
            rest[event.handle].append(getattr(event, "text", None) or event.status.state)
    assert all(seen == ["two", "three", AppState.SUCCEEDED] for seen in rest.values())


@pytest.mark.parametrize("fake", [FakeScheduler(max_poll_batch=100)])
async def test_a_big_poll_is_made_in_batches(runner, fake, handles):
    await runner.status(handles[0])
    fake.calls.clear()
    statuses = await asyncio.gather(*map(runner.status, handles))
    assert [status.handle for status in statuses] == handles
    assert fake.calls["poll"] == APPS // 100


async def test_the_parts_of_a_poll_share_a_time_slice(runner, fake, handles, monkeypatch):
    """By this clock, a part takes half a slice."""
    published, turn = Counter(), 0
    publish, loop = publisher.Publisher.publish, asyncio.get_running_loop()

    def counted(self, *arguments):
        published[turn] += 1
        return publish(self, *arguments)

    def next_turn():
        nonlocal turn, ticking
        turn, ticking = turn + 1, loop.call_soon(next_turn)

    clock = SimpleNamespace(monotonic=lambda: published.total() * tasks.TIME_SLICE / 20)
    monkeypatch.setattr(tasks, "time", clock)
    monkeypatch.setattr(observer, "_REPLIES_AT_ONCE", 10)
    monkeypatch.setattr(publisher.Publisher, "publish", counted)
    ticking = loop.call_soon(next_turn)
    await asyncio.gather(*map(runner.status, handles))
    ticking.cancel()
    assert published.total() == APPS
    assert max(published.values()) <= 30


async def test_bursts_are_spread_over_turns_of_the_loop(runner, fake, app, busiest_turn):
    fake.on_submit = lambda job: job.write("line\n")
    fake.calls.clear()

    class Counted(type(app.roles[0])):
        def pre_proc(self, scheduler, plan):
            fake.calls["plan"] += 1
            return plan

    app.roles[0].__class__ = Counted
    handles = await asyncio.gather(*(runner.submit(app) for _ in range(APPS)))
    async with runner.watch(handles, logs=True) as events:
        await read_lines(events, APPS)
        for handle in handles:
            fake[handle].finish()
        assert len([event async for event in events if event.status.is_terminal()]) == APPS
    assert max(busiest_turn[kind] for kind in ("plan", "log_sources", "logs")) <= 64


async def test_a_stalled_reader_stops_the_reads_of_all_sources(runner, fake, handles, monkeypatch):
    monkeypatch.setattr(outbox, "_FULL", 10_000)
    for handle in handles:
        fake[handle].write("x" * 10_000 + "\n")
    async with runner.watch(handles, logs=True) as events:
        for _ in range(APPS):
            await runner.status(handles[0])
        assert 0 < fake.calls["logs"] <= 64
        await read_lines(events, APPS)


@pytest.mark.parametrize("kept_whole", [0, 1])
async def test_a_stream_that_closes_lets_go_of_idle_sources(
    runner, fake, app, monkeypatch, until, kept_whole
):
    monkeypatch.setattr(followed, "_IDLE_KEPT_WHOLE", kept_whole)
    waits = []

    async def logs(self, request):
        waits.append(asyncio.get_running_loop().create_future())
        yield LogIdle(waits[-1])

    monkeypatch.setattr(fake._scheduler, "logs", logs)
    fake.on_submit = lambda job: job.start()
    async with runner.watch(await runner.submit(app), logs=True) as events:
        assert isinstance(await anext(events), StatusChange)
        await until(lambda: len(waits) == 2)
        waits[0].set_result(None)
        await until(lambda: len(waits) == 3)
    assert [wait.cancelled() for wait in waits] == [False, True, True]


async def test_a_stream_that_is_cancelled_as_it_closes_lets_go_of_all(runner, fake, handles):
    async def watch():
        async with runner.watch(handles, logs=True) as events:
            await read_lines(events, APPS)
            asyncio.get_running_loop().call_soon(watching.cancel)

    for handle in handles:
        fake[handle].write("line\n")
    watching = asyncio.create_task(watch())
    await asyncio.wait([watching])
    assert watching.cancelled()
    fake.calls.clear()
    for handle in handles:
        fake[handle].write("unread\n")
        fake[handle].finish()
    await runner.wait(handles[-1])
    assert fake.calls["logs"] == 0


async def test_a_submit_with_a_generated_id_starts_no_tracker_thread(new_runner, app, monkeypatch):
    writes = []
    monkeypatch.setattr(Writer, "put", writes.append)
    async with new_runner() as runner:
        await runner.submit(app)
        assert not writes
        await runner.submit(app, app_id="chosen")  # an earlier run may have had this id
        assert writes
