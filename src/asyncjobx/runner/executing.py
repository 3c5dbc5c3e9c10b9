"""Runs a command where a replica runs."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence

from asyncjobx.model.errors import UnsupportedError, UsageError, suggestion
from asyncjobx.model.status import AppState, AppStatus
from asyncjobx.plugins.contracts.exec import Console, ExecRequest
from asyncjobx.plugins.contracts.scheduler import Scheduler
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.tasks import plugin_errors

_SHELL = ["sh", "-c", "command -v bash > /dev/null && exec bash || exec sh"]


async def execute(
    backend: Backend,
    app_id: str,
    uid: str | None,
    command: Sequence[str],
    role: str | None,
    replica: int,
    streams: tuple[int | None, int, int],
) -> int:
    """`streams` are the descriptors of stdin, stdout and stderr. With no stdin, input is empty."""
    handle = backend.prefix + app_id
    if isinstance(command, str) or not all(isinstance(w, str) and "\0" not in w for w in command):
        raise UsageError(f"command: expected a list of words, not {command!r:.80}")
    if type(backend.scheduler).exec is Scheduler.exec:
        raise UnsupportedError(f"{handle}: this scheduler cannot run a command in a job")
    status = await backend.status(app_id, uid)
    role = _running_role(handle, status, role, replica)
    stdin, stdout, stderr = streams
    with open(os.devnull, "rb") as nothing, plugin_errors(backend.prefix):  # noqa: ASYNC230
        request = ExecRequest(
            app_id=app_id,
            status=status,
            role=role,
            replica=replica,
            command=[*command] or _SHELL,
            console=Console(nothing.fileno() if stdin is None else stdin, stdout, stderr),
        )
        try:
            return await backend.scheduler.exec(request)
        except BrokenPipeError:  # the output's reader has gone, which would end a local command too
            return 128 + signal.SIGPIPE


def _running_role(handle: str, status: AppStatus, role: str | None, replica: int) -> str:
    """The role's name, by default the first. Raises unless that replica is running."""
    roles = {found.role: found.replicas for found in status.roles}
    if status.is_terminal() or not roles:
        raise UsageError(f"{handle} is {status.state}, and a command needs a running replica")
    role = next(iter(roles)) if role is None else role
    if role not in roles:
        raise UsageError(f"{handle} has no role {role!r}{suggestion(role, roles)}")
    state = next((found.state for found in roles[role] if found.id == replica), None)
    if state is None:
        raise UsageError(f"{handle} has no replica {replica} of {role}: it has {len(roles[role])}")
    if state is not AppState.RUNNING:
        raise UsageError(f"{role}[{replica}] of {handle} is {state}, and not running")
    return role
