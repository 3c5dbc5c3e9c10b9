"""List this home's apps on all schedulers, or with -s that scheduler's own; oldest first."""

from __future__ import annotations

import argparse

from asyncjobx.cli import values
from asyncjobx.cli.flags import add_scheduler_flags, merged_cfg
from asyncjobx.cli.output import add_json_flag, print_json, print_table
from asyncjobx.cli.selection import add_apps, matcher
from asyncjobx.cli.session import open_session

_HEADERS = ("APP HANDLE", "APP NAME", "APP STATUS", "SUBMITTED", "RUN TIME", "MESSAGE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser, "*", "all")
    add_scheduler_flags(parser)
    parser.add_argument(
        "--state", type=values.names, action="extend", help="such as failed,running"
    )
    parser.add_argument("--name", help="an app's name, or a glob of names")
    add_json_flag(parser, "print one line an app, as `status --json` does")


async def run(args: argparse.Namespace) -> None:
    async with open_session(args) as (runner, engine):
        scheduler = args.scheduler or engine.config.list_scheduler
        found = await runner.list(scheduler, merged_cfg(args), state=args.state, name=args.name)
    wanted = matcher(args.apps)
    statuses = [status for status in found if wanted(status.handle)]
    if args.json:
        for status in statuses:
            print_json(status.to_json())
        return
    rows = (
        (
            status.handle,
            status.name,
            f"{status.state}{' (stale)' if status.stale else ''}",
            values.format_time(status.submit_time),
            values.run_time(status),
            status.msg,
        )
        for status in statuses
    )
    print_table(_HEADERS, rows)
