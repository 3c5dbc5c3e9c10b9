"""Folders that appear whole, and are reused or removed only while unchanged. All of it blocks.

NAME/       a snapshot
NAME.seal   the digest of what it held when it appeared, with and without `__pycache__`
.draft-*/   a snapshot that is being filled or removed
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from asyncjobx.model.errors import WorkspaceError
from asyncjobx.plugins.kit.files import digest_files, list_folder

_ABANDONED_AFTER = 7 * 24 * 3600


class Snapshots:
    """The snapshots in one folder, for a builder whose result is a `directory`. Methods block."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._hashes: dict[Path, dict[str, Any]] = {}

    def path_for(self, digest: str) -> Path:
        """Where the snapshot is or will be. A folder that has been written to is skipped."""
        names = itertools.chain([digest], (f"{digest}-{n}" for n in itertools.count(2)))
        paths = (self._folder / name for name in names)
        # In this order, so that a snapshot which appears between the two checks is not skipped.
        return next(path for path in paths if not os.path.lexists(path) or self.is_intact(path))

    def is_intact(self, path: Path) -> bool:
        """Whether a snapshot is still as it was made."""
        try:
            return _seal_of(path).read_bytes().split()[:1] == self._digests(path)[:1]
        except (OSError, WorkspaceError):
            return False

    def make(self, path: Path, fill: Callable[[Path], object]) -> None:
        """Make a snapshot, unless it is there already. Nobody sees it half made.

        Args:
            path: What `path_for` returned.
            fill: Writes the files into the empty folder that it is given.

        Raises:
            WorkspaceError: The files cannot be written, or the snapshot at `path` has been changed.
        """
        if not path.is_dir():
            try:
                self._publish(path, fill)
                return
            except OSError as error:
                if not path.is_dir():  # otherwise another process was quicker
                    raise WorkspaceError(f"cannot copy the workspace to {path}: {error}") from error
        if not self.is_intact(path):
            raise WorkspaceError(f"{path} was changed after the plan was made; submit again")

    def remove(self, path: Path) -> None:
        """Remove a snapshot. One that was written to stays, as it may hold someone's results."""
        if path.parent != self._folder or not _seal_of(path).exists():
            return
        if path.exists():
            if _seal_of(path).read_bytes().split()[1:] != self._digests(path)[1:]:
                logging.getLogger("asyncjobx").warning("%s was written to, so it is kept", path)
                return
            with self._scratch() as scratch:
                path.rename(Path(scratch, "files"))
        _seal_of(path).unlink(missing_ok=True)
        self._hashes.pop(path, None)

    def _publish(self, path: Path, fill: Callable[[Path], object]) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        for draft in self._folder.glob(".draft-*"):
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                    shutil.rmtree(draft)
        with self._scratch() as scratch:
            draft, seal = Path(scratch, "files"), Path(scratch, "seal")
            draft.mkdir()
            fill(draft)
            seal.write_bytes(b" ".join(_digests(draft, {})))
            seal.rename(_seal_of(path))
            draft.rename(path)

    def _scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix=".draft-", dir=self._folder, ignore_cleanup_errors=True)

    def _digests(self, path: Path) -> list[bytes]:
        return _digests(path, self._hashes.setdefault(path, {}))


def is_sealed(path: Path) -> bool:
    return _seal_of(path).exists()


def _seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.seal")


def _digests(path: Path, cache: dict[str, Any]) -> list[bytes]:
    """With and without `__pycache__`: bytecode from a job prevents reuse, but not removal."""
    files = list_folder(path)
    sources = [file for file in files if "__pycache__" not in file.path.split("/")]
    whole = digest_files(files, cache)
    return [whole.encode(), (whole if sources == files else digest_files(sources, cache)).encode()]
