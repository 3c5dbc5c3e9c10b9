"""What the suites cannot know: what this plugin is for."""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import sqlite3
import subprocess
import sys

import pytest
import pytest_asyncio
from asyncjobx_example.fifo import backend
from asyncjobx_example.sqlite import SqliteOptions, SqliteTracker

from asyncjobx import (
    AppDef,
    AppState,
    ConfigError,
    HomeError,
    PlanWarning,
    Role,
    Runner,
    UnsupportedError,
    Workspace,
    WorkspaceError,
    specs,
)
from asyncjobx.plugins import TrackerContext

pytestmark = pytest.mark.asyncio
HOLD = "echo $PPID; until [ -e go ]; do sleep 0.05; done"


@pytest_asyncio.fixture
async def runner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {"scheduler": "fifo", "trackers": {"sqlite": {"path": "runs.db"}}}
    async with Runner(config, tmp_path / "home") as runner:
        yield runner
        await asyncio.gather(*map(runner.delete, await runner.handles()), return_exceptions=True)


@pytest.fixture
def repository(tmp_path):
    """The tag `old` and HEAD differ in `sub/word`."""
    folder = tmp_path / "repository"
    (folder / "sub").mkdir(parents=True)
    git = "git -c user.name=t -c user.email=t@example.com -c maintenance.auto=false"
    commit = f"git add . && {git} commit --no-gpg-sign -m x"
    script = f"git init; echo old >sub/word; {commit}; git branch old; echo new >sub/word; {commit}"
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    return folder


def sh(script, **role):
    return AppDef("test", [Role("main", entrypoint="sh", args=["-c", script], **role)])


async def first_line(runner, handle):
    async with runner.logs(handle, follow=True) as lines:
        return (await anext(lines)).text


async def test_installing_it_changes_no_default():
    async with Runner({}) as runner:
        assert (await runner.dryrun(sh("true"), app_id="a")).handle == "local:///a"


async def test_apps_run_in_order_and_one_at_a_time(runner, tmp_path):
    await first_line(runner, await runner.submit(sh(f"{HOLD}; echo head >> order; exit 1")))
    apps = [sh(f"echo {name} >> order") for name in "abc"]
    a, b, c = [await runner.submit(app) for app in apps]
    await runner.cancel(b)
    assert (await runner.wait(b)).state is AppState.CANCELLED
    elsewhere = await runner.submit(sh("true"), cfg={"queue": "gpu 1"}, app_id="free")
    assert elsewhere == "fifo://gpu%201/free"
    (await runner.wait(elsewhere)).raise_for_status()
    assert [(await runner.status(h)).state for h in (a, c)] == [AppState.PENDING] * 2

    (tmp_path / "go").touch()
    await runner.wait(c)
    assert (tmp_path / "order").read_text().split() == ["head", "a", "c"]


async def test_a_killed_supervisor_fails_its_app_and_the_queue_moves_on(runner):
    doomed, next_up = await runner.submit(sh(HOLD)), await runner.submit(sh("true"))
    os.killpg(os.getpgid(int(await first_line(runner, doomed))), signal.SIGKILL)
    status = await runner.wait(doomed)
    assert (status.state, "lost" in status.msg) == (AppState.FAILED, True)
    (await runner.wait(next_up)).raise_for_status()


async def test_a_job_that_ends_at_once_does_not_fail_its_submit(tmp_path):
    # Through a Runner this would not show: it tries a submit again.
    process = {"command": ["/no/such/program"], "env": {}, "cwd": "/"}
    process |= {"role": "main", "workspace": None}
    request = {"processes": [process], "time_limit": None, "grace_period": 1}
    backend.enqueue(tmp_path / "job", {"request": request, "output_dir": f"{tmp_path}/out"}, {})
    while not (end := backend.read(tmp_path / "job")["end"]):
        await asyncio.sleep(0.02)
    assert end == "failed"


async def test_a_job_that_takes_an_id_during_a_read_is_not_lost(tmp_path, monkeypatch):
    def write(ticket):
        record = {"version": 1, "ticket": ticket, "end": None}
        (tmp_path / "record.json").write_text(json.dumps(record))

    def is_held(ticket):
        write("second")  # the first has ended and been deleted since its record was read
        return ticket.name == "second"

    write("first")
    monkeypatch.setattr(backend, "_is_held", is_held)
    assert backend.read(tmp_path)["end"] is None


async def test_the_children_of_a_shell_get_the_grace_period(runner):
    child = "trap 'sleep 0.3; echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    handle = await runner.submit(sh(f'sh -c "{child}"; true'), cfg={"grace_period": 120})
    assert await first_line(runner, handle) == "up"
    await runner.cancel(handle)
    async with runner.logs(handle, follow=True) as lines:
        assert "saved" in [line.text async for line in lines]


async def test_cancel_ends_children_that_ignore_sigterm(runner, tmp_path):
    child = (
        "import fcntl, time; fcntl.flock(f := open('held', 'w'), fcntl.LOCK_EX); "
        "print('up', flush=True); time.sleep(900)"
    )
    app = sh(f'trap "" TERM; "{sys.executable}" -c "{child}" & wait')
    handle = await runner.submit(app, cfg={"grace_period": 0.1})
    assert await first_line(runner, handle) == "up"
    await runner.cancel(handle)
    assert (await runner.wait(handle)).roles[0].replicas[0].exit_code == -signal.SIGKILL
    with open(tmp_path / "held") as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # blocks while the child lives


async def test_what_it_cannot_honour_is_said(runner):
    plan = await runner.dryrun(
        sh("true", image="x", max_retries=1, resource=specs.Resource(1, 99, 1))
    )
    for word, warning in zip(["max_retries", "image", "gpu"], plan.warnings, strict=True):
        assert word in warning
    with pytest.raises(UnsupportedError, match="in a folder"):
        await runner.dryrun(sh("true", workspace=Workspace({}, digest="inanimage")))


async def test_a_newer_record_troubles_its_own_app_alone(runner, tmp_path):
    for app_id in ("newer", "sound"):
        await runner.wait(await runner.submit(sh("true"), app_id=app_id))
    [path] = tmp_path.glob("home/**/newer/record.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    async with Runner({}, tmp_path / "home") as reader:
        assert [status.handle for status in await reader.list("fifo")] == ["fifo://default/sound"]
        with pytest.raises(HomeError, match="newer release"):
            await reader.status("fifo://default/newer")


async def test_git_runs_the_commit_and_warns_of_edits(runner, repository):
    (repository / "sub/word").write_text("edited\n")
    index, cfg = (repository / ".git/index").read_bytes(), {"workspace_type": "git"}
    with pytest.warns(PlanWarning, match="uncommitted"):
        head = await runner.submit(sh("cat sub/word"), "local", cfg, workspace=repository)
    old = await runner.submit(
        sh("cat word"), cfg=cfg | {"revision": "old"}, workspace=repository / "sub"
    )
    assert [await first_line(runner, handle) for handle in (head, old)] == ["new", "old"]
    assert (repository / "sub/word").read_text() == "edited\n"
    assert (repository / ".git/index").read_bytes() == index


@pytest.mark.parametrize("revision", ["nonesuch", "--all"])
async def test_git_refuses_an_unknown_revision(runner, repository, revision):
    cfg = {"workspace_type": "git", "revision": revision}
    with pytest.raises(WorkspaceError, match=revision):
        await runner.dryrun(sh("true"), cfg=cfg, workspace=repository)


async def test_a_job_in_another_folder_finds_the_database(runner, repository, tmp_path):
    code = "from asyncjobx.tracker import app_run_from_env as run; run().add_metadata(loss=0.25)"
    app = sh(f'"{sys.executable}" -c "{code}"', env={"ASYNCJOBX_TRACKER_TIMEOUT": "120"})
    handle = await runner.submit(app, workspace=repository)
    (await runner.wait(handle)).raise_for_status()
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        rows = database.execute("SELECT run, value FROM facts WHERE key = 'loss'").fetchall()
    assert rows == [(handle, "0.25")]


async def test_a_newer_database_is_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        database.execute("PRAGMA user_version = 2")
    tracker = SqliteTracker(TrackerContext(options=SqliteOptions(path=f"{tmp_path}/runs.db")))
    with pytest.raises(ConfigError, match="newer release"):
        tracker.run_ids()


async def test_named_resources_are_shares_of_this_machine():
    whole, half = (specs.resource(h=f"workstation.{share}") for share in ("whole", "half"))
    assert (whole.cpu, half.memMB) == (os.cpu_count(), whole.memMB // 2)
