"""An app's record, and how it is stored. Does no I/O.

A container's labels never change, so what happens to an app is a chain of steps, each in the
labels of an empty volume. The daemon keeps the first volume of a name, so when several processes
write the next step, one wins. Step 0 also holds the rules; the app exists once it is written.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypeVar

from asyncjobx import AppState, AsyncJobXError, BackendRefusedError, Checkpoint, Reason, RetryPolicy
from asyncjobx_docker.api.formats import checked_time, reading
from asyncjobx_docker.apps.containers import APP_LABEL, QUEUED, Container

T = TypeVar("T")
_STEP_LABEL = "asyncjobx.step"
FORMAT = 3
"""The newest that can be read. An app is written in the oldest that can describe it."""
_OLD_REASONS = {  # the first release stored only the message
    "out of memory": Reason.OUT_OF_MEMORY,
    "outcome": Reason.LOST,
    "cannot start": Reason.START_FAILED,
    "cannot restart": Reason.START_FAILED,
    "time limit": Reason.TIME_LIMIT,
}


class Replica(NamedTuple):
    role: str
    id: int
    hostname: str


class RoleRules(NamedTuple):
    min_replicas: int
    max_retries: int
    policy: RetryPolicy


@dataclass(frozen=True)
class Rules:
    """What was fixed at the submit."""

    uid: str
    fingerprint: str
    name: str
    metadata: dict[str, str]
    time: float
    time_limit: float | None
    grace_period: int
    roles: dict[str, RoleRules]
    replicas: list[Replica]
    output_dir: str | None = None
    has_secrets: bool = False
    sidecars: list[str] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    max_interruptions: int = 10
    watched: bool = False
    """A supervisor was to record its end at once. The first release left that to any reader."""
    gpus: int = 0
    """How many it queues for."""
    gpu_uuids: list[str] = field(default_factory=list)
    """One for each GPU that it may get, by number. Empty texts if they could not be listed."""

    @property
    def format(self) -> int:
        """A supervisor that knows only an older one would run the app wrongly."""
        return 3 if self.gpus else 2 if self.has_secrets or self.sidecars or self.checkpoint else 1

    @property
    def first_attempt(self) -> int:
        return QUEUED if self.gpus else 0

    @property
    def needs_supervisor(self) -> bool:
        """Without one it would run wrongly even if nothing interrupts it."""
        retries = any(role.max_retries for role in self.roles.values())
        return len(self.replicas) > 1 or retries or bool(self.time_limit or self.gpus)


@dataclass(frozen=True)
class Step:
    """The launch, the admission, a restart, a checkpoint signal or the verdict.

    Lists follow `Rules.replicas`.
    """

    number: int
    time: float
    attempts: list[int]
    spent: dict[str, int] = field(default_factory=dict)
    """The retries that each role has used."""
    verdict: AppState | None = None
    msg: str = ""
    exits: dict[int, int | None] = field(default_factory=dict)
    """With a verdict: the replicas that had ended by themselves, and their exit codes."""
    error: str = ""
    """The error file, or the end of stderr, of the replica that failed the app."""
    failed: int | None = None
    """Which replica that was."""
    reason: Reason | None = None
    interruptions: int = 0
    continuations: int = 0
    continued: float | None = None
    """When the time limit began anew."""
    signalled: float | None = None
    """How many seconds into the time limit the checkpoint's signal was sent."""
    admitted: float | None = None
    """When it got its GPUs."""


@dataclass(frozen=True)
class App:
    id: str
    rules: Rules
    step: Step
    containers: list[Container]
    """Of all attempts."""

    def current(self) -> list[Container | None]:
        """Each replica's latest attempt; None where the container is gone."""
        known = {(c.role, c.replica, c.attempt): c for c in self.containers}
        pairs = zip(self.rules.replicas, self.step.attempts, strict=True)
        return [known.get((replica.role, replica.id, attempt)) for replica, attempt in pairs]

    def running(self) -> list[Container]:
        return [container for container in self.containers if container.running]

    def waiting(self) -> list[Container]:
        return [container for container in self.current() if container and container.waiting]

    def superseded(self) -> list[Container]:
        """Earlier attempts that still run."""
        current = {container.id for container in self.current() if container}
        return [container for container in self.running() if container.id not in current]

    @property
    def is_queued(self) -> bool:
        return QUEUED in self.step.attempts

    @property
    def has_ended(self) -> bool:
        return self.step.verdict is not None and not self.running() and not self.waiting()


def step_labels(app_id: str, rules: Rules, step: Step) -> dict[str, str]:
    return {APP_LABEL: app_id, _STEP_LABEL: step_text(rules, step, with_rules=step.number == 0)}


def step_text(rules: Rules, step: Step, *, with_rules: bool) -> str:
    content = {"format": rules.format, "life": rules.uid, "step": asdict(step)}
    if with_rules:
        fields = asdict(rules)
        content["rules"] = {"life": fields.pop("uid"), **fields}  # the uid's name in the format
    return json.dumps(content, separators=(",", ":"))


def read_records(volumes: Iterable[Any]) -> dict[str, App | AsyncJobXError]:
    """The apps in the labels of these volumes, still without their containers."""
    texts: dict[str, list[str]] = {}
    with reading("the list of volumes"):
        for labels in volumes:
            if APP_LABEL in labels and _STEP_LABEL in labels:
                texts.setdefault(str(labels[APP_LABEL]), []).append(labels[_STEP_LABEL])
    apps: dict[str, App | AsyncJobXError] = {}
    for app_id, steps in texts.items():
        try:
            with reading(f"the record of {app_id}"):
                if app := read_record(app_id, steps):
                    apps[app_id] = app
        except AsyncJobXError as error:
            apps[app_id] = error
    return apps


def read_record(app_id: str, texts: list[str]) -> App | None:
    """The app at the latest of these steps. None without step 0."""
    entries = [json.loads(text) for text in texts]
    if any(entry["format"] > FORMAT for entry in entries):
        raise BackendRefusedError("a newer release of asyncjobx-docker made this app; upgrade it")
    first = next((entry for entry in entries if "rules" in entry), None)
    if first is None:
        return None
    steps = [entry["step"] for entry in entries if entry["life"] == first["life"]]
    rules, step = _rules(first["rules"]), _step(max(steps, key=lambda step: int(step["number"])))
    if len(step.attempts) != len(rules.replicas):
        raise ValueError("its replicas differ")
    if {replica.role for replica in rules.replicas} != set(rules.roles):
        raise ValueError("its roles differ")
    return App(app_id, rules, step, [])


def _rules(data: dict[str, Any]) -> Rules:
    checkpoint = data.get("checkpoint")
    return Rules(
        uid=str(data["life"]),
        fingerprint=str(data["fingerprint"]),
        name=str(data["name"]),
        metadata=dict(data["metadata"]),
        time=checked_time(data["time"]),
        time_limit=float(data["time_limit"]) if data["time_limit"] else None,
        grace_period=int(data["grace_period"]),
        roles={
            name: RoleRules(int(least), int(retries), RetryPolicy(policy))
            for name, (least, retries, policy) in data["roles"].items()
        },
        replicas=[Replica(str(role), int(id), str(host)) for role, id, host in data["replicas"]],
        output_dir=str(data.get("output_dir") or "") or None,
        has_secrets=bool(data.get("has_secrets")),
        sidecars=[str(name) for name in data.get("sidecars", ())],
        checkpoint=_checkpoint(**checkpoint) if checkpoint else None,
        max_interruptions=int(data.get("max_interruptions", Rules.max_interruptions)),
        watched=bool(data.get("watched")),
        gpus=int(data.get("gpus", 0)),
        gpu_uuids=[str(uuid) for uuid in data.get("gpu_uuids", ())],
    )


def _checkpoint(signal: Any, before: Any, max_continuations: Any, **_: Any) -> Checkpoint:
    return Checkpoint(str(signal), float(before), int(max_continuations))


def _step(data: dict[str, Any]) -> Step:
    def optional(key: str, convert: Callable[[Any], T]) -> T | None:
        return None if data.get(key) is None else convert(data[key])

    verdict, msg = optional("verdict", AppState), str(data["msg"])
    return Step(
        number=int(data["number"]),
        time=checked_time(data["time"]),
        attempts=[int(attempt) for attempt in data["attempts"]],
        spent={role: int(count) for role, count in data["spent"].items()},
        verdict=verdict,
        msg=msg,
        error=str(data["error"]),
        exits={int(i): None if code is None else int(code) for i, code in data["exits"].items()},
        failed=optional("failed", int),
        reason=Reason.__members__.get(data.get("reason", "")) or _implied_reason(verdict, msg),
        interruptions=int(data.get("interruptions", 0)),
        continuations=int(data.get("continuations", 0)),
        continued=optional("continued", checked_time),
        signalled=optional("signalled", float),
        admitted=optional("admitted", checked_time),
    )


def _implied_reason(verdict: AppState | None, msg: str) -> Reason | None:
    if verdict is not AppState.FAILED:
        return Reason.CANCELLED if verdict is AppState.CANCELLED else None
    cause = msg.split("]", 1)[-1]  # a role may have any name
    return next((reason for words, reason in _OLD_REASONS.items() if words in cause), Reason.ERROR)
