"""Show the options of schedulers. Give them with `-cfg K=V,...`, or in asyncjobx.toml."""

from __future__ import annotations

import argparse
import json
import shutil
import textwrap
from typing import Any

from asyncjobx.cli.output import add_json_flag, print_json, show, warn
from asyncjobx.cli.session import open_session
from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.plugins.contracts.scheduler import Scheduler
from asyncjobx.plugins.loading.registry import Registry
from asyncjobx.runner.options import option_sets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("schedulers", nargs="*", metavar="SCHEDULER", help="default: all")
    add_json_flag(parser, "print each scheduler's list of options under its name")


async def run(args: argparse.Namespace) -> None:
    found = {}
    async with open_session(args) as (_, engine):
        for name in args.schedulers or engine.registry.names("schedulers"):
            try:
                found[name] = _options(engine.registry, name)
            except AsyncJobXError as error:
                if args.schedulers:
                    raise
                warn(str(error))
    if args.json:
        print_json(found)
    else:
        show("\n\n".join(_render(name, options) for name, options in found.items()))


def _options(registry: Registry, name: str) -> list[dict[str, Any]]:
    scheduler = registry.find("schedulers", name).load_class(Scheduler)
    return [
        {
            "name": option.key,
            "type": option.type_name,
            "required": option.required,
            "default": None if option.required or option.secret else option.default,
            "aliases": option.aliases,
            "help": option.help,
        }
        for options in option_sets(registry, scheduler)
        for option in options.options
    ]


def _render(name: str, options: list[dict[str, Any]]) -> str:
    columns, indent = min(100, max(40, shutil.get_terminal_size().columns)), " " * 6
    lines = [f"{name}:" if options else f"{name}: no options"]
    for option in sorted(options, key=lambda option: not option["required"]):
        facts = [option["type"]]
        if option["required"]:
            facts.append("required")
        elif option["default"] not in (None, [], {}):
            facts.append(f"default {json.dumps(option['default'], default=str)}")
        facts += [f"also {alias}" for alias in option["aliases"]]
        lines.append(f"  {option['name']} ({', '.join(facts)})")
        lines += [indent + line for line in textwrap.wrap(option["help"], columns - len(indent))]
    return "\n".join(lines)
