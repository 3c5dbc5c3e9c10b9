"""Tells the user's own modules from installed ones, and where a job is to look for them."""

from __future__ import annotations

import dis
import functools
import hashlib
import itertools
import os
import sys
from importlib.machinery import PathFinder
from types import CodeType, ModuleType

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_SAMPLE = 20
_IMPORT = dis.opmap["IMPORT_NAME"]


def own_folders() -> tuple[dict[str, list[str]], list[str]]:
    """The script's folder and the user's others on `sys.path`, and those of them that come first.

    Each has some of its names, by which the job finds it in its copy of the workspace.
    """
    paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
    early = [*itertools.takewhile(lambda path: not _is_installed(path), paths)]
    return {path: _some_names(path) for path in paths if not _is_installed(path)}, early


def own_file(module: ModuleType | None) -> str | None:
    path = getattr(module, "__dict__", {}).get("__file__")
    return path if isinstance(path, str) and not _is_installed(path) else None


def own_imports(code: CodeType) -> list[str]:
    """The files of the user's own modules that this code imports when it runs."""
    if _IMPORT not in code.co_code[::2]:
        return []
    files = []
    for name in (step.argval for step in dis.get_instructions(code) if step.opcode == _IMPORT):
        folders = None
        for part in name.split("."):
            if not (spec := part and PathFinder.find_spec(part, folders)):
                break
            files.append(spec.origin)
            folders = [os.path.join(folder, part) for folder in folders or sys.path]
    return [file for file in files if file and not _is_installed(file)]


def file_digest(path: str) -> str:
    try:
        info = os.stat(path)
        return _file_digest(path, info.st_size, info.st_mtime_ns)
    except OSError:  # it is in an archive, or gone
        return ""


def is_importable(module: ModuleType) -> bool:
    """False for a module that was loaded from a path, as test runners and plugin loaders do."""
    top = module.__name__.partition(".")[0]
    return _can_find(top, getattr(sys.modules.get(top), "__file__", None), tuple(sys.path))


@functools.lru_cache(256)
def _can_find(name: str, file: str | None, search_path: tuple[str, ...]) -> bool:
    specs = (finder.find_spec(name, None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    return spec is not None and (file is None or spec.origin == file)


@functools.lru_cache(256)
def _file_digest(path: str, size: int, mtime: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_installed(path: str) -> bool:
    return (
        f"{path}/".startswith(f"{_STANDARD_LIBRARY}/")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.split("/"))
        or (path.endswith(".zip") and os.path.dirname(path) == os.path.dirname(_STANDARD_LIBRARY))
    )


@functools.lru_cache(256)
def _some_names(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            names = (
                entry.name
                for entry in entries
                if entry.name.endswith(".py") or (entry.name.isidentifier() and entry.is_dir())
            )
            return [*itertools.islice((name for name in names if name != "__pycache__"), _SAMPLE)]
    except OSError:
        return []
