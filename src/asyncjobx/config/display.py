"""Settings as people read them: spelt as TOML, and without their secrets."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

MASK = "***"
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authorization|(?:token|pwd)(?![a-z])"
    r"|(?:api|access|account|private|customer)[_-]?key|connection[_-]?string|^(?:sig|key)$"
    r"|signature|(?-i:_(?:KEY|PASS|PAT)$)",  # as variables are spelt, unlike a `sort_key`
    re.IGNORECASE,
)
# A password may have a bare `/`, as AWS's keys do, but `host:80/a@b` has none.
_URL_USER = re.compile(r"(?<=://)(?:[^/\s]+|[^/\s:\[]*+:(?!\d+/)(?:(?!://)[^\s@])++)(?=@)")
_PAIR_NAME = re.compile(r"(?<![\w-])([\w-]++)\s*+[=:]|(?<!\S)--([\w-]++) ++(?!-)")
_FLAG = re.compile(r"--([\w-]+)")
_PAIR_VALUE = re.compile(r"""\s*+(?:'[^']*+'|"[^"]*+"|[^,;&\n]*+)""")


def masked(name: str, value: object) -> object:
    """Hides what is named like a secret, also inside tables, `A=1,B=2` text, flags and URLs."""
    if isinstance(value, bool) or value in (None, ""):
        return value
    if _SECRET_NAME.search(name):
        return MASK
    if isinstance(value, Mapping):
        return {key: masked(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        flags = [_FLAG.fullmatch(str(item)) for item in ("", *value)]
        pairs = zip(flags, value, strict=False)  # an item is named by the flag before it
        return [masked(flag[1] if flag else "", item) for flag, item in pairs]
    return _masked_pairs(_URL_USER.sub(MASK, value)) if isinstance(value, str) else value


def _masked_pairs(text: str) -> str:
    kept, position = [], 0
    for name in _PAIR_NAME.finditer(text):
        hides = name.start() >= position and _SECRET_NAME.search(name[1] or name[2])
        if hides and (value := _PAIR_VALUE.match(text, name.end())):
            kept += [text[position : name.end()], MASK]
            position = value.end()
    return "".join(kept) + text[position:]


def toml_key(*parts: str) -> str:
    return ".".join(p if re.fullmatch(r"[A-Za-z0-9_-]+", p) else toml_value(p) for p in parts)


def toml_value(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = ", ".join(f"{toml_key(str(k))} = {toml_value(v)}" for k, v in value.items())
        return f"{{{pairs}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, float):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=str)
