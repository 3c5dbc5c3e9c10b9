"""The job folders and workspaces on the cluster's shared file system."""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import shlex
import tarfile
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Sequence
from typing import IO

import anyio

from asyncjobx import BackendRefusedError, BackendUnavailableError, WorkspaceError
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.shells import CHUNK, Environment, Reply, Result, Shells

_NO_FOLDER = 44  # see `enter` in scripts/login.sh


class JobFolders:
    def __init__(self, shells: Shells, location: Location, scheduler: str) -> None:
        self._shells = shells
        self._root = location.path(scheduler)
        self._uploads = location.path("uploads")
        self._uploading = anyio.Lock()
        self._streams = asyncio.Semaphore(2)
        self._exists = False
        self.job_dir = ""
        """As an absolute path on the cluster, once `run` has found the job folders."""
        self.cluster = ""
        self.marks: Sequence[str] = ()
        """The cluster's name and marks, once `Cluster.name` has learnt them."""

    async def run(self, *commands: str) -> list[Result | None]:
        """Run commands among the job folders. None where nothing was ever submitted here."""
        return [result async for result in self.results(*commands)]

    async def results(self, *commands: str) -> AsyncGenerator[Result | None, None]:
        """Like `run`, but the caller can work on one result while the next command runs."""
        probe = () if self._exists else ('printf %s "$job_dir"',)
        results = self._shells.results(*map(self._inside, (*probe, *commands)))
        async with contextlib.aclosing(results):
            found = await anext(results) if probe else None
            if found and not found.code:
                self._exists, self.job_dir = True, os.fsdecode(found.output)
            async for result in results:
                if found and found.code == _NO_FOLDER:  # even if a first submit has made it since
                    yield None
                elif result.code == _NO_FOLDER:  # "no such app" would report every job as gone
                    raise self.gone()
                else:
                    yield result

    def _inside(self, command: str) -> str:
        cluster = f"this_cluster={self.cluster} our_marks=({' '.join(self.marks)})"
        return f"{cluster}\nenter {self._root}\n{command}"

    async def run_outside(self, command: str) -> Result:
        [result] = await self._shells.run(command)
        return result

    async def create_and_run(self, command: str, environment: Environment | None = None) -> Result:
        create = f"[ -d {self._root} ] || mkdir -p {self._root} || exit"
        script = f"{create}\n{self._inside(command)}"
        [result] = await self._shells.run(script, environment=environment)
        return result

    def gone(self) -> BackendUnavailableError:
        return BackendUnavailableError(f"{self._root} is gone: is its file system mounted?")

    async def do(self, command: str) -> str | None:
        [result] = await self.run(command)
        if result and result.code:
            raise BackendRefusedError(result.complaint)
        return result.text if result else None

    @contextlib.asynccontextmanager
    async def stream(self, command: str, stdin: bytes) -> AsyncIterator[Reply]:
        """Run a command with much output among the job folders."""
        source = _chunks(anyio.wrap_file(io.BytesIO(stdin)))
        async with self._streams, self._shells.stream(self._inside(command), source) as reply:
            yield reply

    @contextlib.asynccontextmanager
    async def holding(self, take: str, release: str) -> AsyncIterator[None]:
        """Run `take` now, and `release` when the block ends or this process or its link does."""
        held = f"({self._inside(take)}) 2>&1; printf '\\0'; cat >/dev/null\n{self._inside(release)}"
        async with self._shells.stream(held, _chunks(anyio.wrap_file(io.BytesIO()))) as reply:
            if said := await reply.receive_until(b"\0", CHUNK):
                raise BackendRefusedError(Result(1, said).complaint)
            yield

    async def send(self, command: str, stdin: AsyncIterable[bytes]) -> Result:
        """Run a command with much input among the job folders, which must exist."""
        async with self._uploading, self._shells.stream(self._inside(command), stdin) as reply:
            return await reply.result()

    async def upload(self, digest: str, directory: str) -> None:
        """Put a snapshot on the cluster, unless it is there.

        It runs in the caller's task, since `directory` may be removed once its submit has ended.
        """
        name = shlex.quote(digest)
        async with self._uploading, anyio.TemporaryFile("w+b") as archive:
            if not (await self.create_and_run(f"find_upload {name}")).code:
                return
            size = await anyio.to_thread.run_sync(_pack, directory, archive.wrapped)
            command = f"receive_upload {self._uploads} {name} {os.urandom(8).hex()} {size} 2>&1"
            async with self._shells.stream(command, _chunks(archive)) as reply:
                result = await reply.result()
        if result.code:
            raise WorkspaceError(f"cannot upload the workspace: {result.complaint}")


async def _chunks(file: anyio.AsyncFile[bytes]) -> AsyncIterator[bytes]:
    while data := await file.read(CHUNK):
        yield data


def _pack(directory: str, archive: IO[bytes]) -> int:
    """Write a tar archive, rewind it, and return its size."""
    # A job's changes are detected by file times, which some file systems keep in whole seconds.
    latest = int(time.time()) - 2

    def backdated(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.mtime = min(member.mtime, latest)
        return member

    try:
        with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
            tar.add(directory, ".", filter=backdated)
        size = archive.tell()
        archive.seek(0)
    except OSError as error:
        raise WorkspaceError(f"cannot pack the workspace {directory}: {error}") from None
    return size
