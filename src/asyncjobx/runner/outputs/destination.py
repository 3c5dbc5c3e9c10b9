"""The folder that a pull writes into. Every method blocks.

Whatever the job has left, nothing is written anywhere else, and only what a pull wrote is replaced.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import stat
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from asyncjobx.model.errors import OutputError
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.contracts.outputs import OutputFile, Piece
from asyncjobx.runner.outputs.manifest import Manifest
from asyncjobx.runner.tasks import log

_SAME_TIME = 0.002  # seconds; file systems round times, and so do floats


class Destination:
    def __init__(self, to: Path, app_id: str, status: AppStatus) -> None:
        self.folder = to / app_id
        self.in_the_way: dict[str, None] = {}
        """The paths of the user's own files, because of which some outputs were not copied."""
        self._manifest = Manifest(self.folder)
        self._status = status
        self._made: set[str] = set()
        self._current: tuple[OutputFile, IO[bytes]] | None = None
        # The thread of a cancelled pull may still be writing when its draft is discarded.
        self._lock = threading.Lock()

    def prepare(self, files: Sequence[OutputFile]) -> list[OutputFile]:
        """Make the folder and the links, and return the files that are not there as they are."""
        if self.folder.is_symlink():
            raise OutputError(f"{self.folder} is a link; pull to the folder that it points to")
        self._manifest.open(self._status.uid)
        missing = []
        for file in files:
            if file.target is not None:
                self._link(file, file.target)
            elif self._needs(file):
                missing.append(file)
        return missing

    def write(self, pieces: Sequence[Piece]) -> None:
        with self._lock:
            for file, data in pieces:
                if self._current is None or self._current[0].path != file.path:
                    self._publish()
                    self._current = file, open(self._draft(file), "xb")  # noqa: SIM115
                self._current[1].write(data)

    def finish(self) -> None:
        with self._lock:
            self._publish()

    def discard(self) -> None:
        """Remove what there is of a file that did not arrive whole."""
        with self._lock:
            if self._current:
                draft, self._current = self._current[1], None
                Path(draft.name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    draft.close()

    def _needs(self, file: OutputFile) -> bool:
        """Whether the file is not there as it is, and may be written. Makes its folder."""
        if not self._make_folder(posixpath.dirname(file.path)):
            return False
        if (info := self._look_at(file.path)) is None:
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
        return True

    def _may_replace(self, path: str, info: os.stat_result) -> bool:
        if not self._manifest.wrote(path, info):
            self.in_the_way[path] = None
        return path not in self.in_the_way

    def _look_at(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(self.folder / path)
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
            os.symlink(target, draft := self._draft(file))
            self._replace(draft, file)

    def _draft(self, file: OutputFile) -> str:
        return str((self.folder / file.path).with_name(f".asyncjobx-{os.urandom(8).hex()}"))

    def _publish(self) -> None:
        if self._current:
            file, draft = self._current
            draft.close()
            info = os.stat(draft.name)
            os.chmod(draft.name, file.mode & 0o755 | 0o600)
            # A file that changed meanwhile keeps today's time, so the next pull copies it again.
            if file.mtime is not None and info.st_size == file.size:
                os.utime(draft.name, (info.st_atime, file.mtime))
            self._replace(draft.name, file)
            self._current = None

    def _replace(self, draft: str, file: OutputFile) -> None:
        try:
            self._manifest.add(file.path, os.lstat(draft))
            os.replace(draft, self.folder / file.path)
        except OSError:
            os.unlink(draft)
            raise
