"""A run's own volumes: one for its outputs, and one for copies of `dir` workspaces.

The daemon makes them with the run's first container. Jobs work in a folder below the mount point,
as only such a folder can be made writable for every user without running anything.
"""

from __future__ import annotations

import asyncio
import contextlib
import tarfile
import tempfile
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from asyncjobx import BackendError, Workspace, WorkspaceError
from asyncjobx_docker.api import archive
from asyncjobx_docker.api.daemon import Daemon, NotFoundError
from asyncjobx_docker.api.formats import reading
from asyncjobx_docker.api.images import ProgressReader, no_progress

OUTPUT_DIR = "/asyncjobx/outputs"
UNCHANGED = 946_684_800
"""The time given to every file in a copy of a workspace. One with another time is an output."""
END_MARK = "~end"
"""An empty folder that sorts last in each volume. A listing that lacks it was cut short."""
_WORKSPACES = "/asyncjobx-workspaces"
_EMPTY_IMAGE = "localhost/asyncjobx/empty:1"
_VOLUME_LABEL = "asyncjobx.volume"


class Volume(NamedTuple):
    name: str
    path: str

    @property
    def mount(self) -> dict[str, Any]:
        return {"Type": "volume", "Source": self.name, "Target": self.path}


def output_volume(app_id: str, uid: str) -> Volume:
    return Volume(f"asyncjobx.{app_id}.outputs-{uid}", "/asyncjobx")


def workspace_volume(app_id: str, uid: str) -> Volume:
    return Volume(f"asyncjobx.{app_id}.workspaces-{uid}", _WORKSPACES)


def workspace_folder(workspace: Workspace | None) -> str | None:
    """Where a job finds a workspace that is not part of its image."""
    return f"{_WORKSPACES}/{workspace.digest}" if workspace and workspace.directory else None


class Volumes:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._importing = asyncio.Lock()

    async def exists(self, volume: Volume) -> bool:
        return bool(await self._daemon.find(f"volumes/{volume.name}"))

    async def make_output_folder(self, container: str) -> None:
        parent, _, name = OUTPUT_DIR.rpartition("/")
        fields = {"type": tarfile.DIRTYPE, "mode": 0o777, "mtime": self._daemon.now()}
        folders = [archive.header(folder, **fields) for folder in (name, END_MARK)]
        await archive.upload(self._daemon, container, parent, archive.in_one_piece(*folders))

    async def copy_workspace(self, container: str, workspace: Workspace) -> None:
        def for_any_user(info: tarfile.TarInfo) -> tarfile.TarInfo:
            info.mode, info.mtime = 0o777 if info.mode & 0o100 else 0o666, UNCHANGED
            info.uid, info.gid, info.uname, info.gname = 0, 0, "", ""
            return info

        def pack() -> None:
            with tarfile.open(fileobj=file, mode="w") as tar:
                tar.add(str(workspace.directory), workspace.digest, filter=for_any_user)
                tar.add(str(workspace.directory), END_MARK, recursive=False, filter=for_any_user)
            file.seek(0)

        async def pieces() -> AsyncIterator[bytes]:
            while data := await asyncio.to_thread(file.read, archive.CHUNK):
                yield data

        with tempfile.TemporaryFile() as file:
            try:
                await asyncio.to_thread(pack)
            except OSError as error:
                raise WorkspaceError(f"cannot copy {workspace.directory}: {error}") from error
            await archive.upload(self._daemon, container, _WORKSPACES, pieces())

    @contextlib.asynccontextmanager
    async def mounted(self, volume: Volume) -> AsyncIterator[str]:
        """The id of a container that has the volume and never runs: the API's only way to it."""
        body = {
            "Image": _EMPTY_IMAGE,
            "Cmd": ["none"],
            "Labels": {_VOLUME_LABEL: volume.name},
            "HostConfig": {"NetworkMode": "none", "Mounts": [volume.mount]},
        }
        try:
            reply = await self._daemon.call("POST", "containers/create", body)
        except NotFoundError:
            await self._import_empty_image()
            reply = await self._daemon.call("POST", "containers/create", body)
        with reading("a container"):
            container = str(reply["Id"])
        try:
            yield container
        finally:
            with contextlib.suppress(BackendError):  # `remove` clears away any that is left
                await self._daemon.remove(f"containers/{container}", force=True)

    async def remove(self, volume: Volume) -> None:
        if not await self.exists(volume):
            return
        filters = {"label": [f"{_VOLUME_LABEL}={volume.name}"]}
        reply = await self._daemon.call("GET", "containers/json", all=True, filters=filters)
        with reading("the list of containers"):
            paths = [f"containers/{entry['Id']}" for entry in reply]
        for path in paths:
            await self._daemon.remove(path, force=True)
        await self._daemon.remove(f"volumes/{volume.name}")

    async def _import_empty_image(self) -> None:
        async with self._importing:
            if not await self._daemon.find(f"images/{_EMPTY_IMAGE}/json"):
                stream = self._daemon.objects(
                    "POST",
                    "images/create",
                    data=archive.in_one_piece(),
                    headers={"Content-Type": "application/x-tar"},
                    fromSrc="-",
                    repo=_EMPTY_IMAGE,
                )
                await ProgressReader("", no_progress).follow(stream)
