"""Makes a job's text safe for a terminal, and fits text into columns."""

from __future__ import annotations

import re

from asyncjobx.cli.output import CONTROLS, width
from asyncjobx.plugins.kit.escapes import ESCAPE_SEQUENCE

_COLOUR = r"\x1b\[[0-9;:]{0,64}m"
_SEQUENCE = re.compile(f"({_COLOUR})|{ESCAPE_SEQUENCE.pattern}|{CONTROLS.pattern}")


def strip_controls(text: str, *, colours: bool) -> str:
    """`text` without control sequences. Its own colours may stay, and then end with each line."""
    if not CONTROLS.search(text):
        return text
    text = _SEQUENCE.sub(r"\1" if colours else "", text)
    if "\x1b" not in text:
        return text
    return "\n".join(f"{line}\x1b[0m" if "\x1b" in line else line for line in text.split("\n"))


def preview(text: str) -> str:
    """The start of a line, for a cell."""
    return strip_controls(text[:1000], colours=False).replace("\t", " ").strip()


def clip(text: str, columns: int) -> str:
    """At most so many columns, cut at the end."""
    if width(text) <= columns:
        return text
    if text.isascii():
        return text[: columns - 1] + "…" if columns > 0 else ""
    from rich.cells import set_cell_size

    return set_cell_size(text, columns - 1) + "…" if columns > 0 else ""


def fit_name(name: str, columns: int) -> str:
    """Exactly so many columns, cut inside: ids may differ at either end."""
    if len(name) > columns:
        head = (columns - 1) * 2 // 3
        name = f"{name[:head]}…{name[len(name) - (columns - 1 - head) :]}"
    return name.ljust(columns)
