"""DescribeTrainingJob's replies as statuses, and stream names as log sources."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

from asyncjobx import AppState, AppStatus, Reason, ReplicaStatus
from asyncjobx.plugins import JobRecord, LogSource, explain_failure, list_at, text_at, time_at
from asyncjobx_aws.client import console_url
from asyncjobx_aws.cloudwatch import LogStream
from asyncjobx_aws.sagemaker.command import FAILED_REPLICA
from asyncjobx_aws.sagemaker.render import RECORD_PART

LOG_GROUP = "/aws/sagemaker/TrainingJobs"

_STATES = {
    "InProgress": AppState.RUNNING,
    "Stopping": AppState.RUNNING,
    "Completed": AppState.SUCCEEDED,
    "Failed": AppState.FAILED,
    "Stopped": AppState.CANCELLED,
}
_WAITING = {
    "Pending",
    "Starting",
    "LaunchingMLInstances",
    "PreparingTrainingStack",
    "Downloading",
    "DownloadingTrainingImage",
    "Interrupted",
    "Restarting",
}
_TIMEOUTS = {
    "MaxRuntimeExceeded": "the time limit ran out",
    "MaxWaitTimeExceeded": "the time limit for waiting (max_wait) ran out",
}
_EXIT_CODE = re.compile(r",? ?exit code: (\d{1,3})\b", re.IGNORECASE)
_STREAM = re.compile(r"[^/]*/algo-([1-9]\d{0,4})-(\d{1,12})")
_CLOCK_SKEW_MS = 1000


def record_of(job: object) -> JobRecord:
    """Its fingerprint is empty for a job that is not ours."""
    parts = (text_at(job, "HyperParameters", RECORD_PART.format(n)) for n in itertools.count())
    return JobRecord.decode("".join(itertools.takewhile(bool, parts)))


def uid_of(job: object) -> str | None:
    """None for a job that is not ours. A later job of the same name has the same ARN."""
    record = record_of(job)
    identity = f"{text_at(job, 'TrainingJobArn')} {time_at(job, 'CreationTime')}"
    return record.run_uid(identity) if record.fingerprint else None


def read_last_status(job: dict[str, object], region: str) -> AppStatus | None:
    """How a job that is being deleted had ended."""
    steps = [text_at(step, "Status") for step in list_at(job, "SecondaryStatusTransitions")]
    ends = [step for step in steps if step in ("Completed", "Failed", "Stopped", *_TIMEOUTS)]
    if not ends:
        return None
    native = "Stopped" if ends[-1] in _TIMEOUTS else ends[-1]
    return read_job(job | {"TrainingJobStatus": native}, region)


def read_job(job: object, region: str) -> AppStatus | None:
    """None for a job that is not ours, or is being deleted."""
    record = record_of(job)
    native, secondary = text_at(job, "TrainingJobStatus"), text_at(job, "SecondaryStatus")
    if not record.fingerprint or native == "Deleting":
        return None
    history = list_at(job, "SecondaryStatusTransitions")
    steps = [*(text_at(step, "Status") for step in history), secondary]
    state, reason, msg = _STATES.get(native, AppState.UNKNOWN), None, ""
    replicas = [ReplicaStatus(id, state, role, f"algo-{id + 1}") for role, id in record.replicas()]
    timeout = next((_TIMEOUTS[step] for step in steps if step in _TIMEOUTS), None)

    if state is AppState.UNKNOWN:
        msg = f"SageMaker reports the state {native!r}"
    elif state is AppState.CANCELLED and timeout:
        state, reason, msg = AppState.FAILED, Reason.TIME_LIMIT, timeout
    elif state is AppState.CANCELLED:
        reason = Reason.CANCELLED
    elif state is AppState.SUCCEEDED:
        for replica in replicas:
            replica.exit_code = 0
    elif native == "Stopping":
        msg = "stopping"
    elif state is AppState.RUNNING and secondary in _WAITING:
        state, msg = AppState.PENDING, text_at([None, *history][-1], "StatusMessage") or secondary
        for replica in replicas:
            replica.state = state
    restarts = sum(step in ("Interrupted", "Restarting") for step, _ in itertools.groupby(steps))
    status = record.status(
        state,
        replicas,
        num_restarts=restarts,
        msg=msg,
        reason=reason,
        ui_url=console_url(region, "sagemaker", f"/jobs/{text_at(job, 'TrainingJobName')}"),
        submit_time=time_at(job, "CreationTime"),
        start_time=time_at(job, "TrainingStartTime"),
        uid=uid_of(job),
        native_id=text_at(job, "TrainingJobArn") or None,
    )
    if native == "Failed":
        _explain(status, replicas, text_at(job, "FailureReason"), trained="Training" in steps)
    if status.is_terminal():
        status.end_time = time_at(job, "TrainingEndTime") or time_at(job, "LastModifiedTime")
    return status


def log_sources(streams: Mapping[str, int], status: AppStatus) -> list[LogSource]:
    """`streams` are names with their times of creation. A restart makes new ones."""
    role = status.roles[0].role if status.roles else None
    # Streams outlive a job that was deleted in the console, and its name may be used again.
    oldest = status.submit_time.timestamp() * 1000 - _CLOCK_SKEW_MS if status.submit_time else 0
    names = (_STREAM.fullmatch(name) for name, made in streams.items() if made >= oldest)
    ordered = sorted((int(name[1]) - 1, int(name[2]), name[0]) for name in names if name)
    return [
        LogSource(f"{replica}-{epoch}", role, replica, attempt, ref=LogStream(LOG_GROUP, name))
        for _, runs in itertools.groupby(ordered, key=lambda run: run[0])
        for attempt, (replica, epoch, name) in enumerate(runs)
    ]


def _explain(status: AppStatus, replicas: list[ReplicaStatus], said: str, *, trained: bool) -> None:
    """Say why the job failed, and mark the replica that did where SageMaker's words tell."""
    codes, named = _EXIT_CODE.findall(said), FAILED_REPLICA.findall(said)
    if "instance type with more memory" in said:
        reason = Reason.OUT_OF_MEMORY
    elif "CannotStartContainer" in said or not (trained or codes):
        reason = Reason.START_FAILED
    else:
        reason = Reason.ERROR
    index = int(named[-1]) if named else 0
    if not codes or index >= len(replicas) or (len(replicas) > 1 and not named):
        status.reason, status.msg = reason, said or "SageMaker gave no reason"
        return
    for replica in replicas:
        replica.state = AppState.CANCELLED
    replicas[index].exit_code = int(codes[-1])
    cause = FAILED_REPLICA.sub("", _EXIT_CODE.sub("", said)).removeprefix("AlgorithmError:")
    explain_failure(status, replicas[index], reason, cause.strip())
