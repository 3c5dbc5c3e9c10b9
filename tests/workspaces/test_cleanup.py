"""A snapshot lasts as long as something uses it, and no longer."""

import asyncio
import copy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from asyncjobx import (
    AppDef,
    AppExistsError,
    BackendRefusedError,
    Role,
    Runner,
    Workspace,
    WorkspaceError,
)
from asyncjobx.builtin.dir_workspace import DirWorkspaceBuilder
from asyncjobx.testing import FakeScheduler


@pytest.fixture(params=[True, False], ids=["uids", "no-uids"])
def fake(request):
    return FakeScheduler(uids=request.param)


@pytest.fixture
def new_runner(fake, tmp_path):
    return lambda: Runner({"scheduler": "fake"}, tmp_path / "home", [fake])


@pytest.fixture
async def runner(new_runner):
    async with new_runner() as runner:
        yield runner


@pytest.fixture
def app(tree):
    return AppDef("a", [Role("r", entrypoint="e", workspace=Workspace({str(tree("a.py")): ""}))])


@pytest.fixture
def stored(tmp_path):
    """The files of all snapshots, and of what is recorded about them."""
    return lambda glob="*": [p for p in tmp_path.glob(f"home/workspaces/**/{glob}") if p.is_file()]


def folder_of(job):
    return Path(job.submission.app.roles[0].workspace.directory)


async def test_it_goes_with_the_last_app(runner, new_runner, app, stored):
    first, second = [await runner.submit(app, app_id=app_id) for app_id in "ab"]
    await runner.submit(app, app_id="b")
    await runner.delete(first)
    assert len(stored("a.py")) == 1
    async with new_runner() as other:
        await other.delete(second)
        assert stored() == []


async def test_a_refused_submit_leaves_none(new_runner, fake, app, tree, stored):
    async with new_runner() as runner:
        await runner.submit(app, app_id="a")
        with pytest.raises(AppExistsError):
            await runner.submit(app, app_id="a", workspace=tree("b.py", root="other"))
        fake.refuse_submits()
        with pytest.raises(BackendRefusedError):
            await runner.submit(app, workspace=tree("c.py", root="third"))
    assert [path.name for path in stored("*.py")] == ["a.py"]


async def test_a_submit_during_the_removal_builds_it_again(
    runner, new_runner, fake, app, monkeypatch
):
    removing, go_on, remove = asyncio.Event(), asyncio.Event(), DirWorkspaceBuilder.remove

    async def slow_remove(builder, plan):
        removing.set()
        await go_on.wait()
        await remove(builder, plan)

    monkeypatch.setattr(DirWorkspaceBuilder, "remove", slow_remove)
    deleting = asyncio.create_task(runner.delete(await runner.submit(app, app_id="a")))
    await removing.wait()
    async with new_runner() as other:
        submitting = asyncio.create_task(other.submit(app, app_id="a"))
        await asyncio.wait([submitting], timeout=0.3)  # it would end at once if it did not wait
        go_on.set()
        await asyncio.gather(deleting, submitting)
    assert (folder_of(fake["a"]) / "a.py").exists()


SUBMITTER = """
import asyncio, sys
from asyncjobx import AppDef, Role, Runner
from asyncjobx.builtin.dir_workspace import DirWorkspaceBuilder
from asyncjobx.testing import FakeScheduler

async def build_and_pause(*arguments, build=DirWorkspaceBuilder.build):
    await build(*arguments)
    print("built", flush=True)
    sys.stdin.read()

DirWorkspaceBuilder.build = build_and_pause
runner = Runner({}, sys.argv[1], [FakeScheduler()])
asyncio.run(runner.submit(AppDef("a", [Role("r", entrypoint="e")]), "fake", workspace=sys.argv[2]))
"""


async def test_another_process_keeps_it_until_it_is_killed(new_runner, app, tree, tmp_path, stored):
    command = [sys.executable, "-c", SUBMITTER, tmp_path / "home", tree()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"built\n"
        async with new_runner() as runner:
            await runner.delete(await runner.submit(app))
        kept = stored("a.py")
        process.kill()
    assert len(kept) == 1
    async with new_runner() as runner:
        await runner.delete(await runner.submit(app, workspace=tree("b.py", root="other")))
    assert stored() == []


async def test_a_map_keeps_it_for_its_later_apps(new_runner, fake, app, tree, stored):
    seen = []
    fake.on_submit = lambda job: (seen.append((folder_of(job) / "a.py").read_text()), job.finish())

    async def delete_first(plan):
        for handle in await runner.handles():
            await runner.delete(handle)
        tree({"a.py": "edited"}) if seen else None
        return await schedule(plan)

    async with new_runner() as runner:
        schedule, runner.schedule = runner.schedule, delete_first
        async with runner.map([app] * 3, limit=1) as results:
            handles = [status.handle async for _, status in results]
        await runner.delete(handles[-1])
        assert (seen, stored()) == (["a.py"] * 3, [])


async def test_a_pinned_app_can_be_submitted_at_any_time(new_runner, app, tree, stored):
    async with new_runner() as runner:
        pinned = await runner.build_workspace(app)
    for each in (app, pinned, pinned):
        async with new_runner() as runner:
            await runner.delete(await runner.submit(each))
    [file] = stored("a.py")
    file.write_text("edit")
    async with new_runner() as runner:
        with pytest.raises(WorkspaceError, match="changed or removed"):
            await runner.submit(pinned)


async def test_one_that_was_written_to_is_not_reused_or_removed(runner, fake, app, stored):
    handles = []
    for app_id, name in {"a": "a.py", "b": "last.pt", "c": "__pycache__/a.pyc"}.items():
        handles.append(await runner.submit(app, app_id=app_id))
        folder = folder_of(fake[app_id])
        assert {path.name: path.read_text() for path in folder.iterdir()} == {"a.py": "a.py"}
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    for handle in handles:
        await runner.delete(handle)
    assert sorted(path.read_text() for path in stored("*.p[yt]*")) == ["a.py", "mine", "mine"]


async def test_a_snapshot_of_the_first_release_is_left_alone(runner, fake, app, tree, tmp_path):
    pinned = copy.deepcopy(app)
    digest = (await runner.dryrun(app)).app.roles[0].workspace.digest
    old = shutil.copytree(tree(), tmp_path / "home/workspaces/dir" / digest)
    pinned.roles[0].workspace = Workspace({str(old): ""}, digest)
    handle = await runner.submit(app, app_id="a")
    assert folder_of(fake["a"]) != old
    await runner.delete(handle)
    await runner.delete(await runner.submit(pinned))
    (old / "last.pt").write_text("a result")
    with pytest.raises(WorkspaceError, match="changed or removed"):
        await runner.submit(pinned)
    assert (old / "a.py").exists()


async def test_jobs_that_would_run_in_a_snapshot_get_their_own_copies(app, tmp_path, stored):
    fake = FakeScheduler(remote=False, outputs=None)
    async with Runner({"scheduler": "fake"}, tmp_path / "home", [fake]) as runner:
        async with runner.map([app] * 2, id_prefix="t", wait=False) as results:
            handles = [status.handle async for _, status in results]
        (folder_of(fake["t-0"]) / "last.pt").write_text("a result")
        assert [path.name for path in folder_of(fake["t-1"]).iterdir()] == ["a.py"]
        for handle in handles:
            await runner.delete(handle)
    assert sorted(path.name for path in stored("*.p[yt]")) == ["a.py", "last.pt"]
