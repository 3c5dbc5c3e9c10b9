"""From an app to the backend's request, and from its record to a status. No I/O."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from asyncjobx import (
    AppState,
    AppStatus,
    InvalidOptionError,
    Reason,
    ReplicaStatus,
    Resource,
    RoleStatus,
    UnsupportedError,
    macros,
)
from asyncjobx.gang import error_from_stderr
from asyncjobx.plugins import (
    OUTPUT_ENV,
    RANK0_ENV,
    Submission,
    explain_failure,
    option,
    replica_env,
)
from asyncjobx_example.fifo.backend import uid_of
from asyncjobx_example.fifo.outputs import RunOutputs

_ENDS = {
    "succeeded": (AppState.SUCCEEDED, None, ""),
    "failed": (AppState.FAILED, Reason.ERROR, ""),
    "cancelled": (AppState.CANCELLED, Reason.CANCELLED, ""),
    "timed out": (AppState.FAILED, Reason.TIME_LIMIT, "it reached its time limit"),
    "lost": (
        AppState.FAILED,
        Reason.LOST,
        "its supervisor died, so the outcome is lost; replicas may be left over",
    ),
}


@dataclass(frozen=True)
class FifoOptions:
    queue: str = option("default", help="Each queue runs one app at a time", connection=True)
    grace_period: float = option(10.0, help="Seconds between SIGTERM and SIGKILL")


def to_request(
    submission: Submission[FifoOptions], machine: Resource, outputs: RunOutputs
) -> dict[str, Any]:
    if not submission.options.grace_period >= 0:
        raise InvalidOptionError("grace_period", "grace_period cannot be negative")
    processes = []
    for role in submission.app.roles:
        # The Runner has dealt with all that `Capabilities` cover. This is the rest.
        workspace = None if role.workspace is None else role.workspace.directory
        if role.workspace is not None and workspace is None:
            raise UnsupportedError(f"role {role.name}: fifo needs a workspace in a folder")
        # Runs share a workspace's folder, so a role works in a copy of its own.
        folder = str(outputs.workspaces / role.name) if workspace else os.getcwd()
        if role.image:
            submission.warn(f"role {role.name}: fifo does not run in the image {role.image}")
        for kind in ("cpu", "gpu", "memMB"):
            if role.resource and getattr(role.resource, kind) > (have := getattr(machine, kind)):
                submission.warn(f"role {role.name}: this machine has only {kind}={have}")
        for replica in range(role.num_replicas):
            filled = macros.Values(folder, submission.app_id, str(replica), RANK0_ENV).apply(role)
            place = replica_env(replica_id=str(replica), attempt="0", rank0_host="localhost")
            processes.append(
                {
                    "role": role.name,
                    "replica": replica,
                    "command": [filled.entrypoint, *filled.args],
                    "env": filled.env | place | {OUTPUT_ENV: str(outputs.folder)},
                    "cwd": folder,
                    "workspace": workspace,
                    "sidecar": role.sidecar,
                }
            )
    return {
        "processes": processes,
        "time_limit": submission.app.time_limit,
        "grace_period": submission.options.grace_period,
    }


def to_status(record: dict[str, Any]) -> AppStatus:
    live = AppState.RUNNING if "start_time" in record else AppState.PENDING
    state, reason, msg = _ENDS.get(record["end"], (live, None, ""))
    codes = dict(enumerate(record.get("exit_codes", [])))
    roles: dict[str, RoleStatus] = {}
    for index, process in enumerate(record["request"]["processes"]):
        role, replica, code = process["role"], process["replica"], codes.get(index)
        own = AppState.SUCCEEDED if code == 0 else state
        if code != 0 and ("culprit" in record or state is AppState.SUCCEEDED):  # it was stopped
            own = AppState.CANCELLED
        replicas = roles.setdefault(role, RoleStatus(role, [])).replicas
        replicas.append(ReplicaStatus(replica, own, role, "localhost", exit_code=code))

    def when(key: str) -> datetime | None:
        return datetime.fromtimestamp(record[key], UTC) if key in record else None

    app = record["definition"]
    status = AppStatus(
        state,
        reason=reason,
        msg=msg,
        roles=list(roles.values()),
        name=app["name"],
        metadata={k: v for k, v in app.get("metadata", {}).items() if isinstance(v, str)},
        submit_time=when("submit_time"),
        start_time=when("start_time"),
        end_time=when("end_time"),
        uid=uid_of(record),
        native_id=record["ticket"],
        output_dir=record.get("output_dir"),
    )
    if "culprit" in record:
        culprit = [replica for role in status.roles for replica in role.replicas][record["culprit"]]
        if error := error_from_stderr(record.get("stderr", "").encode()):
            culprit.structured_error_msg = error
        cause = record.get("cause", "")
        explain_failure(status, culprit, Reason.START_FAILED if cause else Reason.ERROR, cause)
    return status
