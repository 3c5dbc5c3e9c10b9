"""Tasks' output from Cloud Logging, which allows a project one read a second."""

from __future__ import annotations

import contextlib
import importlib
import json
import re
import time
from collections.abc import AsyncGenerator, Hashable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from asyncjobx import BackendUnavailableError
from asyncjobx.plugins import LogChunk, LogGap, LogItem, LogRequest, SharedLogs
from asyncjobx_gcp.client import Client, Message
from asyncjobx_gcp.status import nanoseconds

# Entries can become readable out of order, and one that is older than the last line shown can no
# longer be delivered. So a running app's log is read only up to this long ago.
_SETTLE_NS = 5 * 10**9
_LOOK_BACK_NS = 600 * 10**9  # for entries that took even longer, to report them
_CLOCK_SKEW_NS = 60 * 10**9
_LOGS_PER_SEARCH = 80  # a filter holds 20,000 characters
_PAGE_ENTRIES = 1000
_MAX_LAST = 10 * _PAGE_ENTRIES
_TASK = re.compile(r"[a-z0-9-]{1,64}-group0-\d+/")


@dataclass
class TaskLog:
    """A `LogSource.ref`. Make one for each `log_sources` call: it holds one reader's progress."""

    task: str
    """How its entries' `task_id` begins, after `task/`, in every attempt."""
    created_ns: int
    settled_only: bool = False
    received_ns: int = 0
    """The latest time at which Cloud Logging received an entry that this reader has met."""
    missed: bool = False

    @classmethod
    def of(cls, uid: str, created_ns: int, replica: int) -> TaskLog:
        if not _TASK.fullmatch(task := f"{uid}-group0-{replica}/"):
            raise BackendUnavailableError(f"Google Cloud Batch gave {uid!r:.100} as a job's uid")
        return cls(task, max(0, created_ns - _CLOCK_SKEW_NS))


class CloudLogging(SharedLogs[TaskLog]):
    def __init__(self, client: Client, project: str) -> None:
        super().__init__(logs_per_search=_LOGS_PER_SEARCH)
        self._client = client
        self._project = project

    async def logs(self, request: LogRequest, *, running: bool) -> AsyncGenerator[LogItem, None]:
        log: TaskLog = request.source.ref
        log.settled_only = running or request.follow
        since = max(request.since_ns or 0, log.created_ns)
        async with contextlib.aclosing(self.read(log, since, request.last_lines)) as pieces:
            async for piece in pieces:
                if log.missed:
                    log.missed = False
                    yield LogGap("some reached Cloud Logging after later ones; read the log again")
                yield piece

    def group(self, log: TaskLog, since_ns: int) -> Hashable:
        return log.settled_only

    async def search(
        self, wanted: Sequence[tuple[TaskLog, int]]
    ) -> AsyncGenerator[list[tuple[int, LogChunk]], None]:
        places: dict[str, list[int]] = {}
        for index, (log, _) in enumerate(wanted):
            places.setdefault(log.task, []).append(index)
        # Keep the values that the filter used, since each entry advances `received_ns`.
        received = [log.received_ns for log, _ in wanted]
        async with contextlib.aclosing(self._pages(wanted, "asc", _PAGE_ENTRIES)) as pages:
            async for page in pages:
                found = []
                for entry in page.entries:
                    chunk, received_ns = read_entry(entry), nanoseconds(entry.receive_timestamp)
                    for index in places.get(_task_of(entry), ()):
                        log, since_ns = wanted[index]
                        if (chunk.time_ns or 0) < since_ns and 0 < received[index] < received_ns:
                            log.missed = True
                        log.received_ns = max(log.received_ns, received_ns)
                        found.append((index, chunk))
                yield found

    async def read_last(self, log: TaskLog, since_ns: int, count: int) -> list[LogChunk] | None:
        if count > _MAX_LAST:
            return None
        chunks: list[LogChunk] = []
        afresh = TaskLog(log.task, log.created_ns, log.settled_only)
        pages = self._pages([(afresh, since_ns)], "desc", min(count, _PAGE_ENTRIES))
        async with contextlib.aclosing(pages):
            async for page in pages:
                for entry in page.entries:
                    chunks.append(read_entry(entry))
                    log.received_ns = max(log.received_ns, nanoseconds(entry.receive_timestamp))
                if len(chunks) >= count:
                    break
        return chunks[:count][::-1]

    async def close(self) -> None:
        await super().close()
        await self._client.close()

    def _pages(
        self, wanted: Sequence[tuple[TaskLog, int]], order: str, size: int
    ) -> AsyncGenerator[Message, None]:
        return self._client.pages(
            "ListLogEntries",
            resourceNames=[f"projects/{self._project}"],
            filter=self._filter(wanted),
            orderBy=f"timestamp {order}",
            pageSize=size,
        )

    def _filter(self, wanted: Sequence[tuple[TaskLog, int]]) -> str:
        choices = []
        for log, since_ns in wanted:
            new = f"timestamp>={_quoted(since_ns)}"
            if log.received_ns:
                new = f"({new} OR receiveTimestamp>{_quoted(log.received_ns)})"
            choices.append(f'(labels.task_id:"{log.task}" AND {new})')
        earliest = min(max(log.created_ns, since_ns - _LOOK_BACK_NS) for log, since_ns in wanted)
        rules = [
            'log_id("batch_task_logs")',
            f"timestamp>={_quoted(earliest)}",
            f"({' OR '.join(choices)})",
        ]
        if wanted[0][0].settled_only:
            rules.append(f"timestamp<={_quoted(time.time_ns() - _SETTLE_NS)}")
        return " AND ".join(rules)


def read_entry(entry: Message) -> LogChunk:
    """An entry is one line. Batch has parsed a line that was a JSON object."""
    if not (time_ns := nanoseconds(entry.timestamp)):
        raise BackendUnavailableError("Cloud Logging sent an entry without a time")
    text = entry.text_payload.removesuffix("\n")
    if entry.HasField("json_payload"):
        json_format = importlib.import_module("google.protobuf.json_format")
        try:
            fields = json.loads(json_format.MessageToJson(entry.json_payload), parse_float=_number)
        except (json_format.Error, ValueError) as error:
            fields = {"unreadable": str(error)}
        # Cursors count bytes, so the text must be the same at every read.
        text = json.dumps(fields, ensure_ascii=False, sort_keys=True)
    return LogChunk(text.encode(errors="replace") + b"\n", None, time_ns)


def _number(text: str) -> float:
    """Cloud Logging keeps every number as a float, so turn whole ones back into integers."""
    return int(value) if (value := float(text)).is_integer() else value


def _task_of(entry: Message) -> str:
    named = _TASK.search(entry.labels.get("task_id", ""))
    return named[0] if named else ""


def _quoted(time_ns: int) -> str:
    seconds, nanos = divmod(min(time_ns, 2**33 * 10**9), 10**9)
    return f'"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{nanos:09}Z"'
