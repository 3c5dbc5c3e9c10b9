"""Where a workspace with no Dockerfile goes in its base image, and whose files they become."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence

from asyncjobx.plugins import WorkspaceFile, text_at
from asyncjobx_docker.api import archive
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.builder.context import Placement
from asyncjobx_docker.outputs.changes import SYSTEM_PATHS
from asyncjobx_docker.outputs.volumes import mounted

_OWN_FOLDER = "/asyncjobx-workspace"
_MOUNTED_OVER = {"dev", "proc", "sys"}
_FOLDER_MODE = 1 << 31  # Go's fs.ModeDir
_ROOT = re.compile(r"(root|0)?(:.*)?")


async def place(daemon: Daemon, base: str, files: Sequence[WorkspaceFile]) -> Placement:
    image = await daemon.image(base)
    user = text_at(image, "Config", "User")
    # With no group, the builder looks for one with the user's name, and fails if there is none.
    owner = None if _ROOT.fullmatch(user) else f"{user.partition(':')[0]}:0"
    folder = posixpath.normpath(text_at(image, "Config", "WorkingDir") or "/")
    if folder != "/":
        return Placement(None, owner)
    return Placement(_OWN_FOLDER if await _clashes(daemon, base, files) else "/", owner)


async def _clashes(daemon: Daemon, base: str, files: Sequence[WorkspaceFile]) -> bool:
    """Whether a copy into `/` would be hidden, or would replace a part of the system.

    Only two real folders merge. In most images `/bin` and `/lib` are links into `/usr`.
    """
    kinds = {file.path: file.kind for file in files if f"/{file.path}" in SYSTEM_PATHS}
    if not kinds:
        return False
    if kinds.keys() & _MOUNTED_OVER:
        return True
    settings = {"Image": base, "HostConfig": {"NetworkMode": "none"}}
    async with mounted(daemon, **settings) as container:
        for name, kind in kinds.items():
            found = await archive.stat(daemon, container, f"/{name}")
            if found and not (kind == "folder" and found["mode"] & _FOLDER_MODE):
                return True
    return False
