"""The folder that a pull writes into. Every method blocks.

Whatever the job has left, nothing is written anywhere else, and only what a pull wrote is replaced.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
import secrets
import stat
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from asyncjobx.model.errors import OutputError
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.contracts.outputs import OutputFile, Piece
from asyncjobx.runner.outputs.manifest import Manifest
from asyncjobx.runner.tasks import log

_SAME_TIME = 0.002  # seconds; file systems round times, and so do floats
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class _Draft(NamedTuple):
    """A file under another name, while it is written."""

    file: OutputFile
    name: str
    descriptor: int


class Destination:
    def __init__(self, to: Path, app_id: str, status: AppStatus) -> None:
        self.folder = to / app_id
        self.in_the_way: dict[str, None] = {}
        """The paths of the user's own files, because of which some outputs were not copied."""
        self._manifest = Manifest(self.folder)
        self._status = status
        self._made: set[str] = set()
        self._new: set[str] = set()  # the folders that were not there, so that nothing is in them
        self._draft_names = (f".asyncjobx-{n:x}" for n in itertools.count(secrets.randbits(63)))
        self._current: _Draft | None = None
        self._whole: list[tuple[str, str, os.stat_result]] = []
        """The path, the name and the details of each draft that waits to be put in place."""
        # The thread of a cancelled pull may be writing, or about to, when its draft is discarded.
        self._lock = threading.Lock()
        self._is_discarded = False

    def prepare(self, files: Sequence[OutputFile]) -> list[OutputFile]:
        """Make the folder and the links, and return the files that are not there as they are."""
        if self.folder.is_symlink():
            raise OutputError(f"{self.folder} is a link; pull to the folder that it points to")
        self._is_discarded = False
        self._manifest.open(self._status.uid)
        self._new.clear()  # an earlier try may have written into them
        missing = []
        for file in files:
            if file.target is not None:
                self._link(file, file.target)
            elif self._needs(file):
                missing.append(file)
        return missing

    def write(self, pieces: Sequence[Piece], *, is_last: bool = False) -> None:
        with self._lock:
            if self._is_discarded:
                return
            for file, data in pieces:
                if self._current is None or self._current.file.path != file.path:
                    self._close_current()
                    name = self._draft_name(file)
                    self._current = _Draft(file, name, os.open(name, _CREATE, 0o600))
                while data:
                    data = data[os.write(self._current.descriptor, data) :]
            if is_last:
                self._close_current()
            self._publish()

    def discard(self) -> None:
        """Remove what there is of the files that were not put in place."""
        with self._lock:
            self._is_discarded = True
            names, self._whole = [name for _, name, _ in self._whole], []
            if draft := self._current:
                self._current = None
                names.append(draft.name)
                with contextlib.suppress(OSError):
                    os.close(draft.descriptor)
            for name in names:
                Path(name).unlink(missing_ok=True)

    def _needs(self, file: OutputFile) -> bool:
        """Whether the file is not there as it is, and may be written. Makes its folder."""
        if not self._make_folder(parent := file.path.rpartition("/")[0]):
            return False
        if parent in self._new or (info := self._look_at(file.path)) is None:
            return True
        if stat.S_ISLNK(info.st_mode):
            same = os.readlink(self.folder / file.path) == file.target
        else:
            same_time = file.mtime is not None and abs(info.st_mtime - file.mtime) < _SAME_TIME
            same = stat.S_ISREG(info.st_mode) and info.st_size == file.size and same_time
        return not same and self._may_replace(file.path, info)

    def _make_folder(self, path: str) -> bool:
        if not path or path in self._made:
            return True
        if not self._make_folder(posixpath.dirname(path)):
            return False
        # A link is never followed, as writing through it could reach any place.
        if (info := self._look_at(path)) and not stat.S_ISDIR(info.st_mode):
            if not self._may_replace(path, info):
                return False
            (self.folder / path).unlink()
        (self.folder / path).mkdir(exist_ok=True)
        self._made.add(path)
        if info is None:
            self._new.add(path)
        return True

    def _may_replace(self, path: str, info: os.stat_result) -> bool:
        if not self._manifest.wrote(path, info):
            self.in_the_way[path] = None
        return path not in self.in_the_way

    def _look_at(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(f"{self.folder}/{path}")
        except FileNotFoundError:
            return None

    def _link(self, file: OutputFile, target: str) -> None:
        """Skip a link that leaves the outputs: it would mean something else on this machine."""
        parent, root = posixpath.dirname(file.path), self._status.output_dir
        if root and target.startswith(f"{root}/"):
            target = posixpath.relpath(target, posixpath.join(root, parent))
        # In this form `..` comes only at the start, where no other link can change its meaning.
        target = posixpath.normpath(target)
        if posixpath.normpath(posixpath.join(parent, target)).partition("/")[0] in ("", ".."):
            log.warning("%s is not pulled: it is a link to %s", file.path, file.target)
        elif self._needs(replace(file, target=target, mtime=None)):
            os.symlink(target, name := self._draft_name(file))
            self._whole.append((file.path, name, os.lstat(name)))
            self._publish()

    def _draft_name(self, file: OutputFile) -> str:
        return f"{self.folder}/{file.path[: file.path.rfind('/') + 1]}{next(self._draft_names)}"

    def _close_current(self) -> None:
        if draft := self._current:
            file, name, descriptor = draft
            os.chmod(descriptor, file.mode & 0o755 | 0o600)
            is_as_listed = os.lseek(descriptor, 0, os.SEEK_CUR) == file.size
            self._current = None
            try:
                # NFS writes at the close, and that would change a time that was set before.
                os.close(descriptor)
                # A file that changed meanwhile keeps today's time, so that it is pulled again.
                if file.mtime is not None and is_as_listed:
                    os.utime(name, (time.time(), file.mtime))
                self._whole.append((file.path, name, os.lstat(name)))
            except OSError:
                os.unlink(name)
                raise

    def _publish(self) -> None:
        if self._whole:
            self._manifest.add([(path, info) for path, _, info in self._whole])
            for path, name, _ in self._whole:
                os.replace(name, f"{self.folder}/{path}")
            self._whole.clear()
