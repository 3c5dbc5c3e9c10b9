"""CloudWatch Logs, where both services put a container's output."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncGenerator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from asyncjobx import BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import (
    HttpRefusedError,
    LogChunk,
    LogRequest,
    SharedLogs,
    ignoring,
    int_at,
    retrying,
    text_at,
    together,
)
from asyncjobx_aws.client import Client, required_list
from asyncjobx_aws.options import AwsOptions

_MS = 1_000_000  # nanoseconds
# How late an event may arrive. A later one is found only with the next event, or at the end.
_LATENESS_NS = 30 * 10**9
_READABLE_WITHIN_NS = 5 * 10**9  # From arrival to search results, with a margin for clock skew.
_PAGE_EVENTS = 10_000
_NOT_FOUND = "ResourceNotFoundException"


@dataclass
class LogStream:
    """A `LogSource.ref`. Make one for each `log_sources` call: it holds one reader's progress."""

    group: str
    name: str
    followed_to_ns: int = 0
    settled_ns: int | None = None
    """In a followed read, events that arrived before this time were visible to every page."""
    past_first_page: bool = False

    def may_take(self, event: object) -> bool:
        """Whether the event is safe to deliver now, or must wait for the next search.

        A host uploads several seconds of lines at once. If they arrive between two pages, the
        search has already passed the first of them, and delivering the rest would lose those.
        """
        if self.settled_ns is None or not self.past_first_page:
            return True
        return (int_at(event, "ingestionTime") or 0) * _MS < self.settled_ns


class CloudWatch(SharedLogs[LogStream]):
    def __init__(self, region: str, options: AwsOptions) -> None:
        super().__init__(logs_per_search=100)
        self._client = Client("logs", region, options)

    async def logs(self, request: LogRequest) -> AsyncGenerator[list[LogChunk], None]:
        log: LogStream = request.source.ref
        since, began = request.since_ns or 0, time.time_ns()
        # A shared search starts at its oldest position, so a quiet log would make it fetch the
        # other logs' old events again. Such a log first checks whether it has anything new.
        recently = log.followed_to_ns - _LATENESS_NS
        if not request.follow or since >= recently or await self._has_events(log, recently):
            log.settled_ns = began - _READABLE_WITHIN_NS if request.follow else None
            log.past_first_page = False
            async with contextlib.aclosing(self.read(log, since, request.last_lines)) as pieces:
                async for piece in pieces:
                    yield piece
        if request.follow:
            log.followed_to_ns = began

    def group(self, log: LogStream, since_ns: int) -> Hashable:
        return log.group, since_ns // (2 * _LATENESS_NS)

    async def search(
        self, wanted: Sequence[tuple[LogStream, int]]
    ) -> AsyncGenerator[list[tuple[int, LogChunk]], None]:
        first, start = min(wanted, key=lambda ask: ask[1])
        places: dict[str, list[int]] = {}
        for index, (log, _) in enumerate(wanted):
            places.setdefault(log.name, []).append(index)
        alone = len(places) == 1
        pages = self._one(first, start) if alone else self._many(first.group, [*places], start)
        async with contextlib.aclosing(pages):
            async for page in pages:
                found = []
                for event in required_list(page, "events"):
                    name = first.name if alone else text_at(event, "logStreamName")
                    takers = (i for i in places.get(name, ()) if wanted[i][0].may_take(event))
                    found += [(index, read_event(event)) for index in takers]
                for log, _ in wanted:
                    log.past_first_page = True
                yield found

    async def read_last(self, log: LogStream, since_ns: int, count: int) -> list[LogChunk] | None:
        reply = await self._get(log, since_ns, limit=count) if count <= _PAGE_EVENTS else None
        events = required_list(reply, "events") if reply else []
        # A short page does not mean a short log.
        return [read_event(event) for event in events] if len(events) == count else None

    async def streams(self, group: str, prefix: str) -> dict[str, int]:
        """The names with that prefix, each with its time of creation in milliseconds."""
        wanted: dict[str, Any] = {"logGroupName": group, "logStreamNamePrefix": prefix}
        with ignoring(_NOT_FOUND):
            streams, _ = await self._client.items("DescribeLogStreams", "logStreams", **wanted)
            return {text_at(s, "logStreamName"): int_at(s, "creationTime") or 0 for s in streams}
        return {}

    async def delete(self, logs: Sequence[LogStream]) -> None:
        """Retries, because the job is already gone and a second `delete` would not get here."""
        try:
            await retrying(lambda: together(self._if_there("DeleteLogStream", log) for log in logs))
        except BackendRefusedError as error:
            raise BackendRefusedError(
                f"the job is deleted, but its logs stay: {error}. "
                "Delete it again to have the home forget it too"
            ) from error

    async def close(self) -> None:
        await super().close()
        await self._client.close()

    async def _has_events(self, log: LogStream, since_ns: int) -> bool:
        afresh = LogStream(log.group, log.name)
        async with contextlib.aclosing(self.read(afresh, since_ns)) as pieces:
            async for piece in pieces:
                if piece:
                    return True
        return False

    async def _one(self, log: LogStream, since_ns: int) -> AsyncGenerator[dict[str, Any], None]:
        token: dict[str, str] = {}
        while reply := await self._get(log, since_ns, startFromHead=True, **token):
            yield reply
            # Pages can be empty midway. The end is where the token stays the same.
            following = text_at(reply, "nextForwardToken")
            if not following or following == token.get("nextToken"):
                return
            token = {"nextToken": following}

    async def _many(
        self, group: str, names: list[str], since_ns: int
    ) -> AsyncGenerator[dict[str, Any], None]:
        wanted = {"logGroupName": group, "logStreamNames": names, "startTime": since_ns // _MS}
        try:
            async for page in self._client.pages("FilterLogEvents", **wanted):
                yield page
        except HttpRefusedError as error:  # a stream is not there yet, or the role may not search
            raise LookupError from error

    async def _get(self, log: LogStream, since_ns: int, **more: Any) -> dict[str, Any] | None:
        return await self._if_there("GetLogEvents", log, startTime=max(0, since_ns // _MS), **more)

    async def _if_there(self, operation: str, log: LogStream, **more: Any) -> dict[str, Any] | None:
        stream = {"logGroupName": log.group, "logStreamName": log.name}
        with ignoring(_NOT_FOUND):
            return await self._client.call(operation, **stream, **more)
        return None


def read_event(event: object) -> LogChunk:
    """An event is one line, without its end."""
    timestamp = int_at(event, "timestamp")
    if timestamp is None or timestamp <= 0:
        raise BackendUnavailableError("CloudWatch Logs sent an event without a time")
    return LogChunk(
        text_at(event, "message").encode(errors="replace") + b"\n", None, timestamp * _MS
    )
