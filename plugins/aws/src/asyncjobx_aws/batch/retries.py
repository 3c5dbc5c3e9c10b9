"""Retries and interruptions as a retry strategy. Batch has one count of attempts for both."""

from __future__ import annotations

from typing import Any

from asyncjobx import AppDef
from asyncjobx.plugins import Submission

HOST_LOST = "Host EC2"  # how `statusReason` begins when the instance went away, as Spot ones do
_MAX_ATTEMPTS = 10


def retry_strategy(submission: Submission[Any], multi_node: bool) -> dict[str, Any] | None:
    app = submission.app
    retries, interruptions = app.roles[0].max_retries, app.max_interruptions
    if any(role.max_retries != retries for role in app.roles):
        submission.warn(
            f"aws_batch retries the whole app by role {app.roles[0].name}'s max_retries"
        )
    if retries >= _MAX_ATTEMPTS:
        submission.warn(f"aws_batch makes at most {_MAX_ATTEMPTS} attempts, not {retries + 1}")
    # Multi-node jobs cannot use Spot instances, and Batch does not notice the loss of a child.
    restarts = min(retries or (0 if multi_node else interruptions), _MAX_ATTEMPTS - 1)
    if interruptions not in (0, AppDef.max_interruptions) and (retries or restarts < interruptions):
        submission.warn(
            f"aws_batch restarts this app at most {restarts} times, for failures and interruptions "
            "together, whatever max_interruptions is"
        )
    if not restarts:
        return None
    strategy: dict[str, Any] = {"attempts": restarts + 1}
    on_interruption = {"onStatusReason": f"{HOST_LOST}*"}
    if not retries:
        anything_else = {"onReason": "*", "action": "EXIT"}
        strategy["evaluateOnExit"] = [{**on_interruption, "action": "RETRY"}, anything_else]
    elif not interruptions:
        strategy["evaluateOnExit"] = [{**on_interruption, "action": "EXIT"}]
    return strategy
