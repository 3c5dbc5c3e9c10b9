"""Finds the function that a name, `file.py:fn` or `pkg.module:fn` means. All of it blocks."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import inspect
import operator
import os
import sys
import threading
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from asyncjobx._torchx.hints import GUIDE, has_torchx
from asyncjobx.components.signature import Component
from asyncjobx.model.errors import ComponentError, UnknownPluginError, suggestion
from asyncjobx.plugins.loading.discovery import PLUGIN_FAILURES, describe_failure
from asyncjobx.plugins.loading.registry import Registry

_importing = threading.RLock()
_loaded: dict[Path, tuple[bytes, ModuleType]] = {}
_folders: list[str] = []  # those that we added to sys.path


def find_component(reference: str, registry: Registry) -> Component:
    source, colon, attribute = reference.rpartition(":")
    if not colon and reference.endswith(".py"):
        raise ComponentError(
            f"name a function, as in {reference}:FUNCTION; "
            f"to run the file as a script, write utils.python --script {reference}"
        )
    if not colon or reference in registry.offers("components"):
        try:
            return Component(reference, registry.find("components", reference).load())
        except UnknownPluginError as error:
            raise ComponentError(f"{error}\n`asyncjobx builtins` lists the components") from None
    is_file = source.endswith(".py") or os.sep in source
    if is_file and not os.path.isfile(os.path.expanduser(source)):
        raise ComponentError(f"{reference}: there is no file {source}")
    try:
        with _importing:
            module = _from_file(Path(source).expanduser().resolve()) if is_file else _import(source)
    except PLUGIN_FAILURES as error:
        raise ComponentError(f"cannot load {source}: {explain(error)}") from error
    try:
        return Component(reference, operator.attrgetter(attribute)(module))
    except AttributeError:
        functions = inspect.getmembers(module, inspect.isfunction)
        own = [n for n, f in functions if f.__module__ == module.__name__ and n[0] != "_"]
        hint = suggestion(attribute, own) or f"; it has: {', '.join(own) or 'none'}"
        raise ComponentError(f"{source} has no function {attribute!r}{hint}") from None


def explain(error: BaseException) -> str:
    """An error of the user's code, with the last line of theirs that it passed through."""
    ours = str(Path(__file__).parents[1])
    libraries = (ours, os.path.dirname(os.__file__), "<")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(libraries)]
    theirs = [frame for frame in theirs if "site-packages" not in frame.filename] or theirs
    place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
    missing = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if missing == "torchx" and not has_torchx():
        place += f"; install TorchX beside asyncjobx, or import from asyncjobx instead {GUIDE}"
    return describe_failure(error) + place


def _import(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _from_file(path: Path) -> ModuleType:
    """Runs the file again only if it has changed, which a notebook needs."""
    text = path.read_bytes()
    if path in _loaded and _loaded[path][0] == text:
        return _loaded[path][1]
    root = _import_root(path)
    _search(root, path.parent, Path.cwd())
    name = _module_name(path, root)
    is_imported = name in sys.modules and path not in _loaded
    module = sys.modules[name] if is_imported else _execute(name, path, text)
    _loaded[path] = text, module
    return module


def _import_root(path: Path) -> Path:
    """The folder to import the file from. Folders below the current one count as packages."""
    root = path.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    if root == path.parent and root.is_relative_to(Path.cwd()):
        folders = root.relative_to(Path.cwd()).parts
        return Path.cwd() if all(map(str.isidentifier, folders)) else root
    return root


def _module_name(path: Path, root: Path) -> str:
    """The file's usual module name, or a unique one if `import` would find another module."""
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    unique = f"_component_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        return unique
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        return name
    return f"{name.rpartition('.')[0]}.{unique}".lstrip(".")  # relative imports need the package


def _execute(name: str, path: Path, text: bytes) -> ModuleType:
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the bytecode cache, which misses an edit within the same second.
        exec(loader.source_to_code(text, path), vars(module))
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def _search(*folders: Path) -> None:
    """Add folders to `sys.path`: after all that is installed, but before earlier components'."""
    others = [folder for folder in sys.path if folder not in _folders]
    ours = [*map(str, folders), *(folder for folder in sys.path if folder in _folders)]
    _folders[:] = [folder for folder in dict.fromkeys(ours) if folder not in others]
    sys.path[:] = [*others, *_folders]
    importlib.invalidate_caches()
