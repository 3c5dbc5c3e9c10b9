"""The configuration that a Runner and the command line share."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from asyncjobx.config.layer import Key, Setting
from asyncjobx.config.policy import PluginPolicy
from asyncjobx.config.sources import ConfigSource, Sources

__all__ = ["Config", "ConfigSource", "Setting"]

DEFAULT_SCHEDULER = "local"


class Config:
    """`layers` and `files` are lowest precedence first; `notes` tell of what was passed over."""

    def __init__(self, found: Sources) -> None:
        self.layers, self.profile = found.layers, found.profile
        self.files, self.notes = found.files, found.notes
        self._values = {key: s.value for layer in self.layers for key, s in layer.items()}
        self.scheduler: str = self._values.get(("scheduler",), DEFAULT_SCHEDULER)
        self.list_scheduler: str | None = self._values.get(("list", "scheduler"))
        self._tables: dict[Key, dict[str, Any]] = {}
        for key, value in self._values.items():
            self._tables.setdefault(key[:-1], {})[key[-1]] = value
        self.run_defaults: Mapping[str, str] = self._tables.get(("run",), {})
        """May hold `component` and `workspace`, as they would be typed."""
        switches = self._tracker_switches()
        self.trackers = {name: self._tracker_options(name) for name, on in switches.items() if on}
        """The options of each enabled tracker; those of the highest layer come first."""
        self.disabled_trackers = {name for name, on in switches.items() if not on}
        self.plugins = self._policy()

    @classmethod
    def load(
        cls,
        source: ConfigSource = None,
        *,
        home: str | os.PathLike[str] | None,
        profile: str | None = None,
    ) -> Config:
        """Read `source`, or else the usual files. Blocks, and raises `ConfigError`."""
        return cls(Sources(source, home, profile))

    def scheduler_options(self, names: Sequence[str]) -> list[tuple[str, Setting]]:
        """The keys set for a scheduler that goes by these names, lowest precedence first."""
        return [
            (key[2], setting)
            for layer in self.layers
            for name in reversed(names)
            for key, setting in layer.items()
            if key[:2] == ("schedulers", name)
        ]

    def component_defaults(self, name: str) -> dict[str, Setting]:
        """The arguments set for a component, lowest precedence first."""
        defaults: dict[str, Setting] = {}
        for key, setting in self._settings(("components",)):
            for argument, value in _arguments(name, key[1], {key[2]: setting.value}).items():
                defaults.pop(argument, None)
                defaults[argument] = setting._replace(value=value)
        return defaults

    def _settings(self, prefix: Key) -> Iterator[tuple[Key, Setting]]:
        for layer in self.layers:
            yield from (item for item in layer.items() if item[0][: len(prefix)] == prefix)

    def _tracker_switches(self) -> dict[str, bool]:
        keys = (key for layer in reversed(self.layers) for key in layer)
        return {k[1]: self._values[k] for k in keys if k[0] == "trackers" and k[2] == "enabled"}

    def _tracker_options(self, name: str) -> dict[str, Any]:
        return {k: value for k, value in self._tables["trackers", name].items() if k != "enabled"}

    def _policy(self) -> PluginPolicy:
        pins: dict[str, dict[str, str]] = {}
        for (*_, kind, name), setting in self._settings(("plugins", "pin")):
            pins.setdefault(kind, {})[name] = setting.value
        return PluginPolicy(
            allow=[setting.value for _, setting in self._settings(("plugins", "allow"))],
            block=[rule for _, s in self._settings(("plugins", "block")) for rule in s.value],
            pins=pins,
            require=[name for _, s in self._settings(("plugins", "require")) for name in s.value],
        )


def _normalized(component: str) -> str:
    """One spelling for `jobs.py:train`, `./jobs.py:train` and the file's full path."""
    path, colon, function = component.rpartition(":")
    if not path.endswith(".py"):
        return component
    return os.path.abspath(os.path.expanduser(path)) + colon + function


def _arguments(component: str, section: str, table: Any) -> Mapping[str, Any]:
    """TOML reads an unquoted `[components.dist.ddp]` as nested tables, so look inside them."""
    if _normalized(component) != _normalized(section):
        if not component.startswith(f"{section}."):
            return {}
        for part in component[len(section) + 1 :].split("."):
            table = table.get(part) if isinstance(table, Mapping) else None
    return table if isinstance(table, Mapping) else {}
