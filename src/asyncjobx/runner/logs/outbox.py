"""The queue between the tasks that follow apps and the one reader of a stream."""

from __future__ import annotations

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.model.events import Notice
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.contracts.logs import LogSource
from asyncjobx.runner.logs.splitter import Block
from asyncjobx.runner.statuses import packing
from asyncjobx.runner.statuses.packing import Packed
from asyncjobx.runner.throttle import Throttle

_FULL = 1024 * 1024
_BLOCK_OVERHEAD = 400


class Parcel(NamedTuple):
    """Lines that stay bytes until the reader gets to them."""

    handle: str
    source: LogSource
    block: Block


@dataclass(slots=True)
class StatusSlot:
    """A queued status, which a newer one overwrites for as long as it is `open`."""

    status: Packed
    open: bool


Item = Parcel | StatusSlot | Notice


class Outbox:
    """Putting never waits, so a producer can be cancelled anywhere."""

    def __init__(self) -> None:
        self.backpressure = Throttle()
        """Producers wait for it before each read. It is paused while the outbox is full."""
        self.failure: AsyncJobXError | None = None
        """The last error that cut a read short. The reader has been told with a `gap` notice."""
        self._items: deque[Item] = deque()
        self._size = 0
        self._readable = asyncio.Event()

    def put(self, item: Item) -> None:
        self._items.append(item)
        if type(item) is Parcel:
            self._size += len(item.block.data) + _BLOCK_OVERHEAD
            if self._size >= _FULL:
                self.backpressure.pause()
        self._readable.set()

    def compact(self, status: AppStatus) -> Packed:
        """The status for a slot: packed, if the reader is far behind."""
        return packing.pack(status) if len(self._items) > packing.KEPT_WHOLE else status

    def take(self) -> Item | None:
        if not self._items:
            return None
        item = self._items.popleft()
        if type(item) is Parcel:
            self._size -= len(item.block.data) + _BLOCK_OVERHEAD
            if self._size < _FULL // 2:
                self.backpressure.resume()
        elif type(item) is StatusSlot:
            item.open = False
        return item

    async def changed(self) -> None:
        self._readable.clear()
        await self._readable.wait()

    def wake(self) -> None:
        self._readable.set()
