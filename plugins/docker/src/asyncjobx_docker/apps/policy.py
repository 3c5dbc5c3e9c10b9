"""What an app's containers mean: its status, and the step that comes next. Does no I/O."""

from __future__ import annotations

import signal
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

from asyncjobx import AppState, AppStatus, ReplicaStatus, RetryPolicy, RoleStatus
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
        if container is None:
            lost = "its container was removed, and its outcome is lost"
            return verdict(app, AppState.FAILED, describe_exit(*replica[:2], None, lost), now)
        containers.append(container)

    overdue = bool(rules.time_limit and now >= rules.time + rules.time_limit)
    left = Counter(container.role for container in containers)
    failed = [container for container in containers if container.ended and container.exit_code != 0]
    # The earliest failure comes first: the others may follow from it.
    for container in sorted(failed, key=lambda container: container.end_time):
        role = rules.roles[container.role]
        if not overdue and app.step.spent.get(container.role, 0) < role.max_retries:
            return _restart(app, container, now)
        left[container.role] -= 1
        if left[container.role] < role.min_replicas:
            step = verdict(app, AppState.FAILED, _failure(container), container.end_time or now)
            return replace(step, error=container.error)
    if all(container.ended for container in containers):
        end = max(container.end_time for container in containers) or now
        return verdict(app, AppState.SUCCEEDED, "; ".join(map(_failure, failed[:3])), end)
    if overdue:
        return verdict(app, AppState.FAILED, f"the time limit of {rules.time_limit:g} s is up", now)
    return None


def verdict(app: App, state: AppState, msg: str, time: float) -> Step:
    exits = {index: c.exit_code for index, c in enumerate(app.current()) if c and c.ended}
    number = app.step.number + 1
    return replace(app.step, number=number, time=time, verdict=state, msg=msg, exits=exits)


def _restart(app: App, failed: Container, now: float) -> Step:
    step, policy = app.step, app.rules.roles[failed.role].policy

    def restarts(role: str, replica: int) -> bool:
        same_role = role == failed.role
        return {
            RetryPolicy.APPLICATION: True,
            RetryPolicy.ROLE: same_role,
            RetryPolicy.REPLICA: same_role and replica == failed.replica,
        }[policy]

    pairs = zip(app.rules.replicas, step.attempts, strict=True)
    return Step(
        number=step.number + 1,
        time=now,
        attempts=[attempt + restarts(replica.role, replica.id) for replica, attempt in pairs],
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
                _replica_state(step, index, container),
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
        uid=rules.life,
        native_id=container_name(rules.replicas[0].hostname, step.attempts[0]),
        output_dir=rules.output_dir,
    )


def _replica_state(step: Step, index: int, container: Container | None) -> AppState:
    if container and not container.ended:
        return AppState.PENDING if container.waiting else AppState.RUNNING
    if step.verdict is not None and index not in step.exits:
        return AppState.CANCELLED
    if container is None and index not in step.exits:
        return AppState.UNKNOWN
    code = step.exits.get(index, container.exit_code if container else None)
    return AppState.SUCCEEDED if code == 0 else AppState.FAILED
