"""Browse running and ended apps, their logs and the results of sweeps. Press ? for the keys.

It shows this home's apps on all schedulers, or with -s all of that scheduler's. Leaving it stops
no job.
"""

from __future__ import annotations

import argparse
import sys

from asyncjobx import Runner, UsageError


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
        action="append",
        default=[],
        type=_pair,
        metavar="K=V",
        help="only the apps with this metadata; may be repeated",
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


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"expected K=V, not {text!r}")
    return key, value
