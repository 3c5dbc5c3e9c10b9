"""The `local` scheduler, for a plugin that runs it on another machine, as `ssh` does."""

from __future__ import annotations

from pathlib import Path

from asyncjobx.builtin.local.exec import replica_context, run_beside
from asyncjobx.builtin.local.request import LocalOptions, check_submission
from asyncjobx.builtin.local.scheduler import LocalScheduler
from asyncjobx.home.layout import Home, Place, default_home

__all__ = [
    "LocalOptions",
    "LocalScheduler",
    "apps_folder",
    "check_submission",
    "portable_sources",
    "replica_context",
    "run_beside",
]

# These must run on Python 3.10, and import nothing else at the top.
_PORTABLE = (
    *("_lazy.py", "local.py", "builtin/local/**/*.py", "gang/*.py", "model/*.py"),
    *("home/__init__.py", "home/layout.py"),
    *("plugins/__init__.py", "plugins/contracts/*.py", "plugins/kit/*.py"),
)
_FROM_PYTHON_3_11 = """
import datetime, enum
if not hasattr(enum, "StrEnum"):
    class StrEnum(str, enum.Enum):
        __str__, __format__ = str.__str__, str.__format__
    enum.StrEnum, datetime.UTC = StrEnum, datetime.timezone.utc
"""


def apps_folder(home: str | None = None, *, create: bool = False) -> Path:
    """The `directory` of `local` in a home, by default the user's. It blocks.

    With `create` the home is made, as it must be before a submit.
    """
    found = Home(home or default_home())
    found.check()
    if create and not found.exists:
        found.create()
    return found.folder(Place("local", "asyncjobx", ""))


def portable_sources() -> dict[str, str]:
    """The text of each file that this module needs, by its path below `sys.path`. It blocks.

    They run on Python 3.10 with no package installed. There is no Runner among them.
    """
    root = Path(__file__).parent
    paths = (path for pattern in _PORTABLE for path in root.glob(pattern))
    sources = {str(path.relative_to(root)): path.read_text("utf-8") for path in paths}
    sources["__init__.py"] = (root / "__init__.py").read_text("utf-8") + _FROM_PYTHON_3_11
    sources["builtin/__init__.py"] = ""  # its hooks need pluggy
    return {f"asyncjobx/{name}": text for name, text in sources.items()}
