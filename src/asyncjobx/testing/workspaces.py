"""What every workspace builder must do, as tests that its author inherits."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import os
import shutil
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import pytest
import pytest_asyncio

from asyncjobx import AppState, Workspace, WorkspaceError
from asyncjobx.testing.subject import Bench, Subject, new_id


@pytest.mark.asyncio
@pytest.mark.filterwarnings("ignore::asyncjobx.PlanWarning")
class WorkspaceConformance:
    """Inherit it in a class named `Test...`, with a fixture `subject` that gives a `Subject`.

    The subject is a scheduler that uses the builder, by default or by `workspace_type` in `cfg`.
    """

    def prepare(self, project: Path) -> None:
        """Override it to make a folder fit for the builder. It is called after every edit."""

    @pytest_asyncio.fixture
    async def bench(self, subject: Subject, tmp_path: Path) -> AsyncIterator[Bench]:
        async with Bench(subject, tmp_path / "home") as bench:
            yield bench

    @pytest.fixture
    def project(self, tmp_path: Path) -> Path:
        project = tmp_path / "project"
        (project / "a folder").mkdir(parents=True)
        (project / "a folder" / "data").write_text("says first\n")
        (project / "run.sh").write_text('#!/bin/sh\ncat "a folder/data"\n')
        (project / "run.sh").chmod(0o755)
        (project / "link").symlink_to("run.sh")
        self.prepare(project)
        return project

    def _edit(self, project: Path) -> None:
        _rewrite(project)
        self.prepare(project)

    async def test_a_job_runs_in_the_code_as_it_was(self, bench: Bench, project: Path) -> None:
        subject, app = bench.subject, bench.app("test -L link && ./link")
        app.roles[0].workspace = Workspace({str(project): ""})
        untouched = copy.deepcopy(app)
        pinned = await bench.runner.build_workspace(app, subject.scheduler, subject.cfg)
        self._edit(project)
        for outcome, word in [(await bench.run(pinned), "first"), (await bench.run(app), "later")]:
            assert (outcome.status.state, outcome.said("says")) == (AppState.SUCCEEDED, [word])
        assert app == untouched

    async def test_the_digest_follows_the_content(self, bench: Bench, project: Path) -> None:
        first = await _digest(bench, project)
        moved = shutil.copytree(project, project.with_name("moved"), symlinks=True)
        os.utime(moved / "run.sh", (1, 1))
        assert await _digest(bench, moved) == first
        digests = [first]
        for change in (
            lambda: _rewrite(project),
            lambda: (project / "run.sh").chmod(0o644),
            lambda: (project / "a folder" / "data").rename(project / "a folder" / "date"),
        ):
            change()
            self.prepare(project)
            digests.append(await _digest(bench, project))
        assert len(set(digests)) == len(digests)

    async def test_a_build_is_of_what_was_planned(self, bench: Bench, project: Path) -> None:
        subject, app = bench.subject, bench.app("./run.sh")
        (project / "unique").write_text(new_id())  # or an earlier build might be reused
        self.prepare(project)
        plan = await bench.runner.dryrun(app, subject.scheduler, subject.cfg, workspace=project)
        self._edit(project)
        with contextlib.suppress(WorkspaceError):  # refusing is right too
            outcome = await bench.outcome(await bench.runner.schedule(plan))
            assert outcome.said("says") == ["first"]

    async def test_a_dry_run_lists_the_files_and_builds_nothing(
        self, bench: Bench, project: Path
    ) -> None:
        plan = await _dryrun(bench, project)
        assert {"run.sh", "a folder/data"} <= set(plan.files["main"])
        assert not bench.home.exists()

    async def test_two_launchers_can_build_at_once(self, bench: Bench, project: Path) -> None:
        app, app_id = bench.app("./run.sh"), new_id()
        async with bench.new_runner() as rival:
            submits = (
                bench.submit(app, r, app_id=app_id, workspace=project)
                for r in (bench.runner, rival)
            )
            [handle] = set(await asyncio.gather(*submits))
        assert (await bench.outcome(handle)).said("says") == ["first"]

    async def test_ignore_files_are_obeyed(self, bench: Bench, project: Path) -> None:
        for name in ("gitignore", "asyncjobxignore", "torchxignore"):
            (project / f".{name}").write_text(f"secret-{name}\n")
            (project / f"secret-{name}").write_text("canary\n")
        self.prepare(project)
        assert await _found(bench, project, "secret-* run.sh") == ["run.sh"]

    async def test_secrets_and_environments_stay_behind(self, bench: Bench, project: Path) -> None:
        names = [".env", ".env.local", "my-env/pyvenv.cfg", "__pycache__/a.pyc"]
        for name in names:  # with no `prepare`, so that they are not tracked
            (project / name).parent.mkdir(exist_ok=True)
            (project / name).write_text("canary\n")
        assert await _found(bench, project, " ".join([*names, "run.sh"])) == ["run.sh"]

    async def test_tracked_files_travel(self, bench: Bench, project: Path) -> None:
        if not shutil.which("git"):
            pytest.skip("needs git")
        (project / "pkg" / "data").mkdir(parents=True)
        for name in ("pkg/data/__init__.py", "pkg/data/big"):
            (project / name).write_text("text\n")
        (project / ".gitignore").write_text("data/\n")
        await asyncio.to_thread(_track, project, "pkg/data/__init__.py")
        self.prepare(project)
        assert await _found(bench, project, "pkg/data/*") == ["pkg/data/__init__.py"]

    async def test_a_script_that_is_left_out_is_refused(self, bench: Bench, project: Path) -> None:
        (project / ".asyncjobxignore").write_text("# scripts\n*.sh\n")
        self.prepare(project)
        with pytest.raises(WorkspaceError, match=r"run\.sh.*\.asyncjobxignore:2"):
            await bench.submit(bench.app("./run.sh"), workspace=project)

    async def test_a_missing_source_is_an_error(self, bench: Bench, tmp_path: Path) -> None:
        with pytest.raises(WorkspaceError, match="nowhere"):
            await bench.submit(bench.app("true"), workspace=tmp_path / "nowhere")
        assert await bench.runner.handles() == []


def _rewrite(project: Path) -> None:
    (project / "a folder" / "data").write_text("says later\n")  # the same size


def _track(project: Path, name: str) -> None:
    env = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    for command in (["init", "-q"], ["add", "-f", name]):
        subprocess.run(["git", *command], cwd=project, env=env, check=True)


async def _found(bench: Bench, project: Path, globs: str) -> list[str]:
    """What a job finds, as a plan's list of files may say otherwise."""
    script = f'for name in {globs}; do if [ -e "$name" ]; then echo "found $name"; fi; done'
    return (await bench.run(bench.app(script), workspace=project)).said("found")


async def _dryrun(bench: Bench, project: Path) -> Any:
    subject = bench.subject
    return await bench.runner.dryrun(
        bench.app("true"), subject.scheduler, subject.cfg, workspace=project
    )


async def _digest(bench: Bench, project: Path) -> str:
    return str((await _dryrun(bench, project)).app.roles[0].workspace.digest)
