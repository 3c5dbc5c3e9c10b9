"""Joins the configuration and a call's `cfg` into a scheduler's and a builder's options."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from asyncjobx.config.settings import Config
from asyncjobx.model.errors import ConfigError, InvalidOptionError, UnknownPluginError
from asyncjobx.model.options import Option, OptionSet, find_option, option, option_set
from asyncjobx.plugins.contracts.scheduler import Scheduler
from asyncjobx.plugins.loading.registry import Entry, Registry


@dataclass(frozen=True)
class _CommonOptions:
    workspace_type: str | None = option(None, help="The workspace builder, if not the default.")


@dataclass(frozen=True)
class _OutputOptions:
    output_root: str | None = option(
        None, help="A folder on storage that the jobs have mounted. Each run's outputs go below it."
    )
    output_url: str | None = option(
        None, help="The path or fsspec URL at which this machine reads `output_root`, for `pull`."
    )


@dataclass
class ResolvedOptions:
    """Converted values by key. `explicit` are those that the caller gave."""

    builder: str | None
    values: dict[str, Any] = field(default_factory=dict)
    explicit: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    secret_keys: set[str] = field(default_factory=set)

    @functools.cached_property
    def recorded(self) -> dict[str, Any]:
        """The values that may be stored and shown, in JSON's types."""
        values = {key: value for key, value in self.values.items() if key not in self.secret_keys}
        return dict(json.loads(json.dumps(values, default=lambda v: getattr(v, "value", str(v)))))


def option_sets(registry: Registry, cls: type[Scheduler[Any]]) -> list[OptionSet]:
    """All that a scheduler takes in `cfg`: its own options, and its default builder's."""
    sets = _own_sets(cls)
    if cls.capabilities.workspace in registry.offers("workspaces"):
        sets.append(_builder_set(registry, str(cls.capabilities.workspace)))
    return sets


def resolve_options(
    config: Config, registry: Registry, entry: Entry, cfg: Mapping[str, Any]
) -> ResolvedOptions:
    """May import the builder, and so may block."""
    cls: type[Scheduler[Any]] = entry.load_class(Scheduler)
    owner = f"scheduler {entry.provider.name}"
    settings = config.scheduler_options(entry.names)
    resolved = ResolvedOptions(cls.capabilities.workspace)
    sets = _own_sets(cls)
    for key, value in [*((key, s.value) for key, s in settings), *cfg.items()]:
        if resolved.builder and value and (spec := sets[-1].find(str(key))):
            resolved.builder = spec.convert(value)

    def find(key: str) -> Option:
        if resolved.builder and not any(options.find(str(key)) for options in sets):
            return find_option(key, [*sets, _builder_set(registry, resolved.builder)], owner)
        return find_option(key, sets, owner)

    for key, setting in settings:
        spec = None
        try:
            spec = find(key)
            _put(resolved, spec, setting.value)
        except UnknownPluginError:
            continue  # it may be an option of a builder that is not installed here
        except InvalidOptionError as error:
            if spec or not setting.lenient:  # only an unknown key is ever let pass
                raise ConfigError(f"{setting.origin}: {error}") from None
            resolved.warnings.append(f"{setting.origin}: {error}")
    given: dict[str, str] = {}
    for key, value in cfg.items():
        try:
            spec = find(key)
        except UnknownPluginError as missing:
            try:
                spec = find_option(key, sets, owner)
            except InvalidOptionError as error:
                hint = f"{error}\nIf it is a workspace option: there is {missing}"
                raise InvalidOptionError(key, hint) from None
        if given.setdefault(spec.key, key) != key:
            raise InvalidOptionError(key, f"{given[spec.key]} and {key} are one option")
        _put(resolved, spec, value)
        resolved.explicit[spec.key] = resolved.values.get(spec.key)
    return resolved


def _put(resolved: ResolvedOptions, spec: Option, value: object) -> None:
    """None removes a configured value, which leaves the option at its default."""
    if spec.secret:
        resolved.secret_keys.add(spec.key)
    if value is None:
        resolved.values.pop(spec.key, None)
    else:
        resolved.values[spec.key] = spec.convert(value)


def _own_sets(cls: type[Scheduler[Any]]) -> list[OptionSet]:
    common = [option_set(_CommonOptions)] if cls.capabilities.workspace else []
    outputs = [option_set(_OutputOptions)] if cls.capabilities.outputs == "root" else []
    return [option_set(cls.Options), *outputs, *common]


def _builder_set(registry: Registry, name: str) -> OptionSet:
    from asyncjobx.plugins.contracts.workspace import WorkspaceBuilder

    return option_set(registry.find("workspaces", name).load_class(WorkspaceBuilder).Options)
