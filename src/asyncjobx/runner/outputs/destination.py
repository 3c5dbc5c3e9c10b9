"""The folder that a pull writes into. It writes nowhere else, whatever the job has left.

`DIR/.APP_ID.run` names the run whose outputs are in `DIR/APP_ID`. Every method blocks.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import stat
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from asyncjobx.model.errors import OutputError
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.contracts.outputs import OutputFile, Piece
from asyncjobx.runner.tasks import log

_SAME_TIME = 0.002  # seconds; file systems round times, and so do floats


class Destination:
    def __init__(self, to: Path, app_id: str, status: AppStatus) -> None:
        self.folder = to / app_id
        self._marker = to / f".{app_id}.run"
        self._status = status
        self._made: set[str] = set()
        self._current: tuple[OutputFile, IO[bytes]] | None = None
        # The thread of a cancelled pull may still be writing when its draft is discarded.
        self._lock = threading.Lock()

    def prepare(self, files: Sequence[OutputFile]) -> list[OutputFile]:
        """Make the folder and the links, and return the files that are not there as they are."""
        self._made.clear()
        self._claim(files)
        for file in files:
            if file.target is not None:
                self._link(file, file.target)
        return [file for file in files if file.target is None and not self._has(file)]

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

    def _claim(self, files: Sequence[OutputFile]) -> None:
        """Never mix two runs' results, and never replace what no pull has written."""
        uid = str(self._status.uid)
        if self.folder.is_symlink():
            raise OutputError(f"{self.folder} is a link; pull to the folder that it points to")
        try:
            pulled = self._marker.read_text(errors="replace").strip()
        except FileNotFoundError:
            pulled = None
        if pulled is None:
            for file in files:
                path = self.folder / file.path
                if path.is_file() and not path.is_symlink() and not self._has(file):
                    raise OutputError(f"{path} exists, and no pull wrote it; pull somewhere else")
        elif pulled != uid and self.folder.exists():
            number = 1
            while os.path.lexists(aside := f"{self.folder}~{number}"):
                number += 1
            self.folder.rename(aside)
            log.warning("the outputs of an earlier run with this id are now in %s", aside)
        self.folder.mkdir(parents=True, exist_ok=True)
        if pulled != uid:
            self._marker.unlink(missing_ok=True)
            self._marker.write_text(f"{uid}\n")

    def _has(self, file: OutputFile) -> bool:
        try:
            info = os.lstat(self.folder / file.path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        same_time = file.mtime is not None and abs(info.st_mtime - file.mtime) < _SAME_TIME
        return stat.S_ISREG(info.st_mode) and info.st_size == file.size and same_time

    def _link(self, file: OutputFile, target: str) -> None:
        """One that leaves the outputs would mean something else on this machine."""
        parent, root = posixpath.dirname(file.path), self._status.output_dir
        if root and target.startswith(f"{root}/"):
            target = posixpath.relpath(target, posixpath.join(root, parent))
        # In this form `..` comes only at the start, where no other link can change its meaning.
        target = posixpath.normpath(target)
        if posixpath.normpath(posixpath.join(parent, target)).partition("/")[0] in ("", ".."):
            log.warning("%s is not pulled: it is a link to %s", file.path, file.target)
            return
        os.symlink(target, draft := self._draft(file))
        self._replace(draft, file)

    def _draft(self, file: OutputFile) -> str:
        parent = posixpath.dirname(file.path)
        self._make_folder(parent)
        return os.path.join(self.folder, parent, f".asyncjobx-{os.urandom(8).hex()}")

    def _make_folder(self, path: str) -> None:
        if not path or path in self._made:
            return
        self._make_folder(posixpath.dirname(path))
        folder = self.folder / path
        if folder.is_symlink():  # writing through it could reach any place
            folder.unlink()
        folder.mkdir(exist_ok=True)
        self._made.add(path)

    def _publish(self) -> None:
        if self._current:
            file, draft = self._current
            draft.close()
            info = os.stat(draft.name)
            os.chmod(draft.name, file.mode & 0o755 | 0o600)
            # One that changed on its way keeps today's time, so that the next pull copies it.
            if file.mtime is not None and info.st_size == file.size:
                os.utime(draft.name, (info.st_atime, file.mtime))
            self._replace(draft.name, file)
            self._current = None

    def _replace(self, draft: str, file: OutputFile) -> None:
        try:
            os.replace(draft, self.folder / file.path)
        except OSError:
            os.unlink(draft)
            raise
