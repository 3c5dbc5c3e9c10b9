"""An app that a supervisor runs. It asks `asyncjobx.gang` what to do, and journals the answers."""

from __future__ import annotations

import os
import re
import signal
import time

from asyncjobx.builtin.local.records import journal
from asyncjobx.builtin.local.records.state import EXITED, Record, Replica, State
from asyncjobx.gang import (
    ERROR_FILE_ENV,
    CheckpointRules,
    Drop,
    End,
    Gang,
    Restart,
    RoleRules,
    Signal,
    processes,
    read_error_file,
    read_stderr_tail,
)
from asyncjobx.gang.processes import clock

_LOST = "its supervisor was killed or the host restarted, so its outcome is lost"
_SHUT_DOWN = "its supervisor was told to end, as at a shutdown or a logout"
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
        self.sources_due = 0
        """Readings of its code that are under way. Its end is recorded after them."""
        self.same_code = str((state.app.get("provenance") or {}).get("same_code", ""))
        """For a rerun in place, the digest that its code must have."""
        self.must_check_code = bool(self.same_code) and not state.first_launch
        self.gang = _restore_gang(state)
        if self.gang.end:  # the first release stored no verdict with the last exit
            self.stop(**_verdict(self.gang.end))

    def record(self, record: Record) -> None:
        self.state.apply(record)
        self.writer.add(record)

    def note(self, text: str) -> None:
        if text != self.state.note and not self.state.end:
            self.record({"event": "note", "text": text})

    def stop(
        self, state: str, reason: str | None, cause: str = "", replica: int | None = None
    ) -> None:
        """Set how the app ends, unless it already has a verdict."""
        if not (self.state.verdict or self.state.end):
            verdict = {"state": state, "reason": reason, "cause": cause, "replica": replica}
            self.record({"event": "stop", **verdict})
            self.starting.clear()

    @property
    def deadline(self) -> float | None:
        """When to call `keep_time`."""
        start, elapsed = self.state.clock_start, self.gang.deadline
        return None if start is None or elapsed is None or self.state.verdict else start + elapsed

    def keep_time(self) -> None:
        step = None if self.deadline is None else self.gang.time_passed(self._elapsed())
        if isinstance(step, Signal):
            # Stored first, or whoever takes over could take the exits that follow for a success.
            self.record({"event": "signal", "elapsed": step.elapsed})
            self.writer.flush(announce=False)
            for run in self.runs.values():
                if not (run.exited or run.replica.stopped):
                    processes.send(run.pid, run.seen, signal.Signals[f"SIG{step.name}"])
        elif isinstance(step, Restart):
            self.record({"event": "continue"})
        elif step:
            self.stop(**_verdict(step))

    def exited(self, run: Run, code: int | None, *, interrupted: bool = False) -> None:
        """The exit and its decision are one record, so no crash can come between them."""
        run.exited = True
        record: Record = {"event": "exit", "replica": run.index, "code": code}
        if code != 0 and (secrets := self._secrets_of(run)) is not None:
            text, written = read_error_file(self.error_file(run), secrets)
            record |= {"error": text, "error_time": written} if text else {}
        if not run.replica.stopped and (decision := self._decide(run.index, code, interrupted)):
            record["decision"] = decision
        self.record(record)
        if code and not self.state.note and _is_full(self.writer.folder):
            self.note(f"the disk that holds {self.writer.folder} is full")

    def finished(self, run: Run) -> None:
        """The attempt's processes are gone, and its output is in its logs."""
        del self.runs[run.index]
        replica, state = run.replica, self.state
        if not replica.code or replica.error or replica.stderr or run.index in state.due:
            return
        if not state.has_failed(replica) or (secrets := self._secrets_of(run)) is None:
            return
        if tail := read_stderr_tail(f"{self.logs}/{run.stem}.stderr", secrets):
            self.record({"event": "stderr", "replica": run.index, "error": tail})

    def end_if_over(self) -> None:
        if self.sources_due:
            return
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

    def _secrets_of(self, run: Run) -> list[str] | None:
        """None if the values went with another supervisor, and so cannot be hidden in an error."""
        if "secrets" in self.state.claim and not self.secrets:
            return None
        return [*self.secrets.get(self.state.roles[run.replica.role]["name"], {}).values()]

    def _elapsed(self) -> float:
        start = self.state.clock_start
        return 0.0 if start is None else clock() - start

    def _decide(self, index: int, code: int | None, interrupted: bool) -> Record | None:
        step: Restart | Drop | End | None
        if interrupted:  # there is no other machine to restart it on
            self.gang.apply(step := End("FAILED", index, _SHUT_DOWN, "INTERRUPTED"))
        elif code:
            step = self.gang.failed(index, self._elapsed())
        else:
            step = self.gang.succeeded(index) if code == 0 else self.gang.lost(index)
        if isinstance(step, Restart):
            return {"continue": True} if step.failed is None else {"restart": step.replicas}
        if isinstance(step, End):
            return {"verdict": _verdict(step)}
        return {"drop": True} if step else None


def _verdict(end: End) -> Record:
    cause = _LOST if end.reason == "LOST" else end.cause
    return {"state": end.state, "reason": end.reason, "replica": end.failed, "cause": cause}


def _restore_gang(state: State) -> Gang:
    """A `Gang` that knows what the journal has decided so far."""
    roles = [
        RoleRules(
            r["replicas"],
            r["min_replicas"],
            r["max_retries"],
            r["retry_policy"],
            r.get("sidecar", False),
        )
        for r in state.roles
    ]
    given = state.request.get("checkpoint")
    checkpoint = CheckpointRules(**given) if given else None
    gang = Gang(roles, state.request["time_limit"], state.retries, checkpoint=checkpoint)
    gang.continuations, gang.signalled = state.continuations, state.signalled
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
