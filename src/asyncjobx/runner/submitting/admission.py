"""Runs the policies on an app before its plan, and again on a plan that the caller has changed."""

from __future__ import annotations

import asyncio
import copy
import inspect
import io
import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from types import FunctionType
from typing import Any

import anyio.to_thread

from asyncjobx.config.display import MASK
from asyncjobx.model.app import AppDef, Plan, Role
from asyncjobx.model.errors import AdmissionError, UsageError
from asyncjobx.model.options import read_cfg
from asyncjobx.model.serial import app_to_dict
from asyncjobx.model.validation import checked_copy
from asyncjobx.plugins.contracts.policy import AdmissionRequest
from asyncjobx.plugins.loading.discovery import Plugin, describe_failure
from asyncjobx.runner.routing import Router, Target
from asyncjobx.runner.tasks import plugin_errors

# The text of these, such as a KeyError's, says too little without its type.
_BUGS = (LookupError, AttributeError, TypeError, NameError, SystemExit)
_EDITED_REQUEST = "a request that was edited by hand or by pre_proc"
_FILE_NAME = re.compile(r"://|::|\*|\.(json|ya?ml)$", re.IGNORECASE)  # as fsspec would open it


@dataclass
class Admitted:
    """An app and its target as the policies left them, and as the caller gave them."""

    app: AppDef
    target: Target
    requested_app: AppDef
    requested_target: Target
    checked: Plan | None = None
    """A copy of the plan as it last passed, which the caller cannot reach."""

    def record(self, provenance: dict[str, Any], definition: dict[str, Any]) -> None:
        """Keep what the caller gave, so that a rerun does not get the policies' edits twice."""
        app, options = app_to_dict(self.requested_app), self.requested_target.resolved.recorded
        if (app, options) != (definition, provenance["options"]):
            provenance["requested"] = {"app": app, "options": options}
        for role in self.requested_app.roles:
            if built := provenance.get("workspaces", {}).get(role.name):
                built["base_image"] = role.image


class Admission:
    def __init__(self, policies: list[Plugin], router: Router) -> None:
        self._policies = policies
        self._router = router

    async def admit(self, app: AppDef, target: Target) -> Admitted:
        edited, edited_target = await self._ask_all(app, target)
        complete = await self._router.edited(edited_target, {}, partial=False)
        return Admitted(edited, complete, app, target)

    async def check_new_plan(self, admitted: Admitted, rendered: Plan) -> Plan:
        """Apply `pre_proc`, and check what it and overlays did. Returns the caller's own copy."""
        admitted.checked, plan = _copy(rendered), _copy(rendered)
        plan.warnings = rendered.warnings  # the submission may still add to them
        for role in plan.app.roles:
            plan = role.pre_proc(admitted.target.name, plan)
        # An overlay that a policy added is not the caller's, and one that it removed is harmless.
        asked = _overlays(admitted.requested_app, admitted.target)
        kept = asked & _overlays(admitted.app, admitted.target)
        await self._check(admitted, plan, overlay=min(kept, default=None))
        return plan

    async def request_to_send(self, admitted: Admitted, plan: Plan, *, again: bool) -> Any:
        """A copy of the plan's request, so that no edit gets in after the check."""
        checked = await self._check(admitted, plan)
        if again:  # it may start another run, which a quota has to count
            await self._ask_all(admitted.requested_app, admitted.requested_target)
        return copy.deepcopy(checked.request)

    async def _check(self, admitted: Admitted, plan: Plan, *, overlay: str | None = None) -> Plan:
        before, now = admitted.checked, _copy(plan)
        assert before is not None
        app_is_edited = now.app != before.app
        request_is_edited = overlay is not None or not _is_same(now.request, before.request)
        for policy in self._policies if request_is_edited else ():
            if not policy.allows_edited_plans:
                edit = f"the overlay in metadata.{overlay}" if overlay else _EDITED_REQUEST
                raise policy.refusal(
                    f"{edit} could undo its rules, and it does not set allow_edited_plans"
                )
        if request_is_edited or app_is_edited:
            # Otherwise the policies get the caller's app again, and so never their own edits.
            app = now.app if app_is_edited else admitted.requested_app
            await self._ask_all(app, admitted.requested_target, now)
            admitted.checked = now
        return now

    async def _ask_all(
        self, app: AppDef, target: Target, plan: Plan | None = None
    ) -> tuple[AppDef, Target]:
        app = checked_copy(app)
        for policy in self._policies:
            resolved = target.resolved
            cfg = {k: MASK if k in resolved.secret_keys else v for k, v in resolved.values.items()}
            request = AdmissionRequest(
                app=app,
                cfg=copy.deepcopy(cfg),
                scheduler=target.name,
                distribution=target.place.distribution,
                location=target.place.location,
                plan=plan and replace(_copy(plan), _launch=None),
            )
            await _ask(policy, request)
            try:
                if (request.scheduler, request.distribution, request.location) != target.place:
                    raise UsageError("only `app` and `cfg` can be edited")
                app = checked_copy(request.app)
                if changes := _changes(cfg, read_cfg(request.cfg)):
                    target = await self._router.edited(target, changes, partial=True)
            except UsageError as error:
                raise policy.refusal(f"its edit is invalid: {error}") from error
        return app, target


async def _ask(policy: Plugin, request: AdmissionRequest) -> None:
    admit: Any = policy.admit
    try:
        if inspect.iscoroutinefunction(admit):
            result = admit(request)
        else:  # not in asyncio's few threads, which every other call of the Runner needs
            result = await anyio.to_thread.run_sync(admit, request, abandon_on_cancel=True)
        if inspect.isawaitable(result):
            result = await result
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        message = error.message if isinstance(error, AdmissionError) else str(error)
        if not message or isinstance(error, _BUGS):
            message = describe_failure(error).removesuffix(": ")
        raise policy.refusal(message) from error
    if result is not None and result is not request:  # `return False` must not admit the app
        raise policy.refusal(f"it returned {result!r:.80}; a policy edits its request, or raises")


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """As a `cfg`, in which None restores an option's default."""
    removed = {key: None for key in before if key not in after}
    return removed | {k: v for k, v in after.items() if k not in before or before[k] != v}


def _overlays(app: AppDef, target: Target) -> set[str]:
    """The keys of the app's and its roles' metadata that may hold an overlay for this scheduler."""
    on_roles = {key for role in app.roles for key, value in role.metadata.items() if value}
    if target.capabilities.undeclared_overlays:
        return on_roles | {key for key, value in app.metadata.items() if not _is_label(value)}
    # The app's own text is only a label by now, as overlay files have been read.
    on_app = {key for key, value in app.metadata.items() if value and not isinstance(value, str)}
    return (on_roles | on_app) & {target.capabilities.overlays or target.name}


def _is_label(value: object) -> bool:
    """Other text may name an overlay's file, and a subclass of `str` may stand for any object."""
    if type(value) is not str or _FILE_NAME.search(value):
        return False
    return not os.path.isfile(os.path.expanduser(value))


def _copy(plan: Plan) -> Plan:
    with plugin_errors("copying the plan for the policies"):
        app, cfg, request = copy.deepcopy((replace(plan.app, roles=[]), plan.cfg, plan.request))
    for role in map(copy.copy, plan.app.roles):  # a subclass's own attributes may be anything
        vars(role).update(copy.deepcopy({f.name: getattr(role, f.name) for f in fields(Role)}))
        app.roles.append(role)
    return replace(plan, app=app, cfg=cfg, request=request, warnings=list(plan.warnings))


def _is_same(request: object, other: object) -> bool:
    """A scheduler's request may hold objects that define no `==`."""
    try:
        return request == other or _pickled(request) == _pickled(other)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: object) -> int | None:
        """A copy shares its functions and classes, which may be local and so have no pickle."""
        return id(obj) if isinstance(obj, FunctionType | type) else None


def _pickled(request: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(request)
    return file.getvalue()
