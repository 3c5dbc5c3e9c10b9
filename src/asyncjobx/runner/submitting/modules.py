"""Finds the folders of a workspace from which Python would import the live files. It blocks."""

from __future__ import annotations

import ast
import glob
import os
import posixpath
import re
import site
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from asyncjobx.model.workspace import Workspace
from asyncjobx.plugins.contracts.workspace import WorkspacePlan

# Where there is no `src` folder, setuptools writes a finder with the path of each package.
_SETUPTOOLS_MAPPING = re.compile(r"^MAPPING\b.*?= (\{.*\})$", re.MULTILINE)
_MODULE = re.compile(r"([^/]+?)(?:/__init__)?\.py")


class ModuleFolders(NamedTuple):
    value: str
    """For `MODULES_ENV`. It is empty if no folder is copied."""
    warnings: list[str]


def find_module_folders(
    workspace: Workspace, plan: WorkspacePlan, python_path: str
) -> ModuleFolders:
    """The copied folders that are on `python_path`, or installed with `pip install -e`."""
    listed, sites = python_path.split(":"), _site_folders()
    fields, places, warnings = [], set(), []
    for folder in [*listed, *_editable_folders(sites)]:
        for place in _places_of(folder, workspace):
            files = [path[len(place) :] for path in plan.files if path.startswith(place)]
            if not files or place in places or ":" in folder + place:
                continue
            places.add(place)
            # PYTHONPATH comes before the libraries, whereas an editable package comes after them.
            if folder not in listed and (name := _hidden_library(files, sites)):
                warnings.append(
                    f"the job may import your live files from {folder}, because its own copy "
                    f"would hide the installed module {name}; rename or leave out {place}{name}"
                )
                continue
            fields += [folder, place.removesuffix("/") or "."]
            warnings += _missing_modules(place, plan)
    return ModuleFolders(":".join(fields), warnings)


def _site_folders() -> list[str]:
    """The launcher's, and those of the active environment, whose `python` the job may run."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if prefix := os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX"):
        folders += glob.glob(f"{glob.escape(prefix)}/lib/python3*/site-packages")
    return list(dict.fromkeys(folders))


def _editable_folders(sites: list[str]) -> Iterator[str]:
    for folder in map(Path, sites):
        for file in sorted(folder.glob("*.pth")):
            yield from _text_of(file).splitlines()
        for file in sorted(folder.glob("__editable___*_finder.py")):
            for mapping in _SETUPTOOLS_MAPPING.findall(_text_of(file)):
                paths = ast.literal_eval(mapping).items()
                yield from (os.path.dirname(p) for name, p in paths if Path(p).name == name)


def _text_of(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", "replace")
    except OSError:  # Python skips such a file too
        return ""


def _places_of(folder: str, workspace: Workspace) -> Iterator[str]:
    """Where the folder is in the workspace, as the prefix of its files. A later source is first."""
    if not os.path.isabs(folder):
        return
    real = Path(folder).resolve()
    for source, place in reversed(workspace.projects.items()):
        root = Path(source.removeprefix("file://")).expanduser().resolve()
        if real.is_relative_to(root):
            yield f"{Path(place, real.relative_to(root))}/".removeprefix("./")


def _hidden_library(files: list[str], sites: list[str]) -> str | None:
    for name in (module[1] for path in files if (module := _MODULE.fullmatch(path))):
        spec = PathFinder.find_spec(name, sites)
        if name in sys.stdlib_module_names or (spec and spec.origin):
            return name
    return None


def _missing_modules(place: str, plan: WorkspacePlan) -> list[str]:
    """A package is imported from one folder, so the original cannot supply what its copy lacks."""
    return [
        f"{path} is left out, so the job cannot import it; add !/{path} to .asyncjobxignore"
        for path, _, _ in plan.left_out or ()
        if path.startswith(place)
        and path.endswith((".py", ".so"))
        and f"{posixpath.dirname(path)}/__init__.py" in plan.files
    ]
