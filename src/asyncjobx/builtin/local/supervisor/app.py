"""An app that a supervisor runs. It asks `asyncjobx.gang` what to do, and journals the answers."""

from __future__ import annotations

import os
import re
import time

from asyncjobx.builtin.local.records import journal
from asyncjobx.builtin.local.records.state import EXITED, Record, Replica, State
from asyncjobx.gang import ERROR_FILE_ENV, Drop, End, Gang, Restart, RoleRules, read_error_file
from asyncjobx.gang.processes import clock

_LOST = "its supervisor was killed or the host restarted, so its outcome is lost"
_MACRO = re.compile(r"\$\{(img_root|app_id|replica_id|rank0_env)\}")


class Run:
    """One attempt of one replica, until the last of its processes is gone."""

    exited = False
    is_child = True  # if not, its exit has to be polled for, and its code cannot be learnt
    strays_escape = False  # its orphans may have gone to another process than our reaper

    def __init__(self, app: App, index: int) -> None:
        self.app = app
        self.index = index
        self.replica = replica = app.state.replicas[index]
        self.pid, self.seen = replica.pid, replica.seen
        self.marker = f"{app.state.token}.{index}.{replica.attempt}"
        self.stem = replica.file_stem(replica.attempt)


class App:
    def __init__(self, folder: str, state: State, environment: dict[str, str] | None) -> None:
        """`environment` is the submitter's. It is never on disk, so an adopted app has none."""
        self.id: str = state.app["id"]
        self.state = state
        self.environment = environment
        self.secrets: dict[str, dict[str, str]] = {}
        """By role and variable. They are never on disk either."""
        self.writer = journal.Writer(folder, state.token)
        self.logs: str = state.claim.get("logs") or folder
        self.runs: dict[int, Run] = {}
        self.starting: dict[int, str] = {}
        """The programs of the replicas that are launched, and have yet to be spawned."""
        self.gang = _restore_gang(state)
        if self.gang.end:  # the first release stored no verdict with the last exit
            self.stop(**_verdict(self.gang.end))

    def record(self, record: Record) -> None:
        self.state.apply(record)
        self.writer.add(record)

    def note(self, text: str) -> None:
        if text != self.state.note and not self.state.end:
            self.record({"event": "note", "text": text})

    def stop(self, state: str, cause: str = "", replica: int | None = None) -> None:
        """Set how the app ends, unless it already has a verdict."""
        if not (self.state.verdict or self.state.end):
            self.record({"event": "stop", "state": state, "cause": cause, "replica": replica})
            self.starting.clear()

    def time_is_up(self) -> None:
        if end := self.gang.time_passed(float("inf")):
            self.stop(**_verdict(end))

    def exited(self, run: Run, code: int | None) -> None:
        """The exit and its decision are one record, so no crash can come between them."""
        run.exited = True
        record: Record = {"event": "exit", "replica": run.index, "code": code}
        if code != 0:
            text, written = read_error_file(self.error_file(run))
            record |= {"error": text, "error_time": written} if text else {}
        if not run.replica.stopped and (decision := self._decide(run.index, code)):
            record["decision"] = decision
        self.record(record)
        if code and not self.state.note and _is_full(self.writer.folder):
            self.note(f"the disk that holds {self.writer.folder} is full")

    def end_if_over(self) -> None:
        if (verdict := self.state.verdict) and not (self.runs or self.starting or self.state.end):
            self.record({**verdict, "event": "end", "time": time.time()})

    def fill(self, text: str, replica: Replica) -> str:
        """Replace the macros in a text of the replica's role."""
        if "${" not in text:
            return text
        values = {**self.state.roles[replica.role]["macros"], "replica_id": str(replica.number)}
        return _MACRO.sub(lambda macro: values[macro[1]], text)

    def error_file(self, run: Run) -> str:
        role = self.state.roles[run.replica.role]
        if own := role["env"].get(ERROR_FILE_ENV):
            return os.path.join(role["cwd"], self.fill(own, run.replica))
        return f"{self.logs}/{run.stem}.error.json"

    def _decide(self, index: int, code: int | None) -> Record | None:
        step: Restart | Drop | End | None
        if code:
            launch = self.state.first_launch
            step = self.gang.failed(index, clock() - launch["clock"] if launch else 0.0)
        else:
            step = self.gang.succeeded(index) if code == 0 else self.gang.lost(index)
        if isinstance(step, Restart):
            return {"restart": step.replicas}
        if isinstance(step, End):
            return {"verdict": _verdict(step)}
        return {"drop": True} if step else None


def _verdict(end: End) -> Record:
    is_lost = end.failed is not None and end.cause  # here only `Gang.lost` sets both
    return {"state": end.state, "replica": end.failed, "cause": _LOST if is_lost else end.cause}


def _restore_gang(state: State) -> Gang:
    """A `Gang` that knows what the journal has decided so far."""
    roles = [
        RoleRules(role["replicas"], role["min_replicas"], role["max_retries"], role["retry_policy"])
        for role in state.roles
    ]
    gang = Gang(roles, state.request["time_limit"], state.retries)
    dropped = set().union(*state.dropped.values())
    for index in dropped:
        gang.apply(Drop(index))
    for index, replica in enumerate(state.replicas):
        if replica.phase == EXITED and index not in state.due and index not in dropped:
            (gang.succeeded if replica.code == 0 else gang.lost)(index)
    return gang


def _is_full(path: str) -> bool:
    try:
        disk = os.statvfs(path)
    except OSError:
        return False
    return bool((disk.f_blocks and not disk.f_bavail) or (disk.f_files and not disk.f_favail))
