"""From an app to a `Plan`, and from a `Plan` to a job."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import posixpath
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from asyncjobx.gang import MODULES_ENV
from asyncjobx.home.layout import Home
from asyncjobx.model.app import AppDef, Plan, Role
from asyncjobx.model.errors import (
    AsyncJobXError,
    InvalidOptionError,
    PluginError,
    SubmitUnknownError,
    UnsupportedError,
    UsageError,
    WorkspaceError,
)
from asyncjobx.model.handles import generate_app_id, parse_handle
from asyncjobx.model.macros import MACRO
from asyncjobx.model.options import option_set
from asyncjobx.model.serial import app_to_dict, fingerprint
from asyncjobx.model.validation import checked_copy, checked_workspace
from asyncjobx.model.workspace import Workspace
from asyncjobx.plugins.contracts.outputs import OUTPUT_ENV
from asyncjobx.plugins.contracts.scheduler import Capabilities, Group, Submission
from asyncjobx.plugins.kit.rendering import replica_env
from asyncjobx.plugins.loading.registry import Registry
from asyncjobx.runner.routing import Router, Target
from asyncjobx.runner.submitting.capabilities import check_app, check_app_id
from asyncjobx.runner.submitting.inputs import check_inputs, send_with_inputs
from asyncjobx.runner.submitting.overlays import read_overlay_files, warning_of_unread
from asyncjobx.runner.submitting.provenance import Recorder
from asyncjobx.runner.submitting.secrets import read_secrets, redact, take_secrets, with_secrets
from asyncjobx.runner.submitting.shells import carry_odd_variables, replace_shell
from asyncjobx.runner.tasks import SharedCalls, Tasks, plugin_errors
from asyncjobx.runner.throttle import Throttle
from asyncjobx.runner.tracking import Tracking

if TYPE_CHECKING:
    from asyncjobx.plugins.contracts.workspace import Progress
    from asyncjobx.runner.backend import Submit
    from asyncjobx.runner.submitting.admission import Admission, Admitted
    from asyncjobx.runner.submitting.workspaces import Build, Shared, Workspaces

WorkspaceLike = Workspace | str | os.PathLike[str] | None
_REPLICA_VARIABLES = frozenset(replica_env(replica_id="", attempt="", rank0_host=""))


@dataclass
class Launch:
    """What `schedule` needs beside a plan's request."""

    planner: Planner
    target: Target
    submission: Submission[Any]
    builds: dict[str, Build]
    shared: Shared | None
    parent_run_id: str | None
    originals: dict[str, str]
    """The snapshot of each role that gets a copy for this run alone."""
    admitted: Admitted | None
    """None where there is no policy."""
    join_batch: Submit | None = None
    """Replaces the scheduler's `submit` where a `map` sends its apps in batches."""
    sent: bool = False
    refused: bool = False
    """The submit was sent, and is known to have started nothing."""
    uid: str | None = None
    """Of the run that has the id, once the backend has accepted the submit."""


class Planner:
    def __init__(
        self,
        registry: Registry,
        router: Router,
        tracking: Tracking,
        home: Home | None,
        progress: Progress,
    ) -> None:
        self._registry = registry
        self._router = router
        self._progress = progress
        self._workspaces: Workspaces | None = None
        self._tracking = tracking
        self._home = home
        self._throttle = Throttle()
        self._recorder = Recorder()
        self.submits = Tasks()
        self._creating_home = SharedCalls()

    @property
    def workspaces(self) -> Workspaces:
        """Made on first use, so that apps without a workspace are spared its imports."""
        if self._workspaces is None:
            from asyncjobx.runner.submitting.workspaces import Workspaces

            self._workspaces = Workspaces(self._registry, self._home, self._progress)
        return self._workspaces

    @functools.cached_property
    def _admission(self) -> Admission:
        """Made on first use, so that a site without policies is spared its imports."""
        from asyncjobx.runner.submitting.admission import Admission

        return Admission(self._registry.policies(), self._router)

    async def admit(self, app: AppDef, target: Target, workspace: WorkspaceLike) -> Admitted:
        """Run the policies. `plan` does so itself, unless it is given the result."""
        await self._throttle.wait()
        app = await self._own_copy(app, workspace)
        if target.capabilities.overlays:
            await read_overlay_files(app, target.capabilities.overlays)
        return await self._admission.admit(app, target)

    async def plan(
        self,
        app: AppDef,
        target: Target,
        app_id: str | None = None,
        workspace: WorkspaceLike = None,
        after: str | Iterable[str] = (),
        parent_run_id: str | None = None,
        shared: Shared | None = None,
        succeeded: Collection[str] = (),
        group: Group | None = None,
        same_code: str | None = None,
        admitted: Admitted | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Plan:
        """`succeeded` are the ids in `after` that the scheduler need not wait for any more."""
        if target.is_partial and not admitted:
            admitted = await self.admit(app, target, workspace)
        await self._throttle.wait()
        if admitted:
            app, target = admitted.app, admitted.target
        else:
            app = await self._own_copy(app, workspace)
        backend, capabilities = target.backend, target.capabilities
        if app_id is not None:
            check_app_id(app_id, target.name, capabilities)
        warnings = [*target.resolved.warnings, *self._tracking.warnings]
        warnings += check_app(app, target.name, capabilities)
        check_inputs(app, target)
        after_ids = _dependencies(after, target, app_id)
        if capabilities.overlays:
            await read_overlay_files(app, capabilities.overlays)
        has_workspace = _has_workspace(app)
        reads = self.workspaces.reads(shared) if has_workspace else shared
        builds = await self.workspaces.plan(app, target, reads, warnings) if has_workspace else {}

        definition = app_to_dict(app)
        if admitted:
            identity = await self._identity_before_policies(admitted, builds, reads)
        else:
            identity = _by_content(definition, builds), _cfg(target)
        secrets = take_secrets(app, target.name, capabilities)
        own_id = app_id or generate_app_id(app.name, capabilities.max_id_length)
        submission = Submission(
            app=app,
            app_id=own_id,
            handle=backend.prefix + own_id,
            options=target.options,
            fingerprint=fingerprint(*identity, after_ids),
            definition=definition,
            after=[other for other in after_ids if other not in succeeded],
            id_is_new=app_id is None,
            warnings=warnings,
            secrets=secrets,
            group=group,
            environment=environment,
            provenance=await self._recorder.provenance(app, target, builds, parent_run_id),
        )
        if same_code:
            submission.provenance["same_code"] = same_code
        if admitted:
            admitted.record(submission.provenance, definition)
        submission.output_dir = _output_dir(submission, target)
        originals = {}
        if has_workspace:
            self.workspaces.pin(app, builds)
            originals = self.workspaces.name_copies(app, target, submission.uid)
        for warning in (w for build in builds.values() for w in build.plan.warnings):
            submission.warn(warning)
        tracking_env = self._tracking.env(capabilities, parent_run_id)
        job_id = await self._tracking.job_id(submission, capabilities)
        replica_variables = _REPLICA_VARIABLES
        if capabilities.outputs == "own":
            replica_variables |= {OUTPUT_ENV}
        for role in app.roles:
            own = _launcher_env(submission, role, capabilities) | {"TORCHX_JOB_ID": job_id}
            if reserved := secrets.get(role.name, {}).keys() & {*own, *replica_variables}:
                raise UsageError(f"role {role.name}: the launcher sets {min(reserved)}")
            for name, value in role.env.items():
                if name in replica_variables or own.get(name, value) != value:
                    submission.warn(f"role {role.name}: the launcher sets {name}, replacing yours")
            role.env = {**tracking_env, **role.env, **own}
            if app.checkpoint and capabilities.checkpoints:
                replace_shell(role)
            if app.inputs:
                carry_odd_variables(role)
        with (
            plugin_errors(f"scheduler {target.name}"),
            warning_of_unread(submission, capabilities.overlays),
        ):
            request = backend.scheduler.plan(submission)

        listed = {role: list(build.plan.files) for role, build in builds.items()}
        shown = with_secrets(app, submission.secrets)
        launch = Launch(
            self, target, submission, builds, shared, parent_run_id, originals, admitted
        )
        plan = Plan(submission.handle, shown, dict(target.shown), request, warnings, listed, launch)
        for name, build in builds.items():
            plan.sizes[name], plan.left_out[name] = build.plan.size, build.left_out
        if admitted:
            return await self._admission.check_new_plan(admitted, plan)
        for role in app.roles:
            plan = role.pre_proc(target.name, plan)
        return plan

    async def schedule(self, plan: Plan) -> None:
        launch = plan._launch
        if not isinstance(launch, Launch) or launch.planner is not self:
            raise UsageError("schedule takes a Plan from the same Runner's dryrun")
        submission, request = launch.submission, plan.request
        if admitted := launch.admitted:
            request = await self._admission.request_to_send(admitted, plan, again=launch.sent)
        if launch.sent:  # the first run may have been deleted, and the next needs its own uid
            from asyncjobx.runner.submitting.renewal import renewed

            submission, request = renewed(submission, request)
        if submission.secrets:  # in a copy, so that the caller's plan never holds a value
            environment = submission.environment or os.environ
            values = await asyncio.to_thread(read_secrets, submission.secrets, environment)
            submission = replace(submission, secret_values=values)
        await self._create_home()
        with contextlib.ExitStack() as holds:
            keys = []
            if _has_workspace(submission.app):
                keys = await self.workspaces.build(
                    submission.app, launch.builds, launch.originals, launch.shared, holds
                )
            self._router.use(launch.target)
            if not launch.join_batch:  # a batch waits for all its apps, and is a single call
                slots = launch.target.backend.submit_slots
                await slots.acquire()
                holds.callback(slots.release)
            # Up to here a cancelled caller leaves nothing. From here the submit goes on without it.
            until_sent = holds.pop_all()
        launch.sent = True
        sending = self.submits.spawn(self._send(launch, submission, request, keys))
        sending.add_done_callback(lambda _: until_sent.close())
        await asyncio.shield(sending)

    async def build_workspace(
        self, app: AppDef, target: Target, workspace: WorkspaceLike
    ) -> AppDef:
        app = await self._own_copy(app, workspace)
        builds = await self.workspaces.plan(app, target, None, [])
        await self._create_home()
        self.workspaces.pin(app, builds)
        with contextlib.ExitStack() as holds:
            keys = await self.workspaces.build(app, builds, {}, None, holds)
            if self.workspaces.cleanup:  # any process may submit the app, at any later time
                await self.workspaces.cleanup.pin(keys)
        return app

    async def close(self) -> None:
        await self.submits.finish()
        if self._workspaces:
            await self._workspaces.close()

    async def _own_copy(self, app: object, workspace: WorkspaceLike) -> AppDef:
        if not isinstance(app, AppDef):
            app = await asyncio.to_thread(self._registry.to_app, app)
        copy = checked_copy(app)
        _assign_workspace(copy, workspace)
        return copy

    async def _identity_before_policies(
        self, admitted: Admitted, builds: dict[str, Build], reads: Shared | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The app and the options to hash. A workspace's digest may depend on an edited image."""
        app, target = admitted.requested_app, admitted.requested_target
        if _has_workspace(app):
            # Without the policies' edits there may be nothing that can be built.
            with contextlib.suppress(UsageError, WorkspaceError):
                builds = await self.workspaces.plan(app, target, reads, [])
        return _by_content(app_to_dict(app), builds), _cfg(target)

    async def _create_home(self) -> None:
        async def create(home: Home) -> None:
            # Beside a burst of plans, the thread would wait for the GIL after every system call.
            self._throttle.pause()
            try:
                await asyncio.to_thread(home.create)
            finally:
                self._throttle.resume()

        if self._home and not self._home.exists:
            await self._creating_home.call("home", create, self._home)

    async def _send(
        self, launch: Launch, submission: Submission[Any], request: object, keys: list[str]
    ) -> None:
        target, new_id = launch.target, submission.id_is_new  # sending clears `id_is_new`
        send = functools.partial(
            target.backend.submit, submission, request, target.connection, launch.join_batch
        )
        if submission.app.inputs:
            send = functools.partial(send_with_inputs, send, submission, target)
        try:
            if keys and (cleanup := self.workspaces.cleanup):
                launch.uid = await cleanup.submit(submission.handle, submission.uid, keys, send)
            else:
                launch.uid = await send()
        except AsyncJobXError as error:
            launch.refused = not isinstance(error, SubmitUnknownError | PluginError)
            redact(error, submission.secret_values)
            raise
        finally:
            submission.secret_values = {}
        self._tracking.submitted(submission, launch.parent_run_id, launch.uid, new_id)


def _assign_workspace(app: AppDef, workspace: object) -> None:
    """Give it to the first role, and to those with that role's image and none of their own."""
    if (given := checked_workspace(workspace, "workspace")) is not None:
        first, *others = app.roles
        for role in [first, *(r for r in others if r.workspace is None and r.image == first.image)]:
            role.workspace = replace(given)


def _has_workspace(app: AppDef) -> bool:
    return any(role.workspace is not None for role in app.roles)


def _dependencies(after: str | Iterable[str], target: Target, own_id: str | None) -> list[str]:
    app_ids = set()
    for handle in [after] if isinstance(after, str) else after or ():
        if not target.capabilities.after:
            raise UnsupportedError(f"{target.name} cannot start an app after another")
        other, place = parse_handle(handle), target.place
        if (other.scheduler, other.distribution or place.distribution, other.location) != place:
            raise UnsupportedError(f"after: {handle} is not at {target.backend.prefix}")
        if other.app_id == own_id:
            raise UsageError(f"after: {handle} cannot wait for itself")
        app_ids.add(other.app_id)
    return sorted(app_ids)


def _by_content(definition: dict[str, Any], builds: dict[str, Build]) -> dict[str, Any]:
    """The app with each workspace as its digest, so that the code's folder does not count."""

    def pinned(role: dict[str, Any]) -> dict[str, Any]:
        build = builds.get(role["name"])
        workspace = role.get("workspace")
        digest = build.plan.digest if build else workspace and workspace["digest"]
        rest = {key: value for key, value in role.items() if key != "workspace"}
        if MODULES_ENV in rest.get("env", ()):  # the submitter's environment is no part of the app
            env = {name: value for name, value in rest.pop("env").items() if name != MODULES_ENV}
            rest |= {"env": env} if env else {}
        return {**rest, "workspace": digest} if digest else rest

    return {**definition, "roles": [pinned(role) for role in definition["roles"]]}


def _cfg(target: Target) -> dict[str, Any]:
    """The explicit options, but for secrets: a renewed token does not make another app."""
    if not (explicit := target.resolved.explicit):
        return explicit
    secrets = {spec.key for spec in option_set(type(target.options)).options if spec.secret}
    return {key: value for key, value in explicit.items() if key not in secrets}


def _output_dir(submission: Submission[Any], target: Target) -> str | None:
    if target.capabilities.outputs != "root":
        return None
    root, url = (target.resolved.values.get(key) for key in ("output_root", "output_url"))
    if url and not root:
        raise InvalidOptionError("output_root", "output_url needs output_root, the jobs' own path")
    if root and (not posixpath.isabs(root) or MACRO.search(root)):
        problem = f"expected an absolute path as the jobs see it, without macros, not {root!r}"
        raise InvalidOptionError("output_root", f"option output_root: {problem}")
    return posixpath.join(root, f"{submission.app_id}-{submission.uid}") if root else None


def _launcher_env(
    submission: Submission[Any], role: Role, capabilities: Capabilities
) -> dict[str, str]:
    checkpoint = submission.app.checkpoint
    return {
        **({"ASYNCJOBX_CHECKPOINT_BEFORE": str(checkpoint.before)} if checkpoint else {}),
        **({"ASYNCJOBX_UID": submission.uid} if capabilities.uids else {}),
        **({OUTPUT_ENV: submission.output_dir} if submission.output_dir else {}),
        "ASYNCJOBX_HANDLE": submission.handle,
        "ASYNCJOBX_APP_ID": submission.app_id,
        "ASYNCJOBX_ROLE": role.name,
        "ASYNCJOBX_NUM_REPLICAS": str(role.num_replicas),
        "ASYNCJOBX_IMAGE": role.image or "",
        "TORCHX_IMAGE": role.image or "",
    }
