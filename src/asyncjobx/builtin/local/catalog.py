"""Finds the unfinished local apps from their supervisors' rosters. Every function here blocks.

An app that is on no roster, such as one of the first release, gets a marker when a listing finds
it. Markers are kept in the rosters' folder.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

from asyncjobx.builtin.local.records import journal, owners, roster
from asyncjobx.home.catalog import Catalog
from asyncjobx.home.layout import home_errors, list_names
from asyncjobx.home.markers import Marked, Markers
from asyncjobx.model.handles import is_app_id

_START_TIMEOUT = 600  # a roster is made just before its lock file


class LocalCatalog(Catalog):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._markers = Markers(f"{folder}/{roster.ROSTERS}")
        self._marked: Marked = {}
        self._rosters: dict[str, set[str]] = {}
        self._was_complete = False

    def candidates(self) -> Collection[str] | None:
        locks = list_names(f"{self._folder}/{owners.LOCKS}")
        self._was_complete, self._marked = self._markers.is_complete(), self._markers.read()
        with home_errors("read the home"):
            for owner in {*locks, *filter(str.isalnum, list_names(self._markers.folder))}:
                with contextlib.suppress(FileNotFoundError), open(self._path(owner), "rb") as file:
                    words = file.read().decode("latin-1").split()
                    self._rosters[owner] = set(filter(is_app_id, words))
        # Looked at again, in the reverse of the order in which a supervisor removes them.
        if any(self._has_lock(owner) for owner in locks if owner not in self._rosters):
            return None
        if not (self._was_complete and self._markers.is_complete()):
            return None
        return set(self._marked).union(*self._rosters.values())

    def stamp(self, app_id: str) -> str | None:
        try:
            return self._file_stamp(f"{self._folder}/{app_id}/{journal.JOURNAL}")
        except OSError:
            return None

    def update(self, unfinished: Collection[str]) -> None:
        on_no_roster = set(unfinished).difference(*self._rosters.values())
        if self._markers.update(self._marked, on_no_roster) and not self._was_complete:
            self._markers.set_complete()
        for owner, app_ids in self._rosters.items():
            if not self._has_lock(owner) and app_ids.isdisjoint(unfinished):
                with contextlib.suppress(OSError):  # its supervisor was killed
                    if os.stat(self._path(owner)).st_mtime < time.time() - _START_TIMEOUT:
                        os.unlink(self._path(owner))

    def _path(self, owner: str) -> str:
        return roster.path_of(self._folder, owner)

    def _has_lock(self, owner: str) -> bool:
        return os.path.exists(owners.lock_path(self._folder, owner))
