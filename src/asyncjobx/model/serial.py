"""Apps as plain data, for app files, the home and the hash that says "the same"."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from asyncjobx.model.app import AppDef, Checkpoint, Input, Resource, Role
from asyncjobx.model.errors import InvalidAppError, suggestion
from asyncjobx.model.mounts import MOUNT_TYPES, Mount, parse_mounts
from asyncjobx.model.overlays import PUT
from asyncjobx.model.secrets import Secret
from asyncjobx.model.validation import checked_copy
from asyncjobx.model.workspace import Workspace

T = TypeVar("T")
_ROLE_DEFAULTS = vars(Role(""))
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str).encode


def app_to_dict(app: AppDef, *, defaults: bool = False) -> dict[str, Any]:
    """`app` in JSON's types. Fields at their default are left out, unless `defaults`."""
    data: dict[str, Any] = {"name": app.name, "roles": [_role(r, defaults) for r in app.roles]}
    if app.metadata or defaults:
        data["metadata"] = _untupled(app.metadata)
    if app.time_limit is not None or defaults:
        data["time_limit"] = app.time_limit
    if app.max_interruptions != AppDef.max_interruptions or defaults:
        data["max_interruptions"] = app.max_interruptions
    if app.checkpoint or defaults:
        data["checkpoint"] = app.checkpoint and dict(vars(app.checkpoint))
    if app.inputs:
        data["inputs"] = {name: given.digest for name, given in app.inputs.items()}
    return data


def app_from_dict(data: object) -> AppDef:
    """The checked inverse of `app_to_dict`. Raises `InvalidAppError` with the field's path."""
    app = _build(AppDef, data, "")
    if isinstance(app.roles, list):
        app.roles = [_read_role(role, f"roles[{i}]") for i, role in enumerate(app.roles)]
    if app.checkpoint is not None:
        app.checkpoint = _build(Checkpoint, app.checkpoint, "checkpoint")
    if isinstance(app.inputs, dict):
        digests: dict[str, Any] = app.inputs
        app.inputs = {name: Input(digest) for name, digest in digests.items()}
    return checked_copy(app)


def fingerprint(app: Mapping[str, Any], cfg: Mapping[str, Any], after: Sequence[str]) -> str:
    """Version 1 of the hash stored with a job; it fits a Kubernetes label.

    `app` is from `app_to_dict`. As that leaves defaults out, new fields change no old hash.
    """
    if "time_limit" in app:
        app = {**app, "time_limit": float(app["time_limit"])}
    text = _canonical([app, cfg, sorted(after)])
    return f"v1-{hashlib.sha256(text.encode()).hexdigest()[:40]}"


def _role(role: Role, defaults: bool) -> dict[str, Any]:
    values = vars(role)
    data = {k: values[k] for k, v in _ROLE_DEFAULTS.items() if defaults or values[k] != v}
    for key in data.keys() & {"args", "env", "port_map", "metadata"}:
        data[key] = _untupled(data[key])
    if "retry_policy" in data:
        data["retry_policy"] = str(role.retry_policy)
    if role.resource is not None:
        fields = vars(role.resource).items()
        data["resource"] = {k: _untupled(v) for k, v in fields if defaults or v != {}}
    if role.mounts:
        data["mounts"] = [{"type": _mount_type(mount), **vars(mount)} for mount in role.mounts]
    if role.workspace is not None:
        data["workspace"] = dataclasses.asdict(role.workspace)
    return data


def _mount_type(mount: Mount) -> str:
    return next(name for name, cls in MOUNT_TYPES.items() if isinstance(mount, cls))


def _untupled(value: Any) -> Any:
    """A copy. JSON has no tuple, so an overlay's "replace this list" is spelt as PUT."""
    if isinstance(value, dict):
        return {
            PUT(k) if isinstance(v, tuple) and not k.startswith("__") else k: _untupled(v)
            for k, v in value.items()
        }
    if isinstance(value, Secret):
        return {value.source: value.name}
    return [_untupled(item) for item in value] if isinstance(value, list | tuple) else value


def _read_role(data: object, at: str) -> Role:
    role = _build(Role, data, at)
    if isinstance(role.retry_policy, str):
        vars(role)["retry_policy"] = role.retry_policy.upper()
    if isinstance(role.env, dict):
        role.env = {k: _read_env_value(v, f"{at}.env.{k}") for k, v in role.env.items()}
    if isinstance(role.resource, dict):
        numbers = {"cpu": -1, "gpu": 0, "memMB": -1}
        role.resource = _build(Resource, {**numbers, **role.resource}, f"{at}.resource")
    if isinstance(role.mounts, list):
        items = enumerate(role.mounts)
        role.mounts = [m for i, item in items for m in _read_mounts(item, f"{at}.mounts[{i}]")]
    workspace: object = role.workspace
    if isinstance(workspace, dict) and isinstance(workspace.get("projects"), dict):
        role.workspace = _build(Workspace, workspace, f"{at}.workspace")
    elif isinstance(workspace, dict):
        role.workspace = Workspace({source: folder or "" for source, folder in workspace.items()})
    return role


def _read_env_value(value: object, at: str) -> object:
    if not isinstance(value, dict):
        return value
    if list(value) not in (["from_env"], ["from_file"]):
        raise InvalidAppError(at, "expected text, {from_env: NAME} or {from_file: PATH}")
    [(source, name)] = value.items()
    return Secret(source, name)


def _read_mounts(data: object, at: str) -> list[Mount]:
    if isinstance(data, str):
        try:
            return parse_mounts(data)
        except InvalidAppError as error:
            raise InvalidAppError(at, error.problem) from None
    if not isinstance(data, dict) or str(data.get("type")) not in MOUNT_TYPES:
        raise InvalidAppError(at, "expected a mapping whose type is bind, volume or device")
    return [_build(MOUNT_TYPES[data["type"]], {k: v for k, v in data.items() if k != "type"}, at)]


def _build(cls: type[T], data: object, at: str) -> T:
    if not isinstance(data, dict):
        raise InvalidAppError(at or "app", f"expected a mapping, not {type(data).__name__}")
    prefix = f"{at}." if at else ""
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    for key in data:
        if key not in fields:
            raise InvalidAppError(f"{prefix}{key}", f"unknown field{suggestion(str(key), fields)}")
    given = {key: value for key, value in data.items() if value is not None}
    for name, field in fields.items():
        if name not in given and field.default is field.default_factory:  # both are MISSING
            raise InvalidAppError(f"{prefix}{name}", "is missing")
    return cls(**given)
