"""What commands print: data on stdout, narration on stderr, colour only on a terminal."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from asyncjobx.model.errors import BackendError

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "31", "32", "33", "36"

# Words that have one colour in every table: app states, then plugin states.
STYLES = {
    "RUNNING": CYAN,
    "SUCCEEDED": GREEN,
    "FAILED": RED,
    "CANCELLED": YELLOW,
    "UNKNOWN": YELLOW,
    "active": GREEN,
    "broken": RED,
    "conflict": RED,
    "blocked": YELLOW,
    "shadowed": DIM,
}
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_reserved: list[TextIO] = []


@contextlib.contextmanager
def stdout_reserved() -> Iterator[None]:
    """Inside, only `show` and `stdout()` reach stdout: what other code prints goes to stderr.

    Plugins, components and their libraries print as they like, and would spoil a handle or JSON.
    """
    _reserved.append(stdout())
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _reserved.pop()


def stdout() -> TextIO:
    return _reserved[-1] if _reserved else sys.stdout


def show(*values: object, end: str = "\n", flush: bool = False) -> None:
    print(*values, end=end, file=stdout(), flush=flush)


def add_json_flag(parser: argparse._ActionsContainer, help: str = "print JSON") -> None:
    parser.add_argument("--json", action="store_true", help=help)


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def has_colour(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def paint(text: str, style: str | None) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if style and text else text


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that no job can steer the terminal."""
    return CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: str) -> str:
    if text.isprintable():
        return text
    return printable(re.sub(r"\s*[\r\n\t]\s*", " ", text.strip("\r\n")))


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    _announce("warning:", YELLOW, text)


def note(text: str) -> None:
    _announce("note:", CYAN, text)


def report(error: BaseException | str) -> None:
    _announce("error:", RED, str(error))


def exit_code(error: BaseException) -> int:
    return 3 if isinstance(error, BackendError) else 2


def print_json(data: object, *, indent: int | None = None) -> None:
    """One line, unless indented. What JSON has no type for, such as NaN, becomes text."""
    text = json.dumps(data, indent=indent, default=str)
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(json.loads(text, parse_constant=str), indent=indent)
    show(text, flush=True)


def to_yaml(data: object) -> str:
    """Text of several lines, such as a script, stays readable."""
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    def text(dumper: Dumper, value: str) -> yaml.Node:
        style = "|" if "\n" in value else None
        return dumper.represent_scalar("tag:yaml.org,2002:str", str.__str__(value), style)

    Dumper.add_representer(str, text)
    Dumper.add_multi_representer(str, text)
    return yaml.dump(data, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=1000)[:-1]


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, a line a row, never cut. None is an empty cell."""
    colour = has_colour(stdout())
    columns = [_padded(column, colour) for column in zip(headers, *rows, strict=True)]
    show("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))


def _padded(column: Sequence[object], colour: bool) -> list[str]:
    """The cells at one width. The first is the header."""
    cells = ["" if cell is None else str(cell) for cell in column]
    text = "".join(cells)
    if text.isascii() and text.isprintable() and not colour:  # the usual case, made quick
        size = max(map(len, cells))
        return [cell.ljust(size) for cell in cells]
    cells = list(map(one_line, cells))
    widths = list(map(len if all(map(str.isascii, cells)) else width, cells))
    if colour:
        cells = [paint(cells[0], BOLD), *(paint(cell, STYLES.get(cell)) for cell in cells[1:])]
    size = max(widths)
    return [cell + " " * (size - taken) for cell, taken in zip(cells, widths, strict=True)]


def width(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _announce(label: str, style: str, text: str) -> None:
    label = paint(label, style if has_colour(sys.stderr) else None)
    print(label, printable(text), file=sys.stderr, flush=True)
