"""Show each setting that is in effect, and the file and line that it came from.

Secrets are masked. An option that its plugin would refuse gets a warning.
"""

from __future__ import annotations

import argparse
import contextlib
from typing import Any, NamedTuple

from asyncjobx.cli.output import add_json_flag, note, print_json, print_table, warn
from asyncjobx.config.display import MASK, masked, toml_key, toml_value
from asyncjobx.config.layer import Key, Setting
from asyncjobx.config.settings import DEFAULT_SCHEDULER, Config
from asyncjobx.home.layout import default_home
from asyncjobx.model.errors import AsyncJobXError, InvalidOptionError, suggestion
from asyncjobx.model.options import OptionSet, find_option, option_set
from asyncjobx.model.status import masked_options
from asyncjobx.plugins.loading.registry import Registry
from asyncjobx.runner.options import option_sets

_CUMULATIVE = (("plugins", "allow"), ("plugins", "block"), ("plugins", "require"))


class _Row(NamedTuple):
    key: Key
    value: object
    origin: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-a", "--all", action="store_true", help="also show overridden values")
    add_json_flag(parser, 'print a list of {"key", "value", "origin", "overridden"}')


def run(args: argparse.Namespace) -> None:
    config = Config.load(home=default_home(), profile=args.profile)
    if config.profile:
        note(f"using the profile {config.profile}")
    for text in config.notes:
        warn(text)
    shown: list[dict[str, Any]] = []
    seen = set()
    for key, value, origin in sorted(_rows(config), key=lambda row: (len(row.key) > 1, row.key)):
        overridden = key in seen and key not in _CUMULATIVE
        seen.add(key)
        if args.all or not overridden:
            shown.append(
                {"key": toml_key(*key), "value": value, "origin": origin, "overridden": overridden}
            )
    if args.json:
        print_json(shown)
        return
    cells = (
        (row["key"], toml_value(row["value"]), row["origin"] + " (overridden)" * row["overridden"])
        for row in shown
    )
    print_table(["KEY", "VALUE", "ORIGIN"], cells)


def _rows(config: Config) -> list[_Row]:
    """Highest precedence first."""
    registry = Registry(config.plugins)
    rows = []
    for layer in reversed(config.layers):
        found = [(key, _row(registry, key, setting)) for key, setting in reversed(layer.items())]
        # Within a file, a scheduler's own name beats its aliases.
        rows += [row for _, row in sorted(found, key=lambda pair: pair[0][:2] != pair[1].key[:2])]
    return [*rows, _Row(("scheduler",), DEFAULT_SCHEDULER, "default")]


def _row(registry: Registry, key: Key, setting: Setting) -> _Row:
    """Show a setting under the plugin's own names, so that an alias gives the same key."""
    value = setting.value
    if key[0] in ("schedulers", "trackers") and (owner := _owner(registry, key[0], key[1])):
        name, sets = owner
        try:
            spec = find_option(key[2], sets, f"{key[0][:-1]} {name}")
            key = (key[0], name, spec.key)
            value = MASK if spec.secret and value else value
            converted = None if setting.value is None else spec.convert(setting.value)
            value = value if spec.secret else converted
        except InvalidOptionError as error:
            if (key[0], key[2]) != ("trackers", "enabled"):
                warn(f"{setting.origin}: {error}")
    elif key[0] in ("schedulers", "trackers"):
        names = registry.names(key[0])
        # A name that resembles none may be that of a plugin which is yet to be installed.
        if key[1] not in names and (hint := suggestion(key[1], names)):
            warn(f"{setting.origin}: {key[1]!r} is not among the installed {key[0]}{hint}")
    value = masked_options({key[-1]: value})[key[-1]]
    return _Row(key, value if key[0] == "plugins" else masked(key[-1], value), setting.origin)


def _owner(registry: Registry, kind: str, name: str) -> tuple[str, list[OptionSet]] | None:
    """None if it is not installed or does not load, which `asyncjobx plugins` reports."""
    try:
        entry = registry.find(kind, name)
        cls = entry.load()
        if kind == "trackers":
            return (name, [option_set(cls.Options)]) if hasattr(cls, "Options") else None
        sets = option_sets(registry, cls)
    except AsyncJobXError:
        return None
    for builder in registry.names("workspaces") if cls.capabilities.workspace else ():
        with contextlib.suppress(AsyncJobXError):  # `workspace_type` may choose any of them
            sets.append(option_set(registry.find("workspaces", builder).load().Options))
    return entry.provider.name, sets
