"""What is recorded of a run beside its app, so that `status` can show it and `rerun` repeat it.

options      the scheduler's and the builder's options that were set, but for secret ones
source       the fields of a `Source`
workspaces   by role: its `projects` and `base_image`, and their `digest`, `image` and `directory`
parent       the `parent_run_id`
host         added by a scheduler whose jobs run in a folder of that machine, not of the launcher
requested    the `app` and `options` as the caller gave them, if a policy edited either
same_code    for a rerun in place, the digest that the code must have when it starts
same_images  for a rerun, the id of each image of the first run, by the image's name
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from asyncjobx.model.app import AppDef
from asyncjobx.runner.routing import Target

if TYPE_CHECKING:
    from asyncjobx.gang.source import Sources
    from asyncjobx.runner.submitting.workspaces import Build


class Recorder:
    def __init__(self) -> None:
        self._sources: Sources | None = None
        self._reading = asyncio.Lock()  # so that concurrent submits ask git once

    async def provenance(
        self, app: AppDef, target: Target, builds: Mapping[str, Build], parent: str | None
    ) -> dict[str, Any]:
        """Of an app that is not yet pinned to its `builds`."""
        source: dict[str, Any] = {}
        workspaces, in_place = {}, []
        for role in app.roles:
            if role.workspace is None:
                in_place.append([role.entrypoint, *role.args])
            elif build := builds.get(role.name):
                plan = build.plan
                projects = {_absolute(path): to for path, to in role.workspace.projects.items()}
                made = {"digest": plan.digest, "image": plan.image, "directory": plan.directory}
                workspaces[role.name] = {"projects": projects, "base_image": role.image, **made}
                if not source:
                    source = await self._of_build(build, next(iter(projects)))
            elif role.workspace.digest:
                source = source or {"workspace": role.workspace.digest}
        if in_place and target.capabilities.in_place:
            with contextlib.suppress(FileNotFoundError):  # the scheduler has the better message
                folder = os.getcwd()
                if target.capabilities.keeps_records:  # it reads the code when the job starts
                    source = source or {"directory": folder}
                else:
                    source = source | await self._read(folder, in_place)
        more = {"source": source, "workspaces": workspaces, "parent": parent}
        return {"options": target.resolved.recorded, **{k: v for k, v in more.items() if v}}

    async def _of_build(self, build: Build, project: str) -> dict[str, Any]:
        """Read once, as the apps of a sweep share one snapshot however the folder changes."""
        if not build.source:
            found = await self._read(project, [], build.plan.files) if build.copies_folder else {}
            source = {**found, "directory": project, "workspace": build.plan.digest, "digest": None}
            build.source.update(build.source or source)
        return dict(build.source)

    async def _read(
        self, folder: str, commands: list[list[str]], sent: Sequence[str] = ()
    ) -> dict[str, Any]:
        from asyncjobx.gang.source import Sources, files_of

        if "://" in folder:
            return {}
        sources = self._sources = self._sources or Sources()
        scripts = sorted({script for command in commands for script in files_of(command)})
        async with self._reading:
            return await asyncio.to_thread(sources.read, folder, scripts, sent)


def _absolute(project: str) -> str:
    project = project.removeprefix("file://")
    return project if "://" in project else os.path.abspath(os.path.expanduser(project))
