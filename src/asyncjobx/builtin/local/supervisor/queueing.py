"""Holds back apps until the queue, which all of a host's supervisors share, lets them start.

There is no daemon. Whoever changes the queue also grants what has become free, and wakes the
owners. An app keeps its grant until its last process is gone, so a retry never queues again.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from asyncjobx.builtin.local.records import journal, layout, owners
from asyncjobx.builtin.local.records.state import Record
from asyncjobx.builtin.local.supervisor.allocation import Ledger, Ticket, grant_records
from asyncjobx.builtin.local.supervisor.app import App
from asyncjobx.builtin.local.supervisor.gpus import Gpus
from asyncjobx.builtin.local.supervisor.queue_file import QueueFile
from asyncjobx.builtin.local.supervisor.shutdown import Shutdown
from asyncjobx.gang.processes import clock

_ROUNDS_PER_SECOND = 3  # of all supervisors together, however many of them wait
_FRESH = 1.0  # seconds for which a reading of the GPUs' memory serves to grant them
_RECHECK = 10.0  # seconds between readings while someone else's process fills a GPU
_NEVER = float("inf")


class Queue:
    def __init__(
        self, directory: str, owner: Record, shutdown: Shutdown, touch: Callable[[App], None]
    ) -> None:
        self.gpus = Gpus()
        self.waiting: dict[str, App] = {}
        self.next_round = _NEVER
        self.is_due = False
        """Whether `settle` has something to do."""
        self._directory = directory
        self._owner = owner
        self._shutdown = shutdown
        self._touch = touch
        # A new boot has a new file, as nothing that the old one names is still running.
        self._file = QueueFile(f"{directory}/{layout.QUEUES}/{owner['boot'] or owner['host']}")
        self._members: dict[str, App] = {}  # those that wait, and those that have started
        self._joining: dict[str, App] = {}
        self._leaving: set[str] = set()
        self._settled: tuple[Ledger, int] = self._file.ledger, 0
        self._trouble: tuple[str, set[str]] = "", set()  # an error, and the filled GPUs

    def update(self, app: App) -> None:
        """An app joins once its dependencies have succeeded, and leaves when it has ended."""
        state, token = app.state, app.state.token
        if not state.needs or (state.after and not state.end):
            return
        if state.end:
            for apps in (self._members, self._joining, self.waiting):
                apps.pop(token, None)
            self._leaving.add(token)
        elif token not in self._members:
            self._members[token] = self._joining[token] = app
            if state.is_queued:
                self.waiting[token] = app
                self.next_round = min(self.next_round, clock() + 0.1)
        else:
            return
        self.is_due = True

    def settle(self) -> None:
        """Write our changes, grant what is free, and start those of our apps that may."""
        if not self.is_due:
            return
        self.is_due, joined, error = False, dict(self._joining), ""
        try:
            if program := self._exchange(None):
                # Without the lock, as the driver may be slow. Our own jobs' memory does not count.
                held = self._file.ledger.held()
                self._exchange({k: v for k, v in self.gpus.usage(program).items() if k not in held})
        except OSError as problem:
            error = f"cannot use the queue in {self._file.path}: {problem.strerror}"
            self.next_round = min(self.next_round, clock() + 1)
        ledger = self._file.ledger
        if not self._shutdown.may_have_begun(0.0):  # the system would only kill what starts now
            for ticket, devices in ledger.holders.items():
                if app := self.waiting.pop(ticket.token, None):
                    app.note("")
                    app.record({"event": "admit", "devices": devices})
                    if ticket.token in joined:  # its submit is about to return
                        app.writer.flush(announce=False)
                    self._touch(app)
        before, self._trouble = self._trouble, (error, ledger.filled())
        for app in (joined if before == self._trouble else self.waiting).values():
            if app.state.is_queued and app.state.note != (text := self._explain(app)):
                app.note(text)
                self._touch(app)

    def make_round(self, adopt: Callable[[str], None]) -> None:
        """Find what no signal tells of: killed supervisors, and other hosts' cancel requests."""
        self.next_round, self.is_due = _NEVER, True
        self.settle()
        if not self.waiting:
            return
        ledger = self._file.ledger
        for owner in {t.owner["id"]: t.owner for t in ledger.holders}.values():
            if owners.is_gone(self._directory, owner, self._owner):
                for ticket in [t for t in ledger.tickets.values() if t.owner["id"] == owner["id"]]:
                    self._rescue(ticket, adopt)
        for token in journal.names(f"{self._directory}/{journal.CANCELS}"):
            if token in ledger.tickets:
                owners.wake(ledger.tickets[token].owner, self._owner)
        self.is_due |= bool(self._leaving)
        pause = max(1.0, len(ledger.owners) / _ROUNDS_PER_SECOND)
        self.next_round = clock() + pause * (0.5 + os.urandom(1)[0] / 255)  # so that they spread

    def _exchange(self, usage: dict[str, int] | None) -> str | None:
        """One turn with the file. Returns an `nvidia-smi` if a new reading must come first."""
        with self._file:
            ledger = self._file.ledger
            self._write_changes(ledger)
            if usage is not None:
                percent = {k: usage[k] for k in usage.keys() - ledger.held()}
                self._file.append([{"event": "usage", "percent": percent, "clock": clock()}])
            granted = {} if self._settled == (ledger, ledger.records) else ledger.allocate()
            asking = [*granted] if usage is None and clock() > ledger.measured + _FRESH else []
            if ledger.filled() and clock() > ledger.asked + _RECHECK:
                asking += [next(iter(lane)) for lane in ledger.lanes.values()]
            if program := next(filter(None, (t.needs.get("nvidia_smi") for t in asking)), None):
                self._file.append([{"event": "ask", "clock": clock()}])
                return str(program)
            self._file.append(grant_records(granted))
            self._settled = ledger, ledger.records
            self._file.compact()
        for owner_id, owner in {t.owner["id"]: t.owner for t in granted}.items():
            if owner_id != self._owner["id"]:
                owners.wake(owner, self._owner)
        return None

    def _write_changes(self, ledger: Ledger) -> None:
        if ledger is not self._settled[0]:
            # The file may have been removed, or have an app that ended as its supervisor died.
            ours = {k for k, t in ledger.tickets.items() if t.owner["id"] == self._owner["id"]}
            self._leaving |= ours - self._members.keys()
            self._joining = dict(self._members)
        records: list[Record] = [
            {"event": "leave", "token": token} for token in self._leaving if token in ledger.tickets
        ]
        for token, app in self._joining.items():
            if token not in ledger.tickets:
                fields = {"id": app.id, "owner": self._owner, "needs": app.state.needs}
                records.append({"event": "join", "token": token, **fields})
                if app.state.devices is not None:
                    records.append({"event": "grant", "token": token, "devices": app.state.devices})
        self._file.append(records)
        self._joining.clear()
        self._leaving.clear()

    def _rescue(self, ticket: Ticket, adopt: Callable[[str], None]) -> None:
        """A job outlives its supervisor, so its devices are free only once the app has ended."""
        if ticket.token in self._members:
            return
        try:
            state = journal.load(f"{self._directory}/{ticket.record['id']}")
            if state and state.token == ticket.token and not state.end:
                adopt(ticket.record["id"])
                return
        except OSError:
            return
        except (journal.DamagedError, *journal.MALFORMED):
            pass
        self._leaving.add(ticket.token)

    def _explain(self, app: App) -> str:
        error, filled = self._trouble
        names = [name for key, name in app.state.needs.get("pool", {}).items() if key in filled]
        return error or (f"other processes have filled GPU {', '.join(names)}" if names else "")
