"""Follow the states and logs of apps until all have ended.

On a terminal, lines scroll above a live table with failures first. Piped, they are plain:
`ID/ROLE/REPLICA TEXT` and `ID STATE`. Exits with 1 unless all succeed. Ctrl-C stops no job.

With -s it follows that scheduler's apps, whoever submitted them.
"""

from __future__ import annotations

import argparse
import asyncio
from typing import Any

from asyncjobx.cli import values
from asyncjobx.cli.arrivals import Arrivals
from asyncjobx.cli.filtering import (
    add_filter_flags,
    choose,
    has_metadata,
    names_scheduler,
    word_matcher,
)
from asyncjobx.cli.flags import merged_cfg
from asyncjobx.cli.interrupts import on_interrupt, while_read
from asyncjobx.cli.output import add_json_flag, say, stdout
from asyncjobx.cli.selection import Selection, add_apps, is_glob, matcher
from asyncjobx.cli.session import Session, open_session
from asyncjobx.cli.views import text_view
from asyncjobx.cli.views.piped import JsonView
from asyncjobx.model.status import AppStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser, "*", "every unfinished app")
    add_filter_flags(parser)
    add = parser.add_argument
    add("--forever", action="store_true", help="stay, and pick up new apps (that match APP)")
    add("--no-logs", action="store_true", help="show only states")
    add("--regex", help="show only the lines in which this is found")
    add("--last", type=values.count, metavar="N", help="begin with each log's last N lines")
    add_json_flag(parser, "print one object a line")


async def run(args: argparse.Namespace) -> int:
    async with open_session(args) as session:
        runner, arrivals = session.runner, None
        listing: dict[str, Any] = {}
        if args.forever and names_scheduler(args):  # the stream lists the apps itself
            listing = {
                "scheduler": args.scheduler,
                "cfg": merged_cfg(args),
                "metadata": args.metadata,
            }
            selection, statuses = Selection(runner), list[AppStatus]()
        elif args.forever:
            arrivals = Arrivals(session, matcher(args.apps))
            selection, statuses = await _present(session, args, arrivals)
        else:
            selection, statuses = await choose(session, args, ended=bool(args.apps))
        stream = runner.watch(
            logs=not args.no_logs, forever=args.forever, regex=args.regex, last=args.last, **listing
        )
        if not statuses and (selection.exit_code or not args.forever):
            if not args.apps:
                say("No app is unfinished. Name one to see it again, or wait with --forever.")
            return selection.exit_code

        out = stdout()
        view = JsonView(out, ids=True) if args.json else text_view(out, ids=True, table=True)

        def add(status: AppStatus) -> None:
            if has_metadata(status, args):
                view.expect(status)
                stream.add(status.handle, uid=status.uid)

        def add_listed(status: AppStatus, is_old: bool) -> None:
            if is_named(status.handle) and (args.apps or not is_old):
                add(status)

        if listing:
            is_named, stream.on_listed = await word_matcher(runner, args.apps), add_listed
        for status in statuses:
            add(status)

        with on_interrupt("Stopped watching. The jobs keep running."), while_read(), view:
            async with stream as events:
                scanning = asyncio.create_task(arrivals.report(add)) if arrivals else None
                try:
                    await view.show(events)
                finally:
                    if scanning:
                        scanning.cancel()
        return max(view.exit_code, selection.exit_code)


async def _present(
    session: Session, args: argparse.Namespace, arrivals: Arrivals
) -> tuple[Selection, list[AppStatus]]:
    """The home's apps that APP names. A glob may match none yet."""
    await arrivals.begin()  # first, so that no app is missed between this and the listing
    if not args.apps:
        return await choose(session, args, ended=False)
    present = await session.runner.handles() if any(map(is_glob, args.apps)) else []
    words = [w for w in args.apps if not is_glob(w) or any(map(matcher([w]), present))]
    selection = await Selection.of(session.runner, words)
    return selection, [status async for _, status in selection.each(session.runner.status)]
