"""Which runs use each built workspace, as files in the home that all its processes share.

builds/KEY/lock          held shared while a submit needs the build, and exclusively to remove it
builds/KEY/record.json   what a builder needs in order to remove it
builds/KEY/users/USER    one for each run that uses it, or `pinned`
apps/APP/USER.KEY        the same uses by app, so that a delete need not search all builds

A build is removed only under the exclusive lock, and only if it has no users. Users are added only
under the shared lock. So a submit either keeps a build, or finds it gone and builds it again.
Everything here blocks.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from asyncjobx.home.layout import list_names, write_atomically

FORMAT = 1


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


class Uses:
    def __init__(self, folder: Path) -> None:
        self._builds = folder / "builds"
        self._apps = folder / "apps"

    def unused(self) -> set[str]:
        return {key for key in list_names(self._builds) if not self.is_used(key)}

    def lock(self, key: str, *, exclusive: bool) -> int | None:
        """A descriptor to give to `unlock`, or None if the lock is taken for now."""
        path = self._builds / key / "lock"
        with contextlib.ExitStack() as failed:
            try:
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                failed.callback(os.close, descriptor)
                _flock(descriptor, exclusive)
                if not os.path.samestat(os.fstat(descriptor), path.stat()):
                    return None  # the build was removed meanwhile, with this lock file
            except (BlockingIOError, FileNotFoundError, FileExistsError):
                return None
            failed.pop_all()
        return descriptor

    def unlock(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may have the file open too
        os.close(descriptor)

    def write_record(self, key: str, record: dict[str, Any]) -> None:
        path = self._builds / key / "record.json"
        if not path.exists():
            write_atomically(path, json.dumps({"format": FORMAT, **record}, default=str))

    def read_record(self, key: str) -> dict[str, Any] | None:
        try:
            record: dict[str, Any] = json.loads((self._builds / key / "record.json").read_text())
        except FileNotFoundError:
            return None
        if record["format"] > FORMAT:
            raise ValueError("a newer release of asyncjobx built it")
        return record

    def is_used(self, key: str) -> bool:
        return bool(list_names(self._builds / key / "users"))

    def forget(self, key: str) -> None:
        """The lock file goes last, so that nobody gets a new one while the rest is still there."""
        folder = self._builds / key
        shutil.rmtree(folder / "users", ignore_errors=True)
        for name in sorted(list_names(folder), key=lambda name: name == "lock"):
            (folder / name).unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()

    def pin(self, keys: list[str]) -> None:
        for key in keys:
            _touch(self._builds / key / "users" / "pinned")

    def add(self, handle: str, run: str, keys: list[str]) -> None:
        user = key_of(handle, run)
        for key in keys:
            _touch(self._apps / key_of(handle) / f"{user}.{key}")
            _touch(self._builds / key / "users" / user)

    def replace(self, handle: str, old: str, new: str | None, keys: list[str]) -> None:
        if new:
            self.add(handle, new, keys)
        self.drop(handle, self.of(handle, old))

    def of(self, handle: str, run: str | None) -> list[str]:
        """The uses of one run, or of all runs with this handle, to give to `drop`."""
        start = "" if run is None else key_of(handle, run)
        return [name for name in list_names(self._apps / key_of(handle)) if name.startswith(start)]

    def drop(self, handle: str, uses: list[str]) -> set[str]:
        """Returns the keys of the builds that have lost a user."""
        folder = self._apps / key_of(handle)
        for use in uses:
            user, _, key = use.partition(".")
            (self._builds / key / "users" / user).unlink(missing_ok=True)
            (folder / use).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()
        return {use.partition(".")[2] for use in uses}


def _flock(descriptor: int, exclusive: bool) -> None:
    """On a file system without locks every submit goes ahead, and nothing is ever removed."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        if exclusive or isinstance(error, BlockingIOError):
            raise BlockingIOError from error


def _touch(path: Path) -> None:
    while not path.exists():  # another process may remove the empty folder in between
        with contextlib.suppress(FileNotFoundError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch()
