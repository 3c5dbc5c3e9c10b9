"""Which files a pull has written, so that it never replaces or moves any other. All of it blocks.

`DIR/.APP_ID.pulled` has JSON lines: first the run's uid and whether a pull made the folder, then a
path and its stamp for each file, added before the file is put in place.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from asyncjobx.runner.tasks import log

_DAMAGED = (ValueError, LookupError, TypeError, RecursionError)


class Manifest:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = _path_of(folder)
        self._stamps: dict[str, set[str]] = {}

    def open(self, uid: str | None) -> None:
        """Make the folder. What a pull of another run has left there is moved aside first."""
        head = self._read()
        if head and head["uid"] != uid:
            self._move_aside(head)
        if not (head and head["uid"] == uid and self._folder.exists()):
            made, self._stamps = not self._folder.exists(), {}
            self._folder.mkdir(parents=True, exist_ok=True)
            _start(self._path, {"uid": uid, "made": made})

    def add(self, files: Sequence[tuple[str, os.stat_result]]) -> None:
        entries = [(path, _stamp(info)) for path, info in files]
        for path, stamp in entries:
            self._stamps.setdefault(path, set()).add(stamp)
        # `dumps` is far quicker for a text than for a list, and a stamp needs no escapes.
        lines = [f'\n[{json.dumps(path)}, "{stamp}"]' for path, stamp in entries]
        with open(self._path, "a") as manifest:
            manifest.write("".join(lines))

    def wrote(self, path: str, info: os.stat_result) -> bool:
        """Whether the file is as a pull left it."""
        return _stamp(info) in self._stamps.get(path, ())

    def _read(self) -> dict[str, object] | None:
        with contextlib.suppress(FileNotFoundError, *_DAMAGED):
            first, *lines = self._path.read_bytes().split(b"\n")
            head = {key: json.loads(first)[key] for key in ("uid", "made")}
            for line in lines:
                with contextlib.suppress(*_DAMAGED):  # torn by a crash
                    path, stamp = json.loads(line)
                    if isinstance(path, str) and not {"", ".", ".."} & set(path.split("/")):
                        self._stamps.setdefault(path, set()).add(stamp)
            return head
        return None

    def _move_aside(self, head: dict[str, object]) -> None:
        number = 1
        while os.path.lexists(aside := Path(f"{self._folder}~{number}")):
            number += 1
        if head["made"] is True and self._folder.exists():
            self._folder.rename(aside)
        root = self._folder.resolve()
        for path in self._stamps:  # from a folder of the user's, only our own files move
            source = root / path
            if os.path.lexists(source) and source.parent.resolve() == source.parent:
                (aside / path).parent.mkdir(parents=True, exist_ok=True)
                source.rename(aside / path)
        if aside.exists():
            _start(_path_of(aside), {**head, "made": True})
            log.warning("the outputs of an earlier run with this id are now in %s", aside)


def _path_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.pulled")


def _start(path: Path, head: dict[str, object]) -> None:
    path.unlink(missing_ok=True)  # it may be a link
    path.write_text(json.dumps(head))


def _stamp(info: os.stat_result) -> str:
    return f"{stat.S_IFMT(info.st_mode)} {info.st_size} {info.st_mtime_ns}"
