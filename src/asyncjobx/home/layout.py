"""Where things lie in the home. Every function here blocks.

FORMAT                                     the version of this layout
apps/SCHEDULER@DISTRIBUTION/@LOCATION/ID/  one app
deleted/                                   what is kept of deleted runs; see `deleted.py`
summaries/                                 a cache for `list`; see `summaries.py`
sweeps/                                    the trials of each sweep; see `sweeps.py`
workspaces/BUILDER/  trackers/TRACKER/     those plugins' own folders

LOCATION is percent-encoded. One that is too long for a file name goes on in subfolders, as in
`@FIRST+/@REST`.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from asyncjobx.model.errors import HomeError
from asyncjobx.model.handles import is_app_id

FORMAT = 1
_LONGEST_NAME = 200
_LOCAL_FILE_SYSTEMS = frozenset(
    {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
)


def default_home() -> Path:
    return Path(os.environ.get("ASYNCJOBX_HOME") or "~/.asyncjobx").expanduser().absolute()


class Place(NamedTuple):
    """One provider's scheduler at one location."""

    scheduler: str
    distribution: str
    location: str


@contextlib.contextmanager
def home_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HomeError(f"cannot {action}: {error}") from error


class Home:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.exists = False

    def check(self) -> None:
        """Refuse a home that a newer release wrote. Creates nothing."""
        with home_errors("read the home"):
            try:
                version = (self.path / "FORMAT").read_text(errors="replace").strip()
            except FileNotFoundError:
                return
        if version != str(FORMAT):
            raise HomeError(
                f"{self.path} has format {version!r:.20}, and this release reads format {FORMAT}; "
                "upgrade asyncjobx, or set ASYNCJOBX_HOME to another folder"
            )
        self.exists = True

    def plugin_folder(self, name: str) -> Path:
        folder = self.path / "plugins" / name
        with home_errors("make a plugin's folder"):
            self.create()
            folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder

    def create(self) -> None:
        with home_errors("create the home"):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            # The user may have made the home with a wider mode, and apps hold env values.
            for private in ("apps", "workspaces", "trackers"):
                (self.path / private).mkdir(0o700, exist_ok=True)
            write_atomically(self.path / "FORMAT", f"{FORMAT}\n")
        self.exists = True

    def folder(self, place: Place, tree: str = "apps") -> Path:
        # The `@` keeps a location such as `..` from meaning anything to the file system.
        provider = f"{place.scheduler}@{place.distribution}"
        text = quote(place.location, safe="")
        pieces = [text[at : at + _LONGEST_NAME] for at in range(0, len(text), _LONGEST_NAME)]
        return self.path / tree / provider / f"@{'+/@'.join(pieces)}"

    def places(self, tree: str = "apps") -> list[Place]:
        places = []
        for provider in list_names(self.path / tree):
            scheduler, at, distribution = provider.partition("@")
            for location in _locations(self.path / tree / provider) if at else ():
                places.append(Place(scheduler, distribution, unquote(location)))
        return sorted(places)

    def app_ids(self, place: Place, tree: str = "apps") -> list[str]:
        return [name for name in list_names(self.folder(place, tree)) if is_app_id(name)]


def _locations(folder: Path) -> Iterator[str]:
    for name in list_names(folder):
        if name.startswith("@") and name.endswith("+"):
            yield from (name[1:-1] + rest for rest in _locations(folder / name))
        elif name.startswith("@"):
            yield name[1:]


def is_on_local_disk(path: str) -> bool:
    """False also where that cannot be told."""
    path, longest, kind = os.path.realpath(path) + "/", 0, ""
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
            _, point, file_system, *_ = line.split(" ")
            point = point.replace("\\040", " ").rstrip("/") + "/"
            if path.startswith(point) and len(point) >= longest:
                longest, kind = len(point), file_system
    return kind in _LOCAL_FILE_SYSTEMS


def write_atomically(path: Path, text: str) -> None:
    """A reader finds the whole text or none of it. The draft's name starts with a dot."""
    draft = path.with_name(f".{os.urandom(8).hex()}")
    try:
        draft.write_text(text)
        draft.rename(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def list_names(folder: str | Path) -> list[str]:
    """What is in a folder; nothing if there is no such folder."""
    with home_errors("read the home"):
        try:
            return os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
