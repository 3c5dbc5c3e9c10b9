"""Listing and watching by metadata, whoever submitted the apps."""

import asyncio
import dataclasses
import os

import pytest

from asyncjobx import (
    AppDef,
    AppState,
    AppStatus,
    BackendRefusedError,
    BackendUnavailableError,
    CallEvent,
    InvalidAppError,
    InvalidOptionError,
    LogLine,
    Role,
    StatusChange,
    UnknownAppError,
    UsageError,
)
from asyncjobx.plugins import hookimpl, option
from asyncjobx.runner.streams import discovery, event_stream
from asyncjobx.sync import get_runner
from asyncjobx.testing import FakeScheduler

A = {"team": "a"}


@pytest.fixture
def fake():
    return FakeScheduler(poll_interval=0.005)


@pytest.fixture
async def stranger(new_runner):
    """A Runner that shares only the backend."""
    async with new_runner(home=False) as runner:
        yield runner


async def submit(runner, app_id, **metadata):
    app = AppDef("train", [Role("worker", entrypoint="true")], metadata)
    return await runner.submit(app, app_id=app_id)


def ids(statuses):
    return [status.handle.rpartition("/")[2] for status in statuses]


async def take(events):
    event = await asyncio.wait_for(anext(events), 60)
    if isinstance(event, StatusChange):
        return f"{ids([event])[0]} {event.status.state}"
    return event.text if isinstance(event, LogLine) else event.kind


async def test_a_listing_keeps_the_apps_that_have_every_value(runner, stranger, fake):
    await submit(runner, "a1", team="a", stage="test")
    await submit(runner, "a2", team="a")
    await submit(runner, "b", team="A", stage="")
    await submit(runner, "none")
    for reader, scheduler in (runner, None), (stranger, "fake"):
        for metadata, expected in [
            (A, ["a1", "a2"]),
            (A | {"stage": "test"}, ["a1"]),
            ({"stage": ""}, ["b"]),
            ({"team": "*"}, []),
            ({}, ["a1", "a2", "b", "none"]),
        ]:
            assert ids(await reader.list(scheduler, metadata=metadata)) == expected
    with get_runner(config={}, home=False, plugins=[fake]) as blocking:
        assert [app.app_id for app in blocking.list("fake", metadata=A)] == ["a1", "a2"]


@pytest.mark.parametrize("metadata", [{"team": None}, {"team": 1}, {1: "a"}, "team=a", ""])
async def test_only_text_is_a_filter(runner, metadata):
    with pytest.raises(UsageError, match="metadata"):
        await runner.list("fake", metadata=metadata)
    with pytest.raises(UsageError, match="metadata"):
        runner.watch(metadata=metadata)


async def test_the_server_is_given_the_filter_and_is_not_trusted(runner, fake):
    asked = []

    async def list_matching(self, metadata):
        asked.append(metadata)
        return await self.list()

    fake._scheduler.list_matching = list_matching
    await submit(runner, "a", team="a")
    await submit(runner, "b", team="b")
    assert (ids(await runner.list("fake", metadata=A)), asked) == (["a"], [A])


async def test_unread_metadata_comes_from_the_home_or_is_warned_of(runner, stranger, fake, caplog):
    await submit(runner, "a", team="a")
    fake["a"]._status = lambda: AppStatus(AppState.UNKNOWN, msg="its record is damaged")
    assert ids(await runner.list("fake", metadata=A)) == ["a"]
    assert not caplog.text
    assert await stranger.list("fake", metadata=A) == []
    assert "metadata cannot be read: fake:///a" in caplog.text


async def test_the_home_is_filtered_in_an_outage(runner, new_runner, fake):
    await submit(runner, "a", team="a")
    await submit(runner, "b", team="b")
    with fake.outage():
        async with new_runner() as later:
            assert ids(await later.list(metadata=A)) == ["a"]
        assert (await runner.status("fake:///a")).metadata == A


async def test_an_option_is_never_taken_for_a_filter(new_runner, fake, caplog):
    @dataclasses.dataclass(frozen=True)
    class Options(fake._scheduler.Options):
        labels: dict[str, str] = option({}, help="")
        account: str = option("main", help="")
        user: str = option("", help="")

    fake._scheduler.Options = Options
    fake._scheduler.locate = classmethod(lambda cls, options: options.account)
    async with new_runner(schedulers={"fake": {"labels": A}}) as runner:
        await submit(runner, "b", team="b")
        assert ids(await runner.list("fake", {"account": "main", "labels": {}})) == ["b"]
        assert not caplog.text
        for _ in range(2):
            assert ids(await runner.list("fake", {"queue": "gpu", "user": "a"})) == ["b"]
        assert caplog.text.count("fake does not list by queue, user") == 1
        with pytest.raises(InvalidOptionError, match=r"option labels .* use metadata="):
            await runner.list("fake", {"labels": A})
        with pytest.raises(InvalidOptionError, match="option labels"):
            await runner.watch(cfg={"labels": A}).__aenter__()


async def test_a_watch_follows_a_schedulers_apps_to_their_ends(runner, stranger, fake):
    for app_id, team in ("old", "a"), ("live", "a"), ("other", "b"):
        fake[await submit(runner, app_id, team=team)].write(f"{app_id}\n")
    fake["old"].finish()
    async with stranger.watch(scheduler="fake", metadata=A, logs=True) as events:
        assert [await take(events) for _ in range(3)] == ["old SUCCEEDED", "live RUNNING", "live"]
        fake["live"].finish(1)
        assert [event.status.state async for event in events] == [AppState.FAILED]
    async with stranger.watch(scheduler="fake", metadata={"team": "c"}) as events:
        assert [event async for event in events] == []
    with pytest.raises(UsageError, match="not both"):
        runner.watch(["fake:///other"], metadata=A)


@pytest.mark.parametrize("uids", [True, False])
async def test_forever_sees_new_apps_and_reused_ids_once(runner, stranger, fake, until, uids):
    fake._scheduler.capabilities = dataclasses.replace(fake._scheduler.capabilities, uids=uids)
    async with stranger.watch(scheduler="fake", metadata=A, forever=True) as events:
        await submit(runner, "other", team="b")
        for code, end in (0, "job SUCCEEDED"), (1, "job FAILED"):
            handle = await submit(runner, "job", team="a")
            assert await take(events) == "job PENDING"
            fake["job"].finish(code)
            assert await take(events) == end
            listings = fake.calls["list"]
            await until(lambda: fake.calls["list"] > listings + 2)  # noqa: B023
            await runner.delete(handle)
        await submit(runner, "job", team="b")
        await submit(runner, "last", team="a")
        assert await take(events) == "last PENDING"


async def test_forever_outlasts_an_outage_with_one_notice(runner, stranger, fake, monkeypatch):
    await submit(runner, "a", team="a")
    faults = [BackendUnavailableError("down")] * 4 + [BackendRefusedError("expired")] * 3
    real = fake._scheduler.list

    async def flaky(self):
        if faults:
            raise faults.pop(0)
        return await real(self)

    fake._scheduler.list = flaky
    async with stranger.watch(scheduler="fake", forever=True) as events:
        assert [await take(events) for _ in range(2)] == ["unavailable", "a PENDING"]
    faults.append(BackendRefusedError("forbidden"))
    with pytest.raises(BackendRefusedError):
        await stranger.watch(scheduler="fake", forever=True).__aenter__()


async def test_a_listed_app_is_followed_once_its_polls_work(runner, stranger, fake):
    await submit(runner, "a")
    faults, real = [BackendRefusedError("expired")] * 3, fake._scheduler.poll

    async def flaky(self, app_ids):
        if faults:
            raise faults.pop()
        return await real(self, app_ids)

    fake._scheduler.poll = flaky
    async with stranger.watch(scheduler="fake", forever=True) as events:
        assert [await take(events) for _ in range(2)] == ["error", "a PENDING"]


async def test_forever_keeps_bounded_memory(stranger, fake, until, monkeypatch):
    monkeypatch.setattr(discovery, "_ABSENT_KEPT", 2)
    monkeypatch.setattr(event_stream, "_MAX_UNREAD_ENDS", 0)
    fake.on_submit = lambda job: job.finish()
    async with stranger.watch(scheduler="fake", forever=True) as events:
        for index in range(10):
            handle = await submit(stranger, f"job{index}")
            assert await take(events) == f"job{index} SUCCEEDED"
            fake.forget(handle)
        assert (len(events._discovery._seen), events._apps) == (3, {})
        await submit(stranger, "unread")
        await until(lambda: events._unread_ends)
        listings = fake.calls["list"]
        await asyncio.sleep(0.05)
        assert fake.calls["list"] <= listings + 1


async def test_call_events_name_their_app(new_runner, fake):
    heard = []

    class Listener:
        @hookimpl
        def asyncjobx_event(self, event):
            if isinstance(event, CallEvent):
                heard.append((event.api, event.name, event.metadata))

    async with new_runner(plugins=[Listener()]) as runner:
        handle = await submit(runner, "a", team="a", fake={})
        app = await runner.describe(handle)
        await runner.schedule(await runner.dryrun(app))
        await runner.rerun(handle)
        await runner.status(handle)
        with pytest.raises(TimeoutError):
            await runner.wait(handle, 0)
        async with runner.logs(handle):
            await runner.cancel(handle)
        await runner.wait(handle)
        await runner.metrics(handle)
        await runner.delete(handle)
        with pytest.raises(InvalidAppError):
            await runner.submit(AppDef("train", [], A))
        assert len(heard) == 13
        assert [event for event in heard if event[1:] != ("train", A)] == []
        with pytest.raises(UnknownAppError):
            await runner.status(handle)
        await runner.list()
        assert heard[13:] == [("status", None, {}), ("list", None, {})]


async def test_logs_can_be_of_one_attempt_and_one_run(runner, fake):
    job = fake[handle := await submit(runner, "a")]
    job.write("first\n")
    job.requeue()
    job.write("second\n")
    async with runner.logs(handle, attempt=0, last=1, uid=job.submission.uid) as lines:
        assert [line.text async for line in lines] == ["first"]
    await runner.delete(handle)
    fake[await submit(runner, "a")].write("later\n")
    async with runner.logs(handle, uid=job.submission.uid) as lines:
        assert [notice.kind async for notice in lines] == ["gap"]


async def test_a_rerun_can_be_of_one_run(runner):
    uid = (await runner.status(handle := await submit(runner, "a", team="a"))).uid
    assert (await runner.status(await runner.rerun(handle, uid=uid))).metadata == A
    await runner.delete(handle)
    await submit(runner, "a", team="b")
    with pytest.raises(UnknownAppError):
        await runner.rerun(handle, uid=uid)


async def test_what_a_launcher_asks_of_the_runner(runner, stranger, tmp_path):
    assert await runner.default_workspace() == os.getcwd()
    assert await runner.default_workspace("local") is None
    folder = await runner.plugin_folder("acme")
    assert (folder, folder.stat().st_mode & 0o777) == (tmp_path / "home/plugins/acme", 0o700)
    assert await stranger.plugin_folder("acme") is None
    with pytest.raises(UsageError):
        await runner.plugin_folder("../apps")
