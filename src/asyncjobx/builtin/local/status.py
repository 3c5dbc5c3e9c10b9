"""An app's state in the model's terms."""

from __future__ import annotations

from datetime import UTC, datetime

from asyncjobx.builtin.local.records.state import EXITED, WAITING, Record, Replica, State
from asyncjobx.gang import error_line
from asyncjobx.model.app import NONE
from asyncjobx.model.status import (
    AppState,
    AppStatus,
    Reason,
    ReplicaStatus,
    RoleStatus,
    provenance_fields,
)
from asyncjobx.plugins.kit.failures import describe_exit, explain_failure

_ENDS = {state.name: state for state in (AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED)}
_NAMES_SHOWN = 3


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
                replica.error or replica.stderr or NONE,
                replica.code,
                max(replica.attempt, 0),
            )
        )
    provenance = state.app.get("provenance") or {}
    if state.source:
        provenance = {**provenance, "source": {**provenance.get("source", {}), **state.source}}
    status = AppStatus(
        AppState.RUNNING if launch else AppState.PENDING,
        sum(state.retries) + state.continuations,
        roles=roles,
        name=state.app["name"],
        metadata=state.app["metadata"],
        submit_time=datetime.fromtimestamp(state.claim["time"], UTC),
        start_time=datetime.fromtimestamp(launch["time"], UTC) if launch else None,
        uid=state.token,
        native_id=state.token,
        output_dir=state.claim.get("outputs") or shared_snapshots(state),
        **provenance_fields(provenance),
    )
    if end:
        status.state, status.msg = _ENDS[end["state"]], end.get("cause", "")
        status.end_time = datetime.fromtimestamp(end["time"], UTC)
        status.reason = _reason(state, end)
        if status.state is AppState.FAILED and end.get("replica") is not None:
            _explain_failure(status, state, end)
    elif state.after:
        named, more = [*state.after][:_NAMES_SHOWN], len(state.after) - _NAMES_SHOWN
        status.msg = f"waiting for {', '.join(named)}{f' and {more:,} more' if more > 0 else ''}"
    elif state.is_queued:
        status.msg = _waiting_for(state.needs)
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


def _waiting_for(needs: Record) -> str:
    def some(count: int, thing: str) -> str:
        return f"{count} {thing}{'s' * (count > 1)}"

    wanted = [some(needs["gpus"], "GPU")] if "gpus" in needs else []
    for name, (amount, limit) in needs.get("counts", {}).items():
        if name == "cpus":
            wanted.append(f"{some(amount, 'CPU')} (cpus={limit})")
        elif name == "apps":
            wanted.append(f"its turn (max_running={limit})")
        else:
            wanted.append(f"its turn in {name} ({limit} at a time)")
    return f"waiting for {' and '.join(wanted)}" if wanted else ""


def _replica_state(state: State, replica: Replica) -> AppState:
    if replica.phase == WAITING:
        return AppState.CANCELLED if state.verdict else AppState.PENDING
    if replica.phase != EXITED:
        return AppState.RUNNING
    if state.has_failed(replica):
        return AppState.FAILED
    return AppState.CANCELLED if replica.stopped else AppState.SUCCEEDED


def _reason(state: State, end: Record) -> Reason | None:
    if end["state"] == "SUCCEEDED":
        return None
    if end.get("reason") in Reason.__members__:
        return Reason[end["reason"]]
    # The first release stored only a cause, and the summary on a full disk has neither.
    cause, index = end.get("cause", ""), end.get("replica")
    if end["state"] == "CANCELLED":
        return Reason.DEPENDENCY if cause else Reason.CANCELLED
    if cause.startswith("cannot start"):
        return Reason.START_FAILED
    if index is None:
        return Reason.LOST if "lost" in cause else Reason.TIME_LIMIT
    return Reason.ERROR if state.replicas[index].code and not cause else Reason.LOST


def _explain_failure(status: AppStatus, state: State, end: Record) -> None:
    failed, cause = state.replicas[end["replica"]], end.get("cause", "")
    # The earliest error file is the likeliest cause, as one failure brings on others.
    if not (cause or failed.stderr) and (reporters := [r for r in state.replicas if r.error]):
        first = min(reporters, key=lambda replica: replica.error_time)
        status.structured_error_msg = first.error
        if first is not failed:
            cause = f"{first.role_name}[{first.number}] reported {error_line(first.error)}"
    replica = status.roles[failed.role].replicas[failed.number]
    explain_failure(status, replica, status.reason or Reason.ERROR, cause)
    if status.reason in (Reason.START_FAILED, Reason.LOST):  # any exit code is an earlier attempt's
        status.msg = describe_exit(failed.role_name, failed.number, None, cause)
