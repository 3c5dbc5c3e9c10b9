"""From what the Jobs API says to statuses. Pure, and raises only our own errors."""

from __future__ import annotations

import base64
import contextlib
import hashlib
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
    ReplicaStatus,
    RoleStatus,
)
from asyncjobx.plugins import app_from_dict, describe_exit
from asyncjobx_ray.driver.formats import FORMAT, REPORT_KEY
from asyncjobx_ray.request import APP_KEY, DEFINITION_KEY, FINGERPRINT_KEY, OUTPUT_DIR_KEY, UID_KEY

T = TypeVar("T")
Job = dict[str, Any]

_EPOCH = datetime.fromtimestamp(0, UTC)
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_STATES = {
    "PENDING": AppState.PENDING,
    "RUNNING": AppState.RUNNING,
    "SUCCEEDED": AppState.SUCCEEDED,
    "FAILED": AppState.FAILED,
    "STOPPED": AppState.CANCELLED,
}


def read_json(body: bytes, kind: type[T]) -> T:
    try:
        return _typed(json.loads(body), kind)
    except _MALFORMED:
        raise BackendUnavailableError(f"not a reply of Ray's Jobs API: {body[:100]!r}") from None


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
    return {job["submission_id"]: job for job in jobs if isinstance(job.get("submission_id"), str)}


def read_live_node(body: bytes) -> str:
    """The id of the first in a listing of Ray's State API."""
    try:
        nodes = json.loads(body)["data"]["result"]["result"]
        alive = [node for node in nodes if node["state"] == "ALIVE"]
        return _typed(alive[0]["node_id"], str)
    except _MALFORMED:
        raise BackendUnavailableError(f"not a live node of Ray: {body[:100]!r}") from None


def read_releases(events: bytes) -> dict[str, bool]:
    """For each id, whether its last event closes a job or opens one."""
    released = {}
    for line in events.splitlines():
        with contextlib.suppress(*_MALFORMED):
            event = json.loads(line)
            if said := re.match(r"(Started|Completed) a ray job ", event["message"]):
                released[event["custom_fields"]["submission_id"]] = said[1] == "Completed"
    return released


def fingerprint(job: Job) -> str | None:
    return _stored(job, FINGERPRINT_KEY)


def uid_of(job: Job) -> str:
    """A job without a stored uid is named by its id and the millisecond when Ray accepted it."""
    facts = json.dumps([job.get("submission_id"), job.get("start_time")])
    return _stored(job, UID_KEY) or hashlib.sha256(facts.encode()).hexdigest()[:16]


def run_of(status: AppStatus) -> int:
    """What tells this job from earlier ones under its id."""
    return ((status.submit_time or _EPOCH) - _EPOCH) // timedelta(milliseconds=1)


def gist(text: str) -> str:
    """The cause in Ray's errors, which are tracebacks within tracebacks."""
    text = text[-20_000:].rpartition("lines of stdout:")[2]  # of a failed installer
    lines = [line.strip() for line in text.splitlines() if line.strip(" .\t")]
    causes = [line for line in lines if re.match(r"[\w.]+(Error|Exception): |ERROR: ", line)]
    return (causes or lines or [""])[-1][:500]


def read_definition(job: Job) -> AppDef | None:
    try:
        packed = base64.b64decode(job["metadata"][DEFINITION_KEY])
        return app_from_dict(json.loads(zlib.decompressobj().decompress(packed, 2**24)))
    except (*_MALFORMED, zlib.error):
        return None


def read_status(job: Job, base_url: str) -> AppStatus | AsyncJobXError:
    try:
        return _status(job, base_url)
    except _MALFORMED as error:
        return BackendRefusedError(f"cannot read Ray's record of the job: {error!r:.200}")


def _status(job: Job, base_url: str) -> AppStatus:
    metadata = job.get("metadata") or {}
    app = json.loads(metadata.get(APP_KEY, "{}"))
    report = json.loads(metadata.get(REPORT_KEY, "{}"))
    if any(part and part["format"] > FORMAT for part in (app, report)):
        raise ValueError("a newer asyncjobx-ray submitted it")
    status = AppStatus(
        _STATES.get(job["status"], AppState.UNKNOWN),
        num_restarts=_typed(report.get("restarts", 0), int),
        ui_url=f"{base_url}/#/jobs/{job['submission_id']}",
        name=_typed(app.get("name", ""), str),
        metadata={key: _typed(value, str) for key, value in app.get("metadata", {}).items()},
        submit_time=_time(job.get("start_time")),
        start_time=_time(_typed(report.get("started", 0.0), float) * 1000),
        end_time=_time(job.get("end_time")),
        uid=uid_of(job),
        native_id=job["submission_id"],
        output_dir=_stored(job, OUTPUT_DIR_KEY),
    )
    for role, rows in report.get("roles", {}).items():
        replicas = [_replica(role, number, row, status) for number, row in enumerate(rows)]
        status.roles.append(RoleStatus(role, replicas))

    said = _typed(report.get("msg", ""), str)
    if status.state is AppState.UNKNOWN:
        status.msg = f"Ray says {job['status']}"
    elif status.state is AppState.PENDING:
        status.msg = _typed(job.get("message") or "", str)
    elif status.state is AppState.RUNNING and app and not status.start_time:
        status.state, status.msg = AppState.PENDING, said or "its driver is starting"
    elif status.state is AppState.FAILED and "failure" in report:
        _blame(status, report["failure"])
    elif status.state is AppState.FAILED:
        status.msg = said if report.get("ended") and said else _driver_failure(job)
    return status


def _replica(role: str, number: int, row: Any, app: AppStatus) -> ReplicaStatus:
    name, attempt, code, host = row
    state = AppState[name]
    if app.is_terminal() and state in (AppState.PENDING, AppState.RUNNING):
        state = AppState.CANCELLED  # it never started, or was stopped when the driver died
    if not 0 <= _typed(attempt, int) < 100_000:
        raise ValueError(f"attempt {attempt}")
    code = None if code is None else _typed(code, int)
    return ReplicaStatus(number, state, role, _typed(host, str), exit_code=code, attempt=attempt)


def _blame(status: AppStatus, failure: dict[str, Any]) -> None:
    role, number = failure["role"], failure["replica"]
    [replica] = [r for s in status.roles for r in s.replicas if (r.role, r.id) == (role, number)]
    status.msg = describe_exit(role, number, replica.exit_code, failure.get("cause", ""))
    if error := _typed(failure.get("error", ""), str):
        status.structured_error_msg = replica.structured_error_msg = error


def _driver_failure(job: Job) -> str:
    message, code = _typed(job.get("message") or "", str), job.get("driver_exit_code")
    if code is None:
        first, cause = message.partition("\n")[0][:300], gist(message)
        return f"Ray could not run the job: {first}" + ("" if cause in first else f" {cause}")
    if _typed(code, int) < 0:
        return f"its driver was killed by signal {-code}, and the replicas ended with it"
    return f"its driver exited with code {code}: {gist(message)}"


def _stored(job: Job, key: str) -> str | None:
    metadata = job.get("metadata")
    value = metadata.get(key) if isinstance(metadata, dict) else None
    return value if isinstance(value, str) else None


def _time(milliseconds: float | None) -> datetime | None:
    return _EPOCH + timedelta(milliseconds=milliseconds) if milliseconds else None


def _typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {value!r:.50}")
    return value
