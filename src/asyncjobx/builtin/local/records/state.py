"""What a journal's records add up to. Does no I/O, and holds all the rules for retries."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Record = dict[str, Any]

WAITING, STARTING, RUNNING, EXITED = range(4)
LOST = "its supervisor was killed or the host restarted, so its outcome is lost"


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
    error = ""
    error_time = 0.0

    def __init__(self, role: int, role_name: str, number: int) -> None:
        self.role = role
        self.role_name = role_name
        self.number = number

    def file_stem(self, attempt: int) -> str:
        return f"{self.role_name}.{self.number}.{attempt}"


class State:
    """One app. `verdict` says how it will end, once that is known; `end` that it has."""

    verdict: Record | None = None
    end: Record | None = None
    first_launch: Record | None = None
    lost: int | None = None  # a replica whose exit code nobody saw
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
        self._dropped: dict[int, set[int]] = {}  # by role: failed with no retry left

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
        elif event == "note":
            self.note = record["text"]
        elif event == "exit":
            self._exit(record)
        elif event == "stop":
            self._decide(record)
        elif event == "end":
            self.end = record
        elif event == "cleared":
            del self.after[record["app"]]
        elif event == "owner":
            self.owner = record["owner"]

    def outcome(self) -> Record:
        """How the app ends, given that nothing of it runs or is due."""
        if self.verdict:
            return self.verdict
        if self.lost is not None:
            return {"state": "FAILED", "replica": self.lost, "cause": LOST}
        return {"state": "SUCCEEDED"}

    def _launch(self, record: Record) -> None:
        self.first_launch = self.first_launch or record
        for index in record["replicas"]:
            last = self.replicas[index]
            new = self.replicas[index] = Replica(last.role, last.role_name, last.number)
            new.attempt, new.phase, new.launched = last.attempt + 1, STARTING, record["clock"]
            self.due.discard(index)
            if self._dropped:
                self._dropped.get(last.role, set()).discard(index)

    def _exit(self, record: Record) -> None:
        index = record["replica"]
        replica = self.replicas[index]
        replica.phase, replica.code = EXITED, record["code"]
        if "error" in record:
            replica.error, replica.error_time = record["error"], record["error_time"]
        if replica.code == 0 or replica.stopped:
            return
        if replica.code is None:
            self.lost = index  # it may have succeeded, so the others may finish their work
        else:
            self._fail(index)

    def _fail(self, index: int) -> None:
        at = self.replicas[index].role
        role = self.roles[at]
        if self.retries[at] < role["max_retries"]:
            self.retries[at] += 1
            policy = role["retry_policy"]
            again = [index]
            if policy != "REPLICA":
                whole = policy == "APPLICATION"
                again = [i for i, other in enumerate(self.replicas) if whole or other.role == at]
            self.due.update(again)
            self._stop(again)
            return
        dropped = self._dropped.setdefault(at, set())
        dropped.add(index)
        if role["replicas"] - len(dropped) < role["min_replicas"]:
            self._decide({"state": "FAILED", "replica": index})

    def _decide(self, verdict: Record) -> None:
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
