"""Why an app failed, and what the pods of a supervised app say about its end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from asyncjobx import AppState, AppStatus, Reason, RetryPolicy
from asyncjobx.plugins import describe_exit, explain_failure
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.read.records import TIME_LIMIT, Pod, Workload

Place = tuple[str, int]
"""A role's name and a replica's id."""
_ABSENT = "it was out of touch with the other replicas for gang_timeout"


class Failure(NamedTuple):
    reason: Reason
    cause: str = ""
    place: Place | None = None
    exit_code: int | None = None

    @classmethod
    def of(cls, pod: Pod) -> Failure:
        return cls(pod.reason, pod.why, (pod.role, pod.replica), pod.exit_code)

    def __str__(self) -> str:
        return describe_exit(*self.place, self.exit_code, self.cause) if self.place else self.cause

    def explain(self, status: AppStatus) -> None:
        status.reason, status.msg = self.reason, str(self)
        for replica in (replica for role in status.roles for replica in role.replicas):
            if (replica.role, replica.id) == self.place:
                explain_failure(status, replica, self.reason, self.cause)


def gang_verdict(pods: Sequence[Pod]) -> str:
    """As `shell/leader.sh` words it. A pod that came too late finds the leader absent."""
    verdicts = {pod.verdict for pod in pods if pod.verdict and "CANCELLED" not in pod.verdict}
    return min(verdicts, key=lambda v: (v == "ABSENT:0", "ABSENT" in v, v), default="")


def verdict_failure(
    verdict: str, places: Sequence[Place], latest: dict[Place, Pod]
) -> Failure | None:
    word, _, index = verdict.partition(":")
    place = next((place for at, place in enumerate(places) if str(at) == index), None)
    if word == "SUCCEEDED":
        return None
    if word == "TIME_LIMIT":
        return Failure(Reason.TIME_LIMIT, TIME_LIMIT)
    if word == "ABSENT":
        ran = any(pod.report not in ("", "waiting") for pod in latest.values())
        return Failure(Reason.LOST if ran else Reason.START_FAILED, _ABSENT, place)
    if word == "INTERRUPTED":
        return Failure(Reason.INTERRUPTED, "", place)
    # The leader cannot name a pod that was killed whole, and that one has left no report.
    killed = (pod for pod in latest.values() if pod.state is AppState.FAILED and not pod.report)
    if pod := latest.get(place) if place else next(killed, None):
        return Failure.of(pod)
    return Failure(Reason.ERROR, "" if place else "a replica's pod failed", place)


def job_failure(job: Workload, last: Pod | None) -> Failure:
    """For a Job with `rules` whose pods hold no verdict. `last` is the one that failed it."""
    late = job.why == TIME_LIMIT or (not job.supervised and _ended_by(job, schema.EXIT_END))
    if late or (last and last.reason is Reason.TIME_LIMIT):
        return Failure(Reason.TIME_LIMIT, f"role {job.role} failed: {TIME_LIMIT}")
    # An interrupted pod is deleted. Without retries, nothing else uses up a guarded Job's limit.
    counted = job.rules and not (job.rules.supervised or job.rules.retries)
    stopped = "condition DisruptionTarget" in job.why or _ended_by(job, schema.EXIT_INTERRUPTED)
    if stopped or (counted and not last and "exit code" not in job.why):
        return Failure(Reason.INTERRUPTED, "", (job.role, 0))
    if last:
        return Failure.of(last)
    if f"Container {schema.GUARD} " in job.why:
        return Failure(Reason.LOST, f"the pod of role {job.role} is gone, with its outcome")
    return Failure(Reason.ERROR, f"role {job.role} failed: {job.why or 'its pods are gone'}")


def _ended_by(job: Workload, code: int) -> bool:
    """Whether one of our scripts failed the Job with that code. A program may use it too."""
    ours = job.supervised or f"Container {schema.GUARD} " in job.why
    return ours and f"exit code {code} " in job.why


def count_restarts(jobs: Sequence[Workload], status: AppStatus) -> int:
    """From each replica's attempt, as `tally` in `shell/leader.sh` does."""
    rules = {job.role: job.rules for job in jobs if job.rules}
    roles = [(rules.get(r.role), [each.attempt for each in r.replicas]) for r in status.roles]
    whole = 0
    for rule, attempts in roles:
        if rule and rule.policy == RetryPolicy.APPLICATION.name:
            whole = max(whole, *attempts)
        if rule and rule.checkpoint:
            whole = max(whole, min(min(each) for _, each in roles))
    restarts = whole
    for rule, attempts in roles:
        own = [max(0, attempt - whole) for attempt in attempts]
        restarts += max(own) if rule and rule.policy == RetryPolicy.ROLE.name else sum(own)
    return restarts
