"""Run a command, or else an interactive shell, where a replica runs.

  asyncjobx exec train -- nvidia-smi
  asyncjobx exec train/worker/1

The command has the replica's environment and working directory, and its exit code is this
command's. By default the replica is number 0 of the first role.
"""

from __future__ import annotations

import argparse
import asyncio
import signal
import sys

from asyncjobx.cli.commands.log import split_path
from asyncjobx.cli.output import stdout
from asyncjobx.cli.selection import Selection
from asyncjobx.cli.session import open_session
from asyncjobx.model.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("app", metavar="APP[/ROLE[/REPLICA]]", help="a handle or an id")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="default: a shell"
    )


async def run(args: argparse.Namespace) -> int:
    word, role, replicas = split_path(args.app)
    replica, *other_replicas = replicas or [0]
    if args.command and args.command[0].startswith("-"):
        raise UsageError(f"put {args.command[0]} before the app, and the command after `--`")
    async with open_session(args) as (runner, _):
        handle, *others = await Selection(runner).resolve(word)
        if others or other_replicas:
            raise UsageError(f"exec takes one replica of one app, and {args.app} names several")
        running = asyncio.create_task(
            runner.exec(
                handle,
                args.command,
                role=role,
                replica=replica,
                stdin=0 if sys.__stdin__ else None,
                stdout=stdout().fileno(),
            )
        )
        # Dying at once would leave the command running, and the terminal in raw mode.
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel, number)
        try:
            return await running
        except asyncio.CancelledError as error:
            if not error.args:
                raise
            return 128 + int(error.args[0])
