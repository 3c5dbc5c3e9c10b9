"""Wait for apps to end, and print each as it does.

Exits with 1 unless all succeed in time. Neither a timeout nor Ctrl-C stops a job.
"""

from __future__ import annotations

import argparse
import asyncio

from asyncjobx.cli import values
from asyncjobx.cli.interrupts import on_interrupt
from asyncjobx.cli.output import add_json_flag, print_json, say, show
from asyncjobx.cli.selection import Selection, add_apps
from asyncjobx.cli.session import open_session
from asyncjobx.cli.views.base import state_text
from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.model.status import AppState, WaitTimeoutError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser)
    parser.add_argument("--timeout", type=values.duration, metavar="DURATION", help="such as 10m")
    add_json_flag(parser, "print one line an app, as `status --json` does")


async def run(args: argparse.Namespace) -> int:
    async with open_session(args) as (runner, _):
        selection = await Selection.of(runner, args.apps)

        async def succeeds(handle: str) -> bool:
            try:
                status = await runner.wait(handle, args.timeout)
            except WaitTimeoutError as error:
                say(f"{error}, and is left running")
                return False
            except AsyncJobXError as error:
                selection.fail(error)
                return False
            if args.json:
                print_json(status.to_json())
            else:
                show(handle, state_text(status), flush=True)
            return status.state is AppState.SUCCEEDED

        with on_interrupt("Stopped waiting. The jobs keep running."):
            outcomes = await asyncio.gather(*map(succeeds, selection.handles))
        return max(selection.exit_code, 0 if all(outcomes) else 1)
