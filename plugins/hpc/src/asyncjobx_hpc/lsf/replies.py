"""Reads what `bjobs` and `bhist` print."""

from __future__ import annotations

import json
import re

from asyncjobx import AppState
from asyncjobx.plugins import text_at, value_at
from asyncjobx_hpc.contract import Job

_EMPTY = re.compile(r"^No (unfinished )?job found", re.MULTILINE)
_HISTORY = re.compile(r"^Job <(\d+)>, Job Name <([^>]*)>", re.MULTILINE)
_EVENT = re.compile(r"Done successfully|Exited(?: with exit code (\d+))?|Dispatched|Pending:")
_TERM = re.compile(r"TERM_[A-Z_]+(?:: [^.;\n]*)?")
_CANCELS = re.compile(r"TERM_(FORCE_)?(OWNER|ADMIN)|TERM_ORPHAN|killed by (owner|root)|orphan")
_WAITING = {"PEND", "PSUSP", "USUSP", "SSUSP", "WAIT", "PROV"}


def read_bjobs(text: str) -> dict[str, Job] | None:
    """Lines such as "LSF is down. Please wait ..." may come before the JSON."""
    try:
        records = json.JSONDecoder().raw_decode(text, text.index("{"))[0]["RECORDS"]
        return {str(r["JOBID"]): _job(r) for r in records if "ERROR" not in r}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {} if _EMPTY.search(text) else None


def read_bhist(text: str) -> dict[str, Job]:
    _, *parts = _HISTORY.split(text)
    jobs = {}
    for job, name, story in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        # The first line repeats the script, which may hold any of these words.
        story = story.partition("Submitted from host")[2]
        *_, last = None, *_EVENT.finditer(story)
        if last and last[0] == "Done successfully":
            jobs[job] = Job(name, AppState.SUCCEEDED)
        elif last and last[0].startswith("Exited"):
            jobs[job] = _exited(name, last[1] or "", "".join(_TERM.findall(story)[-1:]))
    return jobs


def read_farewell(text: str) -> Job | None:
    """From the report that LSF adds to a job's output."""
    reasons = _TERM.findall(text)
    return _exited("", "", reasons[-1]) if reasons and "REQUEUE" not in reasons[-1] else None


def _job(record: object) -> Job:
    state, name, code, reason, waiting = (
        str(value_at(record, key) or "").strip()
        for key in ("STAT", "JOB_NAME", "EXIT_CODE", "EXIT_REASON", "PEND_REASON")
    )
    if state == "EXIT":
        job = _exited(name, code, reason)
    elif state in _WAITING:
        job = Job(name, AppState.PENDING, waiting if state == "PEND" else state)
    elif state in ("RUN", "DONE"):
        job = Job(name, AppState.RUNNING if state == "RUN" else AppState.SUCCEEDED)
    else:  # Even a job that is UNKWN or ZOMBI may come back.
        job = Job(name, AppState.UNKNOWN, f"LSF says {state}")
    return job._replace(directory=text_at(record, "SUB_CWD"))


def _exited(name: str, code: str, reason: str) -> Job:
    if "requeue" in reason.lower():  # it is EXIT for a moment, on its way back to the queue
        return Job(name, AppState.PENDING)
    if _CANCELS.search(reason):
        return Job(name, AppState.CANCELLED)
    details = ["EXIT", *([f"code {code}"] if code else []), *([reason] if reason else [])]
    return Job(name, AppState.FAILED, f"the job was ended (LSF: {', '.join(details)})")
