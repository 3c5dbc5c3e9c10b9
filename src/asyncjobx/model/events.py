"""What streams yield and what the `asyncjobx_event` hook hears."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from asyncjobx.model.status import AppStatus


class Stream(StrEnum):
    """Which output of a replica a line is from. COMBINED stands for both."""

    STDOUT = "stdout"
    STDERR = "stderr"
    COMBINED = "combined"


@dataclass(slots=True)  # not frozen: that would triple the cost of every line
class LogLine:
    """One line. `text + end` rebuilds the log; what the backend does not tell is None.

    `end` is `"\\n"`, `"\\r\\n"` or `"\\r"`, or empty for a piece of a line longer than 1 MiB
    and for a last line that was never finished.
    """

    handle: str
    role: str | None
    replica: int | None
    attempt: int | None
    stream: Stream | None
    time: datetime | None
    text: str
    end: str


@dataclass(frozen=True, slots=True)
class StatusChange:
    """An app's present status, when a watch begins and whenever it changes."""

    handle: str
    status: AppStatus


@dataclass(frozen=True, slots=True)
class Notice:
    """Trouble with one app, which does not end the stream. `kind` is one of:

    - `gap`: log lines may be missing.
    - `unavailable`: the backend does not answer, and is asked again.
    - `unsupported`: the backend cannot do a part of what was asked.
    - `unknown`: there is no such app. Nothing more comes for it.
    - `error`: the app cannot be followed. Nothing more comes for it.
    """

    handle: str
    kind: str
    message: str


@dataclass(frozen=True, slots=True)
class CallEvent:
    """A finished Runner call. `api` is the method's name and `duration` is in seconds.

    `name` and `metadata` are the app's, if the call concerns one app and got to know it.
    """

    api: str
    scheduler: str | None
    handle: str | None
    start_time: datetime
    duration: float
    error: BaseException | None
    name: str | None = None
    metadata: dict[str, str] = field(default_factory=dict, hash=False)
