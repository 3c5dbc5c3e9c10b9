"""Reads the Jobs API's replies. It does no I/O, and raises only asyncjobx's errors."""

from __future__ import annotations

import base64
import json
import re
import zlib
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from asyncjobx import (
    AppDef,
    AppState,
    AppStatus,
    AsyncJobXError,
    BackendRefusedError,
    BackendUnavailableError,
    Reason,
    ReplicaStatus,
)
from asyncjobx.plugins import (
    JobRecord,
    dict_at,
    explain_failure,
    int_at,
    list_at,
    parse_json,
    reading_reply,
    text_at,
    time_at,
)
from asyncjobx_ray.driver.formats import FORMAT, REPORT_KEY
from asyncjobx_ray.request import APP_KEY, DEFINITION_KEY, FINGERPRINT_KEY, OUTPUT_DIR_KEY, UID_KEY

T = TypeVar("T")
Job = dict[str, Any]

_EPOCH = datetime.fromtimestamp(0, UTC)
_STATES = {
    "PENDING": AppState.PENDING,
    "RUNNING": AppState.RUNNING,
    "SUCCEEDED": AppState.SUCCEEDED,
    "FAILED": AppState.FAILED,
    "STOPPED": AppState.CANCELLED,
}
# The drivers of release 0.1 store no reason, so it is read from how their cause begins.
_REASONS = {
    "cannot start it": Reason.START_FAILED,
    "it had no node": Reason.START_FAILED,
    "not placed": Reason.START_FAILED,
    "its Ray worker or node was lost": Reason.INTERRUPTED,
    "its driver was told to stop": Reason.INTERRUPTED,
    "its driver failed": Reason.LOST,
    "it reached its time limit": Reason.TIME_LIMIT,
}
FINAL_STATES = (AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED)


def read_json(body: bytes, kind: type[T]) -> T:
    if not isinstance(value := parse_json(body), kind):
        raise BackendUnavailableError(f"not a reply of Ray's Jobs API: {body[:100]!r}")
    return value


def read_job(body: bytes | None, app_id: str, uid: str | None = None) -> Job | None:
    """None unless the reply is of that app, and of that run if one is given."""
    if body is None:
        return None
    job = read_json(body, dict)
    if "status" not in job:
        raise BackendUnavailableError(f"not a Ray job: {body[:100]!r}")
    # Ray answers to its own job ids too.
    return job if job.get("submission_id") == app_id and uid in (None, uid_of(job)) else None


def read_jobs(body: bytes) -> dict[str, Job]:
    """A listing by id, without the drivers that nobody submitted."""
    jobs = read_json(body, list)
    if not all(isinstance(job, dict) and "status" in job for job in jobs):
        raise BackendUnavailableError(f"not a list of Ray jobs: {body[:100]!r}")
    return {job["submission_id"]: job for job in jobs if text_at(job, "submission_id")}


def read_live_node(body: bytes) -> str:
    """The id of the first live node in a listing of Ray's State API."""
    for node in list_at(parse_json(body), "data", "result", "result"):
        if text_at(node, "state") == "ALIVE":
            return text_at(node, "node_id")
    raise BackendUnavailableError(f"not a live node of Ray: {body[:100]!r}")


def read_releases(events: bytes) -> dict[str, bool]:
    """For each id, whether its last event closes a job or opens one."""
    return {
        text_at(event, "custom_fields", "submission_id"): match[1] == "Completed"
        for event in map(parse_json, events.splitlines())
        if (match := re.match(r"(Started|Completed) a ray job ", text_at(event, "message")))
    }


def read_record(job: Job) -> JobRecord:
    """Without the app's definition, which only `read_definition` unpacks."""
    keys = {"fingerprint": FINGERPRINT_KEY, "uid": UID_KEY, "output_dir": OUTPUT_DIR_KEY}
    fields = {field: text_at(job, "metadata", key) for field, key in keys.items()}
    return JobRecord.from_dict(parse_json(text_at(job, "metadata", APP_KEY)), **fields)


def uid_of(job: Job) -> str:
    """A job without a stored uid is named by its id and the millisecond when Ray accepted it."""
    return read_record(job).run_uid(json.dumps([job.get("submission_id"), job.get("start_time")]))


def start_ms(status: AppStatus) -> int:
    """The job's start in milliseconds, which tells it from earlier jobs under its id."""
    return ((status.submit_time or _EPOCH) - _EPOCH) // timedelta(milliseconds=1)


def error_cause(text: str) -> str:
    """The cause in Ray's errors, which are tracebacks within tracebacks."""
    text = text[-20_000:].rpartition("lines of stdout:")[2]  # of a failed installer
    lines = [line.strip() for line in text.splitlines() if line.strip(" .\t")]
    causes = [line for line in lines if re.match(r"[\w.]+(Error|Exception): |ERROR: ", line)]
    return (causes or lines or [""])[-1][:500]


def read_definition(job: Job) -> AppDef | None:
    try:
        packed = base64.b64decode(text_at(job, "metadata", DEFINITION_KEY))
        return JobRecord(
            definition=parse_json(zlib.decompressobj().decompress(packed, 2**24))
        ).app()
    except (ValueError, zlib.error):
        return None


def read_status(job: Job, base_url: str) -> AppStatus | AsyncJobXError:
    try:
        with reading_reply("Ray's record of the job", BackendRefusedError):
            return _status(job, base_url)
    except AsyncJobXError as error:
        return error


def _status(job: Job, base_url: str) -> AppStatus:
    metadata = dict_at(job, "metadata")
    app = json.loads(metadata.get(APP_KEY, "{}"))
    report = json.loads(metadata.get(REPORT_KEY, "{}"))
    if any(part and part["format"] > FORMAT for part in (app, report)):
        raise ValueError("a newer asyncjobx-ray submitted it")
    state = _STATES.get(job["status"], AppState.UNKNOWN)
    replicas = [
        _replica(role, number, row, state)
        for role, rows in report.get("roles", {}).items()
        for number, row in enumerate(rows)
    ]
    status = read_record(job).status(
        state,
        replicas,
        num_restarts=int_at(report, "restarts") or 0,
        ui_url=f"{base_url}/#/jobs/{job['submission_id']}",
        submit_time=time_at(job, "start_time"),
        start_time=time_at(float(report.get("started", 0)) * 1000),
        end_time=time_at(job, "end_time"),
        uid=uid_of(job),
        native_id=job["submission_id"],
    )
    msg = text_at(report, "msg")
    if state is AppState.UNKNOWN:
        status.msg = f"Ray says {job['status']}"
    elif state is AppState.PENDING:
        status.msg = text_at(job, "message")
    elif state is AppState.RUNNING and app and not status.start_time:
        status.state, status.msg = AppState.PENDING, msg or "its driver is starting"
    elif state is AppState.FAILED and "failure" in report:
        _blame(status, report)
    elif state is AppState.FAILED and report.get("ended") and msg:
        status.msg, status.reason = msg, _reason(report, msg)
    elif state is AppState.FAILED:
        status.msg = _driver_failure(job)
        status.reason = Reason.LOST if status.start_time or not app else Reason.START_FAILED
    elif state is AppState.CANCELLED:
        status.reason = Reason.CANCELLED
    if state in FINAL_STATES and (note := _files_left(report)):
        status.msg = f"{status.msg}; {note}" if status.msg else note
    return status


def _files_left(report: dict[str, Any]) -> str:
    if not (places := [text_at(place) for place in list_at(report, "left")]):
        return ""
    more = (int_at(report, "num_left") or 0) - len(places)
    rest = f" and {more} more folders named like these" if more > 0 else ""
    return f"output_root is not set, so the files that it wrote stay in {', '.join(places)}{rest}"


def _replica(role: str, number: int, row: Any, app_state: AppState) -> ReplicaStatus:
    name, attempt, code, host = row
    state = AppState[name]
    if app_state in FINAL_STATES and state in (AppState.PENDING, AppState.RUNNING):
        state = AppState.CANCELLED  # it never started, or was stopped when the driver died
    if int_at(attempt) is None or not 0 <= attempt < 100_000:
        raise ValueError(f"attempt {attempt}")
    return ReplicaStatus(
        number, state, role, text_at(host), exit_code=int_at(code), attempt=attempt
    )


def _blame(status: AppStatus, report: dict[str, Any]) -> None:
    failure = report["failure"]
    role, number, cause = failure["role"], failure["replica"], text_at(failure, "cause")
    [replica] = [r for s in status.roles for r in s.replicas if (r.role, r.id) == (role, number)]
    if error := text_at(failure, "error"):
        replica.structured_error_msg = error
    explain_failure(status, replica, _reason(report, cause), cause)


def _reason(report: dict[str, Any], cause: str) -> Reason:
    implied = (reason for start, reason in _REASONS.items() if cause.startswith(start))
    return Reason.__members__.get(text_at(report, "reason")) or next(implied, Reason.ERROR)


def _driver_failure(job: Job) -> str:
    message, code = text_at(job, "message"), int_at(job, "driver_exit_code")
    if code is None:
        first, cause = message.partition("\n")[0][:300], error_cause(message)
        return f"Ray could not run the job: {first}" + ("" if cause in first else f" {cause}")
    if code < 0:
        return f"its driver was killed by signal {-code}, and the replicas ended with it"
    return f"its driver exited with code {code}: {error_cause(message)}"
