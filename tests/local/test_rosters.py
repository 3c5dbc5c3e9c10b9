"""Unfinished apps are found without opening the others, whatever became of their supervisors."""

from pathlib import Path

import pytest

from asyncjobx import AppDef, AppState, Runner
from asyncjobx.builtin.local import client, store
from asyncjobx.home import summaries


@pytest.fixture
def reads(monkeypatch):
    found, real = set(), store.read_entry

    def read_entry(folder, *more):
        found.add(Path(folder).name)
        return real(folder, *more)

    monkeypatch.setattr(store, "read_entry", read_entry)
    return found


async def running():
    async with Runner() as runner:
        return sorted(s.handle for s in await runner.list(state=["pending", "running"]))


async def test_a_supervisor_that_goes_on_drops_ended_apps_from_its_roster(lab, reads, monkeypatch):
    monkeypatch.setattr(client, "_BURST", 1000)  # so that one supervisor gets all the apps
    held = await lab.start("hold go", app_id="held")
    async with lab.runner.map([AppDef("job", [lab.role("true")])] * 105) as results:
        assert all([status.state is AppState.SUCCEEDED async for _, status in results])
    roster = lab.folder("/.rosters") / lab.records(held)[0]["owner"]["id"]
    await lab.until(lambda: len(roster.read_text().split()) < 100)  # it follows the apps' ends
    reads.clear()
    assert await running() == [held]
    assert len(reads) < 100
    Path("go").touch()
    await lab.wait(held)


@pytest.mark.parametrize("has_roster", [True, False], ids=["roster", "first release"])
async def test_apps_are_found_after_one_of_them_was_adopted(lab, has_roster):
    handles = [await lab.start("echo $$ >>pids; hold go", app_id=name) for name in "ab"]
    await lab.pids("pids", 2)
    owner = lab.records(handles[0])[0]["owner"]["id"]
    await lab.kill(*lab.supervisor_and_standby(handles[0]))
    if not has_roster:
        lab.folder("/.rosters").joinpath(owner).unlink()
    async with Runner() as runner:
        await runner.status(handles[0])
    assert not lab.folder("/.supervisors").joinpath(owner).exists()
    assert await running() == await running() == handles
    Path("go").touch()


async def test_a_supervisor_without_a_roster_may_reuse_an_id(lab, reads, monkeypatch):
    monkeypatch.setattr(summaries, "FEWEST", 0)
    handles = [await lab.start("exit 3", app_id=name) for name in ("ended", "reused")]
    expected = [await lab.wait(handle) for handle in handles]
    await lab.runner.list()
    reads.clear()
    assert (repr(await lab.runner.list()), reads) == (repr(expected), set())

    # As the first release does it: it knows neither the summaries nor the rosters.
    store.delete(str(lab.folder("/")), "reused", expected[1].uid)
    await lab.start("hold go", app_id="reused")
    lab.folder("/.rosters").joinpath(lab.records(handles[1])[0]["owner"]["id"]).unlink()
    assert await running() == [handles[1]]
    Path("go").touch()
    await lab.wait(handles[1])
