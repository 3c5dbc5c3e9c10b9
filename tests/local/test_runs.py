"""An id can be used again, and each call must stay with its run."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from asyncjobx import AppDef, AppState, OutputError, Role, Runner, Secret, UnknownAppError
from asyncjobx.builtin.local import store
from asyncjobx.builtin.local.records import owners
from asyncjobx.builtin.local.request import LocalOptions
from asyncjobx.builtin.local.scheduler import LocalScheduler
from asyncjobx.gang import processes
from asyncjobx.plugins import LogRequest, SchedulerContext


@pytest.fixture
async def scheduler(lab):
    """Without a Runner, so that a test can choose what happens between two calls."""
    context = SchedulerContext(
        location="", options=LocalOptions(), directory=lab.folder("/x").parent
    )
    scheduler = await asyncio.to_thread(LocalScheduler, context)
    yield scheduler
    await scheduler.close()


@pytest.mark.parametrize("reused", [False, True])
@pytest.mark.parametrize(("code", "state"), [(0, AppState.SUCCEEDED), (1, AppState.CANCELLED)])
async def test_after_learns_the_outcome_of_a_deleted_app(lab, code, state, reused):
    first = await lab.start(f"hold go; exit {code}", app_id="a")
    async with Runner() as another:
        second = await another.submit(AppDef("next", [lab.role("true")]), after=first)
    supervisor = lab.supervisor_and_standby(second)[0]
    os.kill(supervisor, signal.SIGSTOP)  # so that it surely misses the end
    try:
        Path("go").touch()
        await lab.wait(first)
        await lab.runner.delete(first)
        if reused:
            await lab.wait(await lab.start(f"exit {1 - code}", app_id="a"))
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert (await lab.wait(second)).state is state


async def test_calls_for_a_deleted_run_leave_the_next_one_alone(lab, scheduler):
    old = await lab.wait(await lab.start("echo old", app_id="a"))
    (source, _) = await scheduler.log_sources("a", old)
    await scheduler.delete("a", old.uid)
    handle = await lab.start("echo new; hold go", app_id="a")
    await scheduler.cancel("a", old.uid)
    assert await scheduler.delete("a", old.uid) is await scheduler.delete("a") is None
    Path("go").touch()
    new = await lab.wait(handle)
    assert (new.state, await lab.lines(handle)) == (AppState.SUCCEEDED, ["new"])
    assert new.uid != old.uid
    assert await scheduler.log_sources("a", old) == []
    with pytest.raises(UnknownAppError):
        await anext(scheduler.logs(LogRequest(app_id="a", source=source, uid=old.uid)))
    assert (await scheduler.final_status("a", old.uid)).state is AppState.SUCCEEDED
    assert await scheduler.final_status("a", new.uid) is None


async def test_an_id_that_changes_hands_during_a_delete_is_left_alone(lab, scheduler, monkeypatch):
    old = await lab.wait(await lab.start("true", app_id="a"))
    loop, hold_lock, directory = (
        asyncio.get_running_loop(),
        owners.hold_lock,
        lab.folder("/a").parent,
    )

    def overtaken(descriptor):
        monkeypatch.setattr(owners, "hold_lock", hold_lock)
        store.delete(str(directory), "a", old.uid)
        asyncio.run_coroutine_threadsafe(lab.start("echo new", app_id="a"), loop).result()
        hold_lock(descriptor)

    monkeypatch.setattr(owners, "hold_lock", overtaken)
    await scheduler.delete("a", old.uid)
    assert await lab.lines("local:///a", follow=True) == ["new"]


async def test_old_outcomes_and_drafts_are_removed(lab, scheduler):
    statuses = [await lab.wait(await lab.start("true", app_id=name)) for name in "ab"]
    directory = lab.folder("/a").parent
    store.delete(str(directory), "a", statuses[0].uid)
    for name in (".new-old", ".new-young", "0123456789abcdef"):
        (directory / ".workspaces" / name / "0").mkdir(parents=True)
    for name in (
        f".outcomes/{statuses[0].uid}",
        ".workspaces/.new-old",
        ".workspaces/0123456789abcdef",
    ):
        os.utime(directory / name, (0, 0), follow_symlinks=False)
    await scheduler.delete("b", statuses[1].uid)
    assert os.listdir(directory / ".outcomes") == [statuses[1].uid]
    assert sorted(os.listdir(directory / ".workspaces")) == [".new-young", "0123456789abcdef"]


async def test_a_secret_outlives_the_supervisor_and_is_never_stored(
    lab, monkeypatch, tmp_path, read_all
):
    canary = f"canary-${{app_id}}-{os.urandom(8).hex()}"
    Path("token").write_text(canary)
    handle = await lab.start(
        'echo $$ >> pids; hold go; [ "$TOKEN" = "$(cat token)" ] && echo same; exit 1',
        env={"TOKEN": Secret.from_file("token")},
        max_retries=1,
    )
    await lab.pids("pids")
    assert await lab.output("echo ${TOKEN-unset}") == ["unset"]
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            assert canary.encode() not in path.read_bytes()
    await lab.kill(lab.supervisor_and_standby(handle)[0])
    Path("go").touch()
    assert await lab.lines(handle, follow=True) == ["same", "same"]
    files = read_all(lab.home)
    assert lab.folder(handle) / "journal" in files
    assert not any(canary.encode() in content for content in files.values())


@pytest.mark.parametrize(("killed", "error"), [(1, "bad ***"), (2, "<NONE>")])
async def test_an_error_is_kept_only_while_its_secrets_can_be_hidden(lab, killed, error):
    Path("token").write_text("canary")
    handle = await lab.start(
        'echo $$ >> pids; hold go; echo "bad $TOKEN" > "$TORCHELASTIC_ERROR_FILE"; exit 1',
        env={"TOKEN": Secret.from_file("token")},
    )
    await lab.pids("pids")
    await lab.kill(*lab.supervisor_and_standby(handle)[:killed])
    Path("go").touch()
    assert (await lab.runner.wait(handle, 60)).structured_error_msg == error


async def test_a_job_of_the_first_release_runs_on_through_an_upgrade(lab):
    """Commit 0d3ee57 wrote `format-1-running`. A process of ours stands in for its job."""
    Path("code").mkdir()
    Path("code/train.py").write_text("print(1)\n")
    handle, folder = "local:///running", lab.folder("/running")
    shutil.copytree(Path(__file__).with_name("format-1-running"), folder)
    text = (folder / "journal").read_text().replace("/srv/home", str(lab.home))
    claim, app, launch, spawn = [json.loads(line) for line in text.split("\n") if line]
    snapshot = Path(app["request"]["roles"][0]["cwd"])
    shutil.copytree("code", snapshot)
    snapshot.with_suffix(".built").touch()
    (snapshot / "last.pt").write_text("1\n")
    with subprocess.Popen(["sleep", "300"], start_new_session=True) as job:
        try:
            claim["owner"] |= {**owners.this_host(), "pids": []}
            spawn |= {"pid": job.pid, "clock": processes.clock()}
            records = (json.dumps(record) for record in (claim, app, launch, spawn))
            (folder / "journal").write_text("\n".join(records))

            (status,) = await lab.runner.list()
            assert (status.state, status.uid) == (AppState.RUNNING, claim["token"])
            assert await lab.lines(handle) == ["started"]
            args = (await lab.runner.describe(handle)).roles[0].args
            same = AppDef("running", [Role("w", entrypoint="sh", args=args)])
            await lab.runner.submit(same, app_id="running", workspace="code")
            await lab.runner.cancel(handle)
            final = await lab.wait(handle)
            assert (final.state, final.uid) == (AppState.CANCELLED, status.uid)
            assert job.poll() == -signal.SIGTERM
        finally:
            job.kill()
    with pytest.raises(OutputError, match=str(snapshot)):
        await lab.runner.pull(handle, "pulled")
    assert await lab.runner.delete(handle) == str(snapshot)
    assert not folder.exists()
    with pytest.raises(OutputError, match=str(snapshot)):
        await lab.runner.pull(handle, "pulled")
    with pytest.warns(UserWarning, match=str(snapshot)):
        await lab.runner.delete(handle, outputs=True)
    assert (snapshot / "last.pt").read_text() == "1\n"
