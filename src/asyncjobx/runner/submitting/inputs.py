"""Brings an app's inputs to its run's output folder."""

from __future__ import annotations

import asyncio
import contextlib
import os
import posixpath
import stat
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from asyncjobx.functions.job import MODULES
from asyncjobx.model.app import AppDef
from asyncjobx.model.errors import (
    AsyncJobXError,
    InvalidAppError,
    OutputError,
    PluginError,
    SubmitUnknownError,
    UnsupportedError,
)
from asyncjobx.model.status import other_run
from asyncjobx.plugins.contracts.outputs import INPUTS_FOLDER
from asyncjobx.plugins.contracts.scheduler import Submission
from asyncjobx.plugins.kit.folder_outputs import FolderOutputs
from asyncjobx.runner.routing import Target
from asyncjobx.runner.tasks import log


def check_inputs(app: AppDef, target: Target) -> None:
    """Raise if the inputs could not reach the job."""
    if not app.inputs:
        return
    if target.capabilities.outputs == "root":
        if not all(map(target.resolved.values.get, ("output_root", "output_url"))):
            raise UnsupportedError(
                f"on {target.name}, a function or an app's inputs travel through the output "
                "folder. Set the options output_root, a folder on storage that the jobs have "
                "mounted, and output_url, the path or URL at which this machine reaches that folder"
            )
    elif not target.capabilities.inputs:
        raise UnsupportedError(
            f"{target.name} cannot give files to a job, so it runs no function and no app with "
            "inputs; choose another scheduler"
        )
    for name, given in app.inputs.items():
        if given.content is None:
            raise InvalidAppError(
                f"inputs.{name}",
                "a record holds only its digest; make the app anew, or use rerun, which reads the "
                "content from the earlier run",
            )


async def send_with_inputs(
    send: Callable[[], Awaitable[str | None]], submission: Submission[Any], target: Target
) -> str | None:
    """Returns what `send` does: the uid of the run that has the id."""
    given = submission.app.inputs.items()
    files = {name: item.content for name, item in given if item.content is not None}
    if MODULES in files and not _may_send_modules(submission):
        from asyncjobx.functions.submitted import without_text

        files[MODULES] = without_text(files[MODULES])
    if not submission.output_dir:
        submission.inputs = files
        try:
            return await send()
        finally:
            submission.inputs = {}

    # The folder's name has this submit's uid, so it is of use only if this submit starts the run.
    root, name = target.resolved.values["output_url"], posixpath.basename(submission.output_dir)
    url, is_unused = f"{root.rstrip('/')}/{name}", False
    try:
        await asyncio.to_thread(_store, url, files)
        uid = await send()
        is_unused = other_run(uid, submission.uid)
        return uid
    except AsyncJobXError as error:
        is_unused = not isinstance(error, SubmitUnknownError | PluginError)
        raise
    finally:
        try:
            if is_unused:
                await FolderOutputs(url).remove()
        except OutputError as error:
            log.warning("%s is not used, and stays: %s", url, error)


def _may_send_modules(submission: Submission[Any]) -> bool:
    """A workspace decides which files travel, and other people may read an `output_root`."""
    roles = submission.app.roles
    return not submission.output_dir and all(role.workspace is None for role in roles)


def _store(url: str, files: Mapping[str, bytes]) -> None:
    path = url.removeprefix("file://")
    try:
        if "://" not in path:
            return _store_locally(os.path.expanduser(path), files)
        import fsspec

        filesystem, folder = fsspec.url_to_fs(f"{url}/{INPUTS_FOLDER}")
        # A bucket has no folders, and there `makedirs` would try to create the bucket.
        if not filesystem.async_impl:
            filesystem.makedirs(folder, exist_ok=True)
        for name, content in files.items():
            filesystem.pipe_file(f"{folder}/{name}", content)
    except Exception as error:  # each fsspec backend has errors of its own
        raise OutputError(f"cannot write the app's inputs under output_url: {error}") from error


def _store_locally(folder: str, files: Mapping[str, bytes]) -> None:
    """The job may run as another user, so all gets the access that the root gives, and no more."""
    os.makedirs(root := os.path.dirname(folder), exist_ok=True)
    model, inside = os.stat(root), f"{folder}/{INPUTS_FOLDER}"
    for path in (folder, inside):
        os.mkdir(path, 0o700)
    for name, content in files.items():
        with open(f"{inside}/{name}", "xb") as file:
            file.write(content)
        _share(file.name, model, 0o644)
    for path in (inside, folder):
        _share(path, model, 0o3777)


def _share(path: str, model: os.stat_result, most: int) -> None:
    # Only root may give a file away, and some file systems have neither owners nor modes.
    for owner in (model.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(path, owner, model.st_gid)
            break
    mode = stat.S_IMODE(model.st_mode) | stat.S_IRWXU
    if os.stat(path).st_gid != model.st_gid:  # our own group gets what everyone does
        mode = mode & ~(stat.S_IRWXG | stat.S_ISGID) | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):
        os.chmod(path, mode & most)
