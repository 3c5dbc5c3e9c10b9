"""A final status as the text of an annotation."""

from __future__ import annotations

import json

from asyncjobx import AppState, AppStatus, BackendUnavailableError, ReplicaStatus, RoleStatus
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.read.fields import decode, items, mapping, moment, number, text

_MAX_LENGTH = 64 * 1024  # a quarter of what an object's annotations may hold


def write_outcome(status: AppStatus) -> str:
    """A status that is too long goes without its replicas and metadata."""
    whole = {"format": schema.FORMAT, **status.to_json()}
    stored = json.dumps(whole, separators=(",", ":"))
    return (
        stored if len(stored) <= _MAX_LENGTH else json.dumps(whole | {"roles": [], "metadata": {}})
    )


def read_outcome(stored: str) -> AppStatus | None:
    """None if there is none, or if it is damaged or of a newer format."""
    try:
        data = decode(stored.encode(errors="replace")) if stored else {}
    except BackendUnavailableError:
        return None
    if number(data, "format") != schema.FORMAT:
        return None
    status = AppStatus(
        _state(data),
        num_restarts=number(data, "num_restarts"),
        msg=text(data, "msg"),
        roles=[
            RoleStatus(text(role, "role"), [_replica(each) for each in items(role, "replicas")])
            for role in items(data, "roles")
        ],
        name=text(data, "name"),
        metadata={k: v for k, v in mapping(data, "metadata").items() if isinstance(v, str)},
        submit_time=moment(data, "submit_time"),
        start_time=moment(data, "start_time"),
        end_time=moment(data, "end_time"),
        uid=text(data, "uid"),
        native_id=text(data, "native_id"),
        output_dir=text(data, "output_dir") or None,
    )
    return status if status.is_terminal() else None


def _replica(data: object) -> ReplicaStatus:
    exited = mapping(data).get("exit_code") is not None
    return ReplicaStatus(
        number(data, "id"),
        _state(data),
        text(data, "role"),
        text(data, "hostname"),
        exit_code=number(data, "exit_code") if exited else None,
        attempt=number(data, "attempt"),
    )


def _state(data: object) -> AppState:
    return AppState.__members__.get(text(data, "state"), AppState.UNKNOWN)
