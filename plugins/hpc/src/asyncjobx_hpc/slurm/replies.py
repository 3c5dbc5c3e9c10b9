"""Reads what `squeue` and `sacct` print. These formats are the same from 21.08 on."""

from __future__ import annotations

import functools
import re

from asyncjobx import AppState
from asyncjobx_hpc.contract import Job

_HEADER = "JOBID|STATE|REASON|NAME|WORK_DIR"
# Of a heterogeneous job only the first component counts: it runs the script.
_ROW = re.compile(
    r"^ *(\d+(?:_\d+)?)(?:\+0)?\|([^|\n]*)\|([^|\n]*)\|(.*)$", re.MULTILINE | re.ASCII
)
_FAREWELL = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (?:DUE (?i:TO) ([^*,]+))?")
_FAILURES = {
    "FAILED": "the batch script failed",
    "TIMEOUT": "the time limit was reached",
    "DEADLINE": "the deadline was reached",
    "OUT_OF_MEMORY": "out of memory",
    "NODE_FAIL": "a node failed",
    "BOOT_FAIL": "a node failed to boot",
    "PREEMPTED": "the job was preempted",
}
_WAITING = {
    *("PENDING", "CONFIGURING", "POWER_UP_NODE", "EXPEDITING", "LAUNCH_FAILED", "RECONFIG_FAIL"),
    *("REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT", "REVOKED"),
    *("SUSPENDED", "STOPPED"),
}
# A completing job may still be writing its logs, and may yet be requeued.
_RUNNING = {"RUNNING", "COMPLETING", "RESIZING", "SIGNALING", "STAGE_OUT", "UPDATE_DB"}


def read_squeue(text: str) -> dict[str, Job] | None:
    _, header, rows = text.partition(_HEADER)
    if not header:
        return None
    return {job: _job(rest, state, reason, job) for job, state, reason, rest in _ROW.findall(rows)}


def read_sacct(text: str) -> dict[str, Job]:
    """A requeued job may have several rows, the latest last."""
    return {
        job: _job(rest, state, "" if code == "0:0" else f"exit code {code}", job)
        for job, state, code, rest in _ROW.findall(text)
    }


def read_farewell(text: str) -> Job | None:
    if not (reasons := _FAREWELL.findall(text)):
        return None
    reason = reasons[-1].strip().upper()
    if "REQUEUE" in reason:
        return None  # it says nothing of how the job ended
    states = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL"}
    return _job("", states.get(reason, "CANCELLED"), "")


def _job(name_and_directory: str, raw_state: str, detail: str, number: str = "") -> Job:
    name, found, path = name_and_directory.partition("|/")
    _, is_ours, array = path.rpartition("/.arrays/")
    task = f"{array}/{number.partition('_')[2]}" if is_ours and "_" in number else ""
    return Job(name, *_meaning(raw_state, detail), f"/{path}" if found else "", task)


@functools.lru_cache(maxsize=256)  # thousands of rows say the same few things
def _meaning(raw_state: str, detail: str) -> tuple[AppState, str]:
    state = raw_state.partition(" ")[0].rstrip("+")  # `CANCELLED by 1000`, `CANCELLED+`
    detail = "" if detail == "None" else detail
    if state in _WAITING:
        return AppState.PENDING, detail if state == "PENDING" else f"{state} {detail}".strip()
    if state in _RUNNING:
        return AppState.RUNNING, ""
    if state == "COMPLETED":
        return AppState.SUCCEEDED, ""
    if state == "CANCELLED":
        return AppState.CANCELLED, ""
    if state in _FAILURES:
        said = f"{state}, {detail}" if detail else state
        return AppState.FAILED, f"{_FAILURES[state]} (Slurm: {said})"
    return AppState.UNKNOWN, f"Slurm says {raw_state}"
