"""Checks an app and copies it in the same pass, so that the caller's objects stay as they are."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from asyncjobx.model.app import (
    MISSING,
    NONE,
    NULL_RESOURCE,
    AppDef,
    Checkpoint,
    Input,
    Resource,
    RetryPolicy,
    Role,
)
from asyncjobx.model.errors import InvalidAppError
from asyncjobx.model.mounts import DeviceMount, Mount
from asyncjobx.model.secrets import Secret
from asyncjobx.model.workspace import Workspace

MAX_REPLICAS = 10_000
MAX_DEPTH = 64
_MAX_RESTARTS = 2**31 - 1
_MAX_METADATA_VALUES = 200_000
_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP")
_ROLE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
# Bytes that are not UTF-8 come as U+DC80..U+DCFF and go out again; other surrogates cannot.
_UNSENDABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def checked_copy(app: object) -> AppDef:
    """A deep copy of `app` in normal form. Raises `InvalidAppError` at the first fault."""
    if not isinstance(app, AppDef):
        raise InvalidAppError("app", f"expected an AppDef, not {type(app).__name__}")
    name = _text(app.name, "name", empty=False)
    if not (given := _list(app.roles, "roles")):
        raise InvalidAppError("roles", "an app needs at least one role")
    roles: dict[str, Role] = {}
    replicas = 0
    for index, original in enumerate(given):
        role = _role(original, f"roles[{index}]")
        if roles.setdefault(role.name, role) is not role:
            raise InvalidAppError(f"roles[{index}].name", f"two roles are named {role.name!r}")
        replicas += role.num_replicas
        if replicas > MAX_REPLICAS:
            problem = f"an app has at most {MAX_REPLICAS:,} replicas, not {replicas:,}"
            raise InvalidAppError(f"roles[{index}].num_replicas", problem)
    if all(role.sidecar for role in roles.values()):
        raise InvalidAppError("roles", "an app needs at least one role that is not a sidecar")
    limit = None if app.time_limit is None else _seconds(app.time_limit, "time_limit")
    interruptions = _count(app.max_interruptions, "max_interruptions", 0, _MAX_RESTARTS)
    checkpoint = None if app.checkpoint is None else _checkpoint(app.checkpoint, limit)
    metadata = _data(app.metadata, "metadata")
    for key, value in metadata.items():
        if not isinstance(value, dict):  # a mapping is an overlay
            _text(value, f"metadata.{key}")
    inputs = {key: _input(key, value) for key, value in _mapping(app.inputs, "inputs").items()}
    return AppDef(name, list(roles.values()), metadata, limit, interruptions, checkpoint, inputs)


def checked_workspace(workspace: object, at: str) -> Workspace | None:
    if workspace is None:
        return None
    if isinstance(workspace, os.PathLike):
        workspace = Workspace({os.fspath(workspace): ""})
    elif isinstance(workspace, str):
        workspace = Workspace.from_str(workspace)
    if not isinstance(workspace, Workspace):
        raise InvalidAppError(at, f"expected a Workspace or a path, not {workspace!r}")
    projects = {}
    for source, folder in _mapping(workspace.projects, at).items():
        folder = projects[source] = _text(folder, f"{at}.{source}")
        if folder.startswith("/") or ".." in folder.split("/"):
            raise InvalidAppError(f"{at}.{source}", f"{folder!r} lies outside the workspace")
    digest = workspace.digest
    if digest is not None and not re.fullmatch(r"[A-Za-z0-9_-]+", _text(digest, f"{at}.digest")):
        raise InvalidAppError(f"{at}.digest", f"{digest!r} is not a digest")
    return Workspace(projects, digest)


def _checkpoint(checkpoint: object, time_limit: float | None) -> Checkpoint:
    if not isinstance(checkpoint, Checkpoint):
        raise InvalidAppError("checkpoint", f"expected a Checkpoint, not {checkpoint!r:.80}")
    given = getattr(checkpoint.signal, "name", checkpoint.signal)  # as of `signal.SIGUSR1`
    if (signal := str(given).upper().removeprefix("SIG")) not in _SIGNALS:
        problem = f"expected one of {', '.join(_SIGNALS)}, not {given!r:.80}"
        raise InvalidAppError("checkpoint.signal", problem)
    before = _seconds(checkpoint.before, "checkpoint.before")
    if time_limit is not None and before >= time_limit:
        problem = f"{before:g} s ahead of a time limit of {time_limit:g} s leaves no time to work"
        raise InvalidAppError("checkpoint.before", problem)
    most = _count(checkpoint.max_continuations, "checkpoint.max_continuations", 0, _MAX_RESTARTS)
    # 120.0 and 120 must give the same hash.
    return Checkpoint(signal, int(before) if before == int(before) else before, most)


def _input(name: str, given: object) -> Input:
    if not _ROLE_NAME.fullmatch(name):
        raise InvalidAppError("inputs", f"{name!r:.80} is not a plain file name")
    if not isinstance(given, Input) or not isinstance(given.content, bytes | None):
        raise InvalidAppError(f"inputs.{name}", f"expected an Input of bytes, not {given!r:.80}")
    _text(given.digest, f"inputs.{name}", empty=False)
    return given


def _role(original: object, at: str) -> Role:
    if not isinstance(original, Role):
        raise InvalidAppError(at, f"expected a Role, not {type(original).__name__}")
    role = object.__new__(type(original))  # a subclass keeps its `pre_proc` and attributes
    vars(role).update(vars(original))
    if not _ROLE_NAME.fullmatch(_text(role.name, f"{at}.name")):
        rule = "up to 100 letters, digits, '_', '.' and '-', starting with neither of the last two"
        raise InvalidAppError(f"{at}.name", f"{role.name!r} is not a role name: use {rule}")
    if role.entrypoint in (None, "", MISSING):
        raise InvalidAppError(f"{at}.entrypoint", f"role {role.name!r} has no entrypoint")
    role.entrypoint = _text(role.entrypoint, f"{at}.entrypoint")
    role.image = None if role.image in (None, "", NONE) else _text(role.image, f"{at}.image")
    role.args = [_text(a, f"{at}.args[{i}]") for i, a in enumerate(_list(role.args, f"{at}.args"))]
    env = _mapping(role.env, f"{at}.env")
    role.env = {name: _env_value(value, f"{at}.env.{name}") for name, value in env.items()}
    for key in role.env:
        if "=" in key:
            raise InvalidAppError(f"{at}.env", f"{key!r} cannot be the name of a variable")
    _count(role.num_replicas, f"{at}.num_replicas", 1)
    _count(role.max_retries, f"{at}.max_retries", 0, _MAX_RESTARTS)
    _switch(role.sidecar, f"{at}.sidecar")
    if role.min_replicas is not None:
        _count(role.min_replicas, f"{at}.min_replicas", 1, role.num_replicas)
    try:
        role.retry_policy = RetryPolicy(role.retry_policy)
    except ValueError:
        problem = f"expected REPLICA, ROLE or APPLICATION, not {role.retry_policy!r}"
        raise InvalidAppError(f"{at}.retry_policy", problem) from None
    role.resource = _resource(role.resource, f"{at}.resource")
    ports = _mapping(role.port_map, f"{at}.port_map")
    role.port_map = {k: _count(v, f"{at}.port_map.{k}", 0, 65535) for k, v in ports.items()}
    role.metadata = _data(role.metadata, f"{at}.metadata")
    mounts = _list(role.mounts, f"{at}.mounts")
    role.mounts = [_mount(mount, f"{at}.mounts[{i}]") for i, mount in enumerate(mounts)]
    role.workspace = checked_workspace(role.workspace, f"{at}.workspace")
    return role


def _env_value(value: object, at: str) -> str | Secret:
    if not isinstance(value, Secret):
        return _text(value, at)
    if value.source not in ("from_env", "from_file"):
        raise InvalidAppError(at, "make a Secret with Secret.from_env or Secret.from_file")
    name = _text(value.name, f"{at}.{value.source}", empty=False)
    if value.source == "from_env" and "=" in name:  # the text after it may be the secret itself
        raise InvalidAppError(f"{at}.from_env", "expected the name of a variable, without '='")
    return Secret(value.source, name)


def _resource(resource: object, at: str) -> Resource | None:
    if resource is None or resource == NULL_RESOURCE:
        return None
    if not isinstance(resource, Resource):
        raise InvalidAppError(at, f"expected a Resource, not {resource!r}")
    devices = _mapping(resource.devices, f"{at}.devices")
    return Resource(
        cpu=_count(resource.cpu, f"{at}.cpu", -1),
        gpu=_count(resource.gpu, f"{at}.gpu", -1),
        memMB=_count(resource.memMB, f"{at}.memMB", -1),
        capabilities=_data(resource.capabilities, f"{at}.capabilities"),
        devices={k: _count(v, f"{at}.devices.{k}", 0, 4096) for k, v in devices.items()},
        tags=_data(resource.tags, f"{at}.tags"),
    )


def _mount(mount: object, at: str) -> Mount:
    if not isinstance(mount, Mount):
        raise InvalidAppError(at, f"expected a BindMount, VolumeMount or DeviceMount: {mount!r}")
    fields: dict[str, Any] = dict(vars(mount))
    for name, value in fields.items():
        if name == "read_only":
            _switch(value, f"{at}.{name}")
        else:
            fields[name] = _text(value, f"{at}.{name}", empty=False)
    if isinstance(mount, DeviceMount) and set(mount.permissions) - set("rwm"):
        raise InvalidAppError(f"{at}.permissions", "expected letters from 'rwm'")
    return type(mount)(**fields)


def _text(value: object, at: str, *, empty: bool = True) -> str:
    if type(value) is str and value.isprintable() and value:
        return value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise InvalidAppError(at, f"expected a string, not {type(value).__name__} {value!r:.80}")
    if _UNSENDABLE.search(value):
        raise InvalidAppError(at, "holds a NUL or a lone surrogate, which no process can be given")
    if not value and not empty:
        raise InvalidAppError(at, "is empty")
    return str.__str__(value)


def _count(value: object, at: str, low: int, high: int | None = None) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise InvalidAppError(at, f"expected a whole number, not {value!r:.80}")
    if value < low or (high is not None and value > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise InvalidAppError(at, f"must be {bounds}, not {value}")
    return value


def _seconds(value: Any, at: str) -> float:
    seconds: float = value
    if type(value) not in (int, float) or not 0 < seconds < math.inf:
        raise InvalidAppError(at, f"expected a positive number of seconds, not {value!r:.80}")
    return seconds


def _switch(value: object, at: str) -> None:
    if not isinstance(value, bool):
        raise InvalidAppError(at, f"expected true or false, not {value!r:.80}")


def _list(value: object, at: str) -> list[Any] | tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise InvalidAppError(at, f"expected a list, not {type(value).__name__}")
    return value


def _mapping(value: object, at: str) -> dict[str, Any]:
    if type(value) is dict and not value:
        return {}
    if not isinstance(value, dict | Mapping):
        raise InvalidAppError(at, f"expected a mapping, not {type(value).__name__}")
    return {_text(key, f"{at}, a key", empty=False): item for key, item in value.items()}


def _data(root: object, root_at: str) -> dict[str, Any]:
    """A copy of free-form data, which must be storable: JSON's types, and tuples."""
    if not (fields := _mapping(root, root_at)):
        return fields
    left = _MAX_METADATA_VALUES

    def copy(value: object, at: str, depth: int) -> Any:
        nonlocal left
        left -= 1
        if depth > MAX_DEPTH or left < 0:
            limits = f"{MAX_DEPTH} levels and {_MAX_METADATA_VALUES:,} values"
            raise InvalidAppError(root_at, f"is past the limits of {limits}")
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Mapping):
            return {k: copy(v, f"{at}.{k}", depth + 1) for k, v in _mapping(value, at).items()}
        if isinstance(value, list | tuple):
            items = [copy(item, f"{at}[{i}]", depth + 1) for i, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        return _text(value, at)

    return {key: copy(value, f"{root_at}.{key}", 1) for key, value in fields.items()}
