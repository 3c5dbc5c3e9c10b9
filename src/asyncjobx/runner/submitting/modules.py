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

    `finds_root` says that the job imports from the root of its copy in any case.
    """
    listed, libraries = python_path.split(":"), site_folders()
    editable, modules = read_editables(libraries)
    fields, places, warnings, foreign = [], set(), [], set()
    for name, path in modules.items():
        if not list(_places_of(path, workspace)):
            foreign.add(name)
        elif path.endswith(tail := "/" + name.replace(".", "/")):
            editable.append(path.removesuffix(tail))
        else:
            warnings.append(
                f"the job may import {name} from your live files, because PYTHONPATH cannot lead "
                f"to a copy of {path} under that name; give the folder the name of its package"
            )
    outer = os.environ.get("ASYNCJOBX_WORK_PATH")
    for folder in [*listed, *editable]:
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
            # The copy of a job that submits this one would come first, and is of other code.
            fields += [f"{outer}/{entry}" if f"{outer}/{entry}" in listed else folder, entry]
            warnings += _missing_modules(place, plan)
        if folder not in listed and not list(_places_of(folder, workspace)):
            libraries.append(folder)
    return ModuleFolders(":".join(fields), warnings)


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
    """Finders are asked last, so even a folder of data hides one of their `foreign` modules."""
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
