"""An app's state in the model's terms."""

from __future__ import annotations

import json
import signal
from datetime import UTC, datetime
from typing import Any

from asyncjobx.builtin.local.records.state import EXITED, WAITING, Replica, State
from asyncjobx.model.app import NONE
from asyncjobx.model.status import AppState, AppStatus, ReplicaStatus, RoleStatus
from asyncjobx.plugins.kit.failures import describe_exit

_MAX_CAUSE = 300
_ENDS = {state.name: state for state in (AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED)}


def status_of(state: State) -> AppStatus:
    end, launch, host = state.end, state.first_launch, state.claim["owner"]["host"]
    roles = [RoleStatus(role["name"], []) for role in state.roles]
    for replica in state.replicas:
        roles[replica.role].replicas.append(
            ReplicaStatus(
                replica.number,
                _replica_state(state, replica),
                replica.role_name,
                host,
                replica.error or NONE,
                replica.code,
                max(replica.attempt, 0),
            )
        )
    status = AppStatus(
        AppState.RUNNING if launch else AppState.PENDING,
        sum(state.retries),
        roles=roles,
        name=state.app["name"],
        metadata=state.app["metadata"],
        submit_time=datetime.fromtimestamp(state.claim["time"], UTC),
        start_time=datetime.fromtimestamp(launch["time"], UTC) if launch else None,
        uid=state.token,
        native_id=state.token,
        output_dir=state.claim.get("outputs") or shared_snapshots(state),
    )
    if end:
        status.state, status.msg = _ENDS[end["state"]], end.get("cause", "")
        status.end_time = datetime.fromtimestamp(end["time"], UTC)
        if status.state is AppState.FAILED and end.get("replica") is not None:
            _explain_failure(status, state, end)
    elif state.after:
        status.msg = f"waiting for {', '.join(state.after)}"
    if state.note:
        status.msg = f"{status.msg}; {state.note}" if status.msg else state.note
    return status


def shared_snapshots(state: State) -> str | None:
    """Where a job of the first release wrote its files. Only later runs have their own folders."""
    if "outputs" in state.claim:
        return None
    roles = zip(state.roles, state.app.get("definition", {}).get("roles", ()), strict=False)
    folders = dict.fromkeys(role["cwd"] for role, defined in roles if defined.get("workspace"))
    return ", ".join(folders) or None


def _replica_state(state: State, replica: Replica) -> AppState:
    if replica.phase == WAITING:
        return AppState.CANCELLED if state.verdict else AppState.PENDING
    if replica.phase != EXITED:
        return AppState.RUNNING
    if not replica.stopped:
        return AppState.SUCCEEDED if replica.code == 0 else AppState.FAILED
    # Replicas often fail together, before the first failure can stop the others.
    own_failure = (replica.code or 0) > 0 and replica.code != 128 + signal.SIGTERM
    cancelled = state.verdict and state.verdict["state"] == "CANCELLED"
    return AppState.FAILED if own_failure and not cancelled else AppState.CANCELLED


def _explain_failure(status: AppStatus, state: State, end: dict[str, Any]) -> None:
    failed, cause = state.replicas[end["replica"]], end.get("cause", "")
    status.roles[failed.role].replicas[failed.number].state = AppState.FAILED
    if reporters := [replica for replica in state.replicas if replica.error]:
        first = min(reporters, key=lambda replica: replica.error_time)
        status.structured_error_msg = first.error
        source = "" if first is failed else f"{first.role_name}[{first.number}] reported "
        cause = cause or source + _summary(first.error)
    code = None if end.get("cause") else failed.code
    status.msg = describe_exit(failed.role_name, failed.number, code, cause)


def _summary(error_file: str) -> str:
    """The first line of an error file's message, nested as torchelastic writes it or not."""
    try:
        message = json.loads(error_file)
        while isinstance(message, dict):
            message = message["message"]
    except (ValueError, LookupError, RecursionError):
        message = error_file
    return str(message).strip().partition("\n")[0][:_MAX_CAUSE]
