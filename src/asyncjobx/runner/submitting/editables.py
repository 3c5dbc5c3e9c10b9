"""Reads what `pip install -e` and the like have written into site-packages. It blocks."""

from __future__ import annotations

import ast
import glob
import os
import re
import site
from collections.abc import Iterator
from pathlib import Path

_IMPORT = re.compile(r"import (_\w+)")
# The finders of setuptools, and of hatchling and PDM, which both use the package `editables`.
_MAPPING = re.compile(r"^MAPPING\b.*?= (\{.*\})$", re.MULTILINE)
_MAP_MODULE = re.compile(r"^F\.map_module(\(.*\))$", re.MULTILINE)


def site_folders() -> list[str]:
    """The launcher's, and those of the active environment, whose `python` the job may run."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if prefix := os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX"):
        folders += glob.glob(f"{glob.escape(prefix)}/lib/python3*/site-packages")
    return list(dict.fromkeys(folders))


def read_editables(sites: list[str]) -> tuple[list[str], dict[str, str]]:
    """The folders that are added to `sys.path`, and the path of each module that is named singly.

    A module's path has no `.py` or `/__init__.py`.
    """
    folders: list[str] = []
    modules: dict[str, str] = {}
    for file in (file for folder in sites for file in sorted(Path(folder).glob("*.pth"))):
        for line in _text_of(file).splitlines():
            if finder := _IMPORT.match(line):
                modules.update(_mapped(_text_of(file.with_name(f"{finder[1]}.py"))))
            elif os.path.basename(line).startswith("__editable__."):
                modules.update(_linked(Path(line)))
            elif os.path.isabs(line):
                folders.append(line)
    return folders, {n: re.sub(r"(/__init__)?\.py$", "", path) for n, path in modules.items()}


def _mapped(finder: str) -> Iterator[tuple[str, str]]:
    for mapping in _MAPPING.findall(finder):
        yield from ast.literal_eval(mapping).items()
    yield from map(ast.literal_eval, _MAP_MODULE.findall(finder))


def _linked(tree: Path) -> Iterator[tuple[str, str]]:
    """The strict mode of setuptools makes a link to each file. One tells where its package is."""
    for top in tree.glob("*"):
        if link := top if top.suffix == ".py" else next(top.rglob("*.py"), None):
            target = link.resolve()
            yield top.stem, str(target).removesuffix(str(link).removeprefix(str(top)))


def _text_of(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", "replace")
    except OSError:  # Python skips such a file too
        return ""
