"""TorchX's replies as statuses."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from torchx import specs

from asyncjobx import AppState, AppStatus, ReplicaStatus, RoleStatus
from asyncjobx_torchx.ledger import Entry


def read_status(reply: Any, entry: Entry) -> AppStatus:
    """`reply` is from `describe`, or from `list`, which tells only the state."""
    state, msg = _state(reply.state), getattr(reply, "msg", None)
    if entry.cancelled and state is AppState.FAILED:  # several schedulers have no CANCELLED
        state = AppState.CANCELLED
    return AppStatus(
        state,
        num_restarts=max(0, getattr(reply, "num_restarts", None) or 0),
        msg="" if msg in (None, specs.NONE) else str(msg),
        structured_error_msg=getattr(reply, "structured_error_msg", None) or specs.NONE,
        ui_url=getattr(reply, "ui_url", None),
        roles=[
            RoleStatus(role.role, list(map(_replica, role.replicas)))
            for role in getattr(reply, "roles_statuses", None) or ()
        ],
        name=entry.record.name or getattr(reply, "name", ""),
        metadata={
            **(getattr(reply, "metadata", None) or {}),
            **entry.record.metadata,
            "torchx.app_id": str(entry.job_id),
        },
        submit_time=datetime.fromtimestamp(entry.submitted, UTC) if entry.submitted else None,
        uid=entry.run_uid,
        native_id=entry.job_id,
        output_dir=entry.record.output_dir,
    )


def replica_counts(reply: Any) -> dict[str, int]:
    counts = {role.name: role.num_replicas for role in reply.roles or ()}
    return counts or {role.role: len(role.replicas) for role in reply.roles_statuses or ()}


def _replica(replica: Any) -> ReplicaStatus:
    return ReplicaStatus(
        replica.id,
        _state(replica.state),
        replica.role,
        replica.hostname or "",
        replica.structured_error_msg or specs.NONE,
    )


def _state(state: Any) -> AppState:
    ours = AppState.__members__.get(getattr(state, "name", ""), AppState.UNKNOWN)
    return AppState.UNKNOWN if ours is AppState.UNSUBMITTED else ours  # that is only the default
