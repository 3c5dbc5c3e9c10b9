"""Plans and builds the workspaces of an app's roles, and tracks the runs that use them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Awaitable, Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from asyncjobx.gang import MODULES_ENV
from asyncjobx.home.layout import Home
from asyncjobx.model.app import AppDef, Role
from asyncjobx.model.errors import UnsupportedError, WorkspaceError
from asyncjobx.model.options import option_set
from asyncjobx.model.workspace import Workspace
from asyncjobx.plugins.contracts.workspace import (
    Progress,
    WorkspaceBuilder,
    WorkspaceContext,
    WorkspacePlan,
)
from asyncjobx.plugins.kit.files import digest_files, list_folder, list_workspace
from asyncjobx.plugins.kit.snapshots import Snapshots, is_sealed
from asyncjobx.plugins.loading.registry import Registry
from asyncjobx.runner.routing import Target
from asyncjobx.runner.submitting.modules import find_module_folders
from asyncjobx.runner.submitting.scripts import check_scripts, imports_from_root
from asyncjobx.runner.submitting.secrets import check_not_shipped, files_of_secrets
from asyncjobx.runner.submitting.workspace_cleanup import Cleanup, Record
from asyncjobx.runner.submitting.workspace_uses import key_of
from asyncjobx.runner.tasks import SharedCalls, plugin_errors

T = TypeVar("T")


class Shared(dict[Hashable, Any]):
    """Plans and builds that several submits reuse, so that all of them run the same code."""

    def __init__(self) -> None:
        super().__init__()
        self.holds = contextlib.ExitStack()
        """Keeps the builds, even when all their apps so far are deleted, until it is closed."""


@dataclasses.dataclass(frozen=True)
class Build:
    builder: WorkspaceBuilder[Any]
    plan: WorkspacePlan
    record: Record | None
    """How a later process removes the result; None if the builder removes nothing."""
    copies_folder: bool = False
    """The builder listed the folder itself. Another may have taken some other commit's files."""
    source: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """The fields of its `Source`, once they are read."""

    @functools.cached_property
    def left_out(self) -> dict[str, str]:
        return {path: rule for path, _, rule in self.plan.left_out or ()}

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.plan.directory or self.plan.image)


class Workspaces:
    def __init__(self, registry: Registry, home: Home | None, progress: Progress) -> None:
        self._registry = registry
        self._home = home
        self._folder = home.path / "workspaces" if home else None
        self._progress = progress
        self._builders: dict[tuple[str, bool, str], WorkspaceBuilder[Any]] = {}
        self._snapshots: dict[Path, Snapshots] = {}
        self._calls = SharedCalls()
        self.cleanup = Cleanup(self._folder / ".uses", self._remove) if self._folder else None

    def reads(self, shared: Shared | None) -> Shared:
        """What one submit's calls of `plan` share.

        Joining another submit's reading of the sources could miss an edit made since.
        """
        return Shared() if shared is None else shared

    async def plan(
        self, app: AppDef, target: Target, shared: Shared | None, warnings: list[str]
    ) -> dict[str, Build]:
        """What is to be built, by role. It also sets the roles' `MODULES_ENV`."""
        builds, secret_files = {}, files_of_secrets(app)
        shared = self.reads(shared)
        for index, role in enumerate(app.roles):
            if not role.workspace:
                continue
            if target.resolved.builder is None:
                raise UnsupportedError(f"roles[{index}].workspace: {target.name} takes none")
            if role.workspace.digest is None:
                projects = tuple(role.workspace.projects.items())
                key = (id(shared), role.image, projects, _builder_options(target))
                build = await self._once(shared, key, self._plan, role, target)
                await check_scripts(role, build.plan)
                role.env.pop(MODULES_ENV, None)  # a rerun brings that of the earlier code
                if build.plan.directory:
                    path = role.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
                    how = path, imports_from_root(role)
                    find = functools.partial(find_module_folders, role.workspace, build.plan, *how)
                    folders = await self._once(shared, (key, how), asyncio.to_thread, find)
                    if folders.value:
                        role.env[MODULES_ENV] = folders.value
                    warnings += [text for text in folders.warnings if text not in warnings]
                builds[role.name] = build
                if secret_files:
                    files = build.plan.files
                    await asyncio.to_thread(check_not_shipped, secret_files, role.workspace, files)
        return builds

    def pin(self, app: AppDef, builds: dict[str, Build]) -> None:
        """Point the roles at what their builds make."""
        for role in app.roles:
            if build := builds.get(role.name):
                plan = build.plan
                role.image = plan.image or role.image
                projects = {plan.directory: ""} if plan.directory else {}
                role.workspace = Workspace(projects, plan.digest)

    def name_copies(self, app: AppDef, target: Target, uid: str) -> dict[str, str]:
        """Give a run its own folders, if its scheduler would run jobs in the shared snapshots.

        Returns the snapshot of each role that is now pinned to a copy.
        """
        originals: dict[str, str] = {}
        capabilities = target.backend.capabilities
        if self._folder is None or capabilities.remote or capabilities.outputs == "own":
            return originals
        for role in app.roles:
            workspace = role.workspace
            if workspace and (folder := workspace.directory) and self._is_ours(folder):
                originals[role.name] = folder
                copy = self._folder / ".copies" / f"{uid}-{key_of(folder)[:8]}"
                role.workspace = Workspace({str(copy): ""}, workspace.digest)
        return originals

    async def build(
        self,
        app: AppDef,
        builds: dict[str, Build],
        originals: Mapping[str, str],
        shared: Shared | None,
        holds: contextlib.ExitStack,
    ) -> list[str]:
        """Make a pinned app's workspaces, and keep them until `holds` closes. Gives their keys."""
        keys = set()

        async def hold(key: str, record: Record | None) -> None:
            keys.add(key)
            await self._hold(holds, key, record)

        for role in app.roles:
            if role.workspace is None or role.workspace.digest is None:
                continue
            folder = role.workspace.directory
            original = originals.get(role.name, folder)
            if build := builds.get(role.name):
                key = (id(build.builder), build.plan.digest, build.plan.image, original)
                if build.record:
                    await hold(build.key, build.record)
                    if shared is not None and key not in shared:
                        await self._hold(shared.holds, build.key, build.record)
                await self._once(shared, key, self._build, build)
            elif original is None:
                await hold(key_of(role.image), None)
            elif self._is_ours(original):
                await hold(key_of(original), None)
                arguments = (self._check_pinned, Path(original), role.workspace.digest)
                await self._once(shared, original, asyncio.to_thread, *arguments)
            if folder and original and folder != original:
                await hold(key_of(folder), {"directory": folder})
                await asyncio.to_thread(self._copy, Path(original), Path(folder))
        return sorted(keys)

    async def close(self) -> None:
        await self._calls.cancel()
        if self.cleanup:
            await self.cleanup.close()
        await asyncio.gather(*(builder.close() for builder in self._builders.values()))

    async def _hold(self, holds: contextlib.ExitStack, key: str, record: Record | None) -> None:
        if self.cleanup:
            await self.cleanup.hold(key, record)
            holds.callback(self.cleanup.release, key)

    async def _once(
        self,
        shared: Shared | None,
        key: Hashable,
        work: Callable[..., Awaitable[T]],
        *arguments: object,
    ) -> T:
        async def run() -> T:
            with plugin_errors("the workspace builder"):
                return await work(*arguments)

        results: dict[Hashable, Any] = {} if shared is None else shared
        if key not in results:
            results.setdefault(key, await self._calls.call(key, run))
        result: T = results[key]
        return result

    async def _plan(self, role: Role, target: Target) -> Build:
        name, values = str(target.resolved.builder), target.resolved.values
        remote = target.backend.capabilities.remote
        builder = await asyncio.to_thread(self._builder, name, values, remote)
        plan = await builder.plan(role)
        if target.capabilities.needs_image and target.capabilities.remote and not plan.image:
            raise UnsupportedError(
                f"{target.name} runs images on other machines, and the workspace builder "
                f"{target.resolved.builder} makes only a folder on this one"
            )
        copies_folder = plan.left_out is not None
        if not copies_folder and role.workspace:
            plan = await asyncio.to_thread(self._add_listing, plan, role.workspace)
        if type(builder).remove is WorkspaceBuilder.remove:
            return Build(builder, plan, None, copies_folder)
        keys = [spec.key for spec in option_set(builder.Options).options if not spec.secret]
        options = {key: values[key] for key in keys if key in values}
        result = {"digest": plan.digest, "image": plan.image, "directory": plan.directory}
        record = {"builder": name, "options": options, "remote": remote} | result
        return Build(builder, plan, record, copies_folder)

    def _add_listing(self, plan: WorkspacePlan, workspace: Workspace) -> WorkspacePlan:
        """Fill in the size and what is left out, for a builder that does not report them."""
        if any("://" in source for source in workspace.projects):
            return plan
        try:
            listing = list_workspace(workspace, home=self._home.path if self._home else None)
        except WorkspaceError:
            return plan  # the builder may have its own kind of source
        files, warnings = set(plan.files), [*plan.warnings, *listing.warnings]
        taken = files - {file.path for file in listing}
        taken |= {path[: i + 1] for path in taken for i, sign in enumerate(path) if sign == "/"}
        if ignored := [path for path, _, _ in listing.left_out if path in taken]:
            warnings.append(f"the workspace builder takes {ignored[0]}, which should be left out")
        return dataclasses.replace(
            plan,
            warnings=warnings,
            size=plan.size or sum(file.size for file in listing if file.path in files),
            left_out=[entry for entry in listing.left_out if entry.path not in taken],
        )

    async def _build(self, build: Build) -> None:
        with contextlib.ExitStack() as holds:
            if build.record:  # the build goes on after cancelled callers release their holds
                await self._hold(holds, build.key, build.record)
            await build.builder.build(build.plan, self._progress)

    async def _remove(self, record: Record) -> None:
        if "builder" not in record:
            copy = Path(record["directory"])
            await asyncio.to_thread(self._snapshots_in(copy.parent).remove, copy)
            return
        arguments = (record["builder"], record["options"], record["remote"])
        builder = await asyncio.to_thread(self._builder, *arguments, partial=True)
        await builder.remove(
            WorkspacePlan(
                digest=record["digest"], image=record["image"], directory=record["directory"]
            )
        )

    def _is_ours(self, folder: str) -> bool:
        return self._folder is not None and Path(folder).is_relative_to(self._folder)

    def _snapshots_in(self, folder: Path) -> Snapshots:
        return self._snapshots.setdefault(folder, Snapshots(folder))

    def _check_pinned(self, folder: Path, digest: str) -> None:
        if not folder.is_dir():
            intact = False
        elif is_sealed(folder):
            intact = self._snapshots_in(folder.parent).is_intact(folder)
        elif folder.parent.name == "dir":  # an unsealed snapshot, which jobs may have changed
            intact = digest_files(list_folder(folder)) == digest
        else:
            intact = True  # only its builder knows what the digest covers
        if not intact:
            raise WorkspaceError(
                f"the app is pinned to {folder}, which has been changed or removed since; "
                "build its workspace again"
            )

    def _copy(self, original: Path, copy: Path) -> None:
        self._snapshots_in(copy.parent).make(
            copy, lambda draft: shutil.copytree(original, draft, symlinks=True, dirs_exist_ok=True)
        )

    def _builder(
        self, name: str, values: Mapping[str, Any], remote: bool, *, partial: bool = False
    ) -> WorkspaceBuilder[Any]:
        entry = self._registry.find("workspaces", name)
        cls: type[WorkspaceBuilder[Any]] = entry.load_class(WorkspaceBuilder)
        options = option_set(cls.Options).build(values, partial=partial)
        key = (str(entry), remote, repr(options))
        if key not in self._builders:
            home = self._home.path if self._home else None
            folder = home and home / "workspaces" / entry.provider.name
            context = WorkspaceContext(options=options, remote=remote, directory=folder, home=home)
            self._builders.setdefault(key, cls(context))
        return self._builders[key]


def _builder_options(target: Target) -> str:
    """A policy may give the apps of one `map` different builders or builder options."""
    own = option_set(type(target.options))
    return repr(sorted(item for item in target.resolved.values.items() if not own.find(item[0])))
