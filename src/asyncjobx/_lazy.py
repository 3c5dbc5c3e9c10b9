"""Package exports that are imported on first use, so that `--help` and jobs start quickly."""

import sys

TYPE_CHECKING = False  # importing typing costs a third of the interpreter's start
if TYPE_CHECKING:
    from collections.abc import Callable


def lazy_exports(package: str, modules: dict[str, str]) -> "Callable[[str], object]":
    """Set `__all__`, and make a `__getattr__`. `modules` has space-separated names by module."""
    origins = {name: module for module, names in modules.items() for name in names.split()}

    def load(name: str) -> object:
        if name not in origins:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(__import__(origins[name], fromlist=[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    vars(sys.modules[package]).update(__all__=sorted(origins), __dir__=lambda: sorted(origins))
    return load
