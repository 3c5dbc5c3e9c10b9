"""Which of a container's changes are outputs, and how to fetch them. Does no I/O."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from asyncjobx_docker.api.formats import reading

UNADDRESSABLE = re.compile(r"[\ufffd\udc80-\udcff*?[\\]")
"""A path with one of these cannot be asked for: it is not UTF-8, or Podman takes it for a glob."""
_ADDED, _DELETED = 1, 2
_FETCHED_APART = 16  # with more changes than this in one folder, the whole folder is fetched
# An image with no WORKDIR has its workspace in `/`, beside caches, packages and logins.
_SYSTEM = (
    "/.dockerenv /bin /boot /dev /etc /home /lib /lib32 /lib64 /libx32 /opt /proc /root /run "
    "/sbin /sys /tmp /usr /var"
)
SYSTEM_PATHS = frozenset(_SYSTEM.split())


def changed_trees(reply: Any, folder: str, mounts: Collection[str]) -> dict[str, set[str]]:
    """The paths created or changed below `folder`, grouped by the path to ask the daemon for.

    The daemon does not tell files from folders here, so a path may be either.
    """
    # A mount is never fetched: it outlasts the container, and may hold a whole data set.
    excluded = {*mounts, *(SYSTEM_PATHS if folder == "/" else ())}
    around_excluded = {parent for path in excluded for parent in _parents(path)}
    with reading("the changes of a container"):
        kinds = {str(c["Path"]): c["Kind"] for c in reply or () if c["Kind"] != _DELETED}
    with_changes = {parent for path in kinds for parent in _parents(path)}
    paths = [
        path
        for path in sorted(kinds.keys() - with_changes - around_excluded)
        if folder in _parents(path)
        and excluded.isdisjoint([path, *_parents(path)])
        and not is_bytecode(path)
    ]

    def is_whole(path: str) -> bool:
        within = path == folder or folder in _parents(path)
        return within and path not in around_excluded

    def group(trees: dict[str, set[str]], whole: Collection[str]) -> dict[str, set[str]]:
        grouped: dict[str, set[str]] = {}
        for tree, below in trees.items():
            tops = [parent for parent in _parents(tree) if parent in whole and is_whole(parent)]
            grouped.setdefault(tops[-1] if tops else tree, set()).update(below)
        return grouped

    added = {path for path, kind in kinds.items() if kind == _ADDED}
    trees = group({path: {path} for path in paths}, added)
    counts = Counter(map(posixpath.dirname, trees))
    crowded = {path for path, count in counts.items() if count > _FETCHED_APART}
    # A path that cannot be asked for comes with its folder.
    matches = filter(None, map(UNADDRESSABLE.search, trees))
    unnamed = {posixpath.dirname(match.string[: match.start()]) for match in matches}
    trees = group(trees, crowded | unnamed)
    # Where that folder has a mount or is the root, it comes with the container's export.
    for tree in list(filter(UNADDRESSABLE.search, trees)):
        trees.setdefault("/", set()).update(trees.pop(tree))
    return trees


def as_reported(path: str) -> str:
    """The daemon's JSON has a replacement character for each byte that is not UTF-8."""
    return re.sub("[\udc80-\udcff]", "\ufffd", path)


def volume_trees(folder: str, volumes: Collection[str]) -> list[str]:
    """The parts of `folder` that lie in these volumes."""
    if any(path in volumes for path in [folder, *_parents(folder)]):
        return [folder]
    system = set(SYSTEM_PATHS if folder == "/" else ())
    below = [path for path in sorted(volumes) if folder in _parents(path)]
    return [path for path in below if system.isdisjoint([path, *_parents(path)])]


def is_bytecode(path: str) -> bool:
    return "__pycache__" in path.split("/")


def _parents(path: str) -> Iterator[str]:
    """From the nearest to the root."""
    while (parent := posixpath.dirname(path)) != path:
        yield (path := parent)
