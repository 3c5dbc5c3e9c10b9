"""Runs a command beside a replica, as one more step of its job.

The step runs exec_step.sh. A second shell on the login node holds a *token*, a file that it removes
once its channel closes, and then the step ends the command. sshd would leave it running.
"""

from __future__ import annotations

import os
import shlex
from importlib.resources import files

from asyncjobx import BackendUnavailableError, UnsupportedError, UsageError
from asyncjobx.plugins import ExecRequest
from asyncjobx_hpc.storage.folders import JobFolders
from asyncjobx_hpc.transport.shells import Transport, terminal_type

COMMANDS = (files(__package__) / "exec.sh").read_text()
_STEP = (files(__package__) / "exec_step.sh").read_text()
_FLAGS = "--overlap --quiet --job-name=exec --nodes=1 --ntasks=1 --mpi=none --chdir=/"
_REFUSALS = {
    "old": "an earlier version of asyncjobx-hpc submitted it",
    "pyxis": "it runs in a pyxis container, which exec cannot enter",
}


async def execute(
    request: ExecRequest, folders: JobFolders, transport: Transport, prelude: str
) -> int:
    """`prelude` is bash that prepares a login for Slurm's commands."""
    run, token = [request.app_id, request.status.uid or ""], f"exec-{os.urandom(8).hex()}"
    name = f"{request.role}[{request.replica}] of {request.app_id}"
    gone = UsageError(f"{name} is no longer running")
    said = await folders.do(
        f"find_replica {shlex.join([*run, request.role, str(request.replica)])}"
    )
    if not said:
        raise gone
    if said in _REFUSALS:
        raise UnsupportedError(f"cannot run a command in {name}: {_REFUSALS[said]}")
    folder, flags, supervisor, attempt, rank0 = said.split("\0")
    term = terminal_type(request.console)
    step = [
        *("srun", *_FLAGS.split(), *flags.split(), *(["--pty"] if term else [])),
        *("/bin/bash", "--norc", "-c", _STEP, "exec", folder, token, supervisor, term or ""),
        *(f"{folder}/role-{request.role}.sh", folder, str(request.replica), attempt, rank0, ""),
        shlex.join(request.command),
    ]
    release = f"release_exec_token {shlex.join([*run, token])}"
    async with folders.holding(f"take_exec_token {shlex.join([*run, token])}", release):
        code = await transport.attach(f"{prelude}\nexec {shlex.join(step)}", request.console)
        outcome = await folders.do(release)
    if outcome == "gone":
        raise gone
    if outcome:
        return int(outcome)
    if 128 < code < 255:  # the job has ended, and Slurm killed the step
        return code
    raise BackendUnavailableError(
        f"the command in {name} did not start, or was cut off: srun or ssh exited with {code}"
    )
