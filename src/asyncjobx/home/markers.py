"""Empty files that say which apps, or sweeps, may be unfinished. Every function here blocks.

A marker's name is `ID RANDOM`, and its writer may add more words. Two rules make locks unnecessary:

- A writer adds a marker after it has written the record, and never uses a name twice.
- A reader lists the markers before it reads the records, and removes only those that it listed.

So a marker may outlive its app, but none is removed for a record that was not read.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping

from asyncjobx.home.layout import list_names

UNFINISHED = ".unfinished"
Marked = Mapping[str, list[str]]
"""The markers' names by id."""


def new_marker(app_id: str) -> str:
    return f"{app_id} {os.urandom(4).hex()}"


class Markers:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._complete = f"{folder}/.complete"

    def read(self) -> Marked:
        marked: dict[str, list[str]] = {}
        for name in list_names(self.folder):
            app_id, space, _ = name.partition(" ")
            if space:
                marked.setdefault(app_id, []).append(name)
        return marked

    def is_complete(self) -> bool:
        """If not, a reader must look at every record."""
        return os.path.exists(self._complete)

    def set_complete(self) -> None:
        with contextlib.suppress(OSError):
            self._create(self._complete)

    def set_incomplete(self) -> None:
        self.remove([".complete"])

    def add(self, name: str) -> bool:
        """Returns whether that worked. It does not on a full disk, or in a read-only home."""
        try:
            self._create(f"{self.folder}/{name}")
        except OSError:
            self.set_incomplete()
            return False
        return True

    def rename(self, old: str, new: str) -> bool:
        try:
            os.rename(f"{self.folder}/{old}", f"{self.folder}/{new}")
        except OSError:
            return False
        return True

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(f"{self.folder}/{name}")

    def update(self, marked: Marked, unfinished: Collection[str]) -> bool:
        """Make the markers match the records that were read since. Returns whether they do."""
        self.remove(name for i, names in marked.items() if i not in unfinished for name in names)
        return all(self.add(new_marker(i)) for i in unfinished if i not in marked)

    def _create(self, path: str) -> None:
        try:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.folder)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
