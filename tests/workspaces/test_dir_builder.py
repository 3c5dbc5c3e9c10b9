import asyncio
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from asyncjobx import AppDef, Role, Runner, Workspace, WorkspaceError
from asyncjobx.builtin.dir_workspace import DirWorkspaceBuilder
from asyncjobx.plugins import NoOptions, Snapshots, WorkspaceContext, WorkspaceFile
from asyncjobx.testing import FakeScheduler


def app_of(project):
    return AppDef("a", [Role("r", entrypoint="e", workspace=Workspace({str(project): ""}))])


def new_runner(home, **arguments):
    return Runner({"scheduler": "fake"}, home, [FakeScheduler()], **arguments)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "home/workspaces/dir/2"


@pytest.fixture
async def runner(tmp_path):
    async with new_runner(tmp_path / "home") as runner:
        yield runner


def snapshot_of(app):
    return Path(app.roles[0].workspace.directory)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def test_links_modes_and_odd_names_are_kept(tree, tmp_path):
    links = {"dangling": "-> nowhere", "folder": "-> src", "loop": "-> ."}
    project = tree("run.sh", "src/read only", "caf\udce9", ".git/HEAD", links)
    (project / "run.sh").chmod(0o750)
    (project / "src/read only").chmod(0o400)
    (project / "empty").mkdir()
    steps = []
    async with new_runner(tmp_path / "home", progress=lambda *step: steps.append(step)) as runner:
        snapshot = snapshot_of(await runner.build_workspace(app_of(project)))
    assert sorted(os.listdir(snapshot)) == sorted(set(os.listdir(project)) - {".git"})
    assert {name: f"-> {os.readlink(snapshot / name)}" for name in links} == links
    assert (snapshot / "run.sh").stat().st_mode & 0o777 == 0o750
    assert (snapshot / "src/read only").stat().st_mode & 0o777 == 0o400
    assert (snapshot / "folder/read only").read_text() == "src/read only"
    assert steps[-1] == ("copying the workspace", 23, 23)


async def test_a_dry_run_lists_the_files_and_writes_nothing(tree, runner, tmp_path):
    project = tree("a.py", "data/big", {".gitignore": "data/", "up": "-> ../lib"})
    plan = await runner.dryrun(app_of(project))
    assert plan.files == {"r": [".gitignore", "a.py", "up"]}
    assert "will not resolve in its snapshot: up" in plan.warnings[0]
    assert not (tmp_path / "home").exists()
    assert "has no files" in (await runner.dryrun(app_of(tree(root="empty")))).warnings[0]


async def test_200_trials_read_a_file_to_name_it_and_to_copy_it(tree, runner, store, monkeypatch):
    project = tree("a.py")
    await until(lambda: time.time() - (project / "a.py").stat().st_ctime > _tick(project / "a.py"))
    opened, real = [], WorkspaceFile.open
    monkeypatch.setattr(WorkspaceFile, "open", lambda f: opened.append(f.source) or real(f))
    await asyncio.gather(*(runner.submit(app_of(project)) for _ in range(200)))
    assert opened.count(str(project / "a.py")) == 2
    assert [path.parent.parent for path in store.rglob("a.py")] == [store]


def test_a_snapshot_that_appears_while_it_is_named_is_used(tmp_path, monkeypatch):
    snapshots, path, is_intact = Snapshots(tmp_path), tmp_path / "digest", Snapshots.is_intact

    def then_made_by_another(self, asked):
        found = is_intact(self, asked)
        if not path.exists():
            self.make(path, lambda folder: None)
        return found

    monkeypatch.setattr(Snapshots, "is_intact", then_made_by_another)
    assert snapshots.path_for("digest") == path


def _tick(path):
    return 0.2 if path.stat().st_ctime_ns % 10**9 else 2.1


async def test_an_edit_is_seen_even_with_the_same_size_and_time(tree, runner):
    project = tree({"a.py": "old"})
    before = (project / "a.py").stat()
    await until(lambda: time.time() - before.st_ctime > _tick(project / "a.py"))
    snapshots = []
    for text in ("old", "new", "two"):
        if snapshots:
            (project / "a.py").write_text(text)
            os.utime(project / "a.py", ns=(before.st_atime_ns, before.st_mtime_ns))
        snapshots.append(snapshot_of(await runner.build_workspace(app_of(project))))
    assert [(snapshot / "a.py").read_text() for snapshot in snapshots] == ["old", "new", "two"]


@pytest.mark.parametrize("text", ["new", "longer", "", None])
async def test_a_change_between_plan_and_build_is_refused(tree, runner, store, text):
    project = tree({"a.py": "old"})
    plan = await runner.dryrun(app_of(project))
    (project / "a.py").unlink() if text is None else (project / "a.py").write_text(text)
    with pytest.raises(WorkspaceError, match=r"a\.py"):
        await runner.schedule(plan)
    assert list(store.iterdir()) == []


async def test_a_snapshot_that_changes_after_the_plan_is_refused(tree, runner):
    app = app_of(tree("a.py"))
    plan = await runner.dryrun(app)
    (snapshot_of(await runner.build_workspace(app)) / "a.py").write_text("edit")
    with pytest.raises(WorkspaceError, match="changed after the plan"):
        await runner.schedule(plan)


async def test_without_a_home_the_folder_is_private_and_temporary(tree, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    context = WorkspaceContext(options=NoOptions(), remote=True, directory=None)
    builder = DirWorkspaceBuilder(context)
    plan = await builder.plan(app_of(tree("a.py")).roles[0])
    folder = Path(plan.directory).parent
    assert (folder.parent, folder.exists()) == (tmp_path, False)
    await builder.build(plan, lambda *step: None)
    assert Path(plan.directory, "a.py").exists()
    assert folder.stat().st_mode & 0o777 == 0o700
    await builder.close()
    assert not folder.exists()


async def test_a_cancelled_build_leaves_nothing(tree, store):
    builder = DirWorkspaceBuilder(
        WorkspaceContext(options=NoOptions(), remote=False, directory=store.parent)
    )
    plan = await builder.plan(app_of(tree("a", "b")).roles[0])
    started, go_on = threading.Event(), threading.Event()
    build = asyncio.create_task(builder.build(plan, lambda *_: (started.set(), go_on.wait(60))))
    await until(started.is_set)
    build.cancel()
    await asyncio.wait([build])
    go_on.set()
    await until(lambda: not any(store.iterdir()))
    assert build.cancelled()


RACER = """
import asyncio, pathlib, sys
from asyncjobx import Role, Workspace
from asyncjobx.builtin.dir_workspace import DirWorkspaceBuilder
from asyncjobx.plugins import NoOptions, WorkspaceContext

def pause(what, done, total):
    if done == 1:
        print("copying", flush=True)
        sys.stdin.read()

async def main(project, store):
    context = WorkspaceContext(options=NoOptions(), remote=False, directory=pathlib.Path(store))
    builder = DirWorkspaceBuilder(context)
    await builder.build(await builder.plan(Role("r", workspace=Workspace({project: ""}))), pause)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_racing_and_killed_processes_leave_one_whole_snapshot(tree, store, runner):
    project = tree("a", "b", "c")
    command = [sys.executable, "-c", RACER, project, store.parent]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen(command, **pipes) for _ in range(3)]
    assert [racer.stdout.readline() for racer in racers] == [b"copying\n"] * 3
    racers[0].kill()
    assert list(store.glob("[!.]*")) == []
    for racer in racers:
        racer.communicate()
    assert [racer.returncode for racer in racers] == [-9, 0, 0]
    [snapshot] = [path for path in store.glob("[!.]*") if path.is_dir()]
    assert {path.name: path.read_text() for path in snapshot.iterdir()} == {n: n for n in "abc"}

    [abandoned] = store.glob(".draft-*")
    os.utime(abandoned, (0, 0))
    await runner.build_workspace(app_of(tree("d")))
    assert not abandoned.exists()
