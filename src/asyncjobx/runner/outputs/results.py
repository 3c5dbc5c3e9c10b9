"""Chooses the outcome that stands for a function's app, and hands over its value or exception."""

from __future__ import annotations

import asyncio
import re
from dataclasses import replace
from typing import Any

from asyncjobx.functions.outcomes import Outcome
from asyncjobx.functions.packing import CALL
from asyncjobx.model.errors import OutputError, UsageError
from asyncjobx.model.status import AppState, AppStatus, AppStatusError, Reason, ReplicaStatus
from asyncjobx.plugins.contracts.outputs import OutputFile
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.outputs.storage import RunOutputs

_OUTCOME = re.compile(r"outcome\.(.+)\.(\d+)")
_NAMED_REPLICA = re.compile(r"[\w.-]+\[\d+\]")
_BEGUN_SIZE = len("begun 999999\n")
# With any other reason the app was stopped, and an exception is only an effect of that.
_OWN_FAILURES = (None, Reason.ERROR, Reason.OUT_OF_MEMORY)
# A network file system or a mounted bucket may show a file some time after it was written.
_DELAYS = (0.2, 1, 2, 4, 8)


def holds_result(file: OutputFile) -> bool:
    """Whether the file has a function's value or exception, and not just the mark of its start."""
    name = file.path.partition("/")[2]
    return file.is_internal and bool(_OUTCOME.fullmatch(name)) and file.size > _BEGUN_SIZE


async def read_result(backend: Backend, app_id: str, status: AppStatus) -> Any:
    """`status` is final. Only an app that succeeded has a value, whatever its replicas wrote."""
    failed = status.state is AppState.FAILED and status.reason in _OWN_FAILURES
    if not (failed or status.state is AppState.SUCCEEDED):
        raise AppStatusError(status)
    run = await RunOutputs.of(backend, app_id, status)
    if failed:
        raise await _failure(run)
    outcome = await _first_outcome(run)
    if outcome and outcome.kind == "value":
        return await asyncio.to_thread(outcome.value)
    if outcome and outcome.kind == "error":  # an elastic app went on without replica 0
        raise await asyncio.to_thread(outcome.error)
    text = outcome.text if outcome else "replica 0 ended before the function returned"
    raise AppStatusError(replace(status, msg=text))


async def _first_outcome(run: RunOutputs) -> Outcome | None:
    """That of replica 0, in an app that succeeded."""
    files = await run.inputs() if run.status.output_dir else {}
    if CALL not in files:
        if await run.has_inputs():
            raise OutputError(f"the result of {run.handle} is gone from {run.status.output_dir}")
        raise UsageError(
            f"{run.handle} has no result: it was not made by function_app, or its outputs were "
            "deleted"
        )
    first = next((name for name in _by_replica(files, run.status) if name.endswith("[0]")), None)
    return await _expected(run, first or next(iter(_replicas(run.status)), ""), files)


async def _expected(run: RunOutputs, name: str, files: dict[str, OutputFile]) -> Outcome | None:
    """The outcome of a replica whose exit code says that it wrote one."""
    delays = iter(_DELAYS if run.backend.capabilities.remote else ())
    while True:
        file = _by_replica(files, run.status).get(name)
        outcome = await _read(run, name, file) if file else None
        if outcome or not (delay := next(delays, 0)):
            return outcome
        await asyncio.sleep(delay)
        files = await run.inputs()


async def _failure(run: RunOutputs) -> Exception:
    """The exception that was raised first: those of other replicas often follow from it."""
    status = run.status
    files = await run.inputs() if status.output_dir else {}
    outcomes = {
        name: await _read(run, name, file, values=False)
        for name, file in _by_replica(files, status).items()
    }
    blamed = match[0] if (match := _NAMED_REPLICA.search(status.msg)) else ""
    replica = _replicas(status).get(blamed)
    if CALL in files and replica and replica.exit_code == 1 and not outcomes.get(blamed):
        outcomes[blamed] = await _expected(run, blamed, files)
    failures = {name: found for name, found in outcomes.items() if found and found.kind != "value"}
    if not failures or (replica and blamed not in failures):  # it was killed, or it crashed
        return AppStatusError(status)
    first = min(failures.values(), key=lambda outcome: outcome.time)
    if first.kind == "error":
        return await asyncio.to_thread(first.error)
    return AppStatusError(replace(status, msg=first.text))


def _replicas(status: AppStatus) -> dict[str, ReplicaStatus]:
    return {f"{r.role}[{r.id}]": r for role in status.roles for r in role.replicas}


def _by_replica(files: dict[str, OutputFile], status: AppStatus) -> dict[str, OutputFile]:
    """The outcome files by `ROLE[REPLICA]`, in the order of the roles."""
    found = {
        f"{m[1]}[{m[2]}]": file for name, file in files.items() if (m := _OUTCOME.fullmatch(name))
    }
    return {name: found[name] for name in (*_replicas(status), *found) if name in found}


async def _read(
    run: RunOutputs, name: str, file: OutputFile, *, values: bool = True
) -> Outcome | None:
    """None if the last attempt left nothing. Without `values`, a value is not downloaded."""
    content = await run.content(file, lambda start: values or not start.startswith(b"value"))
    try:
        outcome = Outcome(run.handle, name, content)
    except ValueError:  # the attempt was killed as it began
        return None
    # An attempt that never started has not reset the file. One that succeeded has, whatever
    # number it was told: some backends tell every attempt that it is the first.
    replica = _replicas(run.status).get(name)
    is_old = (
        replica and replica.state is not AppState.SUCCEEDED and replica.attempt > outcome.attempt
    )
    return None if is_old or outcome.kind == "begun" else outcome
