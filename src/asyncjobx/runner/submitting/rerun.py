"""Plans a run again: the same app, with the same options and the same code."""

from __future__ import annotations

import asyncio
import os
import re
from typing import Any

from asyncjobx.functions.job import MODULES
from asyncjobx.gang.source import Sources, files_of, scripts_of
from asyncjobx.model.app import AppDef, Input, Plan, Role
from asyncjobx.model.errors import OutputError, UnknownAppError, UsageError, WorkspaceError
from asyncjobx.model.options import Cfg, read_cfg
from asyncjobx.model.serial import app_from_dict
from asyncjobx.model.status import AppStatus, Source, other_run
from asyncjobx.model.workspace import Workspace
from asyncjobx.runner.engine import Engine
from asyncjobx.runner.options import resolve_options
from asyncjobx.runner.outputs.storage import RunOutputs

_CURRENT = "give --current-code (current_code=True) to run today's code"
_BY_DIGEST = re.compile(r"@\w+:[0-9a-f]+$")
_RUN_NO_CODE = frozenset(
    {"echo", "printf", "true", "false", "exit", "sleep", "touch", "date", "pwd", "wc"}
    | {"hostname", "printenv", "nvidia-smi"}
)


async def plan_rerun(
    engine: Engine,
    handle: str,
    cfg: Cfg,
    app_id: str | None,
    *,
    current_code: bool,
    change_folder: bool = False,
    uid: str | None = None,
) -> Plan:
    backend, old_id = await engine.router.route(handle)
    status, app = await backend.status(old_id, uid), await backend.describe(old_id)
    # `describe` goes by the id, so the run must still have it afterwards.
    if other_run(uid, status.uid) or other_run((await backend.status(old_id)).uid, status.uid):
        raise UnknownAppError(handle, f"that run of {handle} was deleted, and another has its id")
    # A backend's own record serves for a run that another home submitted.
    stored = await backend.call(backend.scheduler.provenance, old_id, status.uid)
    provenance = await backend.provenance(old_id, status.uid) or stored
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
        given = provenance.get("requested", provenance)["options"]
        options = await asyncio.to_thread(_options, engine, scheduler, given, cfg)
    target = await engine.router.target(scheduler, options)
    same_code = None
    roles, then = [role for role in app.roles if role.workspace is None], status.source
    if roles and then and then.directory:
        is_here = not (stored and stored.get("host"))  # else the folder is on that machine
        # With a workspace and no digest, the folder is that of another role's workspace.
        if is_here and (then.digest or not then.workspace):
            await asyncio.to_thread(_enter, handle, then.directory, current_code, change_folder)
        if not current_code:
            await asyncio.to_thread(_check_in_place, handle, app, roles, status, then, is_here)
            same_code = then.digest
    workspaces = recorded.get("workspaces", {})
    same_images, unchecked = {}, []
    if not current_code:
        is_same_place = target.backend.prefix == backend.prefix  # elsewhere, ids may differ
        ids = await backend.call(backend.scheduler.image_ids, old_id, status.uid)
        for role in app.roles:
            built = workspaces.get(role.name, {}).get("image")
            if is_same_place and role.name in ids:
                same_images[built or role.image] = ids[role.name]
            elif not (built or target.capabilities.in_place):
                unchecked += _unchecked(handle, app, role, then)
    if "requested" in recorded:  # the policies make their edits again
        app = app_from_dict(recorded["requested"]["app"])
    if current_code:
        app.inputs.pop(MODULES, None)
    if app.inputs:
        await _restore_inputs(app, await RunOutputs.of(backend, old_id, status))
    await asyncio.to_thread(_restore_workspaces, handle, app, workspaces, current_code)
    plan = await engine.planner.plan(
        app, target, app_id, parent_run_id=recorded.get("parent"), same_code=same_code
    )
    submission, target = plan._launch.submission, plan._launch.target  # a policy may choose it
    if not cfg and target.backend.prefix != backend.prefix:
        raise UsageError(
            f"the options of {handle} now lead to {target.backend.prefix}; choose the place "
            "with -cfg"
        )
    if workspaces and not current_code:  # a pinned app no longer says where its code came from
        submission.provenance |= {"workspaces": workspaces, "source": recorded["source"]}
    if same_code and then:  # so that it is known even if this run never starts
        submission.provenance["source"] = dict(vars(then))
    if same_images:
        submission.provenance["same_images"] = same_images
    for warning in unchecked:
        submission.warn(warning)
    if provenance is None:
        submission.warn(f"the options of {handle} were not recorded, so today's are used")
    return plan


def _options(engine: Engine, scheduler: str, then: dict[str, Any], cfg: Cfg) -> dict[str, Any]:
    """An option that the run left at its default stays there, whatever is configured today."""
    entry = engine.registry.find("schedulers", scheduler)
    builder = {key: value for key, value in then.items() if key == "workspace_type"}
    now = resolve_options(engine.config, engine.registry, entry, {**builder, **read_cfg(cfg)})
    return dict.fromkeys(now.recorded) | then | now.explicit


def _enter(handle: str, folder: str, current_code: bool, change_folder: bool) -> None:
    if not os.path.isdir(folder):
        if not current_code:
            raise WorkspaceError(f"{handle} ran in {folder}, which is gone; {_CURRENT}")
    elif change_folder:
        os.chdir(folder)
    elif not os.path.samefile(folder, "."):
        raise UsageError(f"{handle} ran in {folder}, so it has to be rerun from that folder")


def _check_in_place(
    handle: str, app: AppDef, roles: list[Role], status: AppStatus, then: Source, is_here: bool
) -> None:
    """Code on another machine is compared there, when the rerun starts."""
    if not (then.digest or status.start_time):
        return  # nothing ran
    folder, commands = then.directory or "", [[role.entrypoint, *role.args] for role in roles]
    is_known = bool(then.digest)
    if is_known and is_here:
        files = sorted({path for command in commands for path in files_of(command)})
        now = Source(**Sources().read_again(folder, files, then.digest))
        if now.digest != then.digest:
            raise WorkspaceError(
                f"the code in {folder} has changed since {handle} ran there: it was {then}, and "
                f"is {now}; bring that code back, or {_CURRENT}"
            )
    if is_known and not then.commit:  # the digest may be of a configuration file alone
        scripts = {path for command in commands for path in scripts_of(command)}
        is_known = any(not is_here or os.path.isfile(os.path.join(folder, s)) for s in scripts)
    if not is_known and any(_may_run_code(app, role) for role in roles):
        raise WorkspaceError(
            f"{handle} ran in place, and its code was not recorded, so it may have changed; "
            f"{_CURRENT}. The code of a git checkout or a workspace is always recorded"
        )


def _unchecked(handle: str, app: AppDef, role: Role, then: Source | None) -> list[str]:
    """A warning if the role's code may have changed, and nothing can tell."""
    if role.image and not _BY_DIGEST.search(role.image):
        return [
            f"the image {role.image} may have changed since {handle} ran, which cannot be checked "
            "here; to repeat a run exactly, name its image by digest (NAME@sha256:...)"
        ]
    if not (role.image or role.workspace or (then and then.directory)) and _may_run_code(app, role):
        return [
            f"the code of {handle} was not recorded, so role {role.name} runs the files that are "
            "on the backend now; to repeat a run exactly, submit it with a workspace"
        ]
    return []


def _may_run_code(app: AppDef, role: Role) -> bool:
    if app.inputs:
        from asyncjobx.functions.packing import holds_its_code

        if holds_its_code(app, role):
            return False
    program, command = os.path.basename(role.entrypoint), [role.entrypoint, *role.args]
    if program in ("sh", "bash") and len(command) > 2 and command[1] == "-c":
        parts = [part.split() for part in re.split(r"[;|\n(`]|(?<!>)&", command[2])]
        return any(words[0] not in _RUN_NO_CODE for words in parts if words)
    return program not in _RUN_NO_CODE


async def _restore_inputs(app: AppDef, run: RunOutputs) -> None:
    files = await run.inputs()
    for name, given in app.inputs.items():
        if name not in files:
            raise OutputError(f"the input {name} of {run.handle} is gone from its output folder")
        app.inputs[name] = Input(given.digest, (await run.content(files[name])).getvalue())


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
