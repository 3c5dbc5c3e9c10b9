"""What a journal's records add up to. It replays stored decisions, and does no I/O."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Record = dict[str, "Any"]

WAITING, STARTING, RUNNING, EXITED = range(4)
_TERMINATED = 143  # a shell's exit code after SIGTERM


class Replica:
    """The latest attempt of one replica. Records name it by its index in the whole app."""

    attempt = -1
    phase = WAITING
    pid = 0
    relay = ""  # the name of the process that reads its pipes, if it has any
    pipes: tuple[int, ...] = ()  # their inodes
    launched = 0.0  # the process was born between these two readings of `processes.clock`
    seen = 0.0
    code: int | None = None
    stopped = False  # by the supervisor, so its exit is no failure of its own
    checkpointed = False  # it exited after the checkpoint's signal, so its code means nothing
    error = ""  # its error file
    error_time = 0.0
    stderr = ""  # the end of it in the same format, if it failed without an error file

    def __init__(self, role: int, role_name: str, number: int) -> None:
        self.role = role
        self.role_name = role_name
        self.number = number

    def file_stem(self, attempt: int) -> str:
        return f"{self.role_name}.{self.number}.{attempt}"


class State:
    """One app. `verdict` is set once its outcome is known, and `end` once nothing of it runs."""

    verdict: Record | None = None
    end: Record | None = None
    first_launch: Record | None = None
    clock_start: float | None = None  # the launch from which the time limit counts
    signalled: float | None = None  # how long after that the checkpoint's signal was sent
    continuations = 0
    devices: list[str] | None = None  # what the queue gave it, once it was let in
    source: Record | None = None  # the code in place at the latest launch
    note = ""  # trouble that does not decide the outcome, such as a full disk

    def __init__(self, claim: Record, app: Record) -> None:
        self.claim = claim
        self.app = app
        self.token: str = claim["token"]
        self.owner: Record = claim["owner"]
        self.request: Record = app["request"]
        self.roles: list[Record] = self.request["roles"]
        self.after: dict[str, str] = dict(claim.get("after", ()))
        """The tokens of the apps that have yet to succeed, by id."""
        self.needs: Record = claim.get("needs", {})
        """What it queues for."""
        if sum(role["replicas"] for role in self.roles) > 100_000:
            raise ValueError("too many replicas")
        self.replicas = [
            Replica(index, role["name"], number)
            for index, role in enumerate(self.roles)
            for number in range(role["replicas"])
        ]
        self.due = set(range(len(self.replicas)))
        """Replicas to be launched, together, once none of them runs."""
        self.unwanted: list[int] = []
        """Replicas to be stopped. The supervisor empties it."""
        self.retries = [0] * len(self.roles)
        self.dropped: dict[int, set[int]] = {}
        """By role, the replicas that it goes on without."""

    def apply(self, record: Record) -> None:
        event = record["event"]
        if event == "launch":
            self._launch(record)
        elif event == "spawn":
            replica = self.replicas[record["replica"]]
            replica.pid, replica.seen = int(record["pid"]), float(record["clock"])
            replica.phase = RUNNING
            replica.relay, replica.pipes = record.get("relay", ""), tuple(record.get("pipes", ()))
        elif event == "relay":
            self.replicas[record["replica"]].relay = record["relay"]
        elif event == "source":
            self.source = dict(record["source"])
        elif event == "note":
            self.note = record["text"]
        elif event == "exit":
            self._exit(record)
        elif event == "stderr":
            self.replicas[record["replica"]].stderr = record["error"]
        elif event == "signal":
            self.signalled = float(record["elapsed"])
        elif event == "continue":
            self._continue()
        elif event == "stop":
            self._settle(record)
        elif event == "end":
            self.end = record
        elif event == "cleared":
            del self.after[record["app"]]
        elif event == "admit":
            self.devices = list(record["devices"])
        elif event == "owner":
            self.owner = record["owner"]

    @property
    def is_queued(self) -> bool:
        return bool(self.needs) and self.devices is None

    def has_failed(self, replica: Replica) -> bool:
        """Whether a replica that has exited did so by a fault of its own."""
        if replica.checkpointed:
            return False
        if not replica.stopped:
            return replica.code != 0
        # Replicas often fail together, before the first failure can stop the others.
        verdict = self.verdict or {"state": "FAILED"}
        after_failure = verdict["state"] == "FAILED" and verdict.get("reason") != "INTERRUPTED"
        return after_failure and (replica.code or 0) > 0 and replica.code != _TERMINATED

    def _launch(self, record: Record) -> None:
        self.first_launch = self.first_launch or record
        if self.clock_start is None:
            self.clock_start = record["clock"]
        for index in record["replicas"]:
            last = self.replicas[index]
            new = self.replicas[index] = Replica(last.role, last.role_name, last.number)
            new.attempt, new.phase, new.launched = last.attempt + 1, STARTING, record["clock"]
            self.due.discard(index)

    def _exit(self, record: Record) -> None:
        index = record["replica"]
        replica = self.replicas[index]
        replica.phase, replica.code = EXITED, record["code"]
        if self.signalled is not None:
            replica.stopped = replica.checkpointed = True
        if "error" in record:
            replica.error, replica.error_time = record["error"], record["error_time"]
        decision = record.get("decision") or self._first_release_decision(index)
        if "restart" in decision:
            self._restart(decision["restart"])
            self.retries[replica.role] += 1
        elif "continue" in decision:
            self._continue()
        elif "drop" in decision:
            self.dropped.setdefault(replica.role, set()).add(index)
        elif "verdict" in decision:
            self._settle(decision["verdict"])

    def _first_release_decision(self, index: int) -> Record:
        """What an exit without a `decision` means, as the first release stored none.

        This is part of the format. It must not change when the rules in `asyncjobx.gang` do.
        """
        replica = self.replicas[index]
        if replica.code in (0, None) or replica.stopped:
            return {}
        at, role = replica.role, self.roles[replica.role]
        if self.retries[at] < role["max_retries"]:
            if role["retry_policy"] == "REPLICA":
                return {"restart": [index]}
            whole = role["retry_policy"] == "APPLICATION"
            return {"restart": [i for i, r in enumerate(self.replicas) if whole or r.role == at]}
        if role["replicas"] - len(self.dropped.get(at, ())) > role["min_replicas"]:
            return {"drop": True}
        return {"verdict": {"state": "FAILED", "replica": index}}

    def _restart(self, indexes: list[int]) -> None:
        self._stop(indexes)
        self.due.update(indexes)
        for dropped in self.dropped.values():
            dropped.difference_update(indexes)

    def _continue(self) -> None:
        self._restart(list(range(len(self.replicas))))
        self.continuations += 1
        self.clock_start = self.signalled = None

    def _settle(self, verdict: Record) -> None:
        if self.verdict is None:
            self.verdict = verdict
            self.due.clear()
            self._stop(list(range(len(self.replicas))))

    def _stop(self, indexes: list[int]) -> None:
        for index in indexes:
            replica = self.replicas[index]
            if replica.phase == STARTING:
                replica.phase, replica.stopped = EXITED, True
            elif replica.phase == RUNNING and not replica.stopped:
                replica.stopped = True
                self.unwanted.append(index)
