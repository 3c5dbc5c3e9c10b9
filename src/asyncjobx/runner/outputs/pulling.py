"""Copies a run's outputs to this machine."""

from __future__ import annotations

import asyncio
import contextlib
import fnmatch
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from asyncjobx.model.errors import OutputError
from asyncjobx.plugins.contracts.outputs import OutputFile, Piece, place_outputs
from asyncjobx.plugins.contracts.workspace import Progress
from asyncjobx.plugins.kit.pacing import retrying
from asyncjobx.runner.outputs.destination import Destination
from asyncjobx.runner.outputs.storage import RunOutputs
from asyncjobx.runner.tasks import shielded

T = TypeVar("T")
_BATCH_BYTES = 1 << 20
_BATCH_PIECES = 256  # small files share one trip to a thread


async def pull(run: RunOutputs, to: Path, include: Sequence[str], progress: Progress) -> Path:
    destination = Destination(to, run.app_id, run.status)

    async def on_disk(step: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.to_thread(step, *arguments)
        except OSError as error:
            raise OutputError(f"cannot write to {destination.folder}: {error}") from error

    async def copy_what_is_missing() -> None:
        files = await asyncio.to_thread(_chosen, await run.list(), include)
        try:
            if missing := await on_disk(destination.prepare, files):
                await copy(missing)
        finally:
            with shielded():  # a second cancel may end the wait, but not the work
                await asyncio.shield(on_disk(destination.discard))

    async def copy(files: Sequence[OutputFile]) -> None:
        label, done, total = f"pulling {run.app_id}", 0, sum(file.size for file in files)

        async def write(batch: list[Piece]) -> None:
            nonlocal done
            await on_disk(destination.write, batch)
            done += sum(len(data) for _, data in batch)
            progress(label, min(done, total), total)

        async with contextlib.aclosing(run.read(files)) as pieces:
            batch, is_last = await _next_batch(pieces)
            while not is_last:  # one batch is written while the next one arrives
                writing = asyncio.create_task(write(batch))
                try:
                    await asyncio.sleep(0)  # pieces that are already here would not let it start
                    batch, is_last = await _next_batch(pieces)
                finally:
                    with shielded():
                        await writing
        await on_disk(functools.partial(destination.write, is_last=True), batch)
        progress(label, total, total)

    await retrying(copy_what_is_missing)
    if paths := [*destination.in_the_way]:
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        raise OutputError(
            f"{', '.join(paths[:3])}{more} in {destination.folder} stayed as you had it, since no "
            "pull left it so; move it away, or pull somewhere else. All other outputs were copied"
        )
    return destination.folder


async def _next_batch(pieces: AsyncIterator[Piece]) -> tuple[list[Piece], bool]:
    """With whether it is the last."""
    batch, size = [], 0
    async for piece in pieces:
        batch.append(piece)
        size += len(piece[1])
        if size >= _BATCH_BYTES or len(batch) == _BATCH_PIECES:
            return batch, False
    return batch, True


def _chosen(files: Sequence[OutputFile], include: Sequence[str]) -> list[OutputFile]:
    """A glob may match a file's path or name, or those of a folder that it is in."""
    for file in files:
        if "\0" in file.path or {"", ".", ".."} & set(file.path.split("/")):
            raise OutputError(f"the backend lists {file.path!r}, which is no output's path")
    globs = [glob.removeprefix("./").rstrip("/") for glob in include]

    def matches(file: OutputFile) -> bool:
        names = file.path.split("/")
        paths = {"/".join(names[:depth]) for depth in range(1, len(names) + 1)}
        return any(fnmatch.filter({*names, *paths}, glob) for glob in globs)

    own = place_outputs(file for file in files if not file.is_internal)
    return [file for file in own if not globs or matches(file)]
