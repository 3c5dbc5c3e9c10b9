"""Puts workspaces on the host, as uploads of the same kind as a cluster's. See leases.sh."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
from collections.abc import Sequence
from importlib.resources import files

from asyncjobx import BackendError, BackendUnavailableError, WorkspaceError
from asyncjobx.plugins import Batcher
from asyncjobx_hpc import scripts
from asyncjobx_hpc.storage.folders import JobFolders
from asyncjobx_hpc.transport.location import Location
from asyncjobx_hpc.transport.shells import Result, Shells, Transport

_LEASES = (files(__package__) / "leases.sh").read_text()
_NO_UPLOAD = 48
_TRIES = 5  # a delete may remove an upload before the submit has its lease


class Workspaces:
    def __init__(self, transport: Transport, location: Location) -> None:
        self._shells = Shells(transport, f"{scripts.LOGIN}\n{_LEASES}")
        self._folders = JobFolders(self._shells, location, "ssh")
        self._uploads: dict[str, asyncio.Event] = {}  # those under way, by digest
        self._lease = Batcher(self._lease_all)
        self._release = Batcher(self._release_all)

    async def lease(self, digest: str, directory: str, uid: str) -> str:
        """The snapshot's folder on the host. It stays for a day, or until its runs are released."""
        tries = 0
        while tries < _TRIES:
            result = await self._lease((digest, uid))
            if not result.code:
                return os.fsdecode(result.output)
            if result.code != _NO_UPLOAD:
                raise WorkspaceError(f"cannot use the uploaded workspace: {result.complaint}")
            if upload := self._uploads.get(digest):
                await upload.wait()
                continue
            tries += 1
            self._uploads[digest] = asyncio.Event()
            try:
                await self._folders.upload(digest, directory)
            finally:
                self._uploads.pop(digest).set()
        raise BackendUnavailableError("the uploaded workspace keeps being removed")

    async def release(self, uid: str) -> None:
        with contextlib.suppress(BackendError):  # then the lease runs out by itself
            await self._release(uid)

    async def close(self) -> None:
        """It closes the transport too."""
        await self._lease.close()
        await self._release.close()
        await self._shells.close()

    async def _lease_all(self, wanted: list[tuple[str, str]]) -> Sequence[Result]:
        uids: dict[str, list[str]] = {}
        for digest, uid in wanted:
            uids.setdefault(digest, []).append(uid)
        results = {}
        for digest, users in uids.items():
            lease = f"lease_upload {shlex.join([digest, *users])}"
            sweep = "code=$?; (sweep_uploads) &>/dev/null; exit $code"
            results[digest] = await self._folders.create_and_run(f"{lease} || {{ {sweep}; }}")
        return [results[digest] for digest, _ in wanted]

    async def _release_all(self, uids: list[str]) -> Sequence[None]:
        await self._folders.run(f"end_leases {shlex.join(uids)}")
        return [None] * len(uids)
