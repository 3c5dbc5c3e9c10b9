"""Runs, outputs and secrets on `fifo`. `released/` holds records that commit 0d3ee57 wrote."""

import asyncio
import fcntl
import json
import shutil
from pathlib import Path

import pytest
import pytest_asyncio
from asyncjobx_example.fifo.scheduler import FifoScheduler
from asyncjobx_example.fifo.translate import FifoOptions

from asyncjobx import AppDef, AppState, Role, Runner, Secret, UnknownAppError
from asyncjobx.plugins import LogRequest, SchedulerContext

pytestmark = pytest.mark.asyncio
RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def queue(tmp_path):
    return tmp_path / "home/apps/fifo@asyncjobx-example/@default"


@pytest_asyncio.fixture
async def runner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Runner({"scheduler": "fifo"}, tmp_path / "home") as runner:
        yield runner
        await asyncio.gather(*map(runner.delete, await runner.handles()), return_exceptions=True)


def sh(script, **role):
    return AppDef("test", [Role("main", entrypoint="sh", args=["-c", script], **role)])


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


async def lines(runner, handle, follow=True):
    async with runner.logs(handle, follow=follow) as stream:
        return [line.text async for line in stream]


async def test_a_running_job_of_the_last_release_is_read_whole(runner, queue):
    await runner.wait(await runner.submit(sh("true")))  # makes the queue
    folder, handle = queue / "old", "fifo://default/old"
    folder.mkdir()
    shutil.copy(RELEASED / "running.json", folder / "record.json")
    (folder / "0.stdout").write_text("up\n")
    role = Role("main", entrypoint="sh", args=["-c", "echo up; exec sleep 900"])
    app = AppDef("old", [role], {"team": "vision"})

    # The test plays the job's supervisor, which holds its ticket and looks out for `cancel`.
    name = json.loads((folder / "record.json").read_text())["ticket"]
    with (queue / ".line" / name).open("w") as ticket:
        fcntl.flock(ticket, fcntl.LOCK_EX)
        status = await runner.status(handle)
        assert (status.state, status.metadata) == (AppState.RUNNING, {"team": "vision"})
        assert status.uid in [listed.uid for listed in await runner.list("fifo") if listed.uid]
        assert await runner.describe(handle) == app
        assert await lines(runner, handle, follow=False) == ["up"]
        assert await runner.submit(app, app_id="old") == handle
        await runner.cancel(handle)
        assert (folder / "cancel").exists()
        Path(shutil.copy(RELEASED / "cancelled.json", folder)).replace(folder / "record.json")
    ended = await runner.wait(handle)
    assert (ended.state, ended.uid) == (AppState.CANCELLED, status.uid)
    assert (await runner.delete(handle), folder.exists()) == (None, False)


async def test_late_calls_for_a_deleted_run_leave_its_successor_alone(runner, queue):
    old = await runner.wait(await runner.submit(sh("echo old"), app_id="x"))
    await runner.delete(old.handle)
    await runner.submit(sh("echo new; until [ -e go ]; do sleep 0.05; done"), app_id="x")
    late = FifoScheduler(
        SchedulerContext(location="default", options=FifoOptions(), directory=queue)
    )
    await late.cancel("x", old.uid)
    await late.delete("x", old.uid)
    await late.delete("x", None)
    source = (await late.log_sources("x", old))[0]
    with pytest.raises(UnknownAppError):
        await anext(late.logs(LogRequest(app_id="x", source=source, uid=old.uid)))
    assert not (queue / "x/cancel").exists()
    Path("go").touch()
    assert await lines(runner, old.handle) == ["new"]


async def test_a_run_has_its_own_workspace_and_what_it_changes_is_kept(runner, queue, tmp_path):
    (tmp_path / "code").mkdir()
    for name in ("edited", "untouched"):
        (tmp_path / "code" / name).write_text("clean\n")
    script = (
        "echo dirty >edited; mkdir ck __pycache__; echo 1 >ck/last; touch __pycache__/x.pyc; "
        "echo 2 >$ASYNCJOBX_OUTPUT_DIR/edited"
    )
    writer = await runner.submit(sh(script), workspace="code")
    reader = await runner.submit(sh("cat edited; ls"), workspace="code")
    assert await lines(runner, reader) == ["clean", "edited", "untouched"]

    wanted = {"edited": "2\n", "edited~2": "dirty\n", "ck/last": "1\n"}
    assert contents(await runner.pull(writer, tmp_path / "pulled")) == wanted
    assert await runner.delete(reader) is None
    kept = await runner.delete(writer)
    assert contents(kept) == wanted
    assert [*queue.glob(".outputs/*"), *queue.glob(".workspaces/*")] == [Path(kept)]


async def test_a_secret_waits_for_its_turn_in_memory(runner, tmp_path):
    (tmp_path / "token").write_text("canary-7f3a\n")
    await runner.submit(sh("until [ -e go ]; do sleep 0.05; done"))
    handle = await runner.submit(sh("echo ${#TOKEN}", env={"TOKEN": Secret.from_file("token")}))
    (tmp_path / "token").unlink()
    files = [path for path in (tmp_path / "home").rglob("*.json") if path.is_file()]
    assert files
    assert not [path for path in files if b"canary-7f3a" in path.read_bytes()]
    Path("go").touch()
    assert await lines(runner, handle) == ["11"]
