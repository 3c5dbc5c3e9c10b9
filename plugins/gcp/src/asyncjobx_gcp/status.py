"""Batch's jobs and tasks as statuses."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from typing import NamedTuple

from asyncjobx import AppState, AppStatus, Reason, ReplicaStatus
from asyncjobx.plugins import JobRecord, describe_exit, explain_failure, time_at
from asyncjobx_gcp.client import Message
from asyncjobx_gcp.options import Place
from asyncjobx_gcp.render import RECORD_VARIABLE
from asyncjobx_gcp.retries import INTERRUPTIONS, TIMED_OUT

_JOB_STATES = {
    "QUEUED": AppState.SUBMITTED,
    "SCHEDULED": AppState.PENDING,
    "RUNNING": AppState.RUNNING,
    "CANCELLATION_IN_PROGRESS": AppState.RUNNING,
    "SUCCEEDED": AppState.SUCCEEDED,
    "FAILED": AppState.FAILED,
    "CANCELLED": AppState.CANCELLED,
}
_TASK_STATES = {
    "PENDING": AppState.PENDING,
    "ASSIGNED": AppState.PENDING,
    "RUNNING": AppState.RUNNING,
    "SUCCEEDED": AppState.SUCCEEDED,
    "FAILED": AppState.FAILED,
    "UNEXECUTED": AppState.CANCELLED,
}
_ENDED = (AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED)
_TRANSITION = re.compile(r"Job state is set from \w+ to (\w+)(?: for job \S+/jobs/[a-z0-9-]+)?\.?")
_FAILED_TASK = re.compile(r"task with index (\d{1,5}) failed.*exit code (\d{1,9})", re.DOTALL)


class Reading(NamedTuple):
    status: AppStatus
    needs_stop: bool
    """A replica has failed for good, and Batch lets the others run on."""


class _Failure(NamedTuple):
    """Sorts the failure to blame first: an interruption, as it fails its peers, or the earliest."""

    own_fault: bool
    time_ns: int
    replica: int
    code: int
    reason: Reason
    cause: str


def enum_name(message: Message, field: str = "state") -> str:
    """The number itself for a value that is newer than the client."""
    number = getattr(message, field)
    value = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(number)
    return str(value.name if value else number)


def nanoseconds(timestamp: Message) -> int:
    """0 for a time that is unset or impossible."""
    valid = 0 < timestamp.seconds < 2**33 and 0 <= timestamp.nanos < 10**9
    return int(timestamp.seconds * 10**9 + timestamp.nanos) if valid else 0


def record_of(job: Message) -> JobRecord:
    """Its fingerprint is empty for a job that is not ours."""
    groups = job.task_groups
    return JobRecord.decode(
        groups[0].task_spec.environment.variables.get(RECORD_VARIABLE, "") if groups else ""
    )


def uid_of(job: Message) -> str:
    """A job with no stored uid gets one from Batch's own."""
    return record_of(job).run_uid(job.uid)


def before_deletion(job: Message) -> Message:
    """A job that is being deleted, in the state that it had ended in, or else as cancelled."""
    reached, earlier = _history(job)[0], copy.deepcopy(job)
    earlier.status.state = next((s for s in ("SUCCEEDED", "FAILED") if s in reached), "CANCELLED")
    return earlier


def is_being_deleted(job: Message) -> bool:
    return enum_name(job.status) == "DELETION_IN_PROGRESS"


def needs_tasks(job: Message) -> bool:
    """Whether its tasks can tell more than the job does."""
    native = enum_name(job.status)
    if native in ("QUEUED", "SCHEDULED"):
        return False
    counts = [group.counts for group in job.status.task_groups.values()]
    alike = all(state == native or not n for of in counts for state, n in of.items())
    return native not in ("RUNNING", "SUCCEEDED") or not alike or max_retries(job) > 0


def max_retries(job: Message) -> int:
    return max([0, *(group.task_spec.max_retry_count for group in job.task_groups)])


def read_job(job: Message, tasks: Sequence[Message], place: Place) -> Reading:
    record, native = record_of(job), enum_name(job.status)
    state = _JOB_STATES.get(native, AppState.UNKNOWN)
    times, notice = _history(job)
    # A cancellation may itself make tasks fail, so only what is known to be earlier counts.
    cancelled = native.startswith("CANCEL")
    cancelled_ns = times.get("CANCELLATION_IN_PROGRESS", 0)
    if native == "CANCELLATION_IN_PROGRESS" and "RUNNING" not in times:
        state = AppState.PENDING

    by_index = {task.name.rpartition("/")[2]: task.status for task in tasks}
    replicas, failures = [], []
    for role, id in record.replicas():
        replica = ReplicaStatus(id, AppState.CANCELLED if state is AppState.FAILED else state, role)
        replicas.append(replica)
        if (task := by_index.get(str(id))) is not None:
            failure = _read_task(task, replica, max_retries(job))
            if failure and cancelled and not 0 < failure.time_ns < cancelled_ns:
                replica.state, replica.exit_code = AppState.CANCELLED, None
            elif failure:
                failures.append(failure)
        if state in _ENDED and replica.state not in _ENDED:  # tasks can lag behind their job
            replica.state = state if state is AppState.SUCCEEDED else AppState.CANCELLED
        if replica.state is AppState.SUCCEEDED:
            replica.exit_code = 0
    # A task that is about to be retried may show as failed, too.
    for_good = [f for f in failures if _is_out_of_attempts(replicas[f.replica], f, job)]

    failure = reason = None
    if state is AppState.UNKNOWN:
        msg = f"Google Cloud Batch reports the state {native!r}"
    elif state is AppState.FAILED:
        failure = min(failures) if failures else _named_failure(replicas, notice)
        reason = Reason.ERROR if "RUNNING" in times else Reason.START_FAILED
        msg = notice or "Google Cloud Batch gave no reason"
    elif for_good and state is not AppState.SUCCEEDED:
        blamed = replicas[(failure := min(for_good)).replica]
        msg = describe_exit(blamed.role, blamed.id, blamed.exit_code, failure.cause)
        if state is AppState.CANCELLED:  # whoever cancelled it, it had failed by then
            state = AppState.FAILED
    elif native == "CANCELLATION_IN_PROGRESS":
        msg = "stopping"
    else:
        msg = notice if state in (AppState.SUBMITTED, AppState.PENDING) else ""

    job_id = job.name.rpartition("/")[2]
    page = f"batch/jobsDetail/regions/{place.location}/jobs/{job_id}/details"
    ended_ns = times.get(native) or nanoseconds(job.update_time)
    status = record.status(
        state,
        replicas,
        num_restarts=sum(replica.attempt for replica in replicas),
        msg=msg,
        reason=Reason.CANCELLED if state is AppState.CANCELLED else reason,
        ui_url=f"https://console.cloud.google.com/{page}?project={place.project}",
        submit_time=time_at(nanoseconds(job.create_time) / 1e6),
        start_time=time_at(times.get("RUNNING", 0) / 1e6),
        end_time=time_at(ended_ns / 1e6) if state in _ENDED else None,
        uid=record.run_uid(job.uid),
        native_id=job.uid,
    )
    if failure and state is AppState.FAILED:
        explain_failure(status, replicas[failure.replica], failure.reason, failure.cause)
    others_go_on = native == "RUNNING" and any(r.state not in _ENDED for r in replicas)
    return Reading(status, bool(for_good) and others_go_on)


def _history(job: Message) -> tuple[dict[str, int], str]:
    """When each state was first reached, and the latest notice that is no change of state."""
    times: dict[str, int] = {}
    notice = ""
    for event in sorted(job.status.status_events, key=lambda e: nanoseconds(e.event_time)):
        said = event.description
        if transition := _TRANSITION.match(said):
            times.setdefault(transition[1], nanoseconds(event.event_time))
            said = said[transition.end() :]
            if transition[1] == "RUNNING":  # Notices from the wait no longer apply.
                notice = ""
        notice = " ".join(said[:2000].split()) or notice
    if "QUOTA_EXCEEDED" in notice:
        notice = f"a Compute Engine quota is used up: {notice}"
    return times, notice


def _read_task(task: Message, replica: ReplicaStatus, retries: int) -> _Failure | None:
    replica.state = _TASK_STATES.get(enum_name(task), AppState.UNKNOWN)
    events = sorted(task.status_events, key=lambda event: nanoseconds(event.event_time))
    failed = [e for e in events if e.task_execution.exit_code]
    runs = sum(enum_name(event, "task_state") == "RUNNING" for event in events)
    earlier = len(failed) - (replica.state is AppState.FAILED)
    replica.attempt = min(max(0, runs - 1, earlier), retries)
    if replica.state is not AppState.FAILED:
        return None
    if not (failed or events):
        return _fail(replica, 0, "")
    last = (failed or events)[-1]
    code, time_ns = last.task_execution.exit_code, nanoseconds(last.event_time)
    return _fail(replica, code, last.description, time_ns)


def _is_out_of_attempts(replica: ReplicaStatus, failure: _Failure, job: Message) -> bool:
    policies = (p for group in job.task_groups for p in group.task_spec.lifecycle_policies)
    return replica.attempt == max_retries(job) or any(
        (failure.code in p.action_condition.exit_codes) == (enum_name(p, "action") == "FAIL_TASK")
        for p in policies
    )


def _named_failure(replicas: list[ReplicaStatus], notice: str) -> _Failure | None:
    """For a job whose tasks do not say why it failed."""
    if (named := _FAILED_TASK.search(notice)) and int(named[1]) < len(replicas):
        return _fail(replicas[int(named[1])], int(named[2]), notice)
    return None


def _fail(replica: ReplicaStatus, code: int, said: str, time_ns: int = 0) -> _Failure:
    replica.state, reason, cause = AppState.FAILED, Reason.ERROR, said[:2000]
    if 0 < code < 50_000:
        replica.exit_code, cause = code, ""
    elif code == TIMED_OUT:
        reason, cause = Reason.TIME_LIMIT, "the time limit ran out"
    elif code in INTERRUPTIONS:
        reason, cause = Reason.INTERRUPTED, INTERRUPTIONS[code]
    return _Failure(code not in INTERRUPTIONS, time_ns, replica.id, code, reason, cause)
