"""An app in the hands of a supervisor. Every change is a record, applied and then journalled."""

from __future__ import annotations

import os
import time

from asyncjobx.builtin.local.records import journal
from asyncjobx.builtin.local.records.state import STARTING
from asyncjobx.builtin.local.supervisor import spawning
from asyncjobx.gang.processes import clock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncjobx.builtin.local.records.state import Record, State
    from asyncjobx.builtin.local.supervisor.relay_client import Relays


class Run:
    """One attempt of one replica, until the last of its processes is gone."""

    exited = False
    is_child = True  # else its exit has to be polled for, and its code cannot be learnt
    strays_escape = False  # its orphans may have gone to another process than our reaper

    def __init__(self, app: App, index: int) -> None:
        replica = app.state.replicas[index]
        self.app = app
        self.index = index
        self.pid, self.launched, self.seen = replica.pid, replica.launched, replica.seen
        self.marker = spawning.marker(app.state, index)
        self.stem = replica.file_stem(replica.attempt)
        self.grace: float = app.state.request["grace_period"]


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

    def record(self, record: Record) -> None:
        self.state.apply(record)
        self.writer.add(record)

    def note(self, text: str) -> None:
        if text != self.state.note and not self.state.end:
            self.record({"event": "note", "text": text})

    def stop(self, state: str, cause: str = "", replica: int | None = None) -> None:
        """Settle how the app ends, unless that is settled."""
        if not (self.state.verdict or self.state.end):
            self.record({"event": "stop", "state": state, "cause": cause, "replica": replica})
            self.starting.clear()

    def exited(self, run: Run, code: int | None) -> None:
        run.exited = True
        record = {"event": "exit", "replica": run.index, "code": code}
        if code != 0:
            record |= spawning.error_report(self.state, self.state.replicas[run.index], self.logs)
        self.record(record)
        if code and not self.state.note and _is_full(self.writer.folder):
            self.note(f"the disk that holds {self.writer.folder} is full")

    def launch_if_ready(self) -> None:
        state = self.state
        if state.due and not state.after and state.due.isdisjoint(self.runs):
            indexes = sorted(state.due)
            if self.find_programs(indexes):
                times = {"time": time.time(), "clock": clock()}
                self.record({"event": "launch", "replicas": indexes, **times})

    def find_programs(self, indexes: list[int]) -> bool:
        """For all of the replicas before any starts; otherwise the app fails."""
        if self.environment is None:
            self.stop("FAILED", "its supervisor was lost before it could start", indexes[0])
            return False
        for index in indexes:
            try:
                replica = self.state.replicas[index]
                self.starting[index] = spawning.find_program(self.state, replica, self.environment)
            except (OSError, *journal.MALFORMED) as error:
                self._cannot_start(index, error)
                return False
        return True

    def spawn_next(self, relays: Relays) -> Run | None:
        index = next(iter(self.starting))
        program = self.starting.pop(index)
        if self.state.replicas[index].phase != STARTING:
            return None
        run = Run(self, index)
        try:
            spawning.make_output_folder(self.state.claim["outputs"])
            fields = relays.spawn(run, lambda files: spawning.spawn(self, index, program, files))
        except (OSError, *journal.MALFORMED) as error:
            self._cannot_start(index, error)
            return None
        run.pid, run.seen = fields["pid"], clock()
        self.record({"event": "spawn", "replica": index, **fields, "clock": run.seen})
        self.runs[index] = run
        return run

    def end_if_over(self) -> None:
        state = self.state
        if not (self.runs or self.starting or state.due or state.end):
            self.record({**state.outcome(), "event": "end", "time": time.time()})

    def _cannot_start(self, index: int, error: Exception) -> None:
        program = self.state.roles[self.state.replicas[index].role]["command"][:1]
        why = getattr(error, "strerror", None) or f"the request is malformed ({error!r})"
        if self.secrets and not isinstance(error, OSError):
            why = "the request is malformed"  # the error may quote a secret
        if isinstance(error, FileNotFoundError) and error.filename and os.path.isdir(self.logs):
            why = "the interpreter that it names does not exist"
        self.stop("FAILED", f"cannot start {' '.join(map(repr, program))}: {why}", index)


def _is_full(path: str) -> bool:
    try:
        disk = os.statvfs(path)
    except OSError:
        return False
    return bool((disk.f_blocks and not disk.f_bavail) or (disk.f_files and not disk.f_favail))
