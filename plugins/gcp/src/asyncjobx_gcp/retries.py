"""Retries, preemptions and the time limit as fields of a task. Batch has one count for all."""

from __future__ import annotations

import math
from typing import Any

from asyncjobx import AppDef, RetryPolicy, Role
from asyncjobx.plugins import Submission
from asyncjobx_gcp.options import BatchOptions

# Exit codes from 50000 on are Batch's own, not the program's.
TIMED_OUT = 50005
INTERRUPTIONS = {
    50001: "its Spot VM was preempted",
    50002: "its VM stopped reporting",
    50003: "its VM was rebooted",
    50004: "its VM was unresponsive",
    50006: "its VM was recreated",
}
_MAX_RETRIES = 10
_MAX_RUN_DAYS = 14


def limits(submission: Submission[BatchOptions], role: Role) -> dict[str, Any]:
    fields = _retries(submission, role) if role.max_retries else _preemptions(submission, role)
    if seconds := submission.app.time_limit:
        longest = _MAX_RUN_DAYS * 24 * 3600
        fields["maxRunDuration"] = f"{math.ceil(min(seconds, longest))}s"
        if seconds > longest:
            submission.warn(f"gcp_batch fails a job after {_MAX_RUN_DAYS} days")
    return fields


def has_own_retries(role: Role) -> bool:
    """Whether an overlay tells Batch what to retry."""
    return any(key in str(role.metadata) for key in ("maxRetryCount", "lifecyclePolicies"))


def _retries(submission: Submission[BatchOptions], role: Role) -> dict[str, Any]:
    app, final = submission.app, []
    if role.max_retries > _MAX_RETRIES:
        submission.warn(f"gcp_batch retries at most {_MAX_RETRIES} times")
    if role.num_replicas > 1:
        submission.warn("gcp_batch gives each replica all of its role's max_retries")
    if app.time_limit:
        submission.warn("gcp_batch gives each attempt the whole time_limit")
        final.append(TIMED_OUT)
    if not app.max_interruptions:
        final += INTERRUPTIONS
    elif submission.options.spot:
        submission.warn("on gcp_batch, a preemption spends a retry unless max_retries is 0")
    return _policy(role.max_retries, "FAIL_TASK", final)


def _preemptions(submission: Submission[BatchOptions], role: Role) -> dict[str, Any]:
    """Only on Spot VMs, because a job that may restart costs a further call to poll."""
    restarts = submission.app.max_interruptions
    if not (submission.options.spot and restarts) or has_own_retries(role):
        return {}
    if role.num_replicas > 1 and role.retry_policy is not RetryPolicy.REPLICA:
        submission.warn(
            "gcp_batch cannot restart a gang, so a preemption fails the app; with "
            "retry_policy=REPLICA the preempted replica restarts alone"
        )
        return {}
    if restarts > max(_MAX_RETRIES, AppDef.max_interruptions):
        submission.warn(f"gcp_batch restarts a replica at most {_MAX_RETRIES} times")
    return _policy(restarts, "RETRY_TASK", list(INTERRUPTIONS))


def _policy(restarts: int, action: str, codes: list[int]) -> dict[str, Any]:
    """A task has at most one policy. Other exit codes get the opposite action."""
    policy = {"action": action, "actionCondition": {"exitCodes": codes}}
    policies = {"lifecyclePolicies": [policy]} if codes else {}
    return {"maxRetryCount": min(restarts, _MAX_RETRIES), **policies}
