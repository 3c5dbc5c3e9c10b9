"""Run an app, and print its handle. WHAT is one of:

  COMPONENT [FLAG...]   dist.ddp -j 2x2 --script train.py   (or file.py:fn, or pkg.module:fn)
  FILE                  app.yaml, or what `describe --json` printed
  -- COMMAND [ARG...]   -- python train.py

Where jobs run on this machine it follows the logs unless -d is given, and Ctrl-C cancels the
app. Elsewhere it returns at once unless --wait or --log is given, and Ctrl-C stops no job.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
import sys
from typing import TYPE_CHECKING

from asyncjobx.cli.flags import add_launch_flags
from asyncjobx.cli.interrupts import INTERRUPTED, on_interrupt, uncancel
from asyncjobx.cli.launching.app_source import apply_flags, make_app, make_component
from asyncjobx.cli.launching.arguments import prepare
from asyncjobx.cli.launching.plans import WorkspaceLines, plan_json, print_plan
from asyncjobx.cli.output import add_json_flag, note, print_json, say, show
from asyncjobx.cli.progress import BuildProgress
from asyncjobx.cli.session import Session, open_session
from asyncjobx.model.errors import AsyncJobXError, UnknownAppError
from asyncjobx.model.handles import parse_handle
from asyncjobx.model.status import other_run

if TYPE_CHECKING:
    from asyncjobx.model.app import Plan
    from asyncjobx.runner.runner import Runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] WHAT"
    add_launch_flags(parser, "the app's id; running the same under it again starts nothing")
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
        if args.dryrun:
            _print_dry_run(plan, as_json=args.json)
            return 0

        WorkspaceLines()(plan)
        attached = not (launch.capabilities.remote or args.detach)
        try:
            tried = args.id and launch.directory and (launch.directory / args.id).exists()
            repeated = tried and plan.handle in await runner.handles()
            with progress:
                handle = await runner.schedule(plan)
            if repeated:
                note(f"{handle} was submitted before; it is not run a second time")
            await _print_handle(runner, plan, as_json=args.json)
        except asyncio.CancelledError:
            uncancel()
            await _after_interrupted_submit(session, plan, cancel=attached)
            return INTERRUPTED
        if attached or args.wait or args.log:
            return await _follow(runner, plan, logs=attached or args.log, attached=attached)
        if sys.stderr.isatty():
            say(
                f"It runs on its own. Follow it with: asyncjobx watch {parse_handle(handle).app_id}"
            )
        return 0


def _print_dry_run(plan: Plan, *, as_json: bool) -> None:
    if as_json:
        print_json(plan_json(plan))
    else:
        print_plan(plan)


async def _print_handle(runner: Runner, plan: Plan, *, as_json: bool) -> None:
    handle, uid = plan.handle, plan._launch.uid
    if not as_json:
        show(handle, flush=True)
        return
    state, parts = "SUBMITTED", parse_handle(handle)
    with contextlib.suppress(AsyncJobXError, TimeoutError):  # the handle must not wait for it
        state = (await asyncio.wait_for(runner.status(handle, uid=uid), 2)).state.name
    print_json(
        {"handle": handle, "app_id": parts.app_id, "scheduler": parts.scheduler, "state": state}
    )


async def _follow(runner: Runner, plan: Plan, *, logs: bool, attached: bool) -> int:
    from asyncjobx.cli.views import text_view

    handle, uid = plan.handle, plan._launch.uid
    say("Ctrl-C cancels the app." if attached else "Ctrl-C leaves the app running.")
    view = text_view(sys.stderr, ids=False)
    events = runner.watch(logs=logs)
    events.add(handle, uid=uid)
    async with events:
        try:
            with view:
                await view.show(events)
            return view.exit_code
        except asyncio.CancelledError:
            uncancel()
        if not attached:
            say(_left_running(handle))
            return INTERRUPTED
        await runner.cancel(handle, uid=uid)
        say(f"Cancelling {handle}. Ctrl-C again stops waiting for it to end.")
        with view:
            await view.show(events)
        return INTERRUPTED


async def _after_interrupted_submit(session: Session, plan: Plan, *, cancel: bool) -> None:
    runner, handle, launch = session.runner, plan.handle, plan._launch
    say(f"Interrupted. Finding out whether {handle} was submitted.")
    await session.engine.planner.submits.finish()  # a submit that has been sent goes on
    # An app that has the id may be another's, if this submit was never sent or was refused.
    status = None
    if launch.sent and not launch.refused:
        with contextlib.suppress(UnknownAppError):
            status = await runner.status(handle, uid=launch.uid)
    if status is None or other_run(status.uid, launch.uid or launch.submission.uid):
        say("Nothing was submitted.")
    elif cancel:
        await runner.cancel(handle, uid=status.uid)
        say(f"Cancelling {handle}.")
    else:
        say(_left_running(handle))


def _left_running(handle: str) -> str:
    return f"The app keeps running. To stop it: asyncjobx cancel {handle}"
