"""DescribeJobs' replies as statuses and log sources."""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from asyncjobx import AppState, AppStatus, Reason, ReplicaStatus
from asyncjobx.plugins import (
    JobRecord,
    describe_exit,
    explain_failure,
    int_at,
    list_at,
    text_at,
    time_at,
    value_at,
)
from asyncjobx_aws.batch.render import AFTER_PARAMETER, RECORD_PARAMETER
from asyncjobx_aws.batch.retries import HOST_LOST
from asyncjobx_aws.client import console_url
from asyncjobx_aws.render import FINGERPRINT_TAG, NAME_TAG

DELETED_TAG = "asyncjobx/deleted"
# Reasons given to TerminateJob. They come back as `statusReason`, to any reader.
CANCELLED = "Cancelled by asyncjobx"
DUPLICATE = "Stopped by asyncjobx: an earlier job has this name"
REPLICA_FAILED = "Stopped by asyncjobx: a replica failed"

_STATES = {
    "SUBMITTED": AppState.SUBMITTED,
    "PENDING": AppState.PENDING,
    "RUNNABLE": AppState.PENDING,
    "STARTING": AppState.PENDING,
    "RUNNING": AppState.RUNNING,
    "SUCCEEDED": AppState.SUCCEEDED,
    "FAILED": AppState.FAILED,
}
_ENDED = (AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED)
_PLAIN_EXIT = "Essential container in task exited"
_NOT_STARTED = re.compile(r"Cannot(Pull|Create|Start)|ResourceInitialization|failed to start")
_STOP_CODES = (None, 137, 143)
_NODES_STOP_WITHIN = 120  # seconds after the main node
_DEFAULT_LOG_GROUP = "/aws/batch/job"


class Stream(NamedTuple):
    key: str
    role: str
    replica: int
    attempt: int
    group: str | None
    """None where the job logs to something other than CloudWatch."""
    name: str


class Reading(NamedTuple):
    status: AppStatus
    streams: list[Stream]
    needs_stop: bool
    """A replica has failed for good, and Batch would let the others run on."""


class _Failure(NamedTuple):
    """Sorts the failure to blame first: an interruption, as it fails its peers, or the earliest."""

    own_fault: bool
    time_ms: int
    node: int
    reason: Reason
    cause: str


def is_run(job: object) -> bool:
    """Whether the job is an app, or was one until it was deleted."""
    return bool(text_at(job, "tags", FINGERPRINT_TAG)) and _reason(job) != DUPLICATE


def is_app(job: object) -> bool:
    """Whether asyncjobx submitted the job, and it still holds its name."""
    return is_run(job) and value_at(job, "tags", DELETED_TAG) is None


def has_ended(job: object) -> bool:
    return text_at(job, "status") in ("SUCCEEDED", "FAILED")


def progress(job: object) -> tuple[bool, int, bool]:
    """A value that grows as the job moves on, to compare two descriptions of it."""
    return has_ended(job), len(list_at(job, "attempts")), _was_stopped(job)


def record_of(job: object) -> JobRecord:
    return JobRecord.decode(text_at(job, "parameters", RECORD_PARAMETER))


def uid_of(job: object) -> str:
    return record_of(job).run_uid(text_at(job, "jobId"))


def node_ids(job: object) -> list[str]:
    """The child jobs that are worth asking for."""
    waiting = text_at(job, "status") in ("SUBMITTED", "PENDING", "RUNNABLE")
    if waiting and not list_at(job, "attempts"):
        return []
    count = min(int_at(job, "nodeProperties", "numNodes") or 0, 10_000)
    return [f"{text_at(job, 'jobId')}#{index}" for index in range(count)]


def read_job(job: object, nodes: Mapping[str, object], region: str) -> Reading:
    """`nodes` are child jobs by id; those of other jobs are ignored."""
    record, job_id = record_of(job), text_at(job, "jobId")
    multi_node = value_at(job, "nodeProperties") is not None
    attempt, (state, reason, msg) = _attempt(job), _outcome(job)
    replicas, streams, failures = [], [], []
    main = nodes.get(f"{job_id}#0") or job
    for index, (role, id) in enumerate(record.replicas() or [(_role_in_env(job), 0)]):
        node = nodes.get(f"{job_id}#{index}") if index else main
        streams += _streams(job, node, index, role, id)
        replica = ReplicaStatus(id, state, role, _address(node), attempt=attempt)
        replicas.append(replica)
        if index and (node is None or _attempt_at(job, node) < attempt):
            replica.state = _state_without_node(state)
            continue
        if index:
            replica.state = _node_state(node, main, job)
        if replica.state in _ENDED:
            replica.exit_code = _exit_code(node)
        if replica.state is AppState.FAILED:
            failures.append(_failure(node, index))

    if _reason(job) == REPLICA_FAILED and state is AppState.FAILED and len(failures) > 1:
        replicas[0].state = AppState.CANCELLED
        failures = failures[1:]
    failure = (
        None if state is AppState.CANCELLED or _timed_out(job) else min(failures, default=None)
    )
    if failure:
        blamed = replicas[failure.node]
        msg = describe_exit(blamed.role, blamed.id, blamed.exit_code, failure.cause)
        if state is AppState.SUCCEEDED:  # Batch looks only at the main node.
            state = AppState.FAILED
    elif state is AppState.SUCCEEDED:
        stopped = [f"{r.role}[{r.id}]" for r in replicas if r.state is AppState.CANCELLED]
        msg = f"stopped when the main node ended: {', '.join(stopped[:10])}" if stopped else ""
    ended = time_at(job, "stoppedAt")
    stopping = any(r.state is AppState.RUNNING for r in replicas[1:])
    just_ended = ended and time.time() - ended.timestamp() < _NODES_STOP_WITHIN
    if state in _ENDED and stopping and just_ended:
        state = AppState.RUNNING

    page = "jobs/mnp-job" if multi_node else "jobs/detail"
    status = record.status(
        state,
        replicas,
        num_restarts=attempt,
        msg=msg,
        reason=reason if state in _ENDED else None,
        ui_url=console_url(region, "batch", f"{page}/{job_id}"),
        name=record.name or text_at(job, "tags", NAME_TAG),
        submit_time=time_at(job, "createdAt"),
        start_time=time_at([*list_at(job, "attempts"), job][0], "startedAt"),
        end_time=ended if state in _ENDED else None,
        uid=record.run_uid(job_id),
        native_id=job_id,
    )
    if failure and state is AppState.FAILED:
        explain_failure(status, replicas[failure.node], failure.reason, failure.cause)
    running = text_at(job, "status") == "RUNNING" and not _was_stopped(job)
    return Reading(status, streams, running and bool(failures) and attempt == _last_attempt(job))


def _outcome(job: object) -> tuple[AppState, Reason | None, str]:
    native, reason = text_at(job, "status"), _reason(job)
    state = _STATES.get(native, AppState.UNKNOWN)
    if state is AppState.UNKNOWN:
        return state, None, f"AWS Batch reports the state {native!r}"
    if state is AppState.FAILED and _timed_out(job):
        return state, Reason.TIME_LIMIT, f"the time limit ran out: {reason}"
    if state is AppState.FAILED and reason.lower().startswith("dependent job failed"):
        after = text_at(job, "parameters", AFTER_PARAMETER)
        msg = "an app that it waited for did not succeed" + (f" (after: {after})" if after else "")
        return AppState.CANCELLED, Reason.DEPENDENCY, msg
    # A stopped job stays PENDING until its dependencies have ended, and then never starts.
    if native in ("FAILED", "PENDING") and _was_stopped(job) and reason != REPLICA_FAILED:
        return AppState.CANCELLED, Reason.CANCELLED, reason
    if native == "RUNNABLE":
        return state, None, reason or "waiting for instances"
    if state is AppState.FAILED or (state is AppState.SUCCEEDED and _lost_its_host(job)):
        return AppState.FAILED, Reason.ERROR, reason  # the failed replica tells more
    return state, None, reason


def _failure(node: object, index: int) -> _Failure:
    cause = _cause(node)
    if _lost_its_host(node):
        reason = Reason.INTERRUPTED
    elif _exit_code(node) is not None or "OutOfMemory" in cause:
        reason = Reason.ERROR
    elif _NOT_STARTED.search(cause) or int_at(node, "startedAt") is None:
        reason = Reason.START_FAILED
    else:
        reason = Reason.LOST
    own_fault = reason is not Reason.INTERRUPTED
    return _Failure(own_fault, int_at(node, "stoppedAt") or 0, index, reason, cause)


def _lost_its_host(node: object) -> bool:
    """Whether the node's last run lost its host. Its program may have exited 0 on the SIGTERM."""
    reason = text_at(_last_run(node), "statusReason") or _reason(node)
    return has_ended(node) and reason.startswith(HOST_LOST)


def _node_state(node: object, main: object, job: object) -> AppState:
    state = _STATES.get(text_at(node, "status"), AppState.UNKNOWN)
    if _lost_its_host(node):
        return AppState.FAILED
    stopped, main_stopped = int_at(node, "stoppedAt"), int_at(main, "stoppedAt")
    outlived_main = main_stopped is not None and (stopped or main_stopped) >= main_stopped
    if state is AppState.FAILED and _exit_code(node) in _STOP_CODES:
        # Batch stopped the node, so it did not fail, unless it ran out of memory.
        by_batch = outlived_main or _was_stopped(job) or _timed_out(job)
        if by_batch and "OutOfMemory" not in _cause(node):
            return AppState.CANCELLED
    if state is AppState.SUCCEEDED and _exit_code(node):
        return AppState.CANCELLED if _exit_code(node) in _STOP_CODES else AppState.FAILED
    if has_ended(job) and state in (AppState.SUBMITTED, AppState.PENDING):
        return AppState.CANCELLED
    return state


def _state_without_node(app_state: AppState) -> AppState:
    if app_state is AppState.SUCCEEDED:
        return AppState.UNKNOWN
    return AppState.CANCELLED if app_state in _ENDED else AppState.PENDING


def _attempt(job: object) -> int:
    """Batch lists an attempt once it has ended."""
    return max(0, min(len(list_at(job, "attempts")) - has_ended(job), _last_attempt(job)))


def _last_attempt(job: object) -> int:
    return (int_at(job, "retryStrategy", "attempts") or 1) - 1


def _attempt_at(job: object, run: object) -> int:
    """The job's attempt in which a node's run began. A node may not list its earlier runs."""
    if (started := int_at(run, "startedAt")) is None:
        return _attempt(job)
    ends = (int_at(attempt, "stoppedAt") for attempt in list_at(job, "attempts"))
    return min(sum(end is not None and end < started for end in ends), _attempt(job))


def _streams(job: object, node: object, index: int, role: str, replica: int) -> list[Stream]:
    runs = [(_attempt_at(job, run), run) for run in (*list_at(node, "attempts"), node)]
    if index == 0:
        runs = [
            *enumerate(list_at(job, "attempts")),
            *(runs if node is not job else [(_attempt(job), job)]),
        ]
    logging = value_at(node, "container", "logConfiguration")
    group: str | None = text_at(logging, "options", "awslogs-group") or _DEFAULT_LOG_GROUP
    if text_at(logging, "logDriver") not in ("", "awslogs"):
        return [Stream("", role, replica, 0, None, "")]
    streams: dict[str, Stream] = {}
    for attempt, run in runs:
        if name := text_at(run, "container", "logStreamName"):
            key = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:10]
            streams.setdefault(name, Stream(key, role, replica, attempt, group, name))
    return list(streams.values())


def _exit_code(node: object) -> int | None:
    code = int_at(node, "container", "exitCode")
    return int_at(_last_run(node), "container", "exitCode") if code is None else code


def _cause(node: object) -> str:
    reasons = (text_at(part, "container", "reason") for part in (node, _last_run(node)))
    causes = dict.fromkeys([*reasons, _reason(node)])
    return "; ".join(cause for cause in causes if cause and cause != _PLAIN_EXIT)


def _last_run(node: object) -> object:
    return [None, *list_at(node, "attempts")][-1]


def _address(node: object) -> str:
    interfaces = list_at(node, "container", "networkInterfaces")
    return text_at(interfaces[0], "privateIpv4Address") if interfaces else ""


def _role_in_env(job: object) -> str:
    variables = list_at(job, "container", "environment")
    return next(
        (text_at(v, "value") for v in variables if text_at(v, "name") == "ASYNCJOBX_ROLE"), ""
    )


def _reason(job: object) -> str:
    return text_at(job, "statusReason")


def _timed_out(job: object) -> bool:
    return "duration exceeded timeout" in _reason(job)


def _was_stopped(job: object) -> bool:
    flagged = value_at(job, "isCancelled") is True or value_at(job, "isTerminated") is True
    return flagged or _reason(job) in (CANCELLED, REPLICA_FAILED)
