"""Turns an app's containers into its status and, by `asyncjobx.gang`, its next step. No I/O."""

from __future__ import annotations

import signal
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

from asyncjobx import AppState, AppStatus, ReplicaStatus, RoleStatus
from asyncjobx.gang import End, Gang, Restart, RoleRules
from asyncjobx.plugins import describe_exit
from asyncjobx.specs import NONE
from asyncjobx_docker.apps.state import App, Container, Step, container_name

RESTARTED = "restarted after "
_PORTS_SHOWN = 8
_SIGNALS = {128 + member.value: member.name for member in signal.Signals}


def next_step(app: App, now: float) -> Step | None:
    """A restart or a verdict, if one is due."""
    if app.step.verdict is not None:
        return None
    rules, containers = app.rules, []
    for replica, container in zip(rules.replicas, app.current(), strict=True):
        if container is None:  # it may have been running, and its peers would wait for ever
            lost = "its container was removed, and its outcome is lost"
            return verdict(app, AppState.FAILED, describe_exit(*replica[:2], None, lost), now)
        containers.append(container)
    # A gang numbers its replicas role by role, and an edited request may have another order.
    counts = Counter(container.role for container in containers)
    containers.sort(key=lambda container: list(counts).index(container.role))
    roles = [RoleRules(count, *rules.roles[name]) for name, count in counts.items()]
    gang = Gang(roles, rules.time_limit, [app.step.spent.get(name, 0) for name in counts])

    ended = sorted((c.end_time, index, c) for index, c in enumerate(containers) if c.ended)
    for _, index, container in ended:
        if container.exit_code == 0:
            gang.succeeded(index)
        elif isinstance(step := gang.failed(index, now - rules.time), Restart):
            return _restart(app, container, {containers[i] for i in step.replicas}, now)
    gang.time_passed(now - rules.time)
    match gang.end:
        case End(state="SUCCEEDED"):
            dropped = [_failure(c) for _, _, c in ended if c.exit_code != 0]
            return verdict(app, AppState.SUCCEEDED, "; ".join(dropped[:3]), ended[-1][0] or now)
        case End(failed=int(index)):
            failed = containers[index]
            failure = verdict(app, AppState.FAILED, _failure(failed), failed.end_time or now)
            return replace(failure, error=failed.error)
        case End(cause=cause):
            return verdict(app, AppState.FAILED, cause, now)
    return None


def verdict(app: App, state: AppState, msg: str, time: float) -> Step:
    exits = {index: c.exit_code for index, c in enumerate(app.current()) if c and c.ended}
    number = app.step.number + 1
    return replace(app.step, number=number, time=time, verdict=state, msg=msg, exits=exits)


def _restart(app: App, failed: Container, restarted: set[Container], now: float) -> Step:
    step = app.step
    return Step(
        number=step.number + 1,
        time=now,
        attempts=[n + (c in restarted) for c, n in zip(app.current(), step.attempts, strict=True)],
        spent={**step.spent, failed.role: step.spent.get(failed.role, 0) + 1},
        msg=RESTARTED + _failure(failed),
    )


def _failure(container: Container) -> str:
    # Docker reports a death by signal N as the exit code 128 + N, and so cannot tell them apart.
    name = _SIGNALS.get(container.exit_code or 0)
    cause = container.cause or (f"probably {name}" if name else "")
    return describe_exit(container.role, container.replica, container.exit_code, cause)


def status(app: App) -> AppStatus:
    """Final only once the verdict is stored and nothing runs, so that all readers agree."""
    rules, step, current = app.rules, app.step, app.current()
    roles: dict[str, list[ReplicaStatus]] = {name: [] for name in rules.roles}
    for index, (replica, container) in enumerate(zip(rules.replicas, current, strict=True)):
        code = step.exits.get(index, container.exit_code if container else None)
        roles[replica.role].append(
            ReplicaStatus(
                replica.id,
                _replica_state(step, index, container, code),
                replica.role,
                replica.hostname,
                exit_code=code,
                attempt=step.attempts[index],
            )
        )
    started = step.number > 0 or any(not container.waiting for container in app.containers)
    state, msg = AppState.RUNNING if started else AppState.PENDING, step.msg
    if step.verdict is not None and app.has_ended:
        state = step.verdict
    elif step.verdict is not None:
        msg = f"stopping: {msg or 'it was cancelled'}"
    else:
        ports = [f"{c.role}[{c.replica}] port {p}" for c in current if c for p in c.ports]
        msg = "; ".join(filter(None, [msg, *ports[:_PORTS_SHOWN]]))
    submitted = datetime.fromtimestamp(rules.time, UTC)
    return AppStatus(
        state,
        num_restarts=sum(step.spent.values()),
        msg=msg,
        structured_error_msg=step.error or NONE,
        roles=[RoleStatus(name, replicas) for name, replicas in roles.items()],
        name=rules.name,
        metadata=rules.metadata,
        submit_time=submitted,
        start_time=submitted if started else None,
        end_time=datetime.fromtimestamp(max(step.time, rules.time), UTC) if app.has_ended else None,
        uid=rules.uid,
        native_id=container_name(rules.replicas[0].hostname, step.attempts[0]),
        output_dir=rules.output_dir,
    )


def _replica_state(
    step: Step, index: int, container: Container | None, code: int | None
) -> AppState:
    if container and not container.ended:
        return AppState.PENDING if container.waiting else AppState.RUNNING
    if step.verdict is not None and index not in step.exits:
        return AppState.CANCELLED
    if container is None and index not in step.exits:
        return AppState.UNKNOWN
    return AppState.SUCCEEDED if code == 0 else AppState.FAILED
