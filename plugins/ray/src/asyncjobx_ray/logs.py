"""Serves each replica's streams from the job's one log, which Ray only gives from its start."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterator
from typing import NamedTuple

import anyio

from asyncjobx import AppStatus, AsyncJobXError, BackendError, Stream, UnknownAppError
from asyncjobx.plugins import LogChunk, LogEnd, LogGap, LogItem, LogRequest, LogSource
from asyncjobx_ray.client import Client
from asyncjobx_ray.driver.formats import attempt_name
from asyncjobx_ray.frames import Demultiplexer, LogReply
from asyncjobx_ray.replies import start_ms
from asyncjobx_ray.spool import Spool

# The head has 100 connections to its job agent, for sockets, submits and stops alike.
_MAX_SOCKETS = 32
_MAX_DOWNLOADS = 4
_LINGER = 10.0  # seconds that a feed outlives its last reader
_LARGE = 1024 * 1024  # a longer log is downloaded more rarely, and its socket is preferred
_SOCKET_LAG = 4.0
_STREAMS = {"out": Stream.STDOUT, "err": Stream.STDERR}


class _Ref(NamedTuple):
    run: int
    uid: str | None
    app_ended: bool


class _Feed:
    """One run's log so far. Its socket and download are plain tasks, as they outlive a reader."""

    def __init__(self, app_id: str, run: int) -> None:
        self.app_id = app_id
        self.run = run
        self.spool = Spool()
        self.readers = 0
        self.expiry: asyncio.TimerHandle | None = None
        self.socket: asyncio.Task[None] | None = None
        self.socket_due = 0.0
        self.download: asyncio.Task[AsyncJobXError | None] | None = None
        self.downloaded = float("-inf")
        """When the last whole download began."""
        self.listed = time.monotonic()
        """When its sources were last asked for. A read gives at least what there was by then."""
        self.app_ended = False
        self.changed = asyncio.Event()

    async def take(self, grown: list[tuple[str, int, bytes]]) -> None:
        for item in grown:
            self.spool.add(*item)
        self.wake()
        await self.spool.flush()
        await asyncio.sleep(0)

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def tasks(self) -> list[asyncio.Task[object]]:
        return [task for task in (self.socket, self.download) if task]


class Logs:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._feeds: dict[tuple[str, int], _Feed] = {}
        self._sockets = 0
        self._downloads = asyncio.Semaphore(_MAX_DOWNLOADS)

    def sources(self, app_id: str, status: AppStatus) -> list[LogSource]:
        ref = _Ref(start_ms(status), status.uid, status.is_terminal())
        if feed := self._feeds.get((app_id, ref.run)):
            feed.listed, feed.app_ended = time.monotonic(), ref.app_ended
        return [
            LogSource(f"{attempt_name(r.role, r.id, n)} {word}", r.role, r.id, n, stream, ref)
            for role in status.roles
            for r in role.replicas
            for n in range(r.attempt + 1 if r.hostname else 0)
            for word, stream in _STREAMS.items()
        ]

    async def read(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        """A source gives only the lines below its own run's heading, whoever has the id by now."""
        if request.uid not in (None, request.source.ref.uid):
            raise UnknownAppError(request.app_id)
        key, offset = request.source.key, request.offset
        ending = f"{key.rpartition(' ')[0]} end"
        with self._feed(request.app_id, request.source.ref.run) as feed:
            while True:
                if not request.follow:
                    await self._catch_up(feed, ending)
                changed, whole, size = feed.changed, feed.spool.size(ending), feed.spool.size(key)
                if request.last_bytes is not None:
                    offset = max(offset, size - request.last_bytes)
                while offset < size:
                    data = await feed.spool.read(key, offset)
                    yield [LogChunk(data, offset)]
                    offset += len(data)
                if whole:
                    yield LogEnd()
                    return
                if not request.follow:
                    if feed.app_ended or request.source.ref.app_ended:
                        yield LogGap("the job's driver died, or Ray no longer has its log")
                    return
                await self._await_change(feed, changed)

    async def close(self) -> None:
        tasks = [task for feed in self._feeds.values() for task in feed.tasks()]
        for feed in list(self._feeds.values()):
            self._drop(feed)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _catch_up(self, feed: _Feed, ending: str) -> None:
        # A socket that is further behind than its usual lag is slower than a download.
        with anyio.move_on_after(_SOCKET_LAG if feed.spool.total > _LARGE else 0):
            while feed.app_ended and feed.socket and not feed.spool.size(ending):
                await feed.changed.wait()
        wanted = feed.listed
        while not feed.spool.size(ending) and feed.downloaded < wanted:
            await self._download(feed)

    async def _await_change(self, feed: _Feed, changed: asyncio.Event) -> None:
        now = time.monotonic()
        if not feed.socket and self._sockets < _MAX_SOCKETS and now >= feed.socket_due:
            self._sockets += 1
            feed.socket = asyncio.create_task(self._listen(feed))
            feed.socket.add_done_callback(lambda _: self._hang_up(feed))
        if feed.socket:
            await changed.wait()
        elif (wait := feed.downloaded + _pause(feed) - now) > 0:
            with anyio.move_on_after(wait):
                await changed.wait()
        else:  # no socket is free, or a proxy lets none through
            await self._download(feed)

    async def _listen(self, feed: _Feed) -> None:
        log = Demultiplexer(feed.run)
        with contextlib.suppress(BackendError):  # the download that follows reports the error
            async with contextlib.aclosing(self._client.tail(feed.app_id)) as texts:
                async for text in texts:
                    await feed.take(log.feed(text))

    def _hang_up(self, feed: _Feed) -> None:
        self._sockets -= 1
        feed.socket, feed.socket_due = None, time.monotonic() + _pause(feed)
        feed.wake()

    async def _download(self, feed: _Feed) -> None:
        """Readers share a download, and it goes on if one of them leaves."""
        if feed.download is None or feed.download.done():
            feed.download = asyncio.create_task(self._fetch(feed))
        if error := await asyncio.shield(feed.download):
            raise error

    async def _fetch(self, feed: _Feed) -> AsyncJobXError | None:
        reply, log = LogReply(), Demultiplexer(feed.run)
        try:
            async with self._downloads, contextlib.aclosing(self._client.log(feed.app_id)) as body:
                began = time.monotonic()
                async for data in body:
                    await feed.take(log.feed(reply.feed(data)))
            reply.finish()
        except AsyncJobXError as error:
            return error
        feed.downloaded = began
        return None

    @contextlib.contextmanager
    def _feed(self, app_id: str, run: int) -> Iterator[_Feed]:
        feed = self._feeds.get((app_id, run)) or _Feed(app_id, run)
        self._feeds[app_id, run] = feed
        if feed.expiry:
            feed.expiry.cancel()
        feed.readers += 1
        try:
            yield feed
        finally:
            feed.readers -= 1
            if not feed.readers and self._feeds.get((app_id, run)) is feed:
                feed.expiry = asyncio.get_running_loop().call_later(_LINGER, self._drop, feed)

    def _drop(self, feed: _Feed) -> None:
        del self._feeds[feed.app_id, feed.run]
        for pending in [feed.expiry, *feed.tasks()]:
            if pending:
                pending.cancel()
        feed.spool.close()


def _pause(feed: _Feed) -> float:
    return 2 + feed.spool.total / _LARGE
