"""What to run, and its plan. These classes check nothing; a Runner does so when it plans."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from asyncjobx.model.mounts import Mount
from asyncjobx.model.workspace import Workspace

MISSING = "<MISSING>"
NONE = "<NONE>"


class RetryPolicy(StrEnum):
    """What starts again when a replica fails and its role has retries left."""

    REPLICA = "REPLICA"
    APPLICATION = "APPLICATION"
    ROLE = "ROLE"


@dataclass
class Resource:
    """What one replica needs. A number below 1 leaves the choice to the scheduler."""

    cpu: int
    gpu: int
    memMB: int
    capabilities: dict[str, Any] = field(default_factory=dict)
    devices: dict[str, int] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def copy(original: Resource, **capabilities: Any) -> Resource:
        """A copy of `original` with more capabilities."""
        result = copy.deepcopy(original)
        result.capabilities.update(capabilities)
        return result


NULL_RESOURCE = Resource(cpu=-1, gpu=-1, memMB=-1)


@dataclass
class Role:
    """A set of replicas that run one command.

    `max_retries=n` allows n + 1 attempts. With `min_replicas` the role is elastic: it fails
    only when fewer replicas than that are left. A value in `env` is text or a `Secret`.
    A `sidecar` role runs beside the others, and is stopped when they have all succeeded.
    """

    name: str
    image: str | None = None
    min_replicas: int | None = None
    entrypoint: str = MISSING
    args: list[str] = field(default_factory=list)
    env: dict[str, Any] = field(default_factory=dict)
    num_replicas: int = 1
    max_retries: int = 0
    retry_policy: RetryPolicy = RetryPolicy.APPLICATION
    resource: Resource | None = None
    port_map: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    workspace: Workspace | None = None
    sidecar: bool = False

    def pre_proc(self, scheduler: str, plan: Plan) -> Plan:
        """For subclasses: edit `plan.request`. Called once per role, in order."""
        return plan


@dataclass
class Checkpoint:
    """Lets an app save its work, and go on past its time limit.

    `before` seconds ahead of the limit, every replica's program gets `signal`. Whatever its exit
    code, that attempt is then continued with a fresh time limit, up to `max_continuations` times.
    An interruption that gives notice sends the signal too.
    """

    signal: str = "USR1"
    before: float = 120
    max_continuations: int = 10


@dataclass(frozen=True)
class Input:
    """A file that travels with an app, outside its record. Only `digest` is stored and hashed.

    `digest` stands for the content, and is the same for the same call in every process.
    `content` is None in an app that was read back from a record.
    """

    digest: str
    content: bytes | None = field(default=None, repr=False, compare=False)


@dataclass
class AppDef:
    """A distributed app. Replica 0 of the first role is rank 0; `time_limit` is in seconds.

    After a preemption, an eviction or a lost node it restarts, up to `max_interruptions` times.
    Its programs find each of `inputs` in `$ASYNCJOBX_OUTPUT_DIR/.asyncjobx`, under its name.
    """

    name: str
    roles: list[Role] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    time_limit: float | None = None
    max_interruptions: int = 10
    checkpoint: Checkpoint | None = None
    inputs: dict[str, Input] = field(default_factory=dict)

    def get_role(self, name: str) -> Role | None:
        """The role with this name, or None."""
        return next((role for role in self.roles if role.name == name), None)

    def __getitem__(self, name: str) -> Role:
        if role := self.get_role(name):
            return role
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return any(role.name == name for role in self.roles)


@dataclass
class Plan:
    """A submit that has not happened yet. Edit `request`, then pass it to `Runner.schedule`.

    `app` is the app as the scheduler sees it, with the launcher's variables and the images that
    its workspaces will have. `cfg` holds every option's value, secrets masked. `files` lists
    what each role's workspace would hold, `sizes` is their total in bytes where known, and
    `left_out` maps each file or folder that stays behind to the rule that says so.
    """

    handle: str
    app: AppDef
    cfg: dict[str, Any]
    request: Any
    warnings: list[str] = field(default_factory=list)
    files: dict[str, list[str]] = field(default_factory=dict, repr=False)
    _launch: Any = field(default=None, repr=False, compare=False)
    sizes: dict[str, int | None] = field(default_factory=dict, repr=False)
    left_out: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)
