"""What a job needs on the cluster: its driver, its workspaces and its requirements."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import hashlib
import io
import json
import os
import re
import tarfile
import tempfile
import zipfile
from importlib import resources
from pathlib import Path
from typing import IO, Any

from asyncjobx import InvalidOptionError, WorkspaceError
from asyncjobx.plugins import Submission
from asyncjobx_ray.client import Client
from asyncjobx_ray.options import RayOptions
from asyncjobx_ray.request import DRIVER_PACKAGE, archive_name

_INSTALLERS = {"pip", "uv", "conda", "image_uri", "container"}


class Packages:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._upload_lock = asyncio.Lock()

    async def attach(self, submission: Submission[RayOptions], request: Any) -> dict[str, Any]:
        """Upload what Ray lacks, and return the request's `job` pointing at it."""
        job: dict[str, Any] = copy.deepcopy(request["job"])
        runtime_env = job["runtime_env"]
        pinned = (role.workspace for role in submission.app.roles)
        folders = {w.digest: w.directory for w in pinned if w and w.digest and w.directory}
        if not _INSTALLERS & runtime_env.keys():
            named = submission.options.requirements
            if lines := await asyncio.to_thread(_requirements, named, [*folders.values()]):
                runtime_env["pip"] = {"packages": lines, "pip_check": False}
        # As modules, Ray brings them to every node and keeps them for as long as the job lives.
        if modules := [await self._workspace(*item) for item in folders.items()]:
            runtime_env["py_modules"] = [*runtime_env.get("py_modules", ()), *modules]
        driver = await asyncio.to_thread(_pack_driver, request["gang"])
        pack = functools.partial(io.BytesIO, driver)
        runtime_env["working_dir"] = await self._client.ensure_package(_package_name(driver), pack)
        return job

    async def _workspace(self, digest: str, folder: str) -> str:
        # Release 0.1 uploaded folders without checking their digest, so avoid its package names.
        name = _package_name(f"verified {archive_name(digest)}".encode())
        async with self._upload_lock:
            return await self._client.ensure_package(name, lambda: _pack_workspace(digest, folder))


def _package_name(content: bytes) -> str:
    return f"_ray_pkg_{hashlib.sha256(content).hexdigest()[:40]}.zip"


@functools.cache
def _driver_files() -> dict[str, bytes]:
    """The driver's source, with the package `asyncjobx.gang` in the place of its `gang.py`."""
    files = {
        folder + file.name: file.read_bytes()
        for folder, package in {"": "asyncjobx_ray.driver", "gang/": "asyncjobx.gang"}.items()
        for file in resources.files(package).iterdir()
        if file.name.endswith(".py")
    }
    del files["gang.py"]
    return files


def _pack_driver(gang: dict[str, Any]) -> bytes:
    files = {f"{DRIVER_PACKAGE}/{name}": data for name, data in _driver_files().items()}
    files[f"{DRIVER_PACKAGE}/gang.json"] = json.dumps(gang).encode()
    files["asyncjobx"] = b""  # Ray would unwrap a folder that is alone in its package
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as package:
        for name, data in sorted(files.items()):
            package.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _pack_workspace(digest: str, folder: str) -> IO[bytes]:
    """A tar inside the zip, because Ray unpacks no links."""

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    try:  # around the `with`, because on a full disk closing the file fails too
        with contextlib.ExitStack() as on_error:
            file = on_error.enter_context(tempfile.TemporaryFile())
            with (
                zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as package,
                package.open(archive_name(digest), "w", force_zip64=True) as entry,
                tarfile.open(fileobj=entry, mode="w|") as archive,
            ):
                for name in sorted(os.listdir(folder)):
                    archive.add(os.path.join(folder, name), name, filter=anonymous)
            file.seek(0)
            on_error.pop_all()
    except OSError as error:
        raise WorkspaceError(f"cannot pack the workspace: {error}") from error
    return file


def _requirements(named: str | None, folders: list[str]) -> list[str]:
    if named == "none":
        return []
    found = (Path(folder, "requirements.txt") for folder in folders)
    path = Path(named).expanduser() if named else next(filter(Path.is_file, found), None)
    try:
        data = path.read_bytes() if path else b""
        # `pip freeze >` writes UTF-16 in PowerShell, and pip reads that and a byte order mark.
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except (OSError, ValueError) as error:
        raise InvalidOptionError("requirements", f"cannot read {path}: {error}") from None
    lines = (re.sub(r"(^|\s)#.*", "", line) for line in text.replace("\\\n", " ").splitlines())
    return [line.strip() for line in lines if line.strip()]
