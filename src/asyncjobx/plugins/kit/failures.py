"""How a failure is told in a status, so that it reads the same on every scheduler."""

from __future__ import annotations

import re
import signal

from asyncjobx.gang import error_line
from asyncjobx.model.app import NONE
from asyncjobx.model.status import AppState, AppStatus, Reason, ReplicaStatus

_OUT_OF_MEMORY = r"(?i)MemoryError\b|\bout of memory|bad_alloc|can(no|')t allocate memory"


def explain_failure(
    status: AppStatus, replica: ReplicaStatus, reason: str = Reason.ERROR, cause: str = ""
) -> None:
    """Mark an app FAILED because of `replica`, and set its `reason`, `msg` and error.

    Args:
        status: The app's status. It is changed in place.
        replica: The replica to blame, with its `exit_code` and `structured_error_msg` already set.
            It is marked FAILED too.
        reason: A `Reason` or its name. An ERROR whose cause is a lack of memory, as on a GPU,
            becomes OUT_OF_MEMORY.
        cause: The end of `msg`. By default it is the first line of the error's message.
    """
    status.state = replica.state = AppState.FAILED
    status.reason = Reason(reason)
    name = f"{replica.role}[{replica.id}]"
    if status.reason is Reason.INTERRUPTED:  # its exit code and last words mean nothing
        status.msg = f"{name} was interrupted" + (f": {cause}" if cause else "")
        return
    if status.structured_error_msg == NONE:
        status.structured_error_msg = replica.structured_error_msg
    if not cause and status.structured_error_msg != NONE:
        cause = error_line(status.structured_error_msg)
    if status.reason is Reason.ERROR and re.search(_OUT_OF_MEMORY, cause):
        status.reason = Reason.OUT_OF_MEMORY
    status.msg = describe_exit(replica.role, replica.id, replica.exit_code, cause)


def describe_exit(role: str, replica: int, exit_code: int | None, cause: str = "") -> str:
    """Return the `msg` of a failed app, such as `worker[1] exited with code 3`.

    Args:
        exit_code: -N stands for signal N, and None for a code that is not known.
        cause: Added after a colon.
    """
    if exit_code is None:
        what = "failed"
    elif exit_code >= 0:
        what = f"exited with code {exit_code}"
    else:
        names = {member.value: member.name for member in signal.Signals}
        what = f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"
    return f"{role}[{replica}] {what}" + (f": {cause}" if cause else "")
