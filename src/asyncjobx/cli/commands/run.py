"""Run an app, and print its handle. WHAT is one of:

  COMPONENT [FLAG...]   dist.ddp -j 2x2 --script train.py   (or file.py:fn, or pkg.module:fn)
  FILE                  app.yaml, or what `describe --json` printed
  -- COMMAND [ARG...]   -- python train.py

Where jobs run on this machine it follows the logs unless -d is given, and Ctrl-C cancels the
app. Elsewhere it returns at once unless --wait or --log is given, and Ctrl-C stops no job.
"""

from __future__ import annotations

import argparse
import os

from asyncjobx.cli.filtering import add_metadata_flag
from asyncjobx.cli.flags import add_launch_flags
from asyncjobx.cli.interrupts import on_interrupt
from asyncjobx.cli.launching.app_source import (
    apply_flags,
    make_app,
    make_component,
    note_if_described,
)
from asyncjobx.cli.launching.arguments import prepare
from asyncjobx.cli.launching.submitting import submit_and_follow
from asyncjobx.cli.output import add_json_flag
from asyncjobx.cli.progress import BuildProgress
from asyncjobx.cli.session import open_session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] WHAT"
    add_launch_flags(parser, "the app's id; running the same under it again starts nothing")
    add_metadata_flag(parser, "the app's metadata, by which `list` and others can filter")
    parser.add_argument("--stdin", action="store_true", help="read the request as JSON from stdin")
    add_json_flag(parser, "print the handle, id, scheduler and state")


async def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("TORCHX_CONTEXT_NAME", "cli_run")  # TorchX components may ask
    progress = BuildProgress()
    async with open_session(args, progress) as session:
        runner, engine = session
        with on_interrupt("Interrupted. Nothing was submitted."):
            if args.stdin:
                from asyncjobx.cli.launching.stdin_request import read_request

                app = await make_component(*read_request(args), engine)
            else:
                app = await make_app(args.words, engine)
            app = apply_flags(app, args, engine.registry)
            launch = await prepare(args, session, [app])
            plan = await runner.dryrun(app, app_id=args.id, **launch.arguments)
        note_if_described(args.words)
        return await submit_and_follow(session, plan, args, progress)
