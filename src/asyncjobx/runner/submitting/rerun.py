"""Plans a run again: the same app, with the same options and the same code."""

from __future__ import annotations

import asyncio
import os
from typing import Any

from asyncjobx.gang.source import Sources, scripts_of
from asyncjobx.model.app import AppDef, Plan
from asyncjobx.model.errors import UsageError, WorkspaceError
from asyncjobx.model.options import Cfg, read_cfg
from asyncjobx.model.status import AppStatus, Source
from asyncjobx.model.workspace import Workspace
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.options import resolve_options

_CURRENT = "give --current-code (current_code=True) to run today's code"


async def plan_rerun(
    engine: Engine, handle: str, cfg: Cfg, app_id: str | None, *, current_code: bool
) -> Plan:
    backend, old_id = await engine.router.route(handle)
    status, app = await backend.status(old_id), await backend.describe(old_id)
    provenance = await backend.provenance(old_id, status.uid)
    if app_id == old_id:
        raise UsageError(f"a rerun needs an id of its own, and {handle} has {app_id}")
    if provenance is None and not current_code:
        raise UsageError(
            f"this home has no record of the code and the options of {handle}; {_CURRENT} with "
            "today's options"
        )
    recorded = provenance or {}
    scheduler = backend.prefix.partition("://")[0]
    options = cfg
    if provenance:
        options = await asyncio.to_thread(_options, engine, scheduler, provenance["options"], cfg)
    target = await engine.router.target(scheduler, options)
    if not cfg and target.backend.prefix != backend.prefix:
        raise UsageError(
            f"the options of {handle} now lead to {target.backend.prefix}; choose the place "
            "with -cfg"
        )
    await asyncio.to_thread(_check_in_place, handle, app, status, current_code)
    workspaces = recorded.get("workspaces", {})
    await asyncio.to_thread(_restore_workspaces, handle, app, workspaces, current_code)
    plan = await engine.planner.plan(app, target, app_id, parent_run_id=recorded.get("parent"))
    submission = plan._launch.submission
    if workspaces and not current_code:  # a pinned app no longer says where its code came from
        submission.provenance |= {"workspaces": workspaces, "source": recorded["source"]}
    if provenance is None:
        submission.warn(f"the options of {handle} were not recorded, so today's are used")
    return plan


def folder_in_place(status: AppStatus) -> str | None:
    """The folder in which the run's roles without a workspace ran, if it is still there."""
    source = status.source
    if source and source.directory and (source.digest or not source.workspace):
        return source.directory if os.path.isdir(source.directory) else None
    return None


def _options(engine: Engine, scheduler: str, then: dict[str, Any], cfg: Cfg) -> dict[str, Any]:
    """An option that the run left at its default stays there, whatever is configured today."""
    entry = engine.registry.find("schedulers", scheduler)
    builder = {key: value for key, value in then.items() if key == "workspace_type"}
    now = resolve_options(engine.config, engine.registry, entry, {**builder, **read_cfg(cfg)})
    return dict.fromkeys(now.recorded) | then | now.explicit


def _check_in_place(handle: str, app: AppDef, status: AppStatus, current_code: bool) -> None:
    roles, then = [role for role in app.roles if role.workspace is None], status.source
    if not (roles and then and then.directory):
        return
    if then.workspace and not then.digest:
        return  # the folder is that of another role's workspace
    if (folder := folder_in_place(status)) is None:
        if current_code:
            return
        raise WorkspaceError(f"{handle} ran in {then.directory}, which is gone; {_CURRENT}")
    if not os.path.samefile(folder, "."):
        raise UsageError(f"{handle} ran in {folder}, so it has to be rerun from that folder")
    if current_code or not (then.digest or status.start_time):
        return
    scripts = {path for role in roles for path in scripts_of([role.entrypoint, *role.args])}
    now = Source(**Sources().read(folder, sorted(scripts)))
    if now.digest != then.digest:
        raise WorkspaceError(
            f"the code in {folder} has changed since {handle} ran there: it was {then}, and is "
            f"{now}; bring that code back, or {_CURRENT}"
        )


def _restore_workspaces(
    handle: str, app: AppDef, workspaces: dict[str, Any], current_code: bool
) -> None:
    """Point each role at its stored workspace, or else at the folders that it was made of."""
    for role in app.roles:
        if not (built := workspaces.get(role.name)):
            continue
        if current_code:
            role.image, role.workspace = built["base_image"], Workspace(built["projects"])
            continue
        if (folder := built["directory"]) and not os.path.isdir(folder):
            raise WorkspaceError(f"the stored workspace of {handle} is gone: {folder}; {_CURRENT}")
        role.image = built["image"] or built["base_image"]
        role.workspace = Workspace({folder: ""} if folder else {}, built["digest"])
