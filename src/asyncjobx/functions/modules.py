"""Tells the user's own modules from installed ones, and where a job is to look for them."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from types import ModuleType

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_SAMPLE = 20


def own_folders() -> tuple[dict[str, list[str]], list[str]]:
    """The script's folder and the user's others on `sys.path`, and those of them that come first.

    Each has some of its names, by which the job finds it in its copy of the workspace.
    """
    paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
    early = [*itertools.takewhile(lambda path: not is_installed(path), paths)]
    return {path: _some_names(path) for path in paths if not is_installed(path)}, early


def own_file(module: ModuleType | None) -> str | None:
    path = getattr(module, "__dict__", {}).get("__file__")
    return path if isinstance(path, str) and not is_installed(path) else None


def is_importable(module: ModuleType) -> bool:
    """False for a module that was loaded from a path, as test runners and plugin loaders do."""
    top = module.__name__.partition(".")[0]
    return _can_find(top, getattr(sys.modules.get(top), "__file__", None), tuple(sys.path))


@functools.lru_cache(256)
def _can_find(name: str, file: str | None, search_path: tuple[str, ...]) -> bool:
    specs = (finder.find_spec(name, None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    return spec is not None and (file is None or spec.origin == file)


def is_installed(path: str) -> bool:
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
