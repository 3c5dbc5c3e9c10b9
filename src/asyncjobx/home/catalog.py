"""Finds the unfinished apps of one place without opening the others. Every function here blocks.

An object serves one listing: first `candidates`, then the records are read, then `update`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection

from asyncjobx.home.index import FIRST_RELEASE, SUFFIX
from asyncjobx.home.layout import is_on_local_disk
from asyncjobx.home.markers import UNFINISHED, Marked, Markers

# A submit of the first release may have seen its file just before it went. Over NFS that can be
# a minute later.
_RELEASE_LAG = 120


class Catalog:
    """Of a scheduler that keeps its own records, in a form that the home does not know."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def candidates(self) -> Collection[str] | None:
        """At least the unfinished apps. None if any app may be one."""
        return None

    def stamp(self, app_id: str) -> str | None:
        """A text that changes whenever the app's record does. None if there is no such text."""
        return None

    def update(self, unfinished: Collection[str]) -> None:
        """Note which apps were found unfinished, of the candidates or else of all."""

    @functools.cached_property
    def _stat(self) -> Callable[[str], os.stat_result]:
        return os.stat if is_on_local_disk(self._folder) else _stat_when_open

    def _file_stamp(self, path: str) -> str:
        found = self._stat(path)
        # Where times are whole seconds, a new file may soon look the same. So no stamp may match.
        if not found.st_ctime_ns % 1_000_000_000 and time.time() < found.st_ctime + 2:
            return os.urandom(8).hex()
        return f"{found.st_ino} {found.st_size} {found.st_ctime_ns}"


class IndexCatalog(Catalog):
    """Of the apps in an `Index`.

    The first release adds no markers, but each of its submits makes sure that `FIRST_RELEASE`
    exists. So that file is taken away, and its return shows that the markers are incomplete.
    """

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._markers = Markers(f"{folder}/{UNFINISHED}")
        self._marked: Marked = {}
        self._sign = f"{folder}/{FIRST_RELEASE}"
        self._taken_sign = f"{self._markers.folder}/{FIRST_RELEASE}"
        self._began = time.time()
        self._was_complete = False

    def candidates(self) -> Collection[str] | None:
        if has_sign := os.path.exists(self._sign):
            self._markers.set_incomplete()
            with contextlib.suppress(OSError):
                os.makedirs(self._markers.folder, exist_ok=True)
                os.rename(self._sign, self._taken_sign)
        self._was_complete = not has_sign and self._markers.is_complete()
        self._marked = self._markers.read()
        return self._marked if self._was_complete else None

    def stamp(self, app_id: str) -> str | None:
        """It covers each journal, as an append leaves the folder as it was."""
        folder, parts = f"{self._folder}/{app_id}", list[str]()
        try:
            for name in os.listdir(folder):
                if name.endswith(SUFFIX):
                    parts += name, self._file_stamp(f"{folder}/{name}")
        except OSError:
            return None
        return " ".join(parts)

    def update(self, unfinished: Collection[str]) -> None:
        if self._markers.update(self._marked, unfinished) and not self._was_complete:
            with contextlib.suppress(FileNotFoundError):
                if os.stat(self._taken_sign).st_ctime > self._began - _RELEASE_LAG:
                    return
            self._markers.set_complete()


def _stat_when_open(path: str) -> os.stat_result:
    """NFS answers a bare `stat` from its cache."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)
