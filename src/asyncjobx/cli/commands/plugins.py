"""List every name that a plugin offers and every policy, with its state.

active: in use. shadowed: reached only as NAME@DISTRIBUTION. conflict: tied with another.
blocked: by the [plugins] configuration. broken: it failed to load. off: a policy that is idle.
While a policy is broken, nothing is submitted.
"""

from __future__ import annotations

import argparse

from asyncjobx.cli.output import add_json_flag, print_json, print_table
from asyncjobx.cli.session import command_registry, open_session
from asyncjobx.plugins.contracts.hooks import KINDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kind", choices=[*KINDS, "policy"], help="only names of this kind")
    add_json_flag(parser, "print a list")


async def run(args: argparse.Namespace) -> None:
    async with open_session(args) as (_, engine):
        rows = [row for row in engine.registry.report() if row.kind != "commands"]
    rows += [row for row in command_registry(args.profile).report() if row.kind == "commands"]
    rows = [row for row in rows if args.kind in (None, row.kind) or row.kind == "plugin"]
    if args.json:
        print_json([row._asdict() for row in rows])
    else:
        headers = ("KIND", "NAME", "DISTRIBUTION", "PRIORITY", "STATE", "DETAIL")
        print_table(headers, rows)
