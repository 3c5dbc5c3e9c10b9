"""Browse running and ended apps, their logs and the results of sweeps. Press ? for the keys.

It shows this home's apps on all schedulers, or with -s all of that scheduler's. Leaving it stops
no job.
"""

from __future__ import annotations

import argparse
import sys

from asyncjobx import Runner, UsageError
from asyncjobx.plugins import parse_pairs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("filter", nargs="*", metavar="WORD", help="begin with this filter, as typed after /")
    add("-s", "--scheduler", help="show this scheduler's apps, whoever submitted them")
    add(
        "-cfg",
        "--cfg",
        action="append",
        default=[],
        metavar="K=V,...",
        help="the scheduler's options; see `asyncjobx runopts`",
    )
    add(
        "--metadata",
        action="extend",
        default=[],
        type=_pairs,
        metavar="K=V,...",
        help="only apps that have all these values",
    )
    add("--read-only", action="store_true", help="turn off cancel, rerun and pull")


async def run(args: argparse.Namespace) -> int:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("ui needs a terminal; in a pipe or a script, use `asyncjobx watch`")
    # Imported here, so that `--help` and completion do not wait for Textual.
    from asyncjobx_ui.app import Dashboard
    from asyncjobx_ui.model.fleet import Fleet

    async with Runner(profile=args.profile) as runner:
        fleet = Fleet(
            runner, args.scheduler, ",".join(args.cfg) or None, dict(args.metadata) or None
        )
        if not fleet.is_whole_home:
            await fleet.reload()  # a wrong name or option is an ordinary error, before any screen
        dashboard = Dashboard(fleet, read_only=args.read_only, words=" ".join(args.filter))
        await dashboard.run_async()
        return dashboard.return_code or 0


def _pairs(text: str) -> list[tuple[str, str]]:
    try:
        if pairs := parse_pairs(text):
            return [*pairs.items()]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    raise argparse.ArgumentTypeError(f"expected key=value, not {text!r}")
