"""Stop apps, and keep their records and logs. Returns once the backend has accepted it."""

from __future__ import annotations

import argparse

from asyncjobx.cli.interrupts import on_interrupt
from asyncjobx.cli.output import say
from asyncjobx.cli.selection import Selection, add_apps
from asyncjobx.cli.session import open_session
from asyncjobx.model.status import AppState


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser)


async def run(args: argparse.Namespace) -> int:
    async with open_session(args) as (runner, _):

        async def cancel(handle: str) -> None:
            status = await runner.status(handle)
            if status.is_terminal():
                say(f"{handle} had ended already: {status.state}")
            else:
                await runner.cancel(handle, uid=status.uid)
                say(f"Cancelling {handle}")

        selection = await Selection.of(runner, args.apps)
        with on_interrupt("Interrupted. Apps that are not named above may keep running."):
            states = {h: status.state async for h, status in selection.each(runner.status)}
            # Queued apps go first, or they would start in the room that the others leave.
            for running in (False, True):
                selection.handles = [
                    h for h in states if (states[h] is AppState.RUNNING) == running
                ]
                await selection.do(cancel)
        return selection.exit_code
