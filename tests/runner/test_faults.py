"""Seeded faults against the Runner. `ASYNCJOBX_TEST_SEEDS=500` runs them for longer."""

import asyncio
import contextlib
import gc
import itertools
import json
import os
import random
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncjobx import (
    AppState,
    BackendUnavailableError,
    HomeError,
    LogLine,
    Notice,
    Runner,
    StatusChange,
    SubmitUnknownError,
    UnknownAppError,
)
from asyncjobx.home.index import Index, Record
from asyncjobx.plugins import Backoff
from asyncjobx.runner.logs import followed
from asyncjobx.runner.statuses import observer, packing, publisher
from asyncjobx.testing import FakeScheduler

SEEDS = range(int(os.environ.get("ASYNCJOBX_TEST_SEEDS", 6)))


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    delay = Backoff.delay
    monkeypatch.setattr(Backoff, "delay", lambda self, error=None: delay(self, error) / 100)


@types.coroutine
def cancelled_at(step, coroutine):
    """Runs `coroutine`, and cancels the task as that suspends for the `step`th time."""
    steps, resume, value = coroutine.__await__(), "send", None
    for count in itertools.count():
        try:
            request = getattr(steps, resume)(value)
        except StopIteration:
            return
        if count == step:
            asyncio.current_task().cancel()
        try:
            resume, value = "send", (yield request)
        except BaseException as error:
            resume, value = "throw", error


async def test_every_await_can_be_cancelled(new_runner, fake, app, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").touch()
    fake.on_submit = lambda job: (job.write("a\nb\n"), job.finish())
    before = asyncio.all_tasks()

    async def whole_life(runner, app_id):
        handle = await runner.submit(app, app_id=app_id, workspace=tmp_path / "code")
        async with runner.watch([handle], logs=True, last=5) as events:
            assert [e.text async for e in events if isinstance(e, LogLine)] == ["a", "b"]
        async with runner.logs(handle) as lines:
            assert [line.text async for line in lines] == ["a", "b"]
        async with runner.map([app], id_prefix=app_id) as results:
            assert [result.state async for _, result in results] == [AppState.SUCCEEDED]
        assert (await runner.wait(handle, 60)).state is AppState.SUCCEEDED
        assert await runner.describe(handle)
        await runner.cancel(handle)
        assert handle in [status.handle for status in await runner.list()]

    async def interrupted(step, runner):
        await cancelled_at(step, whole_life(runner, f"s{step}"))

    for step in itertools.count():
        async with new_runner(home=tmp_path / f"home{step}") as runner:
            first = asyncio.create_task(interrupted(step, runner))
            await asyncio.wait([first])
            await whole_life(runner, f"s{step}")
        assert fake.calls["start"] == 2 * (step + 1)
        assert asyncio.all_tasks() == before
        if not first.cancelled():
            first.result()
            break
    assert step > 15


def make_unreliable(fake, chance):
    """Replies come late, are lost after taking effect, or ask the caller to slow down."""
    scheduler = fake._scheduler

    def wrap(name):
        sound = getattr(scheduler, name)

        async def method(self, *arguments):
            await asyncio.sleep(chance.choice([0, 0, 0.003]))
            if chance.random() < 0.1:
                raise BackendUnavailableError("throttled", retry_after=0.002)
            reply = await sound(self, *arguments)
            await asyncio.sleep(chance.choice([0, 0, 0.003]))
            if chance.random() < 0.15:
                lost = SubmitUnknownError(arguments[0].handle, "lost") if name == "submit" else None
                raise lost or BackendUnavailableError("lost")
            return reply

        setattr(scheduler, name, method)

    for name in ("submit", "poll", "log_sources"):
        wrap(name)


@pytest.mark.parametrize("seed", SEEDS)
async def test_an_unreliable_backend_changes_no_result(seed, app, tmp_path, monkeypatch):
    if seed % 3:  # as with thousands of apps
        monkeypatch.setattr(packing, "KEPT_WHOLE", 0)
        monkeypatch.setattr(followed, "_IDLE_KEPT_WHOLE", seed % 3 - 1)
        monkeypatch.setattr(observer, "_REPLIES_AT_ONCE", 2)
    chance, expected, scripts = random.Random(seed), {}, []

    async def script(job):
        texts = []
        for number in range(chance.randrange(40)):
            texts.append(f"line {number // 3}")  # repeated, as counting must not go by the text
            job.write(texts[-1][:3], time_ns=(1 + number // 7) * 10**9)
            await asyncio.sleep(chance.choice([0, 0.002]))
            job.write(f"{texts[-1][3:]}\n", time_ns=(1 + number // 7) * 10**9)
            if chance.random() < 0.1:
                chance.choice([job.requeue, fake.break_logs])()
        job.start()
        job.finish(code := chance.choice([0, 3]))
        expected[job.submission.handle] = texts, AppState.FAILED if code else AppState.SUCCEEDED

    fake = FakeScheduler(
        on_submit=lambda job: scripts.append(asyncio.create_task(script(job))),
        timestamps=seed % 2,
        poll_interval=0.01,
        max_poll_interval=0.02,
        max_poll_batch=5 if seed % 3 else None,
    )
    make_unreliable(fake, chance)
    seen = {}
    async with Runner({}, tmp_path, [fake]) as runner, runner.watch(logs=True) as events:
        for number in range(20):
            while len(seen) == number:
                with contextlib.suppress(SubmitUnknownError, BackendUnavailableError):
                    events.add(handle := await runner.submit(app, "fake", app_id=f"a{number}"))
                    seen[handle] = [[], None]
        async for event in events:
            assert seen[event.handle][1] is None
            if isinstance(event, LogLine):
                seen[event.handle][0].append(event.text)
            elif isinstance(event, Notice):
                assert event.kind == "unavailable"
            elif event.status.is_terminal():
                seen[event.handle][1] = event.status.state
    assert {handle: tuple(result) for handle, result in seen.items()} == expected
    assert fake.calls["start"] == 20


async def test_a_runner_keeps_nothing_of_apps_that_are_gone(new_runner, fake, app, monkeypatch):
    monkeypatch.setattr(publisher, "_REMEMBERED", 10)
    fake.on_submit = lambda job: (job.write("a\n"), job.finish())
    async with new_runner(home=False) as runner, runner.watch(logs=True, forever=True) as events:

        async def census_after(count):
            for _ in range(count):
                events.add(await runner.submit(app))
                while not isinstance(await anext(events), StatusChange):
                    pass
                fake.jobs.clear()
            gc.collect()
            return len(gc.get_objects()), len(asyncio.all_tasks())

        objects, tasks = await census_after(50)
        later_objects, later_tasks = await census_after(1000)
    assert later_objects - objects < 200
    assert later_tasks <= tasks + 1


async def test_a_full_disk_starts_nothing_and_hides_nothing(runner, fake, app, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    fake.on_submit = lambda job: (monkeypatch.setattr(Index, "_append", full), job.finish(3))
    handle = await runner.submit(app)
    assert (await runner.wait(handle)).state is AppState.FAILED
    with pytest.raises(HomeError, match="No space"):
        await runner.submit(app, app_id="second")
    assert fake.calls["start"] == 1
    assert [status.handle for status in await runner.list()] == [handle]
    with pytest.raises(UnknownAppError):
        await runner.status("fake:///second")


async def test_a_journal_torn_anywhere_says_nothing_false(new_runner, fake, app, tmp_path):
    async with new_runner() as runner:
        fake[handle := await runner.submit(app, app_id="a")].finish(3)
        await runner.wait(handle)
    [journal] = (tmp_path / "home").rglob("*.jsonl")
    whole, states = journal.read_bytes(), []
    for size in range(len(whole) + 1):
        journal.write_bytes(whole[:size])
        record = Index(journal.parent.parent).read("a")
        states.append(record and (record.status.state if record.status else "begun"))
    assert list(dict.fromkeys(states)) == [None, "begun", AppState.SUBMITTED, AppState.FAILED]


JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["", "f", "FAILED"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["name", "roles", "state"]), inner)
    ),
    max_leaves=4,
)
SOUND = {
    "at": 1,
    "handle": "a:///a",
    "fingerprint": "f",
    "definition": {"name": "n"},
    "connection": {},
}
ENTRIES = st.builds(
    lambda kind, damage: json.dumps({"type": kind, **SOUND, **damage}).encode(),
    st.sampled_from(["begin", "accepted", "refused", "status"]),
    st.dictionaries(st.sampled_from([*SOUND, "status", "type"]), JSON, max_size=1),
)


@given(st.lists(ENTRIES | st.binary(), max_size=5))
def test_any_journal_can_be_read(tmp_path_factory, lines):
    folder = tmp_path_factory.getbasetemp() / "fuzzed"
    (folder / "a").mkdir(parents=True, exist_ok=True)
    (folder / "a" / "w.jsonl").write_bytes(b"\n".join(lines))
    assert isinstance(Index(folder).read("a"), Record | None)
