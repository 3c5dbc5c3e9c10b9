"""Runs a command with a replica's environment and working directory."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence

from asyncjobx.builtin.local import store
from asyncjobx.builtin.local.records import owners
from asyncjobx.builtin.local.records.state import RUNNING, STARTING
from asyncjobx.builtin.local.supervisor.app import App, Run
from asyncjobx.builtin.local.supervisor.spawning import environment_of
from asyncjobx.gang import ERROR_FILE_ENV, processes
from asyncjobx.model.errors import UnsupportedError, UsageError
from asyncjobx.plugins.contracts.exec import Console

_START_TIMEOUT = 10.0
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as in a shell


def replica_context(
    directory: str, app_id: str, uid: str | None, role: str, replica: int
) -> tuple[dict[str, str], str]:
    """Return the environment and the folder that a running replica was started with. It blocks.

    Args:
        directory: The scheduler's folder, as from `apps_folder`.
        uid: The run that is meant, since another may have `app_id` by now.

    Raises:
        UsageError: That replica is not running.
        UnsupportedError: It runs on another machine that shares the folder.
    """
    folder = f"{directory}/{app_id}"
    deadline = time.monotonic() + _START_TIMEOUT
    while True:
        entry = store.read_entry(folder)
        state = entry.state if entry and entry.status.uid == uid else None
        replicas = state.replicas if state else []
        found = next((r for r in replicas if (r.role_name, r.number) == (role, replica)), None)
        if not (found and found.phase == STARTING and time.monotonic() < deadline):
            break
        time.sleep(0.02)  # a status says RUNNING from just before the process starts
    if not (state and found and found.phase == RUNNING):
        raise UsageError(f"{role}[{replica}] of {app_id} is no longer running")
    if not owners.is_here(state.owner, owners.this_host()):
        raise UnsupportedError(f"{app_id} runs on {state.owner['host']}: use exec on that machine")
    run = Run(App(folder, state, dict(os.environ)), replicas.index(found))
    entries = os.fsdecode(processes.read(f"/proc/{run.pid}/environ")).split("\0")
    env = dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])
    if env.get(owners.MARKER) != run.marker:
        # There is no /proc, or the program has written over its environment. The submitter's
        # variables and the secrets are never on disk, so the caller's variables stand in.
        env = environment_of(run)
    # Neither the command's processes nor its errors may be taken for the replica's.
    del env[owners.MARKER]
    env.pop(ERROR_FILE_ENV, None)
    return env, state.roles[run.replica.role]["cwd"]


async def run_beside(
    console: Console, command: Sequence[str], env: Mapping[str, str], cwd: str
) -> int:
    """Run a command in what `replica_context` gave, and return its exit code as a shell would."""
    if console.size and "TERM" in os.environ:
        env = {**env, "TERM": os.environ["TERM"]}
    try:
        return await console.run(command, env, cwd)
    except OSError as error:
        await console.write(os.fsencode(f"{error.filename}: {error.strerror}\n"), stderr=True)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
