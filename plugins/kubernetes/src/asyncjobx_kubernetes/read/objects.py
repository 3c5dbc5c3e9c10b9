"""The little that a status needs of each object, so that thousands of apps fit in memory."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from datetime import datetime

from asyncjobx import AppState, Reason
from asyncjobx.gang import error_from_stderr
from asyncjobx.plugins import dict_at, list_at, parse_json, text_at, time_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.read.fields import (
    annotated_number,
    condition,
    count_at,
    explanation,
    flag_at,
)
from asyncjobx_kubernetes.schema import Json, Kind

TIME_LIMIT = "the time limit was reached"
_REPORT = re.compile(r"asyncjobx ([a-z]+) (-|[0-9]{1,3}) (?:-|([A-Z_]+:[0-9]*))\n")
_REPORTED_STATES = {
    "succeeded": AppState.SUCCEEDED,
    "failed": AppState.FAILED,
    "missing": AppState.FAILED,
    "interrupted": AppState.FAILED,
}
_NO_SHELL = "its image has no /bin/sh, which retries and checkpoints need; set always_use_helper"
_STARTING = ("ContainerCreating", "PodInitializing")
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


@dataclass(slots=True)
class Record:
    kind: Kind
    name: str
    uid: str
    """Kubernetes' uid of this object."""
    app_id: str
    run: str
    """The uid of its run, if it is labelled with one."""
    owner: str
    """The uid of its controller, if it has one."""
    role: str
    created: datetime | None
    deleting: bool
    state: AppState = AppState.PENDING
    why: str = ""
    """Why it waits, or why it failed."""
    started: datetime | None = None
    ended: datetime | None = None

    def reference(self) -> Json:
        api_version, kind, _ = self.kind
        return {"apiVersion": api_version, "kind": kind, "name": self.name, "uid": self.uid}


@dataclass(slots=True)
class Pod(Record):
    """Its state and times are those of the container that runs the role's command."""

    replica: int = 0
    attempt: int = 0
    container: str = ""
    hostname: str = ""
    exit_code: int | None = None
    reason: Reason = Reason.ERROR
    """It counts only if the pod has failed."""
    error: str = ""
    """The end of its stderr, for `structured_error_msg`."""
    report: str = ""
    """Its supervisor's word for how the program ended."""
    verdict: str = ""
    """How the app ended, if its supervisor knew."""
    live: bool = True
    """Whether any of its containers runs, or is yet to start."""
    grace_period: int = 0
    fixed_name: bool = False
    """A restart, or a later run of the same id, may give its name to another pod."""

    @property
    def busy(self) -> bool:
        """Whether its program has started, and a Job that fails would still delete it."""
        return self.live and self.state is not AppState.PENDING


@dataclass(slots=True)
class Workload(Record):
    """A Job, a custom resource, or the Service."""

    version: str = ""
    summary: str = ""
    output_dir: str = ""
    outcome: str = ""
    stopped: str = ""
    suspended: bool = False
    queue: str = ""
    phase: str = ""
    """A custom resource's own word for its state."""
    restarts: int = 0
    running: int = 0
    """Pods, by the controller's count."""
    # The rest is for Jobs.
    failing: bool = False
    """It has failed, or will have once its pods are gone."""
    completions: int = 0
    succeeded: int = 0
    failed: int = 0
    completed_indexes: str = ""
    failed_indexes: str = ""
    rules: schema.Rules | None = None
    retries: int = 0
    spare: int = 0
    """How many replicas it may lose."""
    deadline: int = 0
    # For v1beta1 AppWrappers.
    ignores_failures: bool = False
    deciding_jobs: int = 0
    """How many of its Jobs MCAD counts as completed even if they fail."""

    @property
    def finished(self) -> bool:
        return self.state in (AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED)

    @property
    def supervised(self) -> bool:
        return bool(self.rules and self.rules.supervised)

    @property
    def admitted(self) -> bool:
        """Whether it was admitted by Kueue, which resumes it if anyone else suspends it."""
        return bool(self.queue) and not self.suspended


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
        _read_pod_identity(record, text_at(metadata, "namespace"), notes, spec)
        _read_pod(record, status, supervised=schema.SCRIPT in notes)
        record.fixed_name = "generateName" not in metadata
    elif isinstance(record, Workload):
        record.version = text_at(metadata, "resourceVersion")
        record.summary = text_at(notes, schema.SUMMARY)
        record.stopped = text_at(notes, schema.STOPPED)
        record.suspended = flag_at(spec, "suspend")
        record.queue = text_at(labels, schema.KUEUE_QUEUE)
        record.output_dir = text_at(notes, schema.OUTPUT_DIR)
        record.outcome = text_at(notes, schema.OUTCOME)
        record.rules = _read_rules(text_at(notes, schema.RULES))
        if kind is not schema.SERVICE:
            (_read_job if kind is schema.JOB else _read_custom)(record, spec, status)
    return record


@functools.lru_cache(maxsize=256)
def _read_rules(stored: str) -> schema.Rules | None:
    if not (data := dict_at(parse_json(stored))):
        return None
    counts = (count_at(data, key) for key in ("retries", "minimum", "interruptions"))
    retries, minimum, interruptions = counts
    supervised, checkpoint = flag_at(data, "supervised"), flag_at(data, "checkpoint")
    policy = text_at(data, "policy")
    return schema.Rules(supervised, policy, retries, minimum, interruptions, checkpoint)


def _read_pod_identity(pod: Pod, namespace: str, notes: Json, spec: Json) -> None:
    pod.replica = (
        annotated_number(notes, schema.JOB_INDEX) or annotated_number(notes, schema.REPLICA) or 0
    )
    keys = schema.JOB_ATTEMPT, schema.JOB_IGNORED, schema.JOBSET_ATTEMPT, schema.VOLCANO_ATTEMPT
    pod.attempt = sum(annotated_number(notes, key) or 0 for key in keys)
    pod.container = text_at(notes, schema.CONTAINER)
    pod.grace_period = count_at(spec, "terminationGracePeriodSeconds")
    if (host := text_at(spec, "hostname")) and (subdomain := text_at(spec, "subdomain")):
        pod.hostname = f"{host}.{subdomain}.{namespace}.svc"


def _read_pod(pod: Pod, status: Json, *, supervised: bool) -> None:
    phase, containers = text_at(status, "phase"), list_at(status, "containerStatuses")
    main = next(
        (dict_at(c, "state") for c in containers if text_at(c, "name") == pod.container), {}
    )
    exited = dict_at(main, "terminated")
    pod.live = phase not in ("Succeeded", "Failed")
    pod.started = time_at(exited or dict_at(main, "running"), "startedAt")
    pod.ended = time_at(exited, "finishedAt")
    if exited and text_at(exited, "reason") != "ContainerStatusUnknown":  # its 137 is made up
        pod.exit_code = count_at(exited, "exitCode")
    if supervised and (report := _REPORT.match(text_at(exited, "message"))):
        _read_report(pod, report)
    elif (phase == "Failed" and not _only_guard_failed(pod, status)) or (
        exited and pod.exit_code != 0
    ):
        pod.state = AppState.FAILED
        pod.reason, pod.why = _why_failed(status, exited)
        if pod.reason is not Reason.START_FAILED:  # kubelet has put the end of the log there
            pod.error = error_from_stderr(text_at(exited, "message").encode(errors="replace"))
        elif supervised and '"/bin/sh"' in pod.why:
            pod.why = _NO_SHELL
    elif phase == "Succeeded" or exited:
        pod.state = AppState.SUCCEEDED
    elif "running" in main:
        pod.state = AppState.RUNNING
    else:
        pod.why = _why_waiting(status)


def _read_report(pod: Pod, report: re.Match[str]) -> None:
    """`shell/replica.sh` writes it. The container's own exit code is meant for the controller."""
    pod.report, code, pod.verdict = report.groups("")
    pod.state = _REPORTED_STATES.get(pod.report, AppState.CANCELLED)
    pod.exit_code = None if code == "-" else int(code)
    pod.error = error_from_stderr(report.string[report.end() :].encode(errors="replace"))
    reasons = {"missing": Reason.START_FAILED, "interrupted": Reason.INTERRUPTED}
    pod.reason = reasons.get(pod.report, Reason.ERROR)


def _only_guard_failed(pod: Pod, status: Json) -> bool:
    """In an image without a shell the guard cannot run, and so fails a pod that has succeeded."""
    codes = _exit_codes(status)
    stopped = pod.deleting or explanation(status) or condition(status, "DisruptionTarget")
    return pod.exit_code == 0 and codes == {schema.GUARD: schema.EXIT_NOT_STARTED} and not stopped


def _why_failed(status: Json, exited: Json) -> tuple[Reason, str]:
    if text_at(status, "reason") == "DeadlineExceeded":
        return Reason.TIME_LIMIT, TIME_LIMIT
    codes, disruption = _exit_codes(status), condition(status, "DisruptionTarget")
    why = explanation(status) or explanation(disruption)
    if disruption or codes.pop(schema.GUARD, 0) == schema.EXIT_INTERRUPTED:
        return Reason.INTERRUPTED, why
    if why:  # kubelet has refused it, or evicted it for a limit of its own
        return Reason.ERROR if exited else Reason.START_FAILED, why
    match text_at(exited, "reason"):
        case "OOMKilled":
            return Reason.OUT_OF_MEMORY, "OOMKilled"
        case "StartError" | "ContainerCannotRun":
            return Reason.START_FAILED, explanation(exited)
        case "ContainerStatusUnknown":
            return Reason.LOST, explanation(exited)
    if count_at(exited, "exitCode") or not codes:
        return Reason.ERROR, ""
    name, code = next(iter(codes.items()))
    why = f"the container {name} exited with code {code}"
    return Reason.ERROR if exited else Reason.START_FAILED, why


def _exit_codes(status: Json) -> dict[str, int]:
    """Of the containers that have failed."""
    ends = ((c, count_at(c, "state", "terminated", "exitCode")) for c in _containers(status))
    return {text_at(container, "name"): code for container, code in ends if code}


def _why_waiting(status: Json) -> str:
    for entry in list_at(status, "conditions"):
        if text_at(entry, "type") == "PodScheduled" and text_at(entry, "status") == "False":
            return explanation(entry)
    for container in _containers(status):
        waiting = dict_at(container, "state", "waiting")
        if waiting and text_at(waiting, "reason") not in _STARTING:
            return explanation(waiting)
    return ""


def _containers(status: Json) -> list[object]:
    return [*list_at(status, "initContainerStatuses"), *list_at(status, "containerStatuses")]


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
