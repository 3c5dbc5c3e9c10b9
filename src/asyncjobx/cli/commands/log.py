"""Print the logs of apps, each line after its `ROLE/REPLICA`.

APP/ROLE and APP/ROLE/0,1 choose a role and its replicas. Ctrl-C stops no job.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import re

from asyncjobx.cli import values
from asyncjobx.cli.interrupts import on_interrupt, while_read
from asyncjobx.cli.output import add_json_flag, exit_code, stdout
from asyncjobx.cli.selection import Selection, add_apps
from asyncjobx.cli.session import open_session
from asyncjobx.cli.views import text_view
from asyncjobx.cli.views.piped import JsonView, RawView
from asyncjobx.model.errors import AsyncJobXError, UsageError
from asyncjobx.model.status import parse_states
from asyncjobx.runner.streams.base import failure_of

_PATH = re.compile(r"((?:[^/]*://[^/]*/)?[^/]+)(?:/([^/]+)(?:/([0-9]{1,9}(?:,[0-9]{1,9})*))?)?/?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser)
    add = parser.add_argument
    add("-f", "--follow", "-t", "--tail", action="store_true", help="go on until the apps end")
    add("--role", help="only this role")
    add("--replica", type=_replicas, metavar="0,1", help="only these replicas")
    add("--state", type=values.names, action="extend", help="only apps in these states now")
    add("--streams", choices=("stdout", "stderr", "combined"), help="default: combined")
    add("--regex", help="only the lines in which this is found")
    add("--last", type=values.count, metavar="N", help="only each log's last N lines")
    add("--since", type=values.moment, metavar="WHEN", help="an age such as 10m, or an ISO time")
    add("--until", type=values.moment, metavar="WHEN", help="likewise")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="print the text as it is, with no prefix")
    add_json_flag(form, "print one object a line")


async def run(args: argparse.Namespace) -> int:
    async with open_session(args) as (runner, _):
        selection, streams, asked = Selection(runner), [], set()
        filters = {key: getattr(args, key) for key in ("regex", "last", "since", "until")}
        for word, role, replicas in map(split_path, args.apps):
            found = await selection.try_resolve(word)
            if args.state:
                selection.handles, states = found, parse_states(args.state)
                found = [h async for h, s in selection.each(runner.status) if s.state in states]
            for handle in found:
                if (request := (handle, role, *(replicas or ()))) in asked:
                    continue  # two words may name one app
                asked.add(request)
                stream = runner.logs(
                    handle,
                    role=role or args.role,
                    replica=replicas or args.replica,
                    streams=args.streams,
                    follow=args.follow,
                    **filters,
                )
                streams.append(stream)
        make_view = JsonView if args.json else RawView if args.raw else text_view
        handles = {request[0] for request in asked}
        view = make_view(stdout(), ids=len(handles) > 1 or bool(args.state))
        errors: list[AsyncJobXError] = []
        with on_interrupt("Stopped reading. The jobs keep running."), while_read(), view:
            async with contextlib.AsyncExitStack() as stack:
                if args.follow:  # entering finds the tails, so all streams do it at once
                    entering = map(stack.enter_async_context, streams)
                    following = []
                    for entered in await asyncio.gather(*entering, return_exceptions=True):
                        if isinstance(entered, AsyncJobXError):
                            errors.append(entered)
                        elif isinstance(entered, BaseException):
                            raise entered
                        else:
                            following.append(entered)
                    await asyncio.gather(*map(view.show, following))
                else:
                    for stream in streams:
                        try:
                            async with stream:
                                await view.show(stream)
                        except AsyncJobXError as error:
                            errors.append(error)
        for problem in errors:
            selection.fail(problem)
        unread = map(exit_code, filter(None, map(failure_of, streams)))
        return max(selection.exit_code, view.exit_code, *unread)


def split_path(word: str) -> tuple[str, str | None, list[int] | None]:
    if not (parts := _PATH.fullmatch(word)):
        raise UsageError(f"expected APP, APP/ROLE or APP/ROLE/0,1, not {word!r}")
    return parts[1], parts[2], _replicas(parts[3]) if parts[3] else None


def _replicas(text: str) -> list[int]:
    return [values.count(number) for number in text.split(",")]
