"""Finds the user's Python files, to tell whether they changed while a sweep was interrupted."""

import hashlib
import os
import site
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path


def source_digests(outputs: Collection[Path]) -> dict[str, str]:
    """A digest of each module in the user's folders, leaving out `outputs`.

    The modules that are loaded would not do: a trial imports more, by `_target_` for one.
    """
    script_folder, *others = (Path(path).absolute() for path in sys.path)
    roots = {Path.cwd(), script_folder, *filter(_is_the_users, others)}
    digests = {}
    for root in roots - {Path(sys.executable).parent}:
        for path in _modules(root, outputs):
            with suppress(OSError):
                digests[os.path.relpath(path)] = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return digests


def _is_the_users(folder: Path) -> bool:
    """Whether a folder on `sys.path` has the user's code, as that of an editable install does."""
    installed = sys.prefix, sys.base_prefix, site.getusersitepackages()
    return not (
        any(map(folder.is_relative_to, installed))
        or folder.name in ("site-packages", "dist-packages")
        or any(folder.glob("asyncjobx*/__init__.py"))
    )


def _modules(folder: Path, outputs: Collection[Path], spare: int = 2) -> Iterator[Path]:
    """Two nested folders without a module end the search, so that it does not walk a data set.

    The folder at which it starts is not one of them: a project's root may have only `src`.
    """
    _, folders, files = next(os.walk(folder), ("", [], []))
    modules = [name for name in files if name.endswith(".py")]
    yield from (folder / name for name in modules)
    if not (modules or spare):
        return
    for path in (folder / name for name in folders if name.isidentifier()):
        is_environment = any(os.path.exists(path / mark) for mark in ("pyvenv.cfg", "conda-meta"))
        if not (is_environment or path in outputs or os.path.islink(path)):
            yield from _modules(path, outputs, 1 if modules else spare - 1)
