"""List this home's apps on all schedulers, or with -s that scheduler's own; oldest first."""

from __future__ import annotations

import argparse
import gc

from asyncjobx.cli import values
from asyncjobx.cli.filtering import add_filter_flags, word_matcher
from asyncjobx.cli.flags import merged_cfg
from asyncjobx.cli.output import add_json_flag, one_line, print_json, print_table, say
from asyncjobx.cli.selection import add_apps
from asyncjobx.cli.session import open_session
from asyncjobx.model.causes import group_failures

_HEADERS = ("APP HANDLE", "APP NAME", "APP STATUS", "SUBMITTED", "RUN TIME", "MESSAGE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser, "*", "all")
    add_filter_flags(parser)
    parser.add_argument(
        "--state", type=values.names, action="extend", help="such as failed,running"
    )
    parser.add_argument("--name", help="an app's name, or a glob of names")
    parser.add_argument(
        "--since", type=values.moment, metavar="WHEN", help="submitted since: 12h, or an ISO time"
    )
    add_json_flag(parser, "print one line an app, as `status --json` does")


async def run(args: argparse.Namespace) -> None:
    # Every status lives until the end, so collections would take time and free nothing.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        await _list(args)
    finally:
        gc.set_threshold(*thresholds)


async def _list(args: argparse.Namespace) -> None:
    async with open_session(args) as (runner, engine):
        scheduler = args.scheduler or engine.config.list_scheduler
        filters = {key: getattr(args, key) for key in ("state", "name", "since", "metadata")}
        found = await runner.list(scheduler, merged_cfg(args), **filters)
        wanted = await word_matcher(runner, args.apps)
    statuses = [status for status in found if wanted(status.handle)] if args.apps else found
    if args.json:
        for status in statuses:
            print_json(status.to_json())
        return
    rows = (
        (
            status.handle,
            status.name,
            f"{status.state} (stale)" if status.stale else status.state.name,
            values.format_time(status.submit_time),
            values.run_time(status),
            status.msg,
        )
        for status in statuses
    )
    print_table(_HEADERS, rows)
    if args.state and (groups := group_failures(statuses)):
        # On stderr, so that what is piped has one line an app.
        say("\nFailures by cause:")
        for group in groups:
            count, reason = len(group.statuses), group.reason or "FAILED"
            say(f"{count:>7,}  {reason}  {one_line(group.title):.160}")
