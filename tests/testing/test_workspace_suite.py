"""`WorkspaceConformance` catches broken builders. Each is the `dir` builder with one fault."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from asyncjobx import WorkspaceError
from asyncjobx.builtin.dir_workspace import DirWorkspaceBuilder
from asyncjobx.plugins import Provider, WorkspacePlan, hookimpl
from asyncjobx.plugins.kit.files import list_folder
from asyncjobx.testing import Bench, Subject, WorkspaceConformance


class TakesNoSnapshot(DirWorkspaceBuilder):
    async def plan(self, role):
        return replace(await super().plan(role), directory=str(role.workspace))

    async def build(self, plan, progress):
        pass


class CopiesWhatIsThereLater(DirWorkspaceBuilder):
    options = {"symlinks": True}

    async def plan(self, role):
        return replace(await super().plan(role), ref=str(role.workspace))

    async def build(self, plan, progress):
        if not Path(plan.directory).exists():
            shutil.copytree(plan.ref, plan.directory, **self.options)


class FollowsLinks(CopiesWhatIsThereLater):
    options = {}


class LosesModes(CopiesWhatIsThereLater):
    options = {"symlinks": True, "copy_function": shutil.copyfile}


class BuildsInPlan(DirWorkspaceBuilder):
    async def plan(self, role):
        plan = await super().plan(role)
        await self.build(plan, lambda *_: None)
        return plan


class TakesNothingForEmpty(DirWorkspaceBuilder):
    async def plan(self, role):
        try:
            return await super().plan(role)
        except WorkspaceError:
            return WorkspacePlan(digest="empty", directory=str(self._folder / "empty"), ref=[])


def adding(*names):
    """It lists the right files, but its snapshot has these too."""

    class Adding(DirWorkspaceBuilder):
        async def plan(self, role):
            plan = await super().plan(role)
            files = list_folder(str(role.workspace))
            return replace(plan, ref=[*plan.ref, *(f for f in files if f.path in names)])

    Adding.__name__ = f"Adds-{names[0]}"
    return Adding


class DoesNotAskGit(DirWorkspaceBuilder):
    async def plan(self, role):
        plan = await super().plan(role)
        return replace(plan, ref=[file for file in plan.ref if "pkg/data" not in file.path])


class HidesWhatIsLeftOut(DirWorkspaceBuilder):
    async def plan(self, role):
        return replace(await super().plan(role), left_out=[])


def digesting(*facts):
    class Digesting(DirWorkspaceBuilder):
        async def plan(self, role):
            plan, seen = await super().plan(role), []
            for name in plan.files:
                path = Path(str(role.workspace), name)
                info = path.lstat()
                known = {"name": name, "content": path.read_bytes(), "mode": info.st_mode}
                known |= {"size": info.st_size, "time": info.st_mtime}
                seen.append([known[fact] for fact in facts])
            return replace(plan, digest=hashlib.sha256(repr(seen).encode()).hexdigest())

    Digesting.__name__ = f"Digests-{'-'.join(facts)}"
    return Digesting


AS_IT_WAS, DIGEST = "a_job_runs_in_the_code_as_it_was", "the_digest_follows_the_content"
BREAKS = [  # the builder, the test that catches it and a part of the failing line
    (TakesNoSnapshot, AS_IT_WAS, "says"),
    (FollowsLinks, AS_IT_WAS, "says"),
    (LosesModes, AS_IT_WAS, "says"),
    (CopiesWhatIsThereLater, "a_build_is_of_what_was_planned", "says"),
    (BuildsInPlan, "a_dry_run_lists_the_files_and_builds_nothing", "home.exists"),
    (TakesNothingForEmpty, "a_missing_source_is_an_error", "raises(WorkspaceError"),
    (adding("secret-gitignore"), "ignore_files_are_obeyed", "secret-*"),
    (adding("secret-torchxignore"), "ignore_files_are_obeyed", "secret-*"),
    (adding(".env"), "secrets_and_environments_stay_behind", "_found"),
    (DoesNotAskGit, "tracked_files_travel", "pkg/data/*"),
    (HidesWhatIsLeftOut, "a_script_that_is_left_out_is_refused", "raises(WorkspaceError"),
    (digesting("name", "content", "mode", "time"), DIGEST, "moved"),
    (digesting("name", "size", "mode"), DIGEST, "digests"),
    (digesting("name", "content"), DIGEST, "digests"),
    (digesting("content", "mode"), DIGEST, "digests"),
]


class TestBrokenBuilders:
    project = WorkspaceConformance.project
    prepare = WorkspaceConformance.prepare

    @pytest.mark.parametrize(("cls", "test", "line"), BREAKS, ids=[b[0].__name__ for b in BREAKS])
    async def test_it_is_caught(self, cls, test, line, caught_at, project, tmp_path):
        plugin = SimpleNamespace(asyncjobx_workspaces=hookimpl(lambda: [Provider("broken", cls)]))
        subject = Subject("local", {"workspace_type": "broken"}, plugins=[plugin])
        async with Bench(subject, tmp_path / "home") as bench:
            with caught_at(line):
                await getattr(WorkspaceConformance(), f"test_{test}")(bench, project)
