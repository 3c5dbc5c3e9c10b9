"""An app as the objects that it consists of, and the status that follows from them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from asyncjobx import AppState, AppStatus, BackendRefusedError, Reason, ReplicaStatus, RoleStatus
from asyncjobx.plugins import JobRecord, int_at, parse_json
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.read.failures import (
    Failure,
    count_restarts,
    gang_verdict,
    job_failure,
    verdict_failure,
)
from asyncjobx_kubernetes.read.outcomes import read_outcome
from asyncjobx_kubernetes.read.records import TIME_LIMIT, Pod, Record, Workload

INCOMPLETE = "waiting for the pods of its other replicas"
_NEVER = datetime.min.replace(tzinfo=UTC)
_EXIT_SECONDS = 30
_LAUNCH_TIME = timedelta(minutes=5)


@dataclass(slots=True)
class App:
    roots: list[Workload]
    """The workloads that we created: one custom resource, or a Job per role, led by the first."""
    jobs: list[Workload]
    pods: list[Pod]
    """Oldest first."""
    counter: Workload | None = None
    """The Job that counts its continuations, while that runs."""

    @classmethod
    def of(cls, records: Iterable[Record]) -> App | None:
        """Objects that remain from an earlier run with the same id are left out."""
        workloads: list[Workload] = []
        pods: list[Pod] = []
        for record in records:
            if isinstance(record, Pod):
                pods.append(record)
            elif isinstance(record, Workload):
                workloads.append(record)
        roots = [workload for workload in workloads if workload.summary]
        if not roots:
            return None
        if len(roots) > 1:
            roots = _of_newest_run(roots)
        jobs, root = roots, roots[0]
        if root.kind is not schema.JOB:
            jobs = [w for w in workloads if w.kind is schema.JOB and w.owner in ("", root.uid)]
            jobs = [job for job in jobs if job.run == root.run or job.owner]
            roots = [_decided_by_jobs(root, jobs)]
        owners = {workload.uid for workload in (*roots, *jobs)}
        pods = sorted((pod for pod in pods if pod.owner in owners), key=_age)
        counters = (w for w in workloads if w.is_counter and w.owner in owners and not w.finished)
        return cls(roots, sorted(jobs, key=_age), pods, next(counters, None))

    @property
    def uid(self) -> str:
        return schema.run_uid(self.roots[0].run, self.roots[0].uid)

    @property
    def summary(self) -> JobRecord:
        return read_summary(self.roots[0].summary)

    @property
    def owner(self) -> Workload | None:
        return None if self.roots[0].kind is schema.JOB else self.roots[0]

    @property
    def cancelled(self) -> bool:
        return any(root.stopped == schema.CANCELLED for root in self.roots)

    @property
    def gang_verdict(self) -> str:
        """Pods that Kueue has preempted give one too, although their Job will go on."""
        preempted = any(job.suspended and not job.stopped for job in self.jobs)
        return gang_verdict(self.pods) if self.roots[0].supervised and not preempted else ""

    def has_failed(self) -> bool:
        return bool(self._failure())

    def lacks_replicas(self) -> bool:
        """Whether a supervised app's programs have yet to start, as they wait for each other."""
        if not self.roots[0].supervised:
            return False
        started = [pod.role for pod in self.pods if pod.state is not AppState.PENDING]
        return any(
            job.rules and started.count(job.role) < job.rules.minimum and not job.failed
            for job in self.jobs
        )

    def pods_of(self, job: Workload) -> list[Pod]:
        return [pod for pod in self.pods if pod.owner == job.uid]

    def vanished_attempts(self) -> dict[tuple[str, int], int]:
        """The last attempt of each replica that has restarted and ended, if its pod is gone."""
        found = {}
        for job in self.jobs:
            ended = set(_indexes(f"{job.completed_indexes},{job.failed_indexes}", job.completions))
            for pod in {pod.replica: pod for pod in self.pods_of(job)}.values():
                if pod.report and not pod.verdict and pod.replica in ended:
                    found[pod.role, pod.replica] = pod.attempt + 1
        return found

    def jobs_to_stop(self) -> list[Workload]:
        """The Jobs that go on after a failure or a cancel, and that nothing else stops."""
        owner = self.owner
        unattended = owner is None or owner.ignores_failures
        if not (self.cancelled or self.gang_verdict or (unattended and self._failure())):
            return []
        return [job for job in self.jobs if not (job.finished or job.failing or self._ends(job))]

    def _ends(self, job: Workload) -> bool:
        """Whether the Job of an app that is over will end with no further help."""
        if not job.supervised:
            return bool(job.stopped)
        pods = self.pods_of(job)
        if any(pod.busy for pod in pods):
            # They end by themselves, unless they came too late to hear the verdict.
            last = max((pod.ended or _NEVER for pod in self.pods if pod.verdict), default=_NEVER)
            patience = timedelta(seconds=pods[0].grace_period + _EXIT_SECONDS)
            return bool(job.stopped or (self.gang_verdict and datetime.now(UTC) - last < patience))
        told = {pod.replica for pod in pods if pod.verdict}
        return len(told) == job.completions or bool(job.stopped and not job.deadline)

    def job_to_abort(self) -> Workload | None:
        """The Volcano job, if it was cancelled and shows no sign of it."""
        root = self.roots[0]
        going = root.kind is schema.VOLCANO_JOB and root.phase in ("Pending", "Running")
        return root if going and self.cancelled else None

    def status(self) -> AppStatus:
        """Raises if the app was stored in a format that this release cannot read."""
        summary = self.summary
        for root in self.roots:
            # While an app is being deleted, its remaining objects would give a wrong status.
            if root.outcome and (outcome := read_outcome(root.outcome)) and outcome.uid == self.uid:
                return replace(outcome, metadata=dict(summary.metadata))
        owner, latest = self.owner, self._latest_pods()
        state, msg = self._verdict()
        status = AppStatus(
            state,
            msg=msg,
            name=summary.name,
            metadata=dict(summary.metadata),
            submit_time=min((root.created for root in self.roots if root.created), default=None),
            start_time=min((pod.started for pod in self.pods if pod.started), default=None),
            uid=self.uid,
            native_id=self.roots[0].name,
            output_dir=self.roots[0].output_dir or None,
        )
        if status.is_terminal():
            ends = (record.ended for record in (*self.roots, *self.jobs, *self.pods))
            status.end_time = max(filter(None, ends), default=None)
        if state in (AppState.SUCCEEDED, AppState.FAILED):  # a cancelled pod may never have run
            starts = (job.started for job in self.jobs if job.failed or job.succeeded)
            status.start_time = status.start_time or min(filter(None, starts), default=None)
        for role, count in summary.roles.items():
            completed = ",".join(job.completed_indexes for job in self.jobs if job.role == role)
            done = set(_indexes(completed, count))
            replicas = [
                self._replica(role, k, latest.get((role, k)), k in done, status)
                for k in range(count)
            ]
            status.roles.append(RoleStatus(role, replicas))
        status.num_restarts = owner.restarts if owner else 0
        if not status.num_restarts:
            status.num_restarts = count_restarts(self.jobs, status)
        if state is AppState.CANCELLED:
            status.reason = Reason.CANCELLED
        elif state is AppState.FAILED and (failure := self._failure()):
            failure.explain(status)
        return status

    def _verdict(self) -> tuple[AppState, str]:
        owner = self.owner
        if owner and owner.state is AppState.UNKNOWN:
            return AppState.UNKNOWN, owner.why
        succeeded = all(root.state is AppState.SUCCEEDED for root in self.roots)
        if succeeded and not self._missing_roles():
            # Stopped Jobs count as done to MCAD, and to an elastic role that has enough.
            stopped = self.cancelled and (owner or any(job.failed for job in self.jobs))
            return (AppState.CANCELLED if stopped else AppState.SUCCEEDED), ""
        if self._succeeded_unknown_to_jobs():
            return (AppState.SUCCEEDED if self._has_stopped() else AppState.RUNNING), ""
        if failure := self._failure():
            if self._has_stopped():
                return AppState.FAILED, str(failure)
            return AppState.RUNNING, f"{failure}; stopping the rest"
        if self.cancelled or (owner and owner.state is AppState.CANCELLED):
            if self._has_stopped():
                return AppState.CANCELLED, ""
            return self._progress(), "stopping"
        return self._progress(), self._waiting_reason()

    def _succeeded_unknown_to_jobs(self) -> bool:
        """A spare replica never got a pod, or the guard could not run in the image."""
        if self.roots[0].supervised:
            return self.gang_verdict.startswith("SUCCEEDED")
        job, last = self.roots[0], self.pods[-1] if self.pods else None
        guard_failed = job.failing and f"Container {schema.GUARD} " in job.why and not job.stopped
        return bool(guard_failed and last and last.state is AppState.SUCCEEDED and not last.live)

    def _failure(self) -> Failure | None:
        """Why the app fails, once that is certain. What we stopped ourselves does not count."""
        owner = self.owner
        if (owner and owner.stopped) or (self.roots[0].rules and self.cancelled):
            return None
        if verdict := self.gang_verdict:
            places = self.summary.replicas()
            return verdict_failure(verdict, places, self._latest_pods())
        for job in self.jobs:
            if job.rules and (job.failed_indexes or (job.failing and not job.stopped)):
                return job_failure(job, self._last_failed(job))
        failed = [job for job in self.jobs if job.failing and not job.stopped]
        if owner and owner.state is not AppState.FAILED and not (owner.ignores_failures and failed):
            return None
        if not owner and not failed:
            lost = self._missing_roles()
            if lost and not (self.cancelled or self._is_launching()):
                return Failure(Reason.LOST, f"the Job of role {lost[0]} is gone")
            return None
        why = (failed[0].why if failed else "") or (owner.why if owner else "")
        if why != TIME_LIMIT and (pod := self._culprit(failed)):
            return Failure.of(pod)
        where = f"role {failed[0].role}" if failed else f"its {self.roots[0].kind.name}"
        reason = Reason.TIME_LIMIT if why == TIME_LIMIT else Reason.ERROR
        return Failure(reason, f"{where} failed: {why}" if why else f"{where} failed")

    def _last_failed(self, job: Workload) -> Pod | None:
        pods = [pod for pod in self._latest_pods().values() if pod.owner == job.uid]
        failed = [pod for pod in pods if pod.state is AppState.FAILED]
        if job.completions == 1:  # an earlier attempt does not stand in for a deleted one
            failed = [pod for pod in failed if pod.attempt >= job.failed - 1]
        return max(failed, key=_end, default=None)

    def _culprit(self, jobs: list[Workload]) -> Pod | None:
        """The last pod to fail if there were retries, or else the first that no Job could spare."""
        latest, owners = self._latest_pods().values(), {job.uid for job in jobs}
        failed = [pod for pod in latest if pod.state is AppState.FAILED]
        failed = [pod for pod in failed if pod.owner in owners or not owners]
        # The controller deletes the peers of a failed pod, and they fail as they go.
        failed = sorted([pod for pod in failed if not pod.deleting] or failed, key=_end)
        if not any(pod.attempt for pod in latest):
            failed = failed[: max(0, min((job.spare for job in jobs), default=0)) + 1]
        return failed[-1] if failed else None

    def _has_stopped(self) -> bool:
        """Whether no pod runs, and no controller will start another."""
        if any(pod.live for pod in self.pods):
            return False
        owner = self.owner
        if owner and owner.finished:
            return True
        if owner and (owner.kind is schema.VOLCANO_JOB or owner.admitted):
            return False  # until its controller has ended it, it may still make pods
        return all(job.finished or (job.stopped and job.suspended) for job in self.jobs)

    def _progress(self) -> AppState:
        owner = self.owner
        if self.lacks_replicas() and not any(pod.attempt for pod in self.pods):
            return AppState.PENDING
        if any(pod.state is not AppState.PENDING for pod in self.pods):
            return AppState.RUNNING
        if self.pods or any(root.suspended for root in self.roots):
            return AppState.PENDING
        begun = any(w.state is not AppState.PENDING or w.running for w in (*self.roots, *self.jobs))
        return AppState.RUNNING if begun or (owner and owner.restarts) else AppState.PENDING

    def _waiting_reason(self) -> str:
        stuck = [pod for pod in self.pods if pod.state is AppState.PENDING and pod.why]
        if stuck:
            pod = min(stuck, key=lambda pod: (pod.role, pod.replica))
            others = f" and {len(stuck) - 1} more" if len(stuck) > 1 else ""
            return f"{pod.role}[{pod.replica}]{others} cannot start: {pod.why}"
        if root := next((root for root in self.roots if root.suspended), None):
            if root.queue:
                return f"waiting for Kueue to admit it from the queue {root.queue}"
            return "its launch is not complete" if self._missing_roles() else "suspended"
        if self.lacks_replicas() and any(pod.state is AppState.RUNNING for pod in self.pods):
            return INCOMPLETE
        owner = self.owner
        return owner.why if owner and owner.state is AppState.PENDING else ""

    def _missing_roles(self) -> list[str]:
        if self.owner:
            return []
        present = {job.role for job in self.jobs}
        return [role for role in self.summary.roles if role not in present]

    def _is_launching(self) -> bool:
        """Jobs are created suspended, but Kueue may admit one before the next exists."""
        root = self.roots[0]
        young = root.created is not None and datetime.now(UTC) - root.created < _LAUNCH_TIME
        return all(job.suspended for job in self.jobs) or bool(root.queue and young)

    def _latest_pods(self) -> dict[tuple[str, int], Pod]:
        retries = (pod for job in self.jobs for pod in _deleted_retries(job, self.pods_of(job)))
        # A pod that came only to learn of the app's end was no attempt.
        late = [pod for pod in self.pods if pod.report == "waiting" and pod.verdict]
        ran = (pod for pod in self.pods if not (pod.report == "waiting" and pod.verdict))
        earlier = (replace(pod, attempt=max(0, pod.attempt - 1)) for pod in late)
        pods = sorted((*earlier, *ran), key=lambda pod: pod.attempt) if late else self.pods
        return {(pod.role, pod.replica): pod for pod in (*pods, *retries)}

    def _replica(
        self, role: str, k: int, pod: Pod | None, done: bool, app: AppStatus
    ) -> ReplicaStatus:
        replica = ReplicaStatus(k, AppState.PENDING, role)
        if pod:
            replica.state, replica.hostname = pod.state, pod.hostname
            replica.exit_code, replica.attempt = pod.exit_code, pod.attempt
            stopped = any(w.stopped for w in (*self.roots, *self.jobs) if w.uid == pod.owner)
            killed = stopped or (pod.deleting and app.state is AppState.FAILED)
            if pod.state is AppState.FAILED and killed and not pod.report:
                replica.state = AppState.CANCELLED
            elif pod.report and not (pod.verdict or app.is_terminal()):
                replica.state = AppState.PENDING  # its next attempt is on its way
            elif pod.error:
                replica.structured_error_msg = pod.error
        elif done:
            replica.state, replica.exit_code = AppState.SUCCEEDED, 0
        elif app.is_terminal():
            # Its pod is gone. If it was the only replica, the app's state is its state.
            alone = sum(self.summary.roles.values()) == 1
            replica.state = app.state if alone else _state_without_pod(app.state, self.owner)
        job = self.roots[0]
        if job.rules and job.failing and job.completions == len(self.jobs) == 1:
            # The last pod may be gone. A supervisor's Job has not counted the interruptions.
            ignored = job.supervised and job_failure(job, None).reason is Reason.INTERRUPTED
            counted = job.failed - 1 + ignored * job.rules.interruptions
            replica.attempt = max(replica.attempt, counted)
        if (owner := self.owner) and owner.kind.name == "AppWrapper":
            replica.attempt += owner.restarts
        return replica


def _decided_by_jobs(owner: Workload, jobs: list[Workload]) -> Workload:
    """MCAD says Completed once the Jobs have ended, and only they tell how."""
    if owner.state is not AppState.SUCCEEDED or owner.stopped or not owner.deciding_jobs:
        return owner
    if not all(job.finished for job in jobs):  # our copy of them is behind
        return replace(owner, state=AppState.RUNNING)
    if sum(job.state is AppState.SUCCEEDED for job in jobs) < owner.deciding_jobs:
        return replace(owner, state=AppState.FAILED, why="its Jobs are gone, with their outcome")
    return owner


def _of_newest_run(roots: list[Workload]) -> list[Workload]:
    if custom := [root for root in roots if root.kind is not schema.JOB]:
        return [max(custom, key=_age)]
    newest = max(roots, key=_age)
    try:
        first = next(iter(read_summary(newest.summary).roles))
    except BackendRefusedError:  # `status` reports it, for this app alone
        first = ""
    # Release 0.1.0 gave Jobs no uid label, and a delete adds it to them one by one.
    jobs = [job for job in roots if job.run in ("", newest.run) or not newest.run]
    return sorted(jobs, key=lambda job: (job.role != first, job.name))


def _deleted_retries(job: Workload, pods: list[Pod]) -> list[Pod]:
    """Stand-ins for the retries that a Job deleted when it failed. It still counts them, and they
    had replaced the pods that failed first."""
    if job.rules or not (job.failing and job.retries):
        return []
    latest = {pod.replica: pod for pod in pods}.values()
    first_attempts_gone = job.completions - len(latest)
    count = max(0, job.failed + job.succeeded - len(pods) - first_attempts_gone)
    failed = (pod for pod in latest if pod.state is AppState.FAILED and not pod.deleting)
    replaced = sorted((pod for pod in failed if pod.attempt < job.retries), key=_end)[:count]
    return [replace(p, attempt=p.attempt + 1, exit_code=None, deleting=True) for p in replaced]


def _state_without_pod(state: AppState, owner: Workload | None) -> AppState:
    if state is not AppState.SUCCEEDED:
        return AppState.CANCELLED
    # A Job names the indexes that succeeded, so in a plain Job this is a dropped replica.
    return AppState.SUCCEEDED if owner else AppState.FAILED


@functools.lru_cache(maxsize=256)
def read_summary(stored: str) -> JobRecord:
    record = JobRecord.from_dict(data := parse_json(stored))
    if int_at(data, "format") != schema.FORMAT or not record.roles:
        raise BackendRefusedError(
            f"the annotation {schema.SUMMARY} is damaged, or a newer asyncjobx wrote it"
        )
    return record


def _indexes(ranges: str, count: int) -> Iterable[int]:
    """Those below `count`, from a text such as "1,3-5"."""
    for first, last in re.findall(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", ranges):
        yield from range(int(first), min(int(last or first) + 1, count))


def _end(pod: Pod) -> tuple[datetime, int]:
    return pod.ended or _NEVER, pod.replica


def _age(record: Record) -> tuple[int, datetime, bool]:
    attempt = record.attempt if isinstance(record, Pod) else 0
    return attempt, record.created or _NEVER, not record.deleting
