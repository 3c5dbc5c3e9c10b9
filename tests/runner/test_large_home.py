"""Listings read only what they need, and no marker or summary ever makes them wrong."""

import asyncio
import dataclasses
import json
import os
import shutil
import threading
import time

import pytest

from asyncjobx.home import catalog, summaries
from asyncjobx.home.index import Index
from asyncjobx.home.markers import Markers
from asyncjobx.home.sweeps import Sweeps

UNFINISHED = ["unsubmitted", "submitted", "pending", "running", "unknown"]


@pytest.fixture
def folder(tmp_path):
    return lambda: next((tmp_path / "home/apps").glob("*/@"))


@pytest.fixture
def reads(monkeypatch):
    """The ids of the apps and sweeps whose records were read."""
    found = []
    for kind in (Index, Sweeps):

        def read(self, name, real=kind.read):
            found.append(name)
            return real(self, name)

        monkeypatch.setattr(kind, "read", read)
    return found


@pytest.fixture
def listed(new_runner):
    async def ids(state=UNFINISHED):
        async with new_runner() as runner:
            return sorted(s.handle.rpartition("/")[2] for s in await runner.list(state=state))

    return ids


@pytest.fixture
def run_to_end(new_runner, fake, app):
    async def run(*app_ids, code=0):
        async with new_runner() as runner:
            for app_id in app_ids:
                fake[handle := await runner.submit(app, app_id=app_id)].finish(code)
                await runner.wait(handle)

    return run


def submit_as_released(folder, app_id, journal="0123456789abcdef.jsonl"):
    """What the first release writes for a submit. It knows nothing of markers."""
    (folder / ".index").touch()
    (folder / app_id).mkdir(exist_ok=True)
    app = {"handle": f"fake:///{app_id}", "definition": {"name": "old"}, "connection": {}}
    with (folder / app_id / journal).open("a") as file:
        for kind in ("begin", "accepted"):
            entry = {"type": kind, "at": time.time(), "fingerprint": "other", **app}
            file.write(f"\n{json.dumps(entry)}")


async def test_unfinished_apps_and_trials_are_listed_without_reading_the_others(
    new_runner, fake, app, listed, run_to_end, reads, until
):
    await run_to_end("ended", "reused")
    async with new_runner() as runner:
        await runner.delete("fake:///reused")
        await runner.submit(app, app_id="reused")
        async with runner.map({"a": app, "b": app}, id_prefix="cut", limit=1):
            await until(lambda: "cut-a" in fake.jobs)
        fake.on_submit = lambda job: job.finish()
        async with runner.map({"a": app, "b": app}, id_prefix="done") as results:
            assert len([result async for result in results]) == 2
    reads.clear()
    assert await listed() == ["cut-a", "cut-b", "reused"]
    assert set(reads) == {"cut", "cut-a", "cut-b", "reused"}


async def test_the_first_release_may_submit_to_the_same_home(
    fake, app, new_runner, listed, run_to_end, folder, reads, monkeypatch
):
    monkeypatch.setattr(summaries, "FEWEST", 0)
    await run_to_end("ended", "forgotten")
    assert await listed(None) == ["ended", "forgotten"]
    fake.forget("forgotten")
    async with new_runner(home=False) as runner:
        for app_id in ("forgotten", "late"):
            await runner.submit(app, app_id=app_id)
    submit_as_released(folder(), "forgotten")
    assert await listed() == ["forgotten"]

    submit_as_released(folder(), "late")
    (folder() / ".index").unlink()  # it saw the file just before the listing took it
    monkeypatch.setattr(catalog, "_RELEASE_LAG", -60)
    assert await listed() == ["forgotten", "late"]
    monkeypatch.setattr(summaries, "FEWEST", 1000)
    reads.clear()
    assert await listed() == ["forgotten", "late"]
    assert "ended" not in reads


async def test_an_app_that_could_not_be_marked_is_still_listed(
    new_runner, app, listed, run_to_end, monkeypatch
):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    await run_to_end("ended")
    monkeypatch.setattr(Markers, "_create", full)
    async with new_runner() as runner:
        await runner.submit(app, app_id="new")
    assert await listed() == await listed() == ["new"]


async def test_summaries_say_what_the_records_say(
    new_runner, run_to_end, folder, reads, tmp_path, monkeypatch
):
    async def statuses():
        async with new_runner() as runner:
            return [repr(dataclasses.asdict(status)) for status in await runner.list()]

    await run_to_end("a", "b", "secret")
    await run_to_end("failed", code=3)
    uncached = await statuses()
    monkeypatch.setattr(summaries, "FEWEST", 0)
    assert await statuses() == uncached
    reads.clear()
    assert (await statuses(), reads) == (uncached, [])

    async with new_runner() as runner:
        await runner.delete("fake:///secret")
    files = [path for path in (tmp_path / "home/summaries").rglob("*") if path.is_file()]
    assert not any("secret" in path.read_text() for path in files)
    os.truncate(files[0], 100)
    shutil.rmtree(folder() / "a")
    assert await statuses() == [uncached[1], uncached[3]]


@pytest.mark.parametrize("folder_was", ["settled", "just changed", "on NFS"])
@pytest.mark.parametrize("change", ["append", "add", "rename", "remove"])
def test_any_change_of_the_journals_shows_in_a_stamp(tmp_path, monkeypatch, folder_was, change):
    monkeypatch.setattr(catalog, "_SETTLING_TIME", 600 if folder_was == "just changed" else -600)
    monkeypatch.setattr(catalog, "is_on_local_disk", lambda path: folder_was != "on NFS")
    folder, listings, real = tmp_path / "app", [], os.listdir
    folder.mkdir()
    for name in ("a.jsonl", "b.jsonl"):
        (folder / name).write_text("{}")
    apps = catalog.IndexCatalog(str(tmp_path))
    stamp, changed_at = apps.stamp("app"), folder.stat().st_ctime_ns
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(path) or real(path))
    assert apps.is_unchanged("app", stamp)
    assert bool(listings) == (folder_was != "settled")

    while folder_was == "settled" and tmp_path.stat().st_ctime_ns <= changed_at:
        tmp_path.touch()  # until the file system's clock has moved on, as it has for such a folder
    if change == "append":
        (folder / "b.jsonl").write_text("{}\n{}")
    elif change == "add":
        (folder / "c.jsonl").write_text("{}")
    elif change == "rename":
        (folder / "b.jsonl").rename(folder / "c.jsonl")
    else:
        (folder / "b.jsonl").unlink()
    assert not apps.is_unchanged("app", stamp)


async def test_a_first_status_reads_one_record_for_like_runs(new_runner, app, reads):
    apps = [dataclasses.replace(app, metadata={"half": f"{n % 2}"}) for n in range(40)]
    async with new_runner() as runner:
        handles = await asyncio.gather(*map(runner.submit, apps))
        expected = await asyncio.gather(*map(runner.status, handles))
    async with new_runner() as runner:
        await runner.status(handles[0])
        reads.clear()
        statuses = await asyncio.gather(*map(runner.status, handles))
    assert [s.to_json() for s in statuses] == [s.to_json() for s in expected]
    assert all(status.options is not None for status in statuses)
    assert len(set(reads) - {handles[0].rpartition("/")[2]}) == 2


async def test_a_first_status_notes_only_new_states(new_runner, app, fake, monkeypatch):
    async with new_runner() as runner:
        handles = await asyncio.gather(*(runner.submit(app, app_id=f"a{n}") for n in range(40)))
        await asyncio.gather(*map(runner.status, handles))
    fake.jobs["a7"].finish()
    notes, real = [], Index.note
    monkeypatch.setattr(Index, "note", lambda *given: notes.append(given[1]) or real(*given))
    async with new_runner() as runner:
        await runner.status(handles[0])
        await asyncio.gather(*map(runner.status, handles))
    assert set(notes) - {"a0"} == {"a7"}


async def test_the_parts_of_a_large_poll_share_one_listing_of_the_markers(
    new_runner, app, monkeypatch
):
    monkeypatch.setattr("asyncjobx.runner.statuses.observer._REPLIES_AT_ONCE", 20)
    async with new_runner() as runner:
        handles = await asyncio.gather(*(runner.submit(app) for _ in range(61)))
    listings, real = [], Markers.read
    monkeypatch.setattr(Markers, "read", lambda self: listings.append(self) or real(self))
    async with new_runner() as runner:
        await runner.status(handles[0])
        statuses = await asyncio.gather(*map(runner.status, handles[1:]))
    assert all(status.options is not None for status in statuses)
    assert len(listings) == 1


async def test_a_sweeps_end_is_written_in_a_thread(runner, app, monkeypatch):
    threads, real = [], Sweeps.end
    monkeypatch.setattr(
        Sweeps, "end", lambda *given: (real(*given), threads.append(threading.current_thread()))
    )
    async with runner.map({"a": app, "b": app}, id_prefix="cut", limit=1):
        pass
    assert threads
    assert threading.current_thread() not in threads
