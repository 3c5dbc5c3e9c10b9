"""Keeps what an attempt wrote in its working directory: in the output folder, or else in place."""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import os
import shutil
import stat
from collections.abc import Iterator

Stamps = dict[str, tuple[int, int, int, int]]


def stamps(folder: str) -> Stamps:
    """For each file and link, by relative path, numbers that change when it is written."""
    found, pending = {}, [""]
    while pending:
        prefix = pending.pop()
        for entry in os.scandir(os.path.join(folder, prefix)):
            info, path = entry.stat(follow_symlinks=False), prefix + entry.name
            if stat.S_ISDIR(info.st_mode) and entry.name != "__pycache__":
                pending.append(f"{path}/")
            elif stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
                found[path] = (info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
    return found


def keep_changes(folder: str, before: Stamps, output_dir: str, kept: dict[str, str]) -> None:
    """Copy each new or changed file, and never overwrite one: a taken name becomes `NAME~2`.

    `kept` tells where this replica's earlier attempts put each path, and is brought up to date.
    Those files are renamed, so that the plain name holds the latest attempt's file.
    """
    if not os.path.isdir(folder):  # the job removed it
        return
    for path, stamp in sorted(stamps(folder).items()):
        if before.get(path) == stamp:
            continue
        source, earlier = os.path.join(folder, path), kept.get(path)
        wanted = os.path.join(_make_parents(output_dir, path), os.path.basename(path))
        if earlier and os.path.lexists(earlier) and not os.path.isdir(earlier):
            if _is_same(source, earlier):
                continue
            os.replace(earlier, _claim(wanted))
        if place := _copy(source, wanted):
            kept[path] = place


def reduce_to_changes(folder: str, before: Stamps) -> bool:
    """Remove the workspace's unchanged files, and return whether any other file is there."""
    if not os.path.isdir(folder):  # the job removed it
        return False
    now = stamps(folder)
    unchanged = [path for path, stamp in now.items() if before.get(path) == stamp]
    if len(unchanged) == len(now):
        return False
    for path in unchanged:
        os.remove(os.path.join(folder, path))
    return True


def _copy(source: str, wanted: str) -> str | None:
    """Returns the copy's path, or None if an equal file is there already."""
    if _is_same(source, wanted):
        return None
    place = _claim(wanted)
    try:
        if os.path.islink(source):
            draft = f"{place}.{os.urandom(4).hex()}"
            os.symlink(os.readlink(source), draft)
            os.replace(draft, place)
        else:
            shutil.copyfile(source, place)
            with contextlib.suppress(OSError):  # a mounted bucket keeps no modes or times
                shutil.copystat(source, place)
    except OSError:
        os.remove(place)  # half a checkpoint must not pass for a whole one
        raise
    return place


def _claim(path: str) -> str:
    """Create an empty file under the first free name. Other replicas may be doing the same."""
    names = _names(path)
    while True:
        with contextlib.suppress(FileExistsError), open(name := next(names), "xb"):
            return name


def _make_parents(output_dir: str, path: str) -> str:
    """Links in the output folder are not followed: they count as taken names."""
    os.makedirs(folder := output_dir, exist_ok=True)
    for name in path.split("/")[:-1]:
        for candidate in _names(os.path.join(folder, name)):
            with contextlib.suppress(FileExistsError):
                os.mkdir(candidate)
            if stat.S_ISDIR(os.lstat(candidate).st_mode):
                break
        folder = candidate
    return folder


def _names(path: str) -> Iterator[str]:
    return itertools.chain([path], (f"{path}~{number}" for number in itertools.count(2)))


def _is_same(one: str, other: str) -> bool:
    if os.path.islink(one) and os.path.islink(other):
        return os.readlink(one) == os.readlink(other)
    if os.path.islink(one) or os.path.islink(other) or not os.path.isfile(other):
        return False
    return filecmp.cmp(one, other, shallow=False)
