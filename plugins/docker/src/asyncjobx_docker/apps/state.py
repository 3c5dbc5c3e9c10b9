"""An app's record, and the parsing of the daemon's replies about it. Does no I/O.

A container's labels never change, so what happens to an app is a chain of steps, each in the
labels of an empty volume. The daemon keeps the first volume of a name, so when several processes
write the next step, one wins. Step 0 also holds the rules; the app exists once it is written.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from asyncjobx import AppState, AsyncJobXError, BackendRefusedError, RetryPolicy
from asyncjobx.plugins import short_name, text_at
from asyncjobx_docker.api.formats import parse_time, reading

APP_LABEL = "asyncjobx.app"
ROLE_LABEL = "asyncjobx.role"
REPLICA_LABEL = "asyncjobx.replica"
ATTEMPT_LABEL = "asyncjobx.attempt"
UID_LABEL = "asyncjobx.uid"
_STEP_LABEL = "asyncjobx.step"
FORMAT = 2
"""The newest that can be read. Format 1 lacks secrets, and is written for apps that have none."""
_EXITED = re.compile(r"Exited \((\d+)\)")
_NOT_STARTED = ("created", "configured", "initialized")
_ENDED = ("exited", "stopped", "dead", "removing")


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

    @property
    def needs_supervisor(self) -> bool:
        retries = any(role.max_retries for role in self.roles.values())
        return len(self.replicas) > 1 or retries or bool(self.time_limit)


@dataclass(frozen=True)
class Step:
    """The launch, a restart, or the verdict. Its lists follow `Rules.replicas`."""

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
    """The error file of the replica that failed the app."""


@dataclass(frozen=True)
class Container:
    id: str
    app_id: str
    role: str
    replica: int
    attempt: int
    image_id: str = ""
    waiting: bool = False
    ended: bool = False
    exit_code: int | None = None
    ports: tuple[str, ...] = ()
    uid: str | None = None
    """None if the first release made it."""
    # Only an inspection tells these.
    end_time: float = 0.0
    cause: str = ""
    error: str = ""

    @property
    def running(self) -> bool:
        return not self.waiting and not self.ended

    def belongs_to(self, uid: str | None) -> bool:
        return self.uid in (None, uid)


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
    def has_ended(self) -> bool:
        return self.step.verdict is not None and not self.running() and not self.waiting()

    @property
    def needs_supervisor(self) -> bool:
        unfinished_work = self.step.verdict is not None or self.waiting()
        return not self.has_ended and bool(self.rules.needs_supervisor or unfinished_work)


def step_labels(app_id: str, rules: Rules, step: Step) -> dict[str, str]:
    return {APP_LABEL: app_id, _STEP_LABEL: step_text(rules, step, with_rules=step.number == 0)}


def step_text(rules: Rules, step: Step, *, with_rules: bool) -> str:
    # A supervisor that knows only format 1 would restart an app without its secrets.
    content = {"format": 2 if rules.has_secrets else 1, "life": rules.uid, "step": asdict(step)}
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
    return Rules(
        uid=str(data["life"]),
        fingerprint=str(data["fingerprint"]),
        name=str(data["name"]),
        metadata=dict(data["metadata"]),
        time=_time(data["time"]),
        time_limit=float(data["time_limit"]) if data["time_limit"] else None,
        grace_period=int(data["grace_period"]),
        roles={
            name: RoleRules(int(least), int(retries), RetryPolicy(policy))
            for name, (least, retries, policy) in data["roles"].items()
        },
        replicas=[Replica(str(role), int(id), str(host)) for role, id, host in data["replicas"]],
        output_dir=str(data.get("output_dir") or "") or None,
        has_secrets=bool(data.get("has_secrets")),
    )


def _step(data: dict[str, Any]) -> Step:
    return Step(
        number=int(data["number"]),
        time=_time(data["time"]),
        attempts=[int(attempt) for attempt in data["attempts"]],
        spent={role: int(count) for role, count in data["spent"].items()},
        verdict=None if data["verdict"] is None else AppState(data["verdict"]),
        msg=str(data["msg"]),
        error=str(data["error"]),
        exits={int(i): None if code is None else int(code) for i, code in data["exits"].items()},
    )


def _time(value: Any) -> float:
    if not 0 <= float(value) < 2**37:
        raise ValueError(f"{value} is no time")
    return float(value)


def read_containers(reply: Any) -> list[Container]:
    """The containers that we made. Others can have some of our labels, as from their image."""
    with reading("the list of containers"):
        return [_container(entry) for entry in reply if _is_ours(entry["Labels"] or {})]


def _is_ours(labels: dict[str, str]) -> bool:
    numbered = all(labels.get(key, "").isdecimal() for key in (REPLICA_LABEL, ATTEMPT_LABEL))
    return numbered and APP_LABEL in labels and ROLE_LABEL in labels


def _container(entry: dict[str, Any]) -> Container:
    labels, exited = entry["Labels"], _EXITED.match(entry.get("Status") or "")
    ports = {
        f"{port['PrivatePort']} at {port.get('IP') or '0.0.0.0'}:{port['PublicPort']}"
        for port in entry.get("Ports") or ()
        if port.get("PublicPort") and port.get("IP") != "::"
    }
    return Container(
        id=str(entry["Id"]),
        app_id=str(labels[APP_LABEL]),
        role=str(labels[ROLE_LABEL]),
        replica=int(labels[REPLICA_LABEL]),
        attempt=int(labels[ATTEMPT_LABEL]),
        image_id=str(entry.get("ImageID") or ""),
        waiting=entry["State"] in _NOT_STARTED,
        ended=entry["State"] in _ENDED,
        exit_code=int(exited[1]) if exited else None,
        ports=tuple(sorted(ports)),
        uid=str(labels.get(UID_LABEL) or "") or None,
    )


def with_details(container: Container, inspection: Any) -> Container:
    """An ended container, with what its inspection adds."""
    with reading("a container"):
        state = inspection["State"]
        code = int(state["ExitCode"])  # Podman's -1 means that it does not know
        if code == 0 and state["Status"] in ("dead", "removing") and not was_started(inspection):
            code = -1
        return replace(
            container,
            exit_code=code if code >= 0 else None,
            end_time=_time(max(0, parse_time(state["FinishedAt"])) / 1e9),
            cause="out of memory" if state.get("OOMKilled") else str(state.get("Error") or ""),
        )


def environment(inspection: Any) -> dict[str, str]:
    with reading("a container"):
        return dict(entry.partition("=")[::2] for entry in inspection["Config"]["Env"])


def container_name(hostname: str, attempt: int) -> str:
    return f"{hostname}.{attempt}"


def network_name(app_id: str) -> str:
    return short_name(f"asyncjobx/{app_id}")


def was_started(inspection: Any) -> bool:
    return parse_time(text_at(inspection, "State", "StartedAt")) > 0


def is_waiting(inspection: Any) -> bool:
    return text_at(inspection, "State", "Status") in _NOT_STARTED


def has_ended(inspection: Any) -> bool:
    return text_at(inspection, "State", "Status") in _ENDED
