"""Copies of the logs that were deleted with their pods, or rotated. `shell/logs.sh` makes them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

from asyncjobx import AppStatus, OutputError
from asyncjobx.plugins import FolderOutputs, LogChunk, LogEnd, LogGap, LogItem, OutputFile
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.read.apps import App

LocateOutputs = Callable[[str, AppStatus], Awaitable[str]]
_NAME = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})\.([0-9a-f-]+)")  # index, attempt, the pod's uid
_CHUNK = 256 * 1024
_ONLY_END = "its pod was deleted, and only the end of its log is left"
_CUT_SHORT = "its pod was deleted, and the copy of its log was not finished"


@dataclass(frozen=True)
class LogCopy:
    role: str
    replica: int
    attempt: int
    pod_uid: str
    whole: bool
    content: bytes | tuple[FolderOutputs, OutputFile]
    """The end of the log, or the file that has its start."""

    @property
    def stored(self) -> bool:
        """Whether it is in the output folder."""
        return not isinstance(self.content, bytes)

    async def read(self) -> AsyncGenerator[LogItem, None]:
        if isinstance(data := self.content, bytes):
            if not self.whole:
                yield LogGap(_ONLY_END)
                data = data.partition(b"\n")[2] or data  # the first line is cut
            yield LogChunk(data, 0)
        else:
            (folder, file), offset = data, 0
            async with contextlib.aclosing(folder.read([file])) as pieces:
                async for _, piece in pieces:
                    for start in range(0, len(piece), _CHUNK):
                        yield LogChunk(piece[start : start + _CHUNK], offset + start)
                    offset += len(piece)
            if not self.whole or offset < file.size:
                yield LogGap(_CUT_SHORT)
        yield LogEnd()


def held_copies(app: App | None) -> list[LogCopy]:
    """From the termination messages of the pods that are left."""
    return [
        LogCopy(*origin, held.whole, held.data)
        for pod in (app.pods if app else ())
        for held in pod.held_logs
        if app and (origin := _origin(app, held.name))
    ]


async def stored_copies(app: App, status: AppStatus, locate: LocateOutputs | None) -> list[LogCopy]:
    """From the output folder, if this machine can read that."""
    if not (app.roots[0].supervised and status.output_dir and locate):
        return []
    try:
        folder = FolderOutputs(f"{await locate(app.roots[0].app_id, status)}/{schema.LOG_FOLDER}")
        files = {file.path: file for file in await folder.list() if file.target is None}
    except OutputError:  # readers are told of the gaps that remain
        return []
    return [
        LogCopy(*origin, f"{name}.whole" in files, (folder, file))
        for path, file in files.items()
        if (name := path.removesuffix(".log")) != path and (origin := _origin(app, name))
    ]


def _origin(app: App, name: str) -> tuple[str, int, int, str] | None:
    """The role, replica, attempt and pod that a copy of this name is of."""
    places = app.summary.replicas()
    if not (found := _NAME.fullmatch(name)) or int(found[1]) >= len(places):
        return None
    return *places[int(found[1])], int(found[2]), found[3]
