"""A lane is one stream of one replica. Its attempts are read in order, and lanes side by side."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable

from asyncjobx.plugins.contracts.logs import LogSource
from asyncjobx.runner.logs.source_reader import SourceReader


def lane_of(source: LogSource) -> Hashable:
    if source.attempt is None or source.replica is None:
        return source.key  # nothing says that it replaces another
    return source.role, source.replica, source.stream


class Lanes:
    """Those of one app that have more to read."""

    def __init__(self) -> None:
        self._readers: dict[Hashable, list[SourceReader]] = {}
        self._emptied: asyncio.Future[None] | None = None

    def __bool__(self) -> bool:
        return bool(self._readers)

    def add(self, reader: SourceReader) -> None:
        lane = self._readers.setdefault(lane_of(reader.source), [])
        lane.append(reader)
        if len(lane) > 1:
            lane[-2].finish()
        else:
            reader.start(self._advance)

    def finish(self) -> None:
        for lane in self._readers.values():
            lane[-1].finish()

    async def join(self, timeout: float | None = None) -> None:
        if self._readers:
            self._emptied = asyncio.get_running_loop().create_future()
            await asyncio.wait([self._emptied], timeout=timeout)

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1][0].close()

    def _advance(self, ended: SourceReader) -> None:
        key = lane_of(ended.source)
        lane = self._readers[key]
        del lane[0]
        if lane:
            lane[0].start(self._advance)
            return
        del self._readers[key]
        if self._emptied and not self._readers:
            self._emptied.set_result(None)
            self._emptied = None
