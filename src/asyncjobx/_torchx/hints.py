"""What to tell someone who has come from TorchX, and misses something that worked there."""

from __future__ import annotations

import importlib.util
import os
import sys

from asyncjobx.plugins.contracts.hooks import PROJECT

BRIDGE = f"{PROJECT}-torchx"
GUIDE = "(see docs/migration.md)"
_GROUPS = {
    "schedulers": "torchx.schedulers",
    "trackers": "torchx.tracker",
    "components": "torchx.components",
    "named_resources": "torchx.named_resources",
}


def how_to_install(folder: str) -> str:
    return f"run `pip install . ./plugins/{folder}` in a checkout of {PROJECT}"


def has_torchx() -> bool:
    """Without importing it. A plain folder or a file that is called torchx does not count."""
    if "torchx" in sys.modules:
        file = getattr(sys.modules["torchx"], "__file__", None)
    else:
        file = getattr(importlib.util.find_spec("torchx"), "origin", None)
    return os.path.basename(file or "").startswith("__init__.")


def torchx_hint(kind: str, name: str, *, bridged: bool) -> str:
    """The end of the message that `name` is unknown, if TorchX may have known it."""
    if kind not in _GROUPS or not has_torchx():
        return ""
    if kind == "components" and name == "utils.hydra":
        return f"; TorchX's is torchx.components.utils:hydra {GUIDE}"
    from importlib.metadata import entry_points

    first = name.partition(".")[0] if kind == "components" else name
    if any(point.name == first for point in entry_points(group=_GROUPS[kind])):
        needs = f"; it is a TorchX plugin, and needs {BRIDGE}: {how_to_install('torchx')}"
        return "" if bridged else needs
    module, _, function = name.rpartition(".")
    if kind == "components" and module and function != "py" and _is_module(module):
        return f"; for a function in a module, write {module}:{function} {GUIDE}"
    if kind == "trackers" and (module or ":" in name):
        return f"; a tracker's module needs an entry point here {GUIDE}"
    if kind != "components" and any(os.path.isdir(f"{path}/torchx_plugins") for path in sys.path):
        return f"; what `torchx_plugins` registers needs an entry point here {GUIDE}"
    return ""


def _is_module(name: str) -> bool:
    path = name.replace(".", os.sep)
    endings = (".py", f"{os.sep}__init__.py")
    return any(
        os.path.isfile(os.path.join(at, path + e)) for at in ["", *sys.path] for e in endings
    )


def is_torchx_app(app: object) -> bool:
    return any(
        cls.__name__ == "AppDef" and cls.__module__.startswith("torchx.")
        for cls in type(app).__mro__
    )
