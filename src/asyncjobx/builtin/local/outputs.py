"""A run's own copies of its workspaces, and its outputs. Every function here blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import stat
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence

from asyncjobx.builtin.local.records import layout
from asyncjobx.model.errors import OutputError
from asyncjobx.plugins.contracts.outputs import INPUTS_FOLDER, OutputFile, place_outputs
from asyncjobx.plugins.kit.folder_outputs import FolderOutputs

_MANIFEST = "manifest.json"
_FICLONE = 0x40049409
_CHUNK = 1 << 20
_BACKDATED = 2  # seconds, so that even a coarse clock gives a job's first edit another time


def copy_snapshots(snapshots: Sequence[str], folder: str, cancelled: threading.Event) -> None:
    """Make `folder/0`, `folder/1` and so on, and a manifest that tells which files change later."""
    manifest: dict[str, list[int]] = {}
    mtime = time.time() - _BACKDATED
    pending = [(snapshot, str(number)) for number, snapshot in enumerate(snapshots)]
    os.makedirs(folder)
    while pending:
        source, inside = pending.pop()
        os.mkdir(f"{folder}/{inside}", stat.S_IMODE(os.stat(source).st_mode) | stat.S_IRWXU)
        for entry in list(os.scandir(source)):
            if cancelled.is_set():
                raise InterruptedError
            name = f"{inside}/{entry.name}"
            path = f"{folder}/{name}"
            if entry.is_dir(follow_symlinks=False):
                pending.append((entry.path, name))
                continue
            if entry.is_symlink():
                os.symlink(os.readlink(entry), path)
            else:
                _copy_file(entry.path, path)
                os.utime(path, (mtime, mtime))
            manifest[name] = _signature(path)
    with open(f"{folder}/{_MANIFEST}", "w") as file:
        file.write(json.dumps(manifest))


def write_inputs(inputs: Mapping[str, bytes], folder: str) -> None:
    """Make what is to become the run's output folder."""
    os.makedirs(f"{folder}/{INPUTS_FOLDER}")
    for name, content in inputs.items():
        with open(f"{folder}/{INPUTS_FOLDER}/{name}", "xb") as file:
            file.write(content)


def _copy_file(source: str, path: str) -> None:
    """A reflink where the file system has them. A hard link would share the job's edits."""
    with open(source, "rb", buffering=0) as original, open(path, "xb") as copy:
        os.fchmod(copy.fileno(), stat.S_IMODE(os.fstat(original.fileno()).st_mode))
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            shutil.copyfileobj(original, copy, _CHUNK)


def _signature(path: str) -> list[int]:
    """It includes the ctime, because `cp -p` and `tar` can restore the mtime."""
    info = os.lstat(path)
    return [info.st_size, info.st_mtime_ns, info.st_ctime_ns]


class RunOutputs(FolderOutputs):
    def __init__(self, directory: str, app_id: str, uid: str) -> None:
        self._folder = layout.output_folder(directory, app_id, uid)
        self._copies = layout.workspace_folder(directory, uid)
        super().__init__(self._folder)

    def files(self) -> Iterator[OutputFile]:
        yield from super().files()
        yield from (file for file, is_output in self._workspace_files() if is_output)

    async def remove(self) -> None:
        await super().remove()
        await FolderOutputs(self._copies).remove()

    def kept(self) -> str | None:
        """The output folder, if `gather` has left it."""
        return self._folder if os.path.isdir(self._folder) else None

    def gather(self) -> None:
        """Move all outputs into the output folder, or remove it if there are none.

        It removes only files that are known to be no outputs, and can be repeated after an error.
        """
        _make_writable(self._copies)
        for file, is_output in self._workspace_files():
            if not is_output:  # first, as moving the others may need the space
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file.ref)
        _remove_empty_folders(self._copies)
        if any(self._workspace_files()):
            os.makedirs(self._folder, exist_ok=True)
            for file in place_outputs(self.files()):
                if file.ref.startswith(f"{self._copies}/") and os.path.lexists(file.ref):
                    _move(file.ref, f"{self._folder}/{file.path}")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._copies}/{_MANIFEST}")
        _remove_empty_folders(self._copies)
        with contextlib.suppress(PermissionError):  # a folder that cannot be listed is kept
            if not any(super().files()):
                _remove_empty_folders(self._folder)

    def _workspace_files(self) -> Iterator[tuple[OutputFile, bool]]:
        """Each file, and whether it is an output. Without a manifest they all are."""
        try:
            with open(f"{self._copies}/{_MANIFEST}", "rb") as stored:
                manifest = json.load(stored)
        except (FileNotFoundError, ValueError):
            manifest = {}
        for file in FolderOutputs(self._copies).files():
            if file.path == _MANIFEST:
                continue
            is_bytecode = file.path.endswith(".pyc") and "/__pycache__/" in file.path
            with contextlib.suppress(FileNotFoundError):
                unchanged = manifest.get(file.path) == _signature(file.ref)
                inside = dataclasses.replace(file, path=file.path.partition("/")[2] or file.path)
                yield inside, not (is_bytecode or unchanged)


class SharedSnapshot(FolderOutputs):
    """The folder in which a job of the first release ran, along with others of that workspace."""

    def __init__(self, app_id: str, folder: str) -> None:
        super().__init__(folder)
        self._where = f"{app_id} is from an earlier release, and wrote its files to {folder}"

    async def list(self) -> Sequence[OutputFile]:
        raise OutputError(f"{self._where}. Other jobs may share that, so copy from it by hand")

    async def remove(self) -> None:
        warnings.warn(f"{self._where}. Other jobs may share that, so it is kept", stacklevel=1)


def _move(source: str, target: str) -> None:
    """Move a file, or the highest folder above it that the target lacks.

    That makes no new folder, which a full disk would refuse.
    """
    _remove_empty_folders(target)  # the name is free, so it holds no file
    while not os.path.lexists(os.path.dirname(target)):
        source, target = os.path.dirname(source), os.path.dirname(target)
    os.rename(source, target)


def _make_writable(root: str) -> None:
    """Some tools make their folders read-only."""
    for folder, names, _ in os.walk(root):
        for path in (f"{folder}/{name}" for name in names):
            if not (os.path.islink(path) or os.access(path, os.R_OK | os.W_OK | os.X_OK)):
                os.chmod(path, stat.S_IRWXU)


def _remove_empty_folders(root: str) -> None:
    """Sockets and named pipes are no outputs, and go too."""
    for folder, _, names in os.walk(root, topdown=False):
        with contextlib.suppress(OSError):
            for path in (f"{folder}/{name}" for name in names):
                if stat.S_IFMT(os.lstat(path).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                    os.unlink(path)
            os.rmdir(folder)
