"""Joins an app's records with what the batch system says of its job. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from asyncjobx import AppState, AppStatus, ReplicaStatus
from asyncjobx_hpc.contract import Job
from asyncjobx_hpc.storage.records import ENDED, Record

_SUBMIT_TIMEOUT = timedelta(minutes=10)  # the same as in `lock_is_stale` in login.sh


def status_of(record: Record, job: Job | None) -> AppStatus | None:
    """None if the job is over or gone, and no outcome is on record yet."""
    if record.end:
        return build_status(record, *record.end, record.last_seen)
    if job and job.state not in ENDED:
        return build_status(record, job.state, job.cause)
    if record.verdict:
        return build_status(record, *record.verdict)
    if record.sending and not record.job and datetime.now(UTC) - record.sending < _SUBMIT_TIMEOUT:
        return build_status(record, AppState.SUBMITTED, "")
    return None


def infer_outcome(
    record: Record, job: Job | None, others: Mapping[str, Record]
) -> tuple[AppState, str] | None:
    """The outcome of a job that ended before it could record one; None if nothing tells.

    `others` has the records of the apps in `after` by id, and those of deleted runs by ID-UID.
    """
    if record.cancelled and not (job and job.state is AppState.FAILED and not record.stopped):
        return AppState.CANCELLED, ""
    if not record.began and (job is None or job.state is AppState.CANCELLED):
        for app_id in record.after:
            other, uid = others.get(app_id), record.after_uids.get(app_id)
            if uid and not (other and other.uid == uid):
                other = others.get(f"{app_id}-{uid}")
            if other and not other.error and (other.end or [None])[0] is not AppState.SUCCEEDED:
                return AppState.CANCELLED, never_started(app_id)
    if job is None:
        return None
    if job.state is AppState.SUCCEEDED:  # only the script's own record can say that
        return AppState.FAILED, f"job {record.job} ended without recording its outcome"
    return job.state, job.cause


def lost(record: Record) -> tuple[AppState, str]:
    return AppState.FAILED, f"job {record.job} has left the queue, and its outcome was not recorded"


def with_full_disk(msg: str, record: Record) -> str:
    folder = (record.output_dir or "").rpartition("/outputs/")[0]
    note = f"the disk of {folder} was full or over quota, so logs and outputs may be incomplete"
    return f"{msg}; {note}" if msg and note not in msg else msg or note


def never_started(dependency: str) -> str:
    return f"it never started, as {dependency} had not succeeded"


def build_status(
    record: Record, state: AppState, msg: str, end_time: datetime | None = None
) -> AppStatus:
    status = record.app.status(
        state,
        [_replica(record, role, number, state) for role, number in record.app.replicas()],
        num_restarts=record.restarts,
        msg=with_full_disk(msg, record) if record.disk_was_full else msg,
        submit_time=record.submitted,
        start_time=record.began,
        end_time=end_time,
        uid=record.uid,
        native_id=record.job,
        output_dir=record.output_dir,
    )
    if record.culprit and (culprit := record.replicas.get(record.culprit)):
        status.structured_error_msg = culprit.structured_error_msg
    return status


def _replica(record: Record, role: str, number: int, app_state: AppState) -> ReplicaStatus:
    replica = record.replicas.get((role, number)) or ReplicaStatus(number, AppState.PENDING, role)
    if replica.state not in ENDED and app_state in ENDED:
        replica.state = AppState.CANCELLED
    elif replica.state is AppState.RUNNING and app_state is AppState.PENDING:
        replica.state = AppState.PENDING
    return replica
