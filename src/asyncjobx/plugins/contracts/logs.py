"""How a scheduler hands over logs: as raw bytes, placed by offset or by time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from asyncjobx.model.events import Stream

if TYPE_CHECKING:
    import asyncio


@dataclass(frozen=True, slots=True)
class LogSource:
    """One log that only ever grows, such as a file or a container's output.

    `key` names it within its app, the same in every process: it goes into cursors, so keep it
    short. `ref` is for the scheduler's own use. What the backend does not tell is None.
    """

    key: str
    role: str | None = None
    replica: int | None = None
    attempt: int | None = None
    stream: Stream | None = None
    ref: Any = field(default=None, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class LogRequest:
    """One read of a source. Starting too early is always right: the Runner drops repeats.

    Yield what is there now. With `follow`, a scheduler may then wait for more and go on; if it
    returns instead, it is called again after a pause. When the app has ended the Runner cancels
    the followed read and makes a last one without `follow`. A source that does not exist yet
    yields nothing. After `BackendUnavailableError` the Runner resumes where it was.
    """

    app_id: str
    source: LogSource
    follow: bool = False
    offset: int = 0
    """For logs placed by offset: the first byte wanted."""
    since_ns: int | None = None
    """For logs placed by time: every record from this time on is wanted, this one included."""
    last_bytes: int | None = None
    """A hint for logs placed by offset: only this many bytes at the end are wanted."""
    last_lines: int | None = None
    """A hint for logs placed by time: only this many records at the end are wanted."""
    uid: str | None = None
    """The run that is meant. If another has its id by now, raise `UnknownAppError`."""


class LogChunk(NamedTuple):
    """Bytes of a log, newlines included, cut anywhere. Set either `offset` or `time_ns`.

    Yield at most about 256 KiB at a time: one yield per source is what a slow reader holds.
    """

    data: bytes
    offset: int | None = None
    time_ns: int | None = None


@dataclass(frozen=True)
class LogGap:
    """Lines may have been lost here, as to rotation or with a deleted pod.

    If a chunk placed by offset follows, reading goes on from there, even backwards.
    """

    message: str


@dataclass(frozen=True)
class LogEnd:
    """The source is whole and will not grow. Yield it only when that is certain."""


@dataclass(frozen=True)
class LogIdle:
    """Ends a followed read that has caught up. It is opened again as soon as `until` is done.

    For logs that are cheap to reopen and tell when they grow: unlike a read that waits, a quiet
    source then holds no task. The Runner cancels `until` when it no longer cares.
    """

    until: asyncio.Future[None]


LogItem = LogChunk | Sequence[LogChunk] | LogGap | LogEnd | LogIdle
"""What `Scheduler.logs` yields. Many small chunks travel faster as one list."""
