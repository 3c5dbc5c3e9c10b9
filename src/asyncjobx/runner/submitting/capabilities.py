"""Validates an app against its scheduler's capabilities."""

from __future__ import annotations

import re
from collections.abc import Iterator

from asyncjobx.model.app import AppDef, RetryPolicy, Role
from asyncjobx.model.errors import InvalidAppError, InvalidHandleError, UnsupportedError
from asyncjobx.model.handles import is_app_id
from asyncjobx.plugins.contracts.scheduler import Capabilities

# No Linux or macOS starts a process with more, whatever its page size and stack limit.
_MAX_TEXT = 2 << 20
_MAX_COMMAND = 6 << 20
_WORKERS = re.compile(r"--nproc[_-]per[_-]node[= ](\d{1,9})\b")  # torchrun's flag


def check_app_id(app_id: object, scheduler: str, capabilities: Capabilities) -> None:
    if not (
        isinstance(app_id, str)
        and is_app_id(app_id)
        and len(app_id) <= capabilities.max_id_length
        and re.fullmatch(capabilities.id_pattern, app_id)
    ):
        raise InvalidHandleError(
            f"{app_id!r:.220} cannot be an app id on {scheduler}: "
            f"use up to {capabilities.max_id_length} characters: {capabilities.id_rule}"
        )


def check_app(app: AppDef, scheduler: str, capabilities: Capabilities) -> list[str]:
    """Raise if the app would run incorrectly, and otherwise return warnings."""
    counts = {
        "roles": (len(app.roles), capabilities.max_roles),
        "replicas": (sum(role.num_replicas for role in app.roles), capabilities.max_replicas),
    }
    for noun, (count, limit) in counts.items():
        if limit is not None and count > limit:
            raise UnsupportedError(f"the app has {count} {noun}; {scheduler} runs at most {limit}")
    for index, role in enumerate(app.roles):
        _check_size(role, f"roles[{index}]")
        if capabilities.needs_image and not role.image:
            advice = "give --image, or set the role's `image`"
            raise InvalidAppError(f"roles[{index}].image", f"{scheduler} needs an image: {advice}")
        if role.sidecar and not capabilities.sidecars:
            raise UnsupportedError(
                f"role {role.name}: {scheduler} cannot stop a sidecar, so the app would never end"
            )
        for number, mount in enumerate(role.mounts):
            if not isinstance(mount, tuple(capabilities.mounts)):
                kind = type(mount).__name__
                raise UnsupportedError(
                    f"roles[{index}].mounts[{number}]: {scheduler} has no {kind}"
                )
    warnings = [w for role in app.roles for w in _role_warnings(app, role, scheduler, capabilities)]
    if app.time_limit and not capabilities.time_limit:
        warnings.append(f"{scheduler} does not enforce time_limit")
    if app.checkpoint and not capabilities.checkpoints:
        warnings.append(f"{scheduler} sends no checkpoint signal, and continues no app")
    if app.max_interruptions != AppDef.max_interruptions and not capabilities.interruptions:
        warnings.append(f"{scheduler} does not enforce max_interruptions")
    return warnings


def _check_size(role: Role, at: str) -> None:
    sizes = {f"env.{k}": len(k) + len(v) for k, v in role.env.items() if isinstance(v, str)}
    sizes |= {f"args[{index}]": len(argument) for index, argument in enumerate(role.args)}
    advice = "and no system starts such a process; put the data in a file"
    for field, size in sizes.items():
        if size > _MAX_TEXT:
            raise InvalidAppError(f"{at}.{field}", f"it has {size:,} characters, {advice}")
    if (total := sum(sizes.values())) > _MAX_COMMAND:
        raise InvalidAppError(at, f"its args and env have {total:,} characters, {advice}")


def _role_warnings(
    app: AppDef, role: Role, scheduler: str, capabilities: Capabilities
) -> Iterator[str]:
    if role.max_retries and not capabilities.retry_policies:
        yield f"role {role.name}: {scheduler} does not retry, so max_retries has no effect"
    elif role.max_retries and not _same_effect(app, role) & set(capabilities.retry_policies):
        policies = " or ".join(sorted(capabilities.retry_policies))
        yield f"role {role.name}: {scheduler} retries by {policies}, not by {role.retry_policy}"
    if role.min_replicas not in (None, role.num_replicas) and not capabilities.elastic:
        yield f"role {role.name}: {scheduler} is not elastic, so it needs all its replicas"
    size, workers = role.resource, _WORKERS.search(" ".join(role.args))
    if size and workers and size.gpu < 1 and not size.devices and 0 < size.cpu < int(workers[1]):
        yield (
            f"role {role.name}: each replica runs {workers[1]} workers with cpu={size.cpu}, "
            f"memMB={size.memMB} and no GPU; ask for more, as with --gpu, --cpu and --memMB, or -h"
        )


def _same_effect(app: AppDef, role: Role) -> set[RetryPolicy]:
    """The policies that would restart the same replicas as the role's own."""
    restarted = {
        RetryPolicy.REPLICA: 1,
        RetryPolicy.ROLE: role.num_replicas,
        RetryPolicy.APPLICATION: sum(other.num_replicas for other in app.roles),
    }
    return {policy for policy, count in restarted.items() if count == restarted[role.retry_policy]}
