"""What became of an app."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import IntEnum, StrEnum
from typing import Any

from asyncjobx.model.app import NONE
from asyncjobx.model.errors import AsyncJobXError, UsageError


class AppState(IntEnum):
    """Where an app or a replica is in its life. SUCCEEDED, FAILED and CANCELLED are final."""

    UNSUBMITTED = 0
    SUBMITTED = 1
    PENDING = 2
    RUNNING = 3
    SUCCEEDED = 4
    FAILED = 5
    CANCELLED = 6
    UNKNOWN = 7

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)

    def __repr__(self) -> str:
        return f"{self.name} ({self.value})"


class Reason(StrEnum):
    """Why an app did not succeed."""

    ERROR = "ERROR"
    START_FAILED = "START_FAILED"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    TIME_LIMIT = "TIME_LIMIT"
    INTERRUPTED = "INTERRUPTED"
    DEPENDENCY = "DEPENDENCY"
    CANCELLED = "CANCELLED"
    LOST = "LOST"


ReplicaState = AppState
_TERMINAL = frozenset({AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED})
_TIMES = ("submit_time", "start_time", "end_time")
_RUN_FIELDS = ("uid", "native_id", "output_dir")
_SOURCE_FIELDS = ("commit", "dirty", "directory", "workspace", "digest")


def is_terminal(state: AppState) -> bool:
    """Whether the state is final: SUCCEEDED, FAILED or CANCELLED."""
    return state in _TERMINAL


def parse_states(states: AppState | str | Iterable[AppState | str]) -> set[AppState]:
    try:
        names = [states] if isinstance(states, AppState | str) else states
        return {AppState[str(name).upper()] for name in names}
    except (KeyError, TypeError):
        known = ", ".join(AppState.__members__)
        raise UsageError(f"state: expected some of {known}, not {states!r}") from None


def other_run(uid: str | None, other: str | None) -> bool:
    """Whether two uids are known to be of different runs."""
    return uid is not None and other is not None and uid != other


def is_started(state: AppState) -> bool:
    """Whether the state is RUNNING or final. An app that was cancelled in the queue counts too."""
    return state is AppState.RUNNING or state in _TERMINAL


@dataclass
class ReplicaStatus:
    """The latest attempt of one replica. `exit_code` is -N after signal N, where that is told."""

    id: int
    state: AppState
    role: str
    hostname: str = ""
    structured_error_msg: str = NONE
    exit_code: int | None = None
    attempt: int = 0

    def to_json(self) -> dict[str, Any]:
        """The fields as JSON data, with the state by its name."""
        return {**vars(self), "state": self.state.name}


@dataclass
class RoleStatus:
    """The statuses of one role's replicas."""

    role: str
    replicas: list[ReplicaStatus]

    def to_json(self) -> dict[str, Any]:
        """The role's name and its replicas, as JSON data."""
        return {"role": self.role, "replicas": [replica.to_json() for replica in self.replicas]}


@dataclass(frozen=True)
class Source:
    """The code that a run ran. A field is None where it is not known.

    `directory` is where the job ran in place, or what its workspace was made of. `dirty` says
    that the code there differed from `commit`. `workspace` is the digest of the workspace, and
    `digest` that of the code in place, when the job started.
    """

    commit: str | None = None
    dirty: bool | None = None
    directory: str | None = None
    workspace: str | None = None
    digest: str | None = None

    @property
    def version(self) -> str | None:
        """A short name that runs share if they ran the same code, whatever their commits."""
        return "+".join(digest[:8] for digest in (self.workspace, self.digest) if digest) or None

    def __str__(self) -> str:
        edits = " with uncommitted changes" if self.dirty else ""
        commit = f" (commit {self.commit[:10]}{edits})" if self.commit else ""
        return f"{self.version or 'unknown'}{commit}"

    def to_json(self) -> dict[str, Any]:
        """The fields and `version`, as JSON data."""
        return {**vars(self), "version": self.version}


@dataclass
class AppStatus:
    """An app at one moment.

    `stale` means that the backend did not answer, and this is the last status known. Times
    carry a time zone, and are None where the backend does not tell them.

    An id can be used again after `delete`. `uid` names this run: it differs for each use of the
    id, and is None on a scheduler that cannot tell runs apart. `native_id` is the backend's own
    name for the job, and `output_dir` the folder of its outputs, as the job sees it.

    `reason` is set once the app is FAILED or CANCELLED, on a scheduler that tells reasons.
    `num_restarts` counts retries, restarts after interruptions, and continuations.

    `source` is the code that it ran, and `options` are the scheduler's options that were set for
    it, but for secret ones. They are None for a run that this home has no such record of.
    """

    state: AppState
    num_restarts: int = 0
    msg: str = ""
    structured_error_msg: str = NONE
    ui_url: str | None = None
    roles: list[RoleStatus] = field(default_factory=list)
    handle: str = ""
    name: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    stale: bool = False
    submit_time: datetime | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    uid: str | None = None
    native_id: str | None = None
    output_dir: str | None = None
    reason: Reason | None = None
    source: Source | None = None
    options: dict[str, Any] | None = field(default=None, compare=False)  # only one home has them

    def is_terminal(self) -> bool:
        """Whether the app has ended, as SUCCEEDED, FAILED or CANCELLED."""
        return self.state in _TERMINAL

    def raise_for_status(self) -> None:
        """Raise `AppStatusError` unless the app has succeeded."""
        if self.state is not AppState.SUCCEEDED:
            raise AppStatusError(self)

    def to_json(self, filter_roles: Collection[str] | None = None) -> dict[str, Any]:
        """What `status --json` prints. With `filter_roles`, it lists only the roles so named."""
        times = {key: getattr(self, key) for key in _TIMES}
        return {
            "handle": self.handle,
            "name": self.name,
            "state": self.state.name,
            "stale": self.stale,
            "num_restarts": self.num_restarts,
            "roles": [role.to_json() for role in self._roles(filter_roles)],
            "msg": self.msg,
            "structured_error_msg": self.structured_error_msg,
            "url": self.ui_url,
            "metadata": self.metadata,
            **{key: time and time.isoformat() for key, time in times.items()},
            **{key: getattr(self, key) for key in _RUN_FIELDS},
            "reason": self.reason and self.reason.value,
            "source": self.source and self.source.to_json(),
            "options": self.options,
        }

    def format(self, filter_roles: Collection[str] | None = None) -> str:
        """Return a few lines for people, on all roles or only those named in `filter_roles`."""
        lines = [
            "AppStatus:",
            f"  State: {self.state}{' (stale)' if self.stale else ''}",
            f"  Num Restarts: {self.num_restarts}",
            "  Roles:",
        ]
        for role in self._roles(filter_roles):
            for replica in role.replicas:
                code = "" if replica.exit_code is None else f" (exit code {replica.exit_code})"
                star = " " if replica.id else "*"
                lines.append(f"   {star}{role.role}[{replica.id}]:{replica.state}{code}")
        error = error_text(self.structured_error_msg) or NONE
        lines += [f"  Msg: {self.msg}", f"  Structured Error Msg: {error}"]
        return "\n".join([*lines, f"  UI URL: {self.ui_url}"])

    def _roles(self, names: Collection[str] | None) -> list[RoleStatus]:
        return [role for role in self.roles if not names or role.role in names]


class AppStatusError(AsyncJobXError):
    """From `AppStatus.raise_for_status`: the app has not succeeded."""

    def __init__(self, status: AppStatus) -> None:
        detail = f": {status.msg}" if status.msg else ""
        super().__init__(f"{status.handle or 'the app'} is {status.state}{detail}")
        self.status = status


class WaitTimeoutError(AsyncJobXError, TimeoutError):
    """The wait ran out. The app goes on; `status` is the last one seen, if any."""

    def __init__(self, handle: str, timeout: float, status: AppStatus | None = None) -> None:
        state = f"still {status.state}" if status else "not known to have ended"
        super().__init__(f"{handle} is {state} after {timeout:g} s")
        self.handle = handle
        self.status = status


def status_from_json(data: Mapping[str, Any]) -> AppStatus:
    """Read back what `AppStatus.to_json` returned.

    Raises:
        LookupError: A field is missing, or a state is unknown.
        TypeError: A field has the wrong type.
        ValueError: A time is malformed.
    """
    roles = [
        RoleStatus(
            role["role"],
            [ReplicaStatus(**{**r, "state": AppState[r["state"]]}) for r in role["replicas"]],
        )
        for role in data["roles"]
    ]
    plain = ("handle", "name", "stale", "num_restarts", "msg", "structured_error_msg", "metadata")
    fields, blank = {key: data[key] for key in plain}, vars(AppStatus(AppState.UNKNOWN))
    if wrong := [key for key in plain if not isinstance(fields[key], type(blank[key]))]:
        raise TypeError(f"a status has the wrong type of {wrong[0]}")
    fields |= {key: data[key] and datetime.fromisoformat(data[key]) for key in _TIMES}
    fields |= {key: data.get(key) for key in _RUN_FIELDS}
    fields["reason"] = Reason.__members__.get(data.get("reason", ""))
    fields |= provenance_fields(data)
    return AppStatus(AppState[data["state"]], roles=roles, ui_url=data["url"], **fields)


def provenance_fields(provenance: Mapping[str, Any] | None) -> dict[str, Any]:
    """`AppStatus.source` and `options`, by name, from a stored `Submission.provenance`."""
    if not provenance:
        return {}
    source, options = provenance.get("source"), provenance.get("options")
    return {
        "source": Source(*map(source.get, _SOURCE_FIELDS)) if isinstance(source, dict) else None,
        "options": masked_options(options) if isinstance(options, dict) else None,
    }


def masked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as they are shown: `setup` lines often export a key.

    All that follows a line's first assignment is hidden, as only a shell can tell where it ends.
    """
    if not isinstance(lines := options.get("setup"), list | tuple):
        return dict(options)
    masked = [re.sub(r"(?s)(\w\+?=).+", r"\1***", str(line)) for line in lines]
    return {**options, "setup": masked}


def error_text(structured_error_msg: str) -> str:
    """Return the traceback or message in a `structured_error_msg`, or `""` if there is no error.

    Text that is not in torchelastic's format is returned as it is.
    """
    if structured_error_msg == NONE:
        return ""
    try:
        message = json.loads(structured_error_msg)["message"]
        if isinstance(message, dict):
            message = message.get("extraInfo", {}).get("py_callstack") or message["message"]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        message = structured_error_msg
    return str(message).rstrip()
