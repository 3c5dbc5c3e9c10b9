"""Checks data in the shape of `asyncjobx.toml`, and flattens it into layers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from asyncjobx.config.layer import Key, Layer, Setting
from asyncjobx.config.policy import KINDS
from asyncjobx.model.errors import ConfigError, suggestion
from asyncjobx.model.grammar import parse_bool

_SECTIONS = ("scheduler", "schedulers", "components", "trackers", "plugins", "run", "list")
_Values = Iterator[tuple[Key, Any]]


def read_layers(data: object, origin: Callable[[Key], str]) -> tuple[Layer, dict[str, Layer]]:
    """The settings outside any profile, and those of each profile."""
    top = _Reader(origin, ())
    sections = top.table((), data, (*_SECTIONS, "profiles"))
    profiles = top.table(("profiles",), sections.pop("profiles", {}))
    return top.layer(sections), {
        name: _Reader(origin, ("profiles", name)).layer(table) for name, table in profiles.items()
    }


class _Reader:
    def __init__(self, origin: Callable[[Key], str], prefix: Key) -> None:
        self._origin = origin
        self._prefix = prefix

    def layer(self, data: object) -> Layer:
        return {
            key: Setting(value, self._origin((*self._prefix, *key)))
            for section, content in self.table((), data, _SECTIONS).items()
            for key, value in self._section(section, content)
        }

    def table(self, at: Key, value: object, known: Collection[str] = ()) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            hint = "; the default is set with `scheduler`" if at == ("schedulers",) else ""
            raise self._fault(at, f"expected a table, not {type(value).__name__}{hint}")
        for name in value:
            if not isinstance(name, str):
                raise self._fault(at, f"the key {name!r} is not a string")
            if known and name not in known:
                hint = suggestion(name, known) or f"; there are: {', '.join(known)}"
                raise self._fault((*at, name), f"unknown key{hint}")
        return dict(value)

    def _section(self, section: str, content: object) -> _Values:
        at: Key = (section,)
        if section == "scheduler":
            yield at, self._name(at, content)
        elif section == "plugins":
            yield from self._plugins(content)
        elif section in ("run", "list"):
            known = ("component", "workspace") if section == "run" else ("scheduler",)
            for key, value in self.table(at, content, known).items():
                read = self._workspace if key == "workspace" else self._name
                yield (section, key), read((section, key), value)
        else:
            for name, table in self.table(at, content).items():
                options = self.table((section, name), table)
                if section == "trackers":
                    at = (section, name, "enabled")
                    yield at, self._switch(at, options.pop("enabled", True))
                yield from (((section, name, key), value) for key, value in options.items())

    def _plugins(self, content: object) -> _Values:
        known = ("allow", "block", "require", "pin")
        for key, value in self.table(("plugins",), content, known).items():
            at = ("plugins", key)
            if key == "pin":
                for kind, pins in self.table(at, value, KINDS).items():
                    yield from self._pins((*at, kind), pins, ())
            elif isinstance(value, list | tuple):
                yield at, [self._rule(at, rule) for rule in value]
            else:
                more = "" if key == "require" else ', "schedulers:lsf"'
                raise self._fault(at, f'expected a list, such as ["acme-jobs"{more}]')

    def _pins(self, at: Key, pins: object, parts: Key) -> _Values:
        """TOML reads an unquoted `gpu.big` as two keys, so join them into one name again."""
        for part, value in self.table((*at, *parts), pins).items():
            name = (*parts, part)
            if isinstance(value, Mapping):
                yield from self._pins(at, value, name)
            else:
                yield (*at, ".".join(name)), self._name((*at, *name), value)

    def _rule(self, at: Key, value: object) -> str:
        rule = self._name(at, value)
        kind, colon, name = (part.strip() for part in rule.partition(":"))
        if colon and at[-1] == "require":
            raise self._fault(at, f"{rule!r} is not the name of a distribution")
        kinds = (*KINDS, "events")
        if colon and kind not in kinds and f"{kind}s" not in kinds:
            hint = suggestion(kind, kinds) or f"; there are: {', '.join(kinds)}"
            raise self._fault(at, f"{rule!r} names no kind of plugin{hint}")
        if not (name if colon else all(c.isalnum() or c in "._-" for c in rule)):
            raise self._fault(at, f"{rule!r} is neither a distribution nor KIND:NAME")
        return rule

    def _name(self, at: Key, value: object) -> str:
        if isinstance(value, str) and value.strip():
            return value.strip()
        table = isinstance(value, Mapping)
        hint = "; options go under [schedulers.NAME]" if table and at == ("scheduler",) else ""
        raise self._fault(at, f"expected a name, not {'a table' if table else repr(value)}{hint}")

    def _workspace(self, at: Key, value: object) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, Mapping) and all(isinstance(v, str) for v in value.values()):
            from asyncjobx.model.workspace import Workspace

            return str(Workspace(self.table(at, value)))
        raise self._fault(at, "expected a path, or a table of sources and their folders")

    def _switch(self, at: Key, value: object) -> bool:
        try:
            return parse_bool(str(value))
        except ValueError as error:
            raise self._fault(at, str(error)) from None

    def _fault(self, at: Key, problem: str) -> ConfigError:
        key = (*self._prefix, *at)
        return ConfigError(": ".join(filter(None, [self._origin(key), ".".join(key), problem])))
