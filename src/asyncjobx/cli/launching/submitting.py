"""Submits a plan for `run` or `rerun`, prints its handle and follows it."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import sys
from typing import TYPE_CHECKING

from asyncjobx.cli.interrupts import INTERRUPTED, uncancel
from asyncjobx.cli.launching.plans import WorkspaceLines, plan_json, print_plan
from asyncjobx.cli.output import note, print_json, say, show
from asyncjobx.model.errors import AsyncJobXError, UnknownAppError
from asyncjobx.model.handles import parse_handle
from asyncjobx.model.status import other_run

if TYPE_CHECKING:
    from asyncjobx.cli.progress import BuildProgress
    from asyncjobx.cli.session import Session
    from asyncjobx.model.app import Plan
    from asyncjobx.runner.runner import Runner


async def submit_and_follow(
    session: Session, plan: Plan, args: argparse.Namespace, progress: BuildProgress
) -> int:
    if args.dryrun:
        _print_dry_run(plan, as_json=args.json)
        return 0

    WorkspaceLines()(plan)
    runner, backend = session.runner, plan._launch.target.backend
    directory = backend.scheduler.context.directory  # it has a folder for each app sent there
    attached = not (backend.capabilities.remote or args.detach)
    try:
        tried = args.id and directory and (directory / args.id).exists()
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
        say(f"It runs on its own. Follow it with: asyncjobx watch {parse_handle(handle).app_id}")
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
