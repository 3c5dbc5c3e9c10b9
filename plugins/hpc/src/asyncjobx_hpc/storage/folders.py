"""The job folders and workspaces on the cluster's shared file system."""

from __future__ import annotations

import os
import shlex
import tarfile
import time
from typing import IO
from weakref import WeakValueDictionary

import anyio

from asyncjobx import BackendRefusedError, BackendUnavailableError, WorkspaceError
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.shells import ReplyLostError, Result, Shells

_NO_FOLDER = 44  # see `enter` in scripts/login.sh


class JobFolders:
    def __init__(self, shells: Shells, location: Location, scheduler: str) -> None:
        self._shells = shells
        self._root = location.path(scheduler)
        self._uploads = location.path("uploads")
        self._uploading: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._exists = False
        self.job_dir = ""
        """As an absolute path on the cluster, once `run` has found the job folders."""

    async def run(self, *commands: str) -> list[Result | None]:
        """Run commands among the job folders. None where nothing was ever submitted here."""
        existed = self._exists
        asked = commands if existed else (*commands, 'printf %s "$job_dir"')
        results = await self._shells.run(*map(self.inside, asked))
        if all(result.code != _NO_FOLDER for result in results):
            if not existed and not results[-1].code:
                self._exists, self.job_dir = True, os.fsdecode(results[-1].output)
        elif existed:  # Answering "no such app" here would report every job as gone.
            raise self.gone()
        elif results[-1].code != _NO_FOLDER:  # a first submit has made the folder just now
            return await self.run(*commands)
        return [None if r.code == _NO_FOLDER else r for r in results[: len(commands)]]

    def inside(self, command: str) -> str:
        return f"enter {self._root}\n{command}"

    async def run_outside(self, command: str) -> Result:
        [result] = await self._shells.run(command)
        return result

    async def create_and_run(self, command: str) -> Result:
        create = f"[ -d {self._root} ] || mkdir -p {self._root} || exit"
        return await self.run_outside(f"{create}\n{self.inside(command)}")

    def gone(self) -> BackendUnavailableError:
        return BackendUnavailableError(f"{self._root} is gone: is its file system mounted?")

    async def do(self, command: str) -> str | None:
        [result] = await self.run(command)
        if result and result.code:
            raise BackendRefusedError(result.complaint)
        return result.text if result else None

    async def upload(self, digest: str, directory: str) -> None:
        """Put a snapshot on the cluster, unless it is there. Concurrent callers share a lock.

        It runs in the caller's task, since `directory` may be removed once its submit has ended.
        """
        try:
            async with self._uploading.setdefault(digest, anyio.Lock()):
                await self._upload(digest, directory)
        except ReplyLostError as error:
            raise BackendUnavailableError(str(error)) from error

    async def _upload(self, digest: str, directory: str) -> None:
        name, parent = shlex.quote(digest), self._uploads
        found = await self.create_and_run(
            f"find_upload {name} && exit\n"
            f'mkdir -p -m 700 {parent} && cd {parent} && printf %s "$PWD"'
        )
        if found.code:
            raise WorkspaceError(f"cannot make the folder for workspaces: {found.complaint}")
        if not found.output:
            return
        archive = f"{os.fsdecode(found.output)}/.{os.urandom(8).hex()}.tar"
        async with anyio.TemporaryFile("w+b") as local:
            size = await anyio.to_thread.run_sync(_pack, directory, local.wrapped)
            if error := await self._shells.put(local, size, archive):
                raise WorkspaceError(f"cannot upload the workspace: {error.splitlines()[0]}")
        result = await self.run_outside(f"unpack {shlex.quote(archive)} {name}")
        if result.code:
            raise WorkspaceError(f"cannot unpack the workspace: {result.complaint}")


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
