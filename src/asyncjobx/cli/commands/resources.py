"""List the named resources, which components take as `-h NAME`."""

from __future__ import annotations

import argparse
import dataclasses
from fnmatch import fnmatchcase
from typing import Any

from asyncjobx.cli import output
from asyncjobx.cli.session import open_session
from asyncjobx.model.errors import AsyncJobXError, UsageError, suggestion
from asyncjobx.plugins.loading.registry import Registry, use_registry
from asyncjobx.specs import resource


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="names or globs, as in 'gpu.*'")
    output.add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with open_session(args) as (_, engine):
        registry = engine.registry
    names = _matching(registry.names("named_resources"), args.names)
    rows = [_row(name, registry) for name in names]
    if args.json:
        output.print_json(rows)
    else:
        output.print_table(["NAME", "CPU", "GPU", "MEMORY MB", "FROM", "NOTES"], map(_cells, rows))


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    chosen = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name.lower(), pattern.lower())}
        if not matches:
            raise UsageError(f"no named resource matches {pattern!r}{suggestion(pattern, names)}")
        chosen |= matches
    return sorted(chosen) if patterns else names


def _row(name: str, registry: Registry) -> dict[str, Any]:
    row: dict[str, Any] = {"name": name, "distribution": None, "error": None}
    try:
        row["distribution"] = registry.find("named_resources", name).distribution
        with use_registry(registry):
            row |= dataclasses.asdict(resource(h=name))
    except AsyncJobXError as error:
        row["error"] = str(error)
    return row


def _cells(row: dict[str, Any]) -> list[object]:
    devices = ", ".join(f"{count} {name}" for name, count in row.get("devices", {}).items())
    return [*map(row.get, ("name", "cpu", "gpu", "memMB", "distribution")), row["error"] or devices]
