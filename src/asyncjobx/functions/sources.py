"""Finds the user's own modules that a call may import, and digests their files.

A job imports them from disk, so the files count and not what this process has loaded. Nothing is
imported to find them. Where in doubt, a module is included.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import importlib.util
import os
import re
import time
from collections.abc import Iterable, Iterator
from importlib.machinery import all_suffixes
from types import CodeType
from typing import NamedTuple

from asyncjobx.functions.modules import is_installed, own_folders

# Parsing would be exact, but takes many seconds for a large library that is installed as editable.
_IMPORT = re.compile(
    r"(?:^|[:;])[ \t]*(?:from\b((?:[\w. \t]|\\\n)+?))?\bimport\b"
    r"([ \t]*\((?:#.*\n|[^)#])*\)|(?:\\\n|[^\n#;])*)",
    re.MULTILINE,
)
_IMPORTS_BY_NAME = ("import_module", "__import__")
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_ALL = "*"  # as the last part of a name: every module of the package, or beside the script
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems


class _Module(NamedTuple):
    file: str | None = None
    folders: tuple[str, ...] = ()
    """Where its submodules are, if it is a package."""


class SourceFile(NamedTuple):
    path: str
    digest: str
    """Empty if the file cannot be read."""


def imported_by(code: CodeType, package: str | None) -> Iterator[str]:
    """The names that a function may import when it runs. Not all of them are modules."""
    if any(name in code.co_names for name in _IMPORTS_BY_NAME):
        yield _ALL
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from imported_by(constant, package)
    if _IMPORT_NAME not in code.co_code[::2]:
        return
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opcode == _IMPORT_NAME:
            yield from _names("." * level.argval + step.argval, members.argval or (), package)


def source_files(names: Iterable[str]) -> dict[str, SourceFile]:
    """The file of each own module that importing `names` may load, directly or not."""
    finder, files = _Finder(), {}
    pending, seen = list(names), {"", "__main__"}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        parent, _, last = name.rpartition(".")
        pending.append(parent)
        if last == _ALL:
            pending += finder.members(parent)
        elif (module := finder.find(name)).file:
            digest, imports = _read(module.file, name if module.folders else parent)
            files[name] = SourceFile(os.path.abspath(module.file), digest)
            pending += imports
    return dict(sorted(files.items()))


class _Finder:
    """It serves one call, as the user may add a module before the next."""

    def __init__(self) -> None:
        self._found: dict[str, _Module] = {}
        self._entries = functools.cache(_entries)

    def find(self, name: str) -> _Module:
        if name not in self._found:
            parent, _, last = name.rpartition(".")
            found = self._inside(self.find(parent).folders, last) if parent else _top_level(name)
            self._found[name] = found
        return self._found[name]

    def members(self, package: str) -> Iterator[str]:
        """It stays out of folders without `__init__.py`, which may hold a data set."""
        for folder in self.find(package).folders if package else own_folders()[1]:
            for entry in self._entries(folder):
                name = f"{package}.{entry}".lstrip(".")
                if entry.endswith(".py") and entry != "__init__.py":
                    yield name.removesuffix(".py")
                elif entry.isidentifier() and os.path.isfile(f"{folder}/{entry}/__init__.py"):
                    yield f"{name}.{_ALL}"

    def _inside(self, folders: tuple[str, ...], name: str) -> _Module:
        portions = []
        for folder in folders:
            entries, path = self._entries(folder), f"{folder}/{name}"
            if name in entries:
                if os.path.isfile(file := f"{path}/__init__.py"):
                    return _Module(file, (path,))
                portions.append(path)
            for suffix in all_suffixes():
                if name + suffix in entries:
                    return _Module(path + suffix)
        return _Module(None, tuple(portions))


def _top_level(name: str) -> _Module:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # a loaded module may have no spec
        spec = None
    if not spec:
        return _Module()
    file = spec.origin if spec.has_location else None
    folders = (path for path in spec.submodule_search_locations or () if not is_installed(path))
    return _Module(None if not file or is_installed(file) else file, tuple(folders))


def _entries(folder: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(folder))
    except OSError:
        return frozenset()


def _read(path: str, package: str) -> tuple[str, list[str]]:
    """The file's digest, and the names that it may import."""
    try:
        info = os.stat(path)
        # An edit may keep the size and the mtime. One within the same tick keeps the ctime too.
        is_settled = time.time_ns() - info.st_ctime_ns > _CLOCK_TICK_NS
        scan = _scan if is_settled else _scan.__wrapped__
        return scan(path, package, (info.st_ino, info.st_size, info.st_ctime_ns))
    except OSError:  # it is in an archive, or gone
        return "", []


@functools.lru_cache(10_000)
def _scan(path: str, package: str, version: object) -> tuple[str, list[str]]:
    with open(path, "rb") as file:
        content = file.read()
    text = content.decode("utf-8-sig", "replace") if path.endswith(".py") else ""
    names: list[str] = []
    for source, members in _IMPORT.findall(text.replace("\r\n", "\n")):
        words = re.findall(r"[\w.]+|\*", members)
        names += _names(re.sub(r"[\s\\]", "", source), words, package) if source else words
    if any(name in text for name in _IMPORTS_BY_NAME):
        names.append(f"{package.partition('.')[0]}.{_ALL}" if package else _ALL)
    return hashlib.sha256(content).hexdigest(), names


def _names(source: str, members: Iterable[str], package: str | None) -> list[str]:
    """What `from source import members` may import."""
    try:
        source = importlib.util.resolve_name(source, package)
    except ImportError:
        return []
    return [source, *(f"{source}.{member}" for member in members)]
