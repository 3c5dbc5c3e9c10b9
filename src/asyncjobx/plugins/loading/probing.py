"""Checks whether a module could be imported, without running it."""

from __future__ import annotations

import ast
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder


def probe(name: str) -> None:
    """Raises if the module is missing, does not parse or plainly imports a missing library."""
    parts = name.split(".")
    spec = _top_level(parts[0])
    _check_source(spec)
    for count, part in enumerate(parts[1:], 2):
        found = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        if found is None:
            raise ModuleNotFoundError(f"No module named {'.'.join(parts[:count])!r}")
        _check_source(spec := found)


def _top_level(name: str) -> ModuleSpec:
    if name in sys.modules:
        return sys.modules[name].__spec__ or ModuleSpec(name, None)
    if spec := importlib.util.find_spec(name):
        return spec
    raise ModuleNotFoundError(f"No module named {name!r}")


def _check_source(spec: ModuleSpec) -> None:
    if not (spec.origin and spec.origin.endswith(".py") and spec.loader):
        return
    source = spec.loader.get_data(spec.origin)  # type: ignore[attr-defined]
    for statement in ast.parse(source, spec.origin).body:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                _top_level(alias.name.partition(".")[0])
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            _top_level(str(statement.module).partition(".")[0])
