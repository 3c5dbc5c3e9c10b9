"""The `git` workspace builder: a job runs a commit, whatever the working tree holds."""

import asyncio
import functools
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from asyncjobx import Role, WorkspaceError
from asyncjobx.plugins import (
    LeftOut,
    Progress,
    Snapshots,
    WorkspaceBuilder,
    WorkspacePlan,
    left_out_of,
    option,
)


@dataclass(frozen=True)
class GitOptions:
    revision: str | None = option(None, help="A commit, branch or tag; by default HEAD")


class GitBuilder(WorkspaceBuilder[GitOptions]):
    Options = GitOptions

    async def plan(self, role: Role) -> WorkspacePlan:
        if not (role.workspace and role.workspace.is_unmapped_single_project()):
            raise WorkspaceError(f"git takes one folder of a repository, not {role.workspace}")
        [source] = role.workspace.projects
        return await asyncio.to_thread(self._plan, source)

    async def build(self, plan: WorkspacePlan, progress: Progress) -> None:
        progress("checking out the commit", 0, None)
        repository, tree, left_out = plan.ref
        fill = functools.partial(_check_out, repository, tree, left_out)
        await asyncio.to_thread(self._checkouts.make, Path(str(plan.directory)), fill)

    async def remove(self, plan: WorkspacePlan) -> None:
        await asyncio.to_thread(self._checkouts.remove, Path(str(plan.directory)))

    @functools.cached_property
    def _checkouts(self) -> Snapshots:
        if self.context.directory is None:
            raise WorkspaceError("git keeps its checkouts in the home, and home is False")
        return Snapshots(self.context.directory)

    def _plan(self, source: str) -> WorkspacePlan:
        source, revision = os.path.expanduser(source), self.context.options.revision
        # A tree's hash follows the content alone, so commits that do not touch it share a copy.
        name = f"{revision or 'HEAD'}:./"
        tree = _git(source, "rev-parse", "--verify", "--end-of-options", name)
        listing = _git(source, "ls-tree", "--full-tree", "-rzl", tree)
        entries = [entry.split("\t", 1) for entry in listing.split("\0") if entry]
        warnings = [f"the submodule {p} is left out" for info, p in entries if " commit " in info]
        if revision is None and _git(source, "status", "--porcelain", "."):
            warnings.append(f"{source} has uncommitted changes, which the job will not see")
        sizes = {path: int(info.split()[-1]) for info, path in entries if " blob " in info}
        left_out = left_out_of(source, sizes)
        paths = {entry.path for entry in left_out}
        folders = tuple(path for path in paths if path.endswith("/"))
        files = [path for path in sizes if path not in paths and not path.startswith(folders)]
        digest = tree
        if paths:
            digest = hashlib.sha256(json.dumps([tree, *sorted(paths)]).encode()).hexdigest()[:40]
        return WorkspacePlan(
            digest=digest,
            directory=str(self._checkouts.path_for(digest)),
            files=files,
            warnings=warnings,
            ref=(_git(source, "rev-parse", "--absolute-git-dir"), tree, left_out),
            size=sum(sizes[path] for path in files),
        )


def _check_out(repository: str, tree: str, left_out: Sequence[LeftOut], draft: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        command = "read-tree --reset -u --no-sparse-checkout --no-recurse-submodules"
        # An index of its own leaves the repository's untouched.
        apart = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_WORK_TREE": str(draft)}
        _git(str(draft), *command.split(), tree, GIT_DIR=repository, **apart)
    for path, _, _ in left_out:
        (shutil.rmtree if path.endswith("/") else os.unlink)(draft / path)


def _git(folder: str, *arguments: str, **env: str) -> str:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "-C", folder, *arguments]
    try:
        done = subprocess.run(command, capture_output=True, env=os.environ | env)
    except OSError as error:
        raise WorkspaceError(f"cannot run git: {error}") from error
    if done.returncode:
        problem = os.fsdecode(done.stderr).strip()
        raise WorkspaceError(f"`git {' '.join(arguments)}` failed in {folder}: {problem}")
    return os.fsdecode(done.stdout).removesuffix("\n")
