"""Reads the attempts of each replica's stream in order, and different streams side by side."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Iterator

from asyncjobx.plugins.contracts.logs import LogSource
from asyncjobx.runner.logs.source_reader import SourceReader


def stream_key(source: LogSource) -> Hashable:
    """The same for all attempts of one stream of one replica."""
    if source.attempt is None or source.replica is None:
        return source.key  # nothing says that it replaces another source
    return source.role, source.replica, source.stream


class AttemptQueues:
    """An app's unfinished readers, in one queue for each stream. Only the first of each reads."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, list[SourceReader]] = {}
        self._emptied: asyncio.Future[None] | None = None

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[SourceReader]:
        return (reader for queue in self._queues.values() for reader in queue)

    def add(self, reader: SourceReader) -> None:
        queue = self._queues.setdefault(stream_key(reader.source), [])
        queue.append(reader)
        if len(queue) > 1:
            queue[-2].finish()
        else:
            reader.start(self._advance)

    def finish(self) -> None:
        for queue in self._queues.values():
            queue[-1].finish()

    async def join(self, timeout: float | None = None) -> None:
        if self._queues:
            self._emptied = asyncio.get_running_loop().create_future()
            await asyncio.wait([self._emptied], timeout=timeout)

    def close(self) -> None:
        while self._queues:
            self._queues.popitem()[1][0].close()

    def _advance(self, ended: SourceReader) -> None:
        key = stream_key(ended.source)
        queue = self._queues[key]
        del queue[0]
        if queue:
            queue[0].start(self._advance)
            return
        del self._queues[key]
        if self._emptied and not self._queues:
            self._emptied.set_result(None)
            self._emptied = None
