"""Finds the user's Python files, to tell whether they changed while a sweep was interrupted."""

import hashlib
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path


def source_digests(outputs: Collection[Path]) -> dict[str, str]:
    """A digest of each module in the current folder and the script's, leaving out `outputs`.

    The modules that are loaded would not do: a trial imports more, by `_target_` for one.
    """
    roots = {Path.cwd(), Path(sys.path[0]).absolute()}
    digests = {}
    for root in roots - {Path(sys.executable).parent}:
        for path in _modules(root, outputs):
            with suppress(OSError):
                digests[os.path.relpath(path)] = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return digests


def _modules(folder: Path, outputs: Collection[Path], *, near_code: bool = True) -> Iterator[Path]:
    """Two nested folders without a module end the search, so that it does not walk a data set."""
    _, folders, files = next(os.walk(folder), ("", [], []))
    modules = [name for name in files if name.endswith(".py")]
    yield from (folder / name for name in modules)
    if not (modules or near_code):
        return
    for path in (folder / name for name in folders if name.isidentifier()):
        is_environment = any(os.path.exists(path / mark) for mark in ("pyvenv.cfg", "conda-meta"))
        if not (is_environment or path in outputs or os.path.islink(path)):
            yield from _modules(path, outputs, near_code=bool(modules))
