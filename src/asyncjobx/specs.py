"""The model under the names of `torchx.specs`, and `resource(h=...)`."""

from __future__ import annotations

import copy

from asyncjobx.model.app import (
    MISSING,
    NONE,
    NULL_RESOURCE,
    AppDef,
    Checkpoint,
    Resource,
    RetryPolicy,
    Role,
)
from asyncjobx.model.errors import PluginError
from asyncjobx.model.handles import Handle, parse_handle
from asyncjobx.model.macros import macros
from asyncjobx.model.mounts import BindMount, DeviceMount, VolumeMount, parse_mounts
from asyncjobx.model.overlays import (
    DEL,
    JOIN,
    PUT,
    OverlaySpec,
    apply_overlay,
    get_overlay,
    set_overlay,
    validate_overlay,
)
from asyncjobx.model.status import (
    AppState,
    AppStatus,
    AppStatusError,
    Reason,
    ReplicaState,
    ReplicaStatus,
    RoleStatus,
    is_started,
    is_terminal,
)
from asyncjobx.model.workspace import Workspace

__all__ = [
    "ALL",
    "DEL",
    "JOIN",
    "MISSING",
    "NONE",
    "NULL_RESOURCE",
    "PUT",
    "AppDef",
    "AppHandle",
    "AppState",
    "AppStatus",
    "AppStatusError",
    "BindMount",
    "Checkpoint",
    "DeviceMount",
    "OverlaySpec",
    "Reason",
    "ReplicaState",
    "ReplicaStatus",
    "Resource",
    "RetryPolicy",
    "Role",
    "RoleStatus",
    "VolumeMount",
    "Workspace",
    "apply_overlay",
    "get_overlay",
    "is_started",
    "is_terminal",
    "macros",
    "make_app_handle",
    "parse_app_handle",
    "parse_mounts",
    "resource",
    "set_overlay",
    "validate_overlay",
]

ALL = "all"
AppHandle = str


def resource(
    cpu: int | None = None, gpu: int | None = None, memMB: int | None = None, h: str | None = None
) -> Resource:
    """The named resource `h`, or else these numbers, which default to 2 CPUs, no GPU and 1 GiB.

    Raises:
        UnknownPluginError: No plugin offers a resource named `h`.
        PluginError: The plugin that offers it is broken.
    """
    if not h:
        return Resource(cpu or 2, gpu or 0, memMB or 1024)
    if h in ("NULL", "MISSING"):
        return copy.deepcopy(NULL_RESOURCE)
    from asyncjobx.plugins.loading.discovery import describe_failure
    from asyncjobx.plugins.loading.registry import current_registry

    registry = current_registry()
    names = registry.offers("named_resources")
    if h not in names:
        h = next((name for name in sorted(names) if name.lower() == h.lower()), h)
    entry = registry.find("named_resources", h)
    factory = entry.load()
    try:
        made = factory()
    except Exception as error:
        raise PluginError(f"{entry} is broken: {describe_failure(error)}") from error
    if not isinstance(made, Resource):
        raise PluginError(f"{entry} is broken: it gave {made!r}, not a Resource")
    return copy.deepcopy(made)


def make_app_handle(scheduler_backend: str, session_name: str, app_id: str) -> str:
    """Join a handle. Where TorchX had a session name, a handle has its location."""
    return str(Handle(scheduler_backend, session_name, app_id))


def parse_app_handle(app_handle: str) -> tuple[str, str, str]:
    """The inverse of `make_app_handle`. Other text raises `InvalidHandleError`."""
    scheduler, location, app_id, distribution = parse_handle(app_handle)
    return f"{scheduler}@{distribution}" if distribution else scheduler, location, app_id
