"""Reads a user's file as text, however an editor saved it, and within the limits."""

from __future__ import annotations

import json
import os

from asyncjobx.model.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
# Copying from a web page or a chat leaves these behind, and they are easy to overlook.
_PASTED = {
    "```": "a Markdown fence",
    "\u00a0": "a no-break space",
    "\u200b": "a zero-width space",
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "a curly quote"),
}


def fault(source: str, line: int | None, problem: object) -> ConfigError:
    return ConfigError(f"{source}:{line}: {problem}" if line else f"{source}: {problem}")


def syntax_fault(source: str, text: str, line: int, problem: str) -> ConfigError:
    """A parser's complaint, with a likelier cause if that line or the one above shows any."""
    lines = text.split("\n")
    for number in (line, line - 1):
        for mark, name in _PASTED.items():
            if 0 < number <= len(lines) and mark in lines[number - 1]:
                return fault(source, line, f"{problem} (line {number} has {name})")
    return fault(source, line, problem)


def read_text(source: str) -> str:
    """The text at a path or an fsspec URL, with `\\n` ending its lines. Blocks."""
    try:
        data = _read(source)
    except Exception as error:  # each fsspec backend has errors of its own
        missing = "No such file" if isinstance(error, FileNotFoundError) else error
        cause = getattr(error, "strerror", None) or missing
        raise ConfigError(f"cannot read {source}: {cause}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{source}: is larger than the limit of 1 MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise fault(source, line, "is not UTF-8; save the file in that encoding") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise fault(source, line, "holds a NUL character; save the file as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read(source: str) -> bytes:
    if "://" not in source:
        with open(os.path.expanduser(source), "rb") as file:
            return file.read(MAX_BYTES + 1)
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(source)
    with filesystem.open(path, "rb") as file:
        return bytes(file.read(MAX_BYTES + 1))
