"""Run an app again, with the same scheduler options and the same code, and print the new handle.

It refuses if the stored workspace is gone or, for a job that ran in place, if the code in its
folder has changed or is not known. It follows the new app as `run` does.
"""

from __future__ import annotations

import argparse

from asyncjobx.cli.flags import add_cfg_flag, add_submit_flags, merged_cfg
from asyncjobx.cli.interrupts import on_interrupt
from asyncjobx.cli.launching.arguments import check_detach
from asyncjobx.cli.launching.submitting import submit_and_follow
from asyncjobx.cli.output import add_json_flag
from asyncjobx.cli.progress import BuildProgress
from asyncjobx.cli.selection import Selection
from asyncjobx.cli.session import open_session
from asyncjobx.model.errors import UsageError
from asyncjobx.runner.submitting.rerun import plan_rerun


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("app", metavar="APP", help="a handle or an id")
    parser.add_argument("--current-code", action="store_true", help="take the code as it is now")
    add_cfg_flag(parser)
    add_submit_flags(parser, "the new app's id")
    add_json_flag(parser, "print the handle, id, scheduler and state")


async def run(args: argparse.Namespace) -> int:
    check_detach(args)
    progress = BuildProgress()
    async with open_session(args, progress) as session:
        with on_interrupt("Interrupted. Nothing was submitted."):
            handle, *others = await Selection(session.runner).resolve(args.app)
            if others:
                raise UsageError(
                    f"rerun takes one app, and {args.app} names {len(others) + 1:,}; for a "
                    "sweep's failed trials, use `sweep --rerun-failed`"
                )
            engine, cfg = session.engine, merged_cfg(args)
            plan = await plan_rerun(
                engine, handle, cfg, args.id, current_code=args.current_code, change_folder=True
            )
        return await submit_and_follow(session, plan, args, progress)
