"""The `dir` workspace builder: a snapshot folder, named by its content."""

from __future__ import annotations

import asyncio
import os
import posixpath
import shutil
import tempfile
import threading
from functools import partial
from pathlib import Path
from typing import Any

from asyncjobx.model.app import Role
from asyncjobx.model.errors import WorkspaceError
from asyncjobx.model.options import NoOptions
from asyncjobx.model.workspace import Workspace
from asyncjobx.plugins.contracts.workspace import (
    Progress,
    WorkspaceBuilder,
    WorkspaceContext,
    WorkspacePlan,
)
from asyncjobx.plugins.kit.files import WorkspaceFile, digest_files, list_workspace
from asyncjobx.plugins.kit.snapshots import Snapshots


class DirWorkspaceBuilder(WorkspaceBuilder[NoOptions]):
    def __init__(self, context: WorkspaceContext[NoOptions]) -> None:
        super().__init__(context)
        # Only named here: a dry run writes nothing.
        self._folder = context.directory or Path(
            tempfile.gettempdir(), f"asyncjobx-{os.urandom(12).hex()}"
        )
        # Jobs of the first release ran in the snapshots that lie directly in the builder's folder,
        # so those may hold results or running jobs, and are left alone.
        self._snapshots = Snapshots(self._folder / "2" if context.directory else self._folder)
        self._hashes: dict[str, Any] = {}
        # Plans run one at a time, so that concurrent submits read a file once and hold one thread.
        self._planning = asyncio.Lock()

    async def plan(self, role: Role) -> WorkspacePlan:
        async with self._planning:
            return await asyncio.to_thread(self._plan, role.workspace or Workspace({}))

    async def build(self, plan: WorkspacePlan, progress: Progress) -> None:
        cancelled = threading.Event()
        fill = partial(_copy, plan.ref, progress, cancelled)
        try:
            await asyncio.to_thread(self._snapshots.make, Path(str(plan.directory)), fill)
        finally:
            cancelled.set()

    async def remove(self, plan: WorkspacePlan) -> None:
        await asyncio.to_thread(self._snapshots.remove, Path(str(plan.directory)))

    async def close(self) -> None:
        # A remote scheduler has taken its own copy; a local job may still be running in this one.
        if self.context.directory is None and self.context.remote:
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    def _plan(self, workspace: Workspace) -> WorkspacePlan:
        files = list_workspace(workspace, home=self.context.home or self._folder)
        digest = digest_files(files, self._hashes)
        paths = [file.path for file in files if file.kind != "folder"]
        warnings = [] if paths else [f"the workspace {workspace} has no files that are not ignored"]
        if links := [file.path for file in files if _escapes(file)]:
            more = f" and {len(links) - 3} more" if len(links) > 3 else ""
            warnings.append(
                f"the workspace has relative links to places outside it, which will not resolve "
                f"in its snapshot: {', '.join(links[:3])}{more}"
            )
        return WorkspacePlan(
            digest=digest,
            directory=str(self._snapshots.path_for(digest)),
            files=paths,
            warnings=[*files.warnings, *warnings],
            ref=files,
            size=sum(file.size for file in files),
            left_out=files.left_out,
        )


def _copy(
    files: list[WorkspaceFile], progress: Progress, cancelled: threading.Event, root: Path
) -> None:
    done, total = 0, sum(file.size for file in files)
    for file in files:
        path = root / file.path
        if file.kind == "link":
            path.symlink_to(file.target)
            continue
        if file.kind == "folder":
            path.mkdir()
        else:
            with path.open("xb") as copy:
                for chunk in file.chunks():
                    if cancelled.is_set():
                        raise WorkspaceError("the build was cancelled")
                    done += copy.write(chunk)
                    progress("copying the workspace", done, total)
        path.chmod(file.mode)


def _escapes(file: WorkspaceFile) -> bool:
    reached = posixpath.normpath(posixpath.join(posixpath.dirname(file.path), file.target))
    return file.kind == "link" and reached.partition("/")[0] == ".."
