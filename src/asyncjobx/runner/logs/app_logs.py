"""Gathers the logs of one app: finds its sources as they appear, and has each of them read."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable, Iterable

from asyncjobx.model.errors import AsyncJobXError, BackendUnavailableError, UnsupportedError
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.contracts.logs import LogSource
from asyncjobx.plugins.kit.pacing import Backoff
from asyncjobx.runner.logs.attempts import AttemptQueues, stream_key
from asyncjobx.runner.logs.source_reader import (
    DRAIN_TIMEOUT,
    PackedReader,
    Reading,
    SourceReader,
)
from asyncjobx.runner.logs.splitter import START, Position
from asyncjobx.runner.logs.tail import find_tail
from asyncjobx.runner.tasks import translated

DELETED_LOGS = "lines may be missing: the app was deleted"
_MAX_SEQUENTIAL = 16  # up to this many sources are read one after another, in a fixed order

PackedLogs = tuple[str | None, tuple[str, ...], tuple[str, ...], *tuple[PackedReader, ...]]
"""The run's uid, the notices given, the keys of the sources seen, and the idle readers."""


class AppLogs:
    """Calls `on_end` when all lines are in the outbox. With `follow`, that is after the app's end.

    Between changes of status it has no task.
    """

    def __init__(
        self,
        reading: Reading,
        on_end: Callable[[], None],
        *,
        follow: bool,
        positions: dict[str, Position] | None = None,
    ) -> None:
        self.ended = False
        self.status: AppStatus
        """The latest. Reading begins with the first `update`."""
        self.last = reading.query.last
        """The query's, until the tails are found and `positions` has them."""
        self.is_seeking = self.last is not None
        """Whether the first search for the tails is still to end. Its end wakes the outbox."""
        self._reading = reading
        self._on_end = on_end
        self._follows = follow
        self._positions = {} if positions is None else positions
        self._seen: set[str] = set()
        self._readers = AttemptQueues()
        self._outdated = self._busy = False
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._backoff: Backoff | None = None

    def update(self, status: AppStatus) -> None:
        self.status = status
        self._refresh_sources()

    def close(self) -> None:
        self.ended = True
        self._readers.close()
        if self._task:
            self._task.cancel()
        if self._timer:
            self._timer.cancel()

    def idle(self) -> list[asyncio.Future[None]] | None:
        """What each reader waits for, if only those futures or an `update` can wake this."""
        if self.ended or self._busy or (self._timer and not self._timer.cancelled()):
            return None
        futures = [reader.idle for reader in self._readers]
        return None if None in futures else list(filter(None, futures))

    def pack(self) -> PackedLogs:
        """Retire it while it is `idle`. The futures are left as they are, for `restore`."""
        readers = [reader.pack() for reader in self._readers]
        self.close()
        return self._reading.uid, self._reading.notified, tuple(self._seen), *readers

    def restore(self, packed: PackedLogs, futures: Iterable[asyncio.Future[None]]) -> None:
        """Go on where a packed one was. It has no `status` until its next `update`."""
        self._reading.uid, self._reading.notified, seen, *readers = packed
        self._seen, self.last, self.is_seeking = set(seen), None, False
        for reader, idle in zip(readers, futures, strict=True):
            self._readers.add(SourceReader.unpack(self._reading, reader, idle))

    def _refresh_sources(self) -> None:
        self._outdated = True
        if not self._busy:
            self._busy = True
            self._reading.outbox.backpressure.call(self._spawn)

    def _spawn(self) -> None:
        if not self.ended:
            self._task = self._reading.tasks.spawn(self._run())

    async def _run(self) -> None:
        try:
            while self._follows and not self.status.is_terminal():
                if not self._outdated:
                    self._busy, self._task = False, None
                    self._reading.went_idle()
                    return
                self._outdated = False
                await self._follow_new_sources()
            if self.status.is_terminal():
                await self._await_late_lines()
            await self._read_the_rest()
        except UnsupportedError as error:
            self._reading.notify("unsupported", str(error))
        except Exception as error:
            cause = self._reading.outbox.failure = translated(error, self._reading.backend.prefix)
            self._reading.notify("gap", f"lines may be missing: {cause}")
            self._readers.finish()
            await self._readers.join()
        self._task = None
        self.close()
        self._on_end()

    async def _follow_new_sources(self) -> None:
        pause = self._reading.backend.capabilities.log_source_interval
        try:
            for source in await self._new_sources():
                self._readers.add(self._reader(source, follow=True))
            self._backoff = None
        except UnsupportedError:
            raise
        except AsyncJobXError as error:
            self._reading.notify("unavailable", f"cannot find the logs: {error}")
            self._backoff = self._backoff or Backoff(0.5, 15)
            pause = self._backoff.delay(error)
        if self._timer:
            self._timer.cancel()
        if pause is not None:
            self._timer = asyncio.get_running_loop().call_later(pause, self._refresh_sources)

    async def _await_late_lines(self) -> None:
        wait = self._reading.backend.capabilities.log_lag
        if self.status.end_time:
            wait -= max(0, time.time() - self.status.end_time.timestamp())
        if wait <= 0:
            return
        with contextlib.suppress(BackendUnavailableError):  # the last listing tries harder
            for source in await self._new_sources():
                self._readers.add(self._reader(source, follow=True))
        await (self._readers.join(wait) if self._seen else asyncio.sleep(wait))

    async def _read_the_rest(self) -> None:
        deadline, backoff = time.monotonic() + DRAIN_TIMEOUT, Backoff(0.5, 4)
        while True:
            try:
                sources = await self._new_sources()
                break
            except BackendUnavailableError as error:
                if time.monotonic() > deadline:
                    raise
                await backoff.sleep(error)
        ended = self.status.is_terminal()
        sequential = len(sources) <= _MAX_SEQUENTIAL and not self._readers
        latest = {stream_key(source): source for source in sources}
        for source in sources:
            reader = self._reader(source, follow=False)
            if ended or latest[stream_key(source)] is not source:
                reader.finish()
            if sequential:
                await reader.read()
            else:
                self._readers.add(reader)
        if ended:
            self._readers.finish()
        await self._readers.join()

    async def _new_sources(self) -> list[LogSource]:
        try:
            return await self._find_new_sources()
        finally:
            if self.is_seeking:
                self.is_seeking = False
                self._reading.outbox.wake()

    async def _find_new_sources(self) -> list[LogSource]:
        backend, query = self._reading.backend, self._reading.query
        listed = await backend.call(
            backend.scheduler.log_sources, self._reading.app_id, self.status
        )
        sources = [s for s in listed if s.key not in self._seen and query.admits(s)]
        sources.sort(key=lambda source: source.attempt or 0)
        if any(map(query.cannot_narrow, sources)):
            self._reading.notify(
                "unsupported", "the backend mixes these lines with others; all are shown"
            )
        if self.last is not None:  # it limits only the lines that exist at the start
            streams: dict[Hashable, list[LogSource]] = {}
            for source in sources:
                streams.setdefault(stream_key(source), []).append(source)
            spawn, last = self._reading.tasks.spawn, self.last
            skips = [spawn(self._skip_to_tail(each, last)) for each in streams.values()]
            if failure := next(filter(None, await asyncio.gather(*skips)), None):
                raise failure
            self.last = None
        self._seen.update(source.key for source in sources)
        return sources

    async def _skip_to_tail(self, attempts: list[LogSource], wanted: int) -> AsyncJobXError | None:
        try:
            for source in reversed(attempts):
                ended = self.status.is_terminal() or source is not attempts[-1]
                position, found = await find_tail(self._reading, source, wanted, ended=ended)
                self._positions[source.key] = position
                wanted -= found
        except Exception as error:
            return translated(error, self._reading.backend.prefix)
        return None

    def _reader(self, source: LogSource, *, follow: bool) -> SourceReader:
        position = self._positions.get(source.key, START)
        return SourceReader(self._reading, source, position, follow=follow)
