"""The shell scripts that run in pods."""

from __future__ import annotations

import functools
from importlib import resources


@functools.cache
def script(name: str) -> str:
    """Without comments and indents, as every pod carries a copy."""
    text = resources.files(__name__).joinpath(f"{name}.sh").read_text()
    lines = (line.strip() for line in text.splitlines())
    return "".join(f"{line}\n" for line in lines if line and line != "#" and line[:2] != "# ")
