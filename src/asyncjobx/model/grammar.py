"""The one text grammar for options and arguments: `a=1,b=x,y;env=K:V`.

A quote protects separators when it opens a value or an item; anywhere else it is an ordinary
character, so `comment=it's` needs no escape. These functions raise plain `ValueError`, and
their callers say which option or flag was meant.
"""

from __future__ import annotations

import re

_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
# Compiled on use: an `ssh` host imports this module on Python 3.10, which has no `*+`.
_TOKEN = r"""(?:^|(?<=[=,;:]))\s*+(?:'[^']*+'|"[^"]*+")(?=\s*+(?:[,;:]|\Z))|([,;])"""
_PAIR = r"""(?s)\s*+([^=\s'"]++)\s*+=(.*)"""
_BOOLS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_NUMBER = r"(?:\d{1,9}(?:\.\d+)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*(ms|[wdhms])\s*")


def parse_bool(text: str) -> bool:
    try:
        return _BOOLS[text.strip().lower()]
    except KeyError:
        raise ValueError(f"expected true or false, not {text!r}") from None


def parse_pairs(text: str) -> dict[str, str]:
    """Read `key=value` pairs, as in `-cfg`. A value runs up to the separator before the next key.

    Raises:
        ValueError: The text does not start with a pair, or a key has no value.
    """
    spans: list[tuple[str, int, int]] = []
    for start, end in _items(text):
        if pair := re.compile(_PAIR).fullmatch(text, start, end):
            spans.append((pair[1], pair.start(2), end))
        elif not text[start:end].strip():
            continue
        elif spans:
            spans[-1] = (*spans[-1][:2], end)
        else:
            raise ValueError(f"expected key=value, not {text[start:end].strip()!r}")
    pairs = {}
    for key, start, end in spans:
        if not text[start:end].strip():
            raise ValueError(f'{key} has no value; write {key}="" for an empty one')
        pairs[key] = _unquote(text[start:end])
    return pairs


def parse_list(text: str) -> list[str]:
    """Split at `,` and `;`, dropping empty items."""
    return [_unquote(item) for item in _split(text)]


def parse_choices(text: str) -> list[str]:
    """Split as `parse_list` does, but not inside brackets, and refuse what could mean two things.

    Each item becomes an experiment, so one that is cut in two or dropped would go unnoticed.
    """
    groups: list[list[tuple[int, int]]] = []
    depth = 0
    for start, end in _items(text):
        if not depth:
            groups.append([])
        groups[-1].append((start, end))
        if not _QUOTED.fullmatch(item := text[start:end].strip()):
            depth = max(0, depth + sum(map(item.count, "([{")) - sum(map(item.count, ")]}")))
    items = [text[spans[0][0] : spans[-1][1]].strip() for spans in groups]
    if not all(items):
        raise ValueError(f'{text!r} has an empty place; remove it, or write "" for an empty value')
    if depth and len(groups[-1]) > 1:
        raise ValueError(f"{items[-1]!r} leaves a bracket open; close it, or quote the value")
    if len(items) == 1 and len(groups[0]) > 1 and items[0][0] in "([{":
        raise ValueError(
            f"{items[0]!r} could be one value or several; quote it, or leave out the brackets"
        )
    return [_unquote(item) for item in items]


def parse_dict(text: str) -> dict[str, str]:
    """Read `key:value` items. An item with no colon continues the value before it."""
    values: dict[str, str] = {}
    key = None
    for start, end in _items(text):
        name, colon, value = text[start:end].partition(":")
        if colon and name.strip():
            key = _unquote(name)
            values[key] = value
        elif not text[start:end].strip():
            continue
        elif key is None:
            raise ValueError(f"expected key:value, not {text[start:end].strip()!r}")
        else:
            values[key] += text[start - 1 : end]
    return {key: _unquote(value) for key, value in values.items()}


def _items(text: str) -> list[tuple[int, int]]:
    cuts = [token.start(1) for token in re.finditer(_TOKEN, text) if token[1]]
    return list(zip([0, *(cut + 1 for cut in cuts)], [*cuts, len(text)], strict=True))


def _split(text: str) -> list[str]:
    return [text[start:end] for start, end in _items(text) if text[start:end].strip()]


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if _QUOTED.fullmatch(text) else text


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `1h30m` or `1:30:00`."""
    spelt = text.strip().lower()
    if re.fullmatch(_NUMBER, spelt):
        return float(spelt)
    if clock := re.fullmatch(r"(\d{1,6}):([0-5]\d):([0-5]\d)", spelt):
        return float(int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3]))
    if not spelt or _PART.sub("", spelt):
        raise ValueError(f"expected a duration such as 90s, 1h30m or 7d, not {text!r}")
    return sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(spelt))
