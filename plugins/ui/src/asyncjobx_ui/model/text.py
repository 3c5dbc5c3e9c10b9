"""Makes a job's text safe for a terminal, and words for numbers and times."""

from __future__ import annotations

import re

from asyncjobx.plugins import ESCAPE_SEQUENCE

# Control characters, line separators, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line that a terminal shows and does not obey."""
    if text.isprintable():
        return text
    return _UNSAFE.sub("\ufffd", ESCAPE_SEQUENCE.sub("", text).expandtabs().replace("\n", " "))


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.splitlines()))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float, *, short: bool = False) -> str:
    """Such as `2h05m`, or if `short`, `2h`."""
    for unit, size, smaller, smaller_size in (
        ("d", 86400, "h", 3600),
        ("h", 3600, "m", 60),
        ("m", 60, "s", 1),
    ):
        whole, rest = divmod(int(seconds), size)
        if whole > 0:
            return f"{whole}{unit}" + ("" if short else f"{rest // smaller_size:02}{smaller}")
    return f"{max(0, int(seconds))}s"
