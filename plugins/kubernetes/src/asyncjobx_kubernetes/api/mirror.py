"""A copy of one kind's objects, kept current by a list and a watch."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable

from asyncjobx import AsyncJobXError
from asyncjobx.plugins import Backoff, HttpUnavailableError, dict_at, list_at, text_at
from asyncjobx_kubernetes.api.client import Client, failure, is_inaccessible
from asyncjobx_kubernetes.read.fields import count_at, decode
from asyncjobx_kubernetes.read.objects import read_object
from asyncjobx_kubernetes.read.records import Record, Workload
from asyncjobx_kubernetes.schema import Kind

Table = dict[str, dict[str, Record]]
"""Records by app id and uid."""
_WATCH_SECONDS = 50  # shorter than our read timeout, and than most load balancers'
_INACCESSIBLE_PAUSE = 60
_REMEMBERED_DELETIONS = 1000


async def list_records(client: Client, kind: Kind, selector: str) -> tuple[Table, str]:
    """The matching objects, and the version to watch from."""
    table: Table = {}
    version = ""
    async with contextlib.aclosing(client.pages(kind, {"labelSelector": selector})) as pages:
        async for page in pages:
            version = text_at(page, "metadata", "resourceVersion")
            for item in list_at(page, "items"):
                record = read_object(kind, item)
                table.setdefault(record.app_id, {})[record.uid] = record
    return table, version


class Mirror:
    def __init__(
        self, client: Client, kind: Kind, selector: str, changed: Callable[[Iterable[str]], None]
    ) -> None:
        self.table: Table = {}
        self.deleted: deque[Workload] = deque(maxlen=_REMEMBERED_DELETIONS)
        """The last state of the apps' own workloads that the watch saw deleted."""
        self.synced = False
        """Whether the table is up to date: it is being watched, or the kind is inaccessible."""
        self.last_heard = 0.0
        """When the server last sent anything, by `time.monotonic`."""
        self.started = asyncio.Event()
        self._client = client
        self._kind = kind
        self._selector = selector
        self._changed = changed
        self._version = ""

    async def run(self) -> None:
        backoff, slow = Backoff(0.2, 10), Backoff(2, _INACCESSIBLE_PAUSE)
        while True:
            began = time.monotonic()
            try:
                if not self._version:
                    await self._list()
                await self._watch()
                if time.monotonic() - began > 1:
                    backoff.reset()
                    continue
                pause = backoff.delay()
                self.synced = False
            except AsyncJobXError as error:
                was_synced = self.synced
                # If only the watch is refused, the table holds a list that is going stale.
                self.synced = is_inaccessible(error) and not self._version and not self.table
                if not (isinstance(error, HttpUnavailableError) and error.status == 429):
                    self._version = ""  # expired, or from a server that has since been restored
                if was_synced and not self.synced:
                    self._changed(self.table)
                    if time.monotonic() - began > 1:
                        backoff.reset()
                pause = slow.delay() if is_inaccessible(error) else backoff.delay(error)
            self.started.set()
            await asyncio.sleep(pause)

    async def _list(self) -> None:
        table, self._version = await list_records(self._client, self._kind, self._selector)
        before, self.table, self.synced = self.table, table, False
        if self.started.is_set():
            self._changed(before.keys() | table.keys())

    async def _watch(self) -> None:
        query: dict[str, str | int] = {
            "labelSelector": self._selector,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": _WATCH_SECONDS,
        }
        path = self._client.path(self._kind)
        async with self._client.open("GET", path, query=query, purpose="stream") as response:
            self.synced, self.last_heard = True, time.monotonic()
            self.started.set()
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                self.last_heard = time.monotonic()
                for line in filter(None, lines):
                    self.apply(line)
                await asyncio.sleep(0)  # reading does not pause while data is waiting

    def apply(self, line: bytes) -> None:
        event = decode(line)
        action, data = text_at(event, "type"), dict_at(event, "object")
        if action == "ERROR":
            raise failure(self._client.server, count_at(data, "code") or 500, line)
        self._version = text_at(data, "metadata", "resourceVersion") or self._version
        if action not in ("ADDED", "MODIFIED", "DELETED"):
            return
        record = read_object(self._kind, data)
        records = self.table.setdefault(record.app_id, {})
        before = records.pop(record.uid, None)
        if action != "DELETED":
            records[record.uid] = record
        elif not records:
            del self.table[record.app_id]
        if action == "DELETED" and isinstance(record, Workload) and record.summary:
            self.deleted.append(record)
        if action == "DELETED" or record != before:
            self._changed([record.app_id])
