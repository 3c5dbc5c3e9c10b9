"""Copy the outputs of apps to DIR/APP_ID, and print each of those folders.

Outputs are what a job wrote to $ASYNCJOBX_OUTPUT_DIR, and the files that it created or changed in
its copy of the workspace. A pull works while the job runs and after it was deleted, and skips the
files that it already has.
"""

from __future__ import annotations

import argparse
import asyncio
from collections import Counter

from asyncjobx.cli.interrupts import on_interrupt
from asyncjobx.cli.output import add_json_flag, note, print_json, show
from asyncjobx.cli.progress import BuildProgress
from asyncjobx.cli.selection import Selection, add_apps, app_id
from asyncjobx.cli.session import open_session
from asyncjobx.model.errors import UsageError

_AT_ONCE = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser)
    add = parser.add_argument
    add("--to", default=".", metavar="DIR", help="where the folders go (default: here)")
    add(
        "--include",
        action="append",
        default=[],
        metavar="GLOB",
        help="only files whose path, name or folder matches; may be repeated",
    )
    add("--uid", help="the run to pull, if its id has been used again; `delete` prints it")
    add_json_flag(parser, "print one line an app")


async def run(args: argparse.Namespace) -> int:
    progress, slots = BuildProgress(), asyncio.Semaphore(_AT_ONCE)
    async with open_session(args, progress) as session:
        runner = session.runner
        selection = await Selection.of(runner, args.apps, await session.deleted_with_outputs())
        ids = Counter(map(app_id, selection.handles))

        async def pull(handle: str) -> None:
            if ids[app_id(handle)] > 1:
                raise UsageError(
                    f"{app_id(handle)} is the id of several apps; pull each --to its own DIR"
                )
            async with slots:
                folder = await runner.pull(handle, args.to, include=args.include, uid=args.uid)
            if not any(folder.iterdir()):
                note(f"{handle} has no outputs" + (" that match" if args.include else ""))
            if args.json:
                print_json({"handle": handle, "directory": str(folder)})
            else:
                show(folder, flush=True)

        with on_interrupt("Interrupted. The same command goes on with the rest."), progress:
            await selection.do(pull)
        return selection.exit_code
