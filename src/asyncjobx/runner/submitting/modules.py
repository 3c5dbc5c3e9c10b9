"""Finds the folders of a workspace from which Python would import the live files. It blocks."""

from __future__ import annotations

import os
import posixpath
import re
import sys
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from asyncjobx.model.workspace import Workspace
from asyncjobx.plugins.contracts.workspace import WorkspacePlan
from asyncjobx.runner.submitting.editables import read_editables, site_folders

_MODULE = re.compile(r"([^/]+?)(?:/__init__)?\.py")
# Most projects have these, and some install them by mistake.
_NO_LIBRARIES = {"conftest", "setup", "tests"}


class ModuleFolders(NamedTuple):
    value: str
    """For `MODULES_ENV`. It is empty if no folder is copied."""
    warnings: list[str]


def find_module_folders(
    workspace: Workspace, plan: WorkspacePlan, python_path: str, finds_root: bool
) -> ModuleFolders:
    """The copied folders that are on `python_path`, or installed with `pip install -e`.

    `finds_root` is true if the job's command puts the root of its copy on `sys.path` itself, as
    `python train.py` does.
    """
    listed, libraries = python_path.split(":"), site_folders()
    editable, modules = read_editables(libraries)
    ours = {name: path for name, path in modules.items() if _is_in(path, workspace)}
    parents, warnings = _parent_folders(ours)
    fields, places, foreign = [], set(), modules.keys() - ours.keys()
    for folder in [*listed, *editable, *parents]:
        for place in _places_of(folder, workspace):
            files = [path[len(place) :] for path in plan.files if path.startswith(place)]
            if not files or place in places or ":" in folder + place:
                continue
            places.add(place)
            entry = place.removesuffix("/") or "."
            # PYTHONPATH comes before the libraries, whereas an editable package comes after them.
            is_early = folder in listed or entry in listed
            if not is_early and (hidden := _hidden_library(files, libraries, foreign)):
                if place or not finds_root:
                    warnings.append(
                        f"the job may import your live files from {folder}, because its own copy "
                        f"would hide the installed module {hidden}; rename or leave out "
                        f"{place}{hidden}"
                    )
                continue
            fields += [_outer_copy(entry, listed) or folder, entry]
            warnings += _missing_modules(place, plan)
        if folder not in listed and not _is_in(folder, workspace):
            libraries.append(folder)  # another project's, which later copies must not hide
    return ModuleFolders(":".join(fields), warnings)


def _parent_folders(modules: dict[str, str]) -> tuple[list[str], list[str]]:
    """The folders from which these modules can be imported, and a warning for each of the rest."""
    folders, warnings = [], []
    for name, path in modules.items():
        if path.endswith(tail := "/" + name.replace(".", "/")):
            folders.append(path.removesuffix(tail))
        else:
            warnings.append(
                f"the job may import {name} from your live files, because PYTHONPATH cannot lead "
                f"to a copy of {path} under that name; give the folder the name of its package"
            )
    return folders, warnings


def _outer_copy(entry: str, listed: list[str]) -> str | None:
    """If the submitter is itself a job, its own copy of the folder, which ours must come before."""
    outer = os.environ.get("ASYNCJOBX_WORK_PATH")
    return f"{outer}/{entry}" if outer and f"{outer}/{entry}" in listed else None


def _is_in(path: str, workspace: Workspace) -> bool:
    return next(_places_of(path, workspace), None) is not None


def _places_of(folder: str, workspace: Workspace) -> Iterator[str]:
    """Where the folder is in the workspace, as the prefix of its files. A later source is first."""
    if not os.path.isabs(folder):
        return
    real = Path(folder).resolve()
    for source, place in reversed(workspace.projects.items()):
        root = Path(source.removeprefix("file://")).expanduser().resolve()
        if real.is_relative_to(root):
            yield f"{Path(place, real.relative_to(root))}/".removeprefix("./")


def _hidden_library(files: list[str], libraries: list[str], foreign: Collection[str]) -> str | None:
    """The name of an installed module that these files would hide if they came first on the path.

    `foreign` are other projects' editable modules. Python looks for those after the whole path, so
    even a folder of data with such a name hides one.
    """
    for path in files:
        if (name := path.partition("/")[0].removesuffix(".py")) in foreign:
            return name
        if _MODULE.fullmatch(path) and name not in _NO_LIBRARIES:
            spec = PathFinder.find_spec(name, libraries)
            if name in sys.stdlib_module_names or (spec and spec.origin):
                return name
    return None


def _missing_modules(place: str, plan: WorkspacePlan) -> list[str]:
    """A package is imported from one folder, so the original cannot supply what its copy lacks."""
    files = set(plan.files)
    return [
        f"{path} is left out, so the job cannot import it; add !/{path} to .asyncjobxignore"
        for path, source, _ in plan.left_out or ()
        if path.startswith(place)
        and f"{posixpath.dirname(path.rstrip('/'))}/__init__.py" in files
        and (path.endswith((".py", ".so")) or os.path.isfile(f"{source}/__init__.py"))
    ]
