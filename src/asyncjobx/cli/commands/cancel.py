"""Stop apps, and keep their records and logs. Returns once the backend has accepted it.

--metadata chooses among the named apps, or else among all in this home. With -s, the apps are
chosen from that scheduler's own listing, whoever submitted them.
"""

from __future__ import annotations

import argparse

from asyncjobx.cli.filtering import add_filter_flags, choose, has_metadata, refuse_unused_options
from asyncjobx.cli.interrupts import on_interrupt
from asyncjobx.cli.output import say
from asyncjobx.cli.selection import add_apps
from asyncjobx.cli.session import open_session
from asyncjobx.model.errors import UsageError
from asyncjobx.model.status import AppState


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser, "*")
    add_filter_flags(parser)


async def run(args: argparse.Namespace) -> int:
    if not (args.apps or args.metadata):
        raise UsageError("name the apps to cancel, or give --metadata")
    async with open_session(args) as session:
        runner = session.runner

        async def cancel(handle: str) -> None:
            status = await runner.status(handle, uid=chosen[handle].uid)
            if status.is_terminal():
                say(f"{handle} had ended already: {status.state}")
            elif chosen[handle].uid or has_metadata(status, args):
                await runner.cancel(handle, uid=status.uid)
                say(f"Cancelling {handle}")
            else:
                say(f"{handle} no longer has this --metadata, and is left alone")

        await refuse_unused_options(session, args)
        with on_interrupt("Interrupted. Apps that are not named above may keep running."):
            selection, statuses = await choose(session, args)
            chosen = {s.handle: s for s in statuses if args.apps or not s.is_terminal()}
            if not (chosen or selection.exit_code):
                say("Nothing to cancel.")
            # Queued apps go first, or they would start in the room that the others leave.
            for running in (False, True):
                selection.handles = [
                    h for h in chosen if (chosen[h].state is AppState.RUNNING) == running
                ]
                await selection.do(cancel)
        return selection.exit_code
