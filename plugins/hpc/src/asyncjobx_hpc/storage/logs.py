"""Reads any number of log files with a few shared requests."""

from __future__ import annotations

import asyncio
import re
import shlex
from collections.abc import AsyncGenerator, Sequence

from asyncjobx import (
    AppState,
    AppStatus,
    AsyncJobXError,
    BackendRefusedError,
    BackendUnavailableError,
    Stream,
    UnknownAppError,
)
from asyncjobx.plugins import Batcher, LogChunk, LogGap, LogItem, LogRequest, LogSource
from asyncjobx_hpc.storage.folders import JobFolders
from asyncjobx_hpc.storage.records import read_records
from asyncjobx_hpc.transport.shells import Result

_CHUNK = 256 * 1024
_SUFFIXES = {Stream.STDOUT: "out", Stream.STDERR: "err"}
_SIZE = re.compile(r"^ *(\d{1,20}) (\S+)$", re.MULTILINE | re.ASCII)
_COMPLAINT = re.compile(r"^wc: '?([^\s:']+)'?: (.*)$", re.MULTILINE)


def sources_of(status: AppStatus) -> list[LogSource]:
    """File names follow from the status, so listing them costs no request."""
    return [
        LogSource(f"{role.role}.{replica.id}.{attempt}.{suffix}", role.role, replica.id, attempt, s)
        for role in status.roles
        for replica in role.replicas
        if replica.hostname or status.state is AppState.RUNNING
        for attempt in range(replica.attempt + 1)
        for s, suffix in _SUFFIXES.items()
    ]


class LogFiles:
    def __init__(self, folders: JobFolders, interval: float) -> None:
        self._folders = folders
        self._interval = interval
        self._size = Batcher(self._sizes, size=5000)
        self._read = Batcher(self._chunks, size=32)
        self._uid = Batcher(self._uids, size=1000)
        self._waiting: dict[asyncio.Future[int], tuple[str, int]] = {}
        self._sweeping: asyncio.Task[None] | None = None
        self._pause = interval

    async def read(self, request: LogRequest) -> AsyncGenerator[LogItem, None]:
        path, offset = f"{request.app_id}/logs/{request.source.key}", request.offset
        size = await self._size(path)
        if request.last_bytes is not None:
            offset = max(offset, size - request.last_bytes)
        if size == offset:
            _check_run(request, await self._uid(request.app_id))
        while True:
            if size < offset:
                _check_run(request, await self._uid(request.app_id))
                yield LogGap("its file was truncated or removed")
                offset = 0
            while offset < size:
                data, uid = await self._read((path, offset, min(size - offset, _CHUNK)))
                _check_run(request, uid)
                if not data or (request.uid and not uid):
                    raise BackendUnavailableError(f"cannot read {path}")
                yield [LogChunk(data, offset)]
                offset += len(data)
            if not request.follow:
                return
            size = await self._new_size(path, offset)

    async def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
            await asyncio.wait([self._sweeping])
        await self._size.close()
        await self._read.close()
        await self._uid.close()

    async def _new_size(self, path: str, size: int) -> int:
        future: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting[future] = path, size
        self._pause = self._interval
        # A plain task, because it serves every follower and must outlive this one.
        if self._sweeping is None or self._sweeping.done():
            self._sweeping = asyncio.create_task(self._sweep())
        try:
            return await future
        finally:
            del self._waiting[future]

    async def _sweep(self) -> None:
        """One request looks at every followed file, less often while none grows."""
        while self._waiting:
            await asyncio.sleep(self._pause)
            self._pause = min(self._pause * 1.3, self._interval * 8)
            if not (waiting := list(self._waiting.items())):
                return
            try:
                sizes = await self._sizes([path for _, (path, _) in waiting])
            except Exception as error:
                sizes = [error] * len(waiting)
            for (future, (_, known)), size in zip(waiting, sizes, strict=True):
                if future.done() or size == known:
                    continue
                if isinstance(size, Exception):
                    future.set_exception(size)
                else:
                    future.set_result(size)

    async def _sizes(self, paths: list[str]) -> list[int | Exception]:
        [result] = await self._folders.run(f"read_sizes {shlex.join(paths)}")
        return list(read_sizes(result.text, paths)) if result else [0] * len(paths)

    async def _uids(self, app_ids: list[str]) -> list[str | None]:
        [apps] = await self._folders.run(f"read_apps {shlex.join(set(app_ids))}")
        return _read_uids(apps, app_ids)

    async def _chunks(self, wanted: list[tuple[str, int, int]]) -> list[tuple[bytes, str | None]]:
        """Each chunk, with the uid that its id had just after the read, to detect a new run."""
        app_ids = [path.partition("/")[0] for path, _, _ in wanted]
        *results, apps = await self._folders.run(
            *(f"read_bytes {shlex.quote(path)} {at} {count}" for path, at, count in wanted),
            f"read_apps {shlex.join(set(app_ids))}",
        )
        chunks = [result.output if result and not result.code else b"" for result in results]
        return list(zip(chunks, _read_uids(apps, app_ids), strict=True))


def _read_uids(apps: Result | None, app_ids: Sequence[str]) -> list[str | None]:
    records = read_records(apps.text) if apps else {}
    return [records[app_id].uid if app_id in records else None for app_id in app_ids]


def _check_run(request: LogRequest, uid: str | None) -> None:
    if request.uid and uid and uid != request.uid:
        raise UnknownAppError(request.app_id)


def read_sizes(text: str, paths: Sequence[str]) -> list[int | AsyncJobXError]:
    """From the output of `wc -c`. A file that does not exist is empty."""
    sizes: dict[str, int | AsyncJobXError] = {path: int(size) for size, path in _SIZE.findall(text)}
    for path, cause in _COMPLAINT.findall(text):
        kind = BackendRefusedError if "denied" in cause else BackendUnavailableError
        sizes[path] = 0 if "No such file" in cause else kind(f"cannot read {path}: {cause}")
    unanswered = BackendUnavailableError(f"cannot read the logs' sizes: {text[-200:].strip()}")
    return [sizes.get(path, unanswered) for path in paths]
