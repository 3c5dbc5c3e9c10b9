"""A run's own volumes: one for its outputs, and one for copies of `dir` workspaces.

The daemon makes them with the run's first container. Jobs work in a folder below the mount point,
as only such a folder can be made writable for every user without running anything.
"""

from __future__ import annotations

import contextlib
import tarfile
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import anyio

from asyncjobx import BackendError, BackendRefusedError, Workspace
from asyncjobx.plugins import INPUTS_FOLDER
from asyncjobx_docker.api import archive, images
from asyncjobx_docker.api.daemon import Daemon, NotFoundError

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


async def make_output_folder(daemon: Daemon, container: str, inputs: Mapping[str, bytes]) -> None:
    parent, _, outputs = OUTPUT_DIR.rpartition("/")
    now = daemon.now()

    def folder(path: str) -> bytes:
        return archive.header(path, type=tarfile.DIRTYPE, mode=0o777, mtime=now)

    async def tar() -> AsyncIterator[bytes]:
        yield folder(outputs) + (folder(f"{outputs}/{INPUTS_FOLDER}") if inputs else b"")
        for name, content in inputs.items():
            yield archive.header(f"{outputs}/{INPUTS_FOLDER}/{name}", size=len(content), mtime=now)
            for piece in archive.pieces(content):
                yield piece
        yield folder(END_MARK) + archive.END

    await archive.upload(daemon, container, parent, tar())
    # Podman may report success for a copy that failed.
    if inputs and not await archive.stat(daemon, container, f"{parent}/{END_MARK}"):
        raise BackendRefusedError("its inputs were not stored; is the daemon's disk full?")


async def copy_workspace(daemon: Daemon, container: str, workspace: Workspace) -> None:
    def for_any_user(info: tarfile.TarInfo) -> tarfile.TarInfo:
        info.mode, info.mtime = 0o777 if info.mode & 0o100 else 0o666, UNCHANGED
        info.uid, info.gid, info.uname, info.gname = 0, 0, "", ""
        return info

    def pack(file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w") as tar:
            tar.add(str(workspace.directory), workspace.digest, filter=for_any_user)
            tar.add(str(workspace.directory), END_MARK, recursive=False, filter=for_any_user)

    async with archive.packed(pack) as file:
        await archive.upload(daemon, container, _WORKSPACES, file)


@contextlib.asynccontextmanager
async def mounted(daemon: Daemon, *volumes: Volume, **settings: Any) -> AsyncIterator[str]:
    """The id of a temporary container with these volumes. The API has no other way to them."""
    body = {
        "Image": _EMPTY_IMAGE,
        "Cmd": ["none"],
        "Labels": {_VOLUME_LABEL: volumes[0].name if volumes else ""},
        "HostConfig": {"NetworkMode": "none", "Mounts": [volume.mount for volume in volumes]},
        **settings,
    }
    try:
        container, _ = await daemon.create_container(body)
    except NotFoundError:
        await images.import_empty(daemon, _EMPTY_IMAGE)
        container, _ = await daemon.create_container(body)
    try:
        yield container
    finally:
        # `remove` clears away any that is left.
        with anyio.CancelScope(shield=True), contextlib.suppress(BackendError):
            await daemon.remove_container(container)


async def find_files(
    daemon: Daemon, image: str, tree: str, volumes: Sequence[Volume]
) -> list[str] | None:
    """The paths of all files in `tree`, by the image's own `find`. None if that does not work."""
    script = 'find "$0" ! -type d -print0 > /asyncjobx-files'
    mounts = [{**volume.mount, "ReadOnly": True} for volume in volumes]
    settings: dict[str, Any] = {"Image": image, "Entrypoint": ["sh"], "Cmd": ["-c", script, tree]}
    settings |= {"User": "0", "HostConfig": {"NetworkMode": "none", "Mounts": mounts}}
    with contextlib.suppress(BackendRefusedError):
        async with mounted(daemon, *volumes, **settings) as container:
            await daemon.call(lambda api: api.containers.container(container).start())
            async with daemon.client() as api:
                if (await api.containers.container(container).wait())["StatusCode"] != 0:
                    return None
            paths = await archive.read(daemon, container, "/asyncjobx-files")
            return paths.decode(errors="surrogateescape").split("\0")[:-1]
    return None


async def remove(daemon: Daemon, volume: Volume) -> None:
    if await daemon.volume(volume.name) is not None:
        for container in await daemon.containers(f"{_VOLUME_LABEL}={volume.name}"):
            await daemon.remove_container(container["Id"])
        await daemon.remove_volume(volume.name)
