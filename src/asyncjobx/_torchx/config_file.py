"""Reads TorchX's `.torchxconfig`.

The syntax is `configparser`'s, which keeps no line numbers, refuses `50%`, and takes a key that
is indented by mistake for more of the value above it.
"""

from __future__ import annotations

import re
import warnings
from typing import NamedTuple

from asyncjobx.config.layer import Key, Layer, Setting
from asyncjobx.config.text import MAX_BYTES, fault, read_text, syntax_fault

_HEADER = re.compile(r"\[([^\]]++)\]\s*+(?:[#;].*)?")
_ASSIGNMENT = re.compile(r"([^=:]++)[=:](.*)")
_STARTS_ANEW = re.compile(r"[\w.-]++\s*+=.*|\[[\w.:/-]++\]")
_PERCENT = re.compile(r"%%|%\(([^()%]++)\)s")
_QUOTED = re.compile("\"[^\"]+\"|'[^']+'")
_TRACKERS = "torchx:tracker"
_CLI_KEYS: dict[tuple[str, str], Key] = {
    ("cli:run", "scheduler"): ("scheduler",),
    ("cli:run", "component"): ("run", "component"),
    ("cli:run", "workspace"): ("run", "workspace"),
    ("cli:list", "scheduler"): ("list", "scheduler"),
}
_MAX_REFERENCE_DEPTH = 10
_MAX_INHERITED_KEYS = 20_000


class _Value(NamedTuple):
    line: int
    parts: list[str]


def read_torchxconfig(path: str, notes: list[str]) -> Layer:
    """What TorchX would pass over in silence is added to `notes`."""
    sections = _parse(read_text(path), path)
    defaults = sections.pop("DEFAULT", {})
    if len(defaults) * len(sections) > _MAX_INHERITED_KEYS:
        raise fault(path, 1, f"[DEFAULT] expands to more than {_MAX_INHERITED_KEYS:,} keys")
    expander = _Expander(path)
    layer: Layer = {}
    for section, own in sections.items():
        values = own if section == _TRACKERS else {**defaults, **own}
        for name, (line, _) in values.items():
            text = expander.expand(values, name)
            if (key := _key(section, name)) is None:
                if name in own:
                    notes.append(f"{path}:{line}: {name} in [{section}] means nothing here")
            elif not text.startswith("#FIXME"):  # a blank that `torchx configure` left
                layer[key] = Setting(_value(key, text, path, line), f"{path}:{line}", lenient=True)
                if name in own and _QUOTED.fullmatch(text):
                    notes.append(f"{path}:{line}: the quotes are part of the value of {name}")
    return {key: s for key, s in layer.items() if s.value is not None or key[0] == "schedulers"}


def _key(section: str, name: str) -> Key | None:
    kind, colon, subject = (part.strip() for part in section.partition(":"))
    if not colon:
        return ("schedulers", section, name)
    if section == _TRACKERS:
        return ("trackers", name, "enabled")
    if kind in ("component", "tracker"):
        return (f"{kind}s", subject, name)
    return _CLI_KEYS.get((section, name))


def _value(key: Key, text: str, path: str, line: int) -> object:
    if key[0] == "trackers" and key[-1] == "enabled":
        return True
    if key in _CLI_KEYS.values() and key[-1] != "workspace":
        if re.search(r"\s[#;]", text):
            raise fault(path, line, f"{key[-1]} is {text!r}; a comment needs a line of its own")
        return text or None
    if re.search(r"[ \t]#\s", text) and "\n" not in text:  # a workspace's YAML has comments
        problem = "the # and all after it are part of the value; a comment needs a line of its own"
        warnings.warn(f"{path}:{line}: {problem}", stacklevel=1)
    return None if key[0] == "schedulers" and text == "None" else text


def _parse(text: str, path: str) -> dict[str, dict[str, _Value]]:
    sections: dict[str, dict[str, _Value]] = {}
    section: str | None = None
    parts: list[str] = []
    key_indent = 0
    for number, raw in enumerate(text.split("\n"), 1):
        line, indent = raw.strip(), len(raw) - len(raw.lstrip())
        if not line or line.startswith(("#", ";")):
            continue
        if parts and indent > key_indent and _continues(parts, line, section):
            parts.append(line)
        elif header := _HEADER.fullmatch(line):
            section, parts = header[1].strip(), []
            if section in sections and section != "DEFAULT":
                raise fault(path, number, f"[{section}] appears twice")
            sections.setdefault(section, {})
        elif section is None:
            problem = "expected a section, such as [local_cwd], before any key"
            raise syntax_fault(path, text, number, problem)
        elif pair := _ASSIGNMENT.fullmatch(f"{line}=" if section == _TRACKERS else line):
            if line.startswith("["):
                raise fault(path, number, "expected [section], alone on its line")
            name, parts, key_indent = pair[1].strip(), [pair[2].strip()], indent
            if earlier := sections[section].get(name):
                raise fault(path, number, f"{name} is already set on line {earlier.line}")
            sections[section][name] = _Value(number, parts)
        else:
            raise syntax_fault(path, text, number, "expected `key = value` or [section]")
    return sections


def _continues(parts: list[str], line: str, section: str | None) -> bool:
    unfinished = not parts[0] or parts[-1].endswith((",", ";", "\\"))
    return section != _TRACKERS and (unfinished or not _STARTS_ANEW.fullmatch(line))


class _Expander:
    """Replaces `%%` and `%(key)s`. Any other `%` stays as it was typed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._left = MAX_BYTES

    def expand(self, values: dict[str, _Value], name: str, depth: int = 0) -> str:
        line, parts = values[name]
        text = "\n".join(parts).strip()
        self._left -= len(name) + len(text)
        if self._left < 0:
            raise fault(self._path, line, "expands to more than the limit of 1 MiB")
        if depth > _MAX_REFERENCE_DEPTH:
            raise fault(self._path, line, f"%({name})s refers to itself, or through too many keys")

        def replace(match: re.Match[str]) -> str:
            if match[1] in values:
                return self.expand(values, match[1], depth + 1)
            return match[0] if match[1] else "%"

        return _PERCENT.sub(replace, text)
