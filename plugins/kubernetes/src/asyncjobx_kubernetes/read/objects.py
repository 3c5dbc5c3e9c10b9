"""Read an object of any kind into its record."""

from __future__ import annotations

import functools

from asyncjobx import AppState
from asyncjobx.plugins import dict_at, list_at, parse_json, text_at, time_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.read.fields import (
    condition,
    count_at,
    explanation,
    flag_at,
)
from asyncjobx_kubernetes.read.pods import read_pod_identity, read_pod_status
from asyncjobx_kubernetes.read.records import TIME_LIMIT, Pod, Record, Workload
from asyncjobx_kubernetes.schema import Json, Kind

_PHASES = {
    schema.VOLCANO_JOB: {
        **dict.fromkeys(("", "Pending"), AppState.PENDING),
        **dict.fromkeys(
            ("Running", "Restarting", "Completing", "Aborting", "Terminating"), AppState.RUNNING
        ),
        "Completed": AppState.SUCCEEDED,
        **dict.fromkeys(("Failed", "Terminated"), AppState.FAILED),
        "Aborted": AppState.CANCELLED,
    },
    schema.JOBSET: {
        "": AppState.PENDING,
        "Completed": AppState.SUCCEEDED,
        "Failed": AppState.FAILED,
    },
    schema.APPWRAPPER_1: {
        **dict.fromkeys(("", "Pending"), AppState.PENDING),
        **dict.fromkeys(("Running", "RunningHoldCompletion"), AppState.RUNNING),
        "Completed": AppState.SUCCEEDED,
        **dict.fromkeys(("Failed", "Deleted"), AppState.FAILED),  # Deleted: out of requeuings
    },
    schema.APPWRAPPER_2: {
        **dict.fromkeys(("", "Suspended", "Resuming"), AppState.PENDING),
        **dict.fromkeys(("Running", "Resetting", "Suspending", "Terminating"), AppState.RUNNING),
        "Succeeded": AppState.SUCCEEDED,
        "Failed": AppState.FAILED,
    },
}


def read_object(kind: Kind, data: object) -> Record:
    metadata, spec, status = (dict_at(data, key) for key in ("metadata", "spec", "status"))
    notes, labels = dict_at(metadata, "annotations"), dict_at(metadata, "labels")
    owners = list_at(metadata, "ownerReferences")
    record = (Pod if kind is schema.POD else Workload)(
        kind=kind,
        name=text_at(metadata, "name"),
        uid=text_at(metadata, "uid"),
        app_id=text_at(labels, schema.APP_ID),
        run=text_at(labels, schema.UID),
        owner=text_at(owners[0], "uid") if owners else "",
        role=text_at(notes, schema.ROLE),
        created=time_at(metadata, "creationTimestamp"),
        deleting="deletionTimestamp" in metadata,
    )
    if isinstance(record, Pod):
        read_pod_identity(record, text_at(metadata, "namespace"), notes, spec)
        read_pod_status(record, status)
        record.fixed_name = "generateName" not in metadata
    elif isinstance(record, Workload):
        record.version = text_at(metadata, "resourceVersion")
        record.summary = text_at(notes, schema.SUMMARY)
        record.stopped = text_at(notes, schema.STOPPED)
        record.suspended = flag_at(spec, "suspend")
        record.is_counter = schema.COUNTER in labels
        record.queue = text_at(labels, schema.KUEUE_QUEUE)
        record.requeued = _was_requeued(record, metadata, notes)
        record.output_dir = text_at(notes, schema.OUTPUT_DIR)
        record.outcome = text_at(notes, schema.OUTCOME)
        record.rules = _read_rules(text_at(notes, schema.RULES))
        if kind is not schema.SERVICE:
            (_read_job if kind is schema.JOB else _read_custom)(record, spec, status)
    return record


def _was_requeued(workload: Workload, metadata: Json, notes: Json) -> bool:
    """Only the number of changes to its spec tells: the creation, an admission, a suspension, and
    perhaps another admission. A stop changes the spec too, so it stores the answer first.
    """
    if workload.stopped:
        return schema.REQUEUED in notes
    changes = 3 if workload.suspended else 4
    return bool(workload.queue) and count_at(metadata, "generation") >= changes


@functools.lru_cache(maxsize=256)
def _read_rules(stored: str) -> schema.Rules | None:
    if not (data := dict_at(parse_json(stored))):
        return None
    counts = (count_at(data, key) for key in ("retries", "minimum", "interruptions"))
    retries, minimum, interruptions = counts
    supervised, checkpoint = flag_at(data, "supervised"), flag_at(data, "checkpoint")
    policy = text_at(data, "policy")
    return schema.Rules(supervised, policy, retries, minimum, interruptions, checkpoint)


def _read_job(job: Workload, spec: Json, status: Json) -> None:
    job.completions = count_at(spec, "completions")
    job.retries = count_at(spec, "backoffLimitPerIndex")
    job.deadline = count_at(spec, "activeDeadlineSeconds")
    job.succeeded, job.failed = count_at(status, "succeeded"), count_at(status, "failed")
    job.running = count_at(status, "ready")
    job.completed_indexes = text_at(status, "completedIndexes")
    job.failed_indexes = text_at(status, "failedIndexes")
    job.started = time_at(status, "startTime")
    failure, end = condition(status, "Failed", "FailureTarget"), condition(status, "Failed")
    # Kubernetes marks a Job as failed if any index failed, even within `maxFailedIndexes`.
    job.spare = count_at(spec, "maxFailedIndexes")
    enough = job.spare > 0 and job.succeeded >= job.completions - job.spare
    if failure and not (enough and text_at(failure, "reason") == "FailedIndexes"):
        late = text_at(failure, "reason") == "DeadlineExceeded"
        job.failing, job.why = True, TIME_LIMIT if late else explanation(failure)
    if end := end or condition(status, "Complete"):
        job.state = AppState.FAILED if job.failing else AppState.SUCCEEDED
        job.ended = time_at(end, "lastTransitionTime")
    elif job.running or job.succeeded or job.failed:
        job.state = AppState.RUNNING


def _read_custom(owner: Workload, spec: Json, status: Json) -> None:
    conditions = list_at(status, "conditions")
    latest = dict_at(conditions[-1]) if conditions else {}
    if owner.kind is schema.VOLCANO_JOB:
        latest = dict_at(status, "state")
        phase, owner.restarts = text_at(latest, "phase"), count_at(status, "retryCount")
        owner.running = count_at(status, "running")
        # The count includes a last restart that was refused.
        owner.restarts = min(owner.restarts, max(0, count_at(spec, "maxRetry") - 1))
    elif owner.kind is schema.JOBSET:
        latest = condition(status, "Completed", "Failed")
        phase = text_at(status, "terminalState") or text_at(latest, "type")
        owner.restarts = count_at(status, "restarts")
        owner.running = sum(
            count_at(job, "ready") for job in list_at(status, "replicatedJobsStatus")
        )
    elif owner.kind is schema.APPWRAPPER_1:
        phase, owner.restarts = text_at(status, "state"), count_at(status, "numberOfRequeueings")
        owner.running = count_at(status, "running")
        owner.ignores_failures = not count_at(spec, "schedulingSpec", "minAvailable")
        items = list_at(spec, "resources", "GenericItems")
        owner.deciding_jobs = sum("Failed" in text_at(item, "completionstatus") for item in items)
    else:
        phase, owner.restarts = text_at(status, "phase"), count_at(status, "resettingCount")
        latest = condition(status, "Unhealthy") or latest
    owner.phase, owner.state = phase, _PHASES[owner.kind].get(phase, AppState.UNKNOWN)
    if owner.state is AppState.UNKNOWN:
        owner.why = f"its {owner.kind.name} is in the unknown phase {phase!r:.80}"
    elif owner.state is not AppState.SUCCEEDED:
        owner.why = explanation(latest)
    if owner.finished:
        ended = time_at(latest, "lastTransitionTime")
        owner.ended = ended or time_at(latest, "lastTransitionMicroTime")
