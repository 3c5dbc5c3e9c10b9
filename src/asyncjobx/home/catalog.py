"""Finds the unfinished apps of one place without opening the others. Every function here blocks.

An object serves one listing: first `candidates`, then the records are read, then `update`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Collection

from asyncjobx.home.index import FIRST_RELEASE, SUFFIX
from asyncjobx.home.layout import is_on_local_disk
from asyncjobx.home.markers import UNFINISHED, Marked, Markers

# A submit of the first release may have seen its file just before it went. Over NFS that can be
# a minute later.
_RELEASE_LAG = 120
# File times come from a coarse clock, so two changes that are close together may get the same one.
_SETTLING_TIME = 2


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

    def is_unchanged(self, app_id: str, stamp: str) -> bool:
        """Whether the app's record is as it was when it got this stamp."""
        return self.stamp(app_id) == stamp

    def update(self, unfinished: Collection[str]) -> None:
        """Note which apps were found unfinished, of the candidates or else of all."""

    @functools.cached_property
    def _is_on_local_disk(self) -> bool:
        return is_on_local_disk(self._folder)

    def _file_stamp(self, path: str) -> str:
        found = os.stat(path) if self._is_on_local_disk else _stat_when_open(path)
        # Where times are whole seconds, a new file may soon look the same. So no stamp may match.
        if not found.st_ctime_ns % 1_000_000_000 and time.time() < found.st_ctime + 2:
            return os.urandom(8).hex()
        return _stamp_of(found)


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
        """`FOLDER/NAME/STAMP/...`, with each journal, as an append leaves the folder as it was."""
        folder = f"{self._folder}/{app_id}"
        try:
            # First, so that a journal that the listing misses changes it.
            folder_stamp = self._folder_stamp(folder)
            journals = self._journal_stamps(folder, os.listdir(folder))
        except OSError:
            return None
        return "/".join([folder_stamp, *journals]) if journals else None

    def is_unchanged(self, app_id: str, stamp: str) -> bool:
        """An unchanged folder has the same names, and a `stat` takes a third of a listing."""
        folder, (folder_stamp, *journals) = f"{self._folder}/{app_id}", stamp.split("/")
        try:
            has_same_names = folder_stamp and folder_stamp == self._file_stamp(folder)
            names = journals[::2] if has_same_names else os.listdir(folder)
            return journals == self._journal_stamps(folder, names)
        except OSError:
            return False

    def update(self, unfinished: Collection[str]) -> None:
        if self._markers.update(self._marked, unfinished) and not self._was_complete:
            with contextlib.suppress(FileNotFoundError):
                if os.stat(self._taken_sign).st_ctime > self._began - _RELEASE_LAG:
                    return
            self._markers.set_complete()

    def _folder_stamp(self, folder: str) -> str:
        """Empty unless the next change is sure to show. Only this machine's clock tells that."""
        if not self._is_on_local_disk:
            return ""
        now = time.time()
        found = os.stat(folder)
        return _stamp_of(found) if found.st_ctime < now - _SETTLING_TIME else ""

    def _journal_stamps(self, folder: str, names: list[str]) -> list[str]:
        parts: list[str] = []
        for name in names:
            if name.endswith(SUFFIX):
                parts += name, self._file_stamp(f"{folder}/{name}")
        return parts


def _stamp_of(found: os.stat_result) -> str:
    return f"{found.st_ino} {found.st_size} {found.st_ctime_ns}"


def _stat_when_open(path: str) -> os.stat_result:
    """NFS answers a bare `stat` from its cache."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)
