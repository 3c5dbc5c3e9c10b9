"""List the components that `run` knows by name. `asyncjobx run NAME --help` shows one's flags."""

from __future__ import annotations

import argparse
import inspect
from typing import Any

from asyncjobx.cli import output
from asyncjobx.cli.session import open_session
from asyncjobx.components.finding import find_component
from asyncjobx.components.source import standalone_source
from asyncjobx.model.errors import AsyncJobXError, ComponentError
from asyncjobx.plugins.loading.registry import Registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--print", metavar="NAME", help="print a component's source, to start your own from"
    )
    output.add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with open_session(args) as (_, engine):
        registry = engine.registry
    if args.print:
        source = _source(args.print, registry)
        if args.json:
            output.print_json({"name": args.print, "source": source})
        else:
            output.show(source, end="")
        return
    rows = [_row(name, registry) for name in registry.names("components")]
    if args.json:
        output.print_json(rows)
        return
    output.print_table(
        ["NAME", "FROM", "DESCRIPTION"],
        [(row["name"], row["distribution"], row["error"] or row["help"]) for row in rows],
    )


def _row(name: str, registry: Registry) -> dict[str, Any]:
    row: dict[str, Any] = {"name": name, "distribution": None, "help": "", "error": None}
    try:
        entry = registry.find("components", name)
        row["distribution"] = entry.distribution
        doc = inspect.getdoc(entry.load()) or ""
        row["help"] = entry.provider.help or doc.partition("\n")[0]
    except AsyncJobXError as error:
        row["error"] = str(error)
    return row


def _source(reference: str, registry: Registry) -> str:
    try:
        return standalone_source(find_component(reference, registry).definition)
    except (OSError, TypeError) as error:
        raise ComponentError(f"the source of {reference} is not available: {error}") from None
