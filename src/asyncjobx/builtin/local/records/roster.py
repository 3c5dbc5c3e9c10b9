"""A supervisor's roster: the ids of its unfinished apps, and of a few that have ended since.

It is `.rosters/OWNER`, with one id a line. Readers find the unfinished apps there, and need not
look at those that have ended. A supervisor that has a lock file and no roster may own any app: it
is of the first release, or could not write its roster.
"""

from __future__ import annotations

import os

from asyncjobx.builtin.local.records import journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

ROSTERS = ".rosters"
COMPLETE = f"{ROSTERS}/.complete"
"""It exists while every unfinished app is on a roster, is marked, or has its owner's lock file."""
_SPARE_LINES = 100


def path_of(directory: str, owner_id: str) -> str:
    return f"{directory}/{ROSTERS}/{os.path.basename(owner_id)}"


def create(directory: str, owner_id: str, *, is_first: bool) -> None:
    """Call it before making the lock file. `is_first` says that no app has ever run here."""
    try:
        os.makedirs(f"{directory}/{ROSTERS}", exist_ok=True)
        _write(path_of(directory, owner_id), os.O_CREAT, [])
        if is_first:
            _write(f"{directory}/{COMPLETE}", os.O_CREAT, [])
    except OSError:
        return


def before_unlocking(directory: str, owner_id: str) -> None:
    """A dead supervisor's lock file is about to go, though it may still own unfinished apps."""
    if not os.path.exists(path_of(directory, owner_id)):
        journal.remove(f"{directory}/{COMPLETE}")


class Roster:
    def __init__(self, directory: str, owner_id: str) -> None:
        self._path = path_of(directory, owner_id)
        self._unwritten: list[str] = []
        self._lines = 0

    def add(self, app_id: str) -> None:
        self._unwritten.append(app_id)

    def is_outdated(self, unfinished: int) -> bool:
        """Whether most of its apps have ended."""
        return self._lines > 2 * unfinished + _SPARE_LINES

    def flush(self) -> None:
        """Write the added apps. That must come before they start, and before their submits end."""
        if self._unwritten:
            added, self._unwritten = self._unwritten, []
            self._lines += len(added)
            try:
                _write(self._path, os.O_APPEND, added)
            except OSError:
                self.remove()

    def replace(self, app_ids: list[str]) -> None:
        self._lines, draft = len(app_ids), f"{self._path}.new"
        try:
            _write(draft, os.O_CREAT | os.O_TRUNC, app_ids)
            os.rename(draft, self._path)
        except OSError:
            journal.remove(draft)

    def remove(self) -> None:
        journal.remove(self._path)


def _write(path: str, flags: int, app_ids: Iterable[str]) -> None:
    """The file is closed each time, as only then does NFS show the change to other hosts."""
    data = "".join(f"\n{app_id}" for app_id in app_ids).encode()
    descriptor = os.open(path, os.O_WRONLY | flags, 0o600)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)
