"""Follow the states and logs of apps until all have ended.

On a terminal, lines scroll above a live table with failures first. Piped, they are plain:
`ID/ROLE/REPLICA TEXT` and `ID STATE`. Exits with 1 unless all succeed. Ctrl-C stops no job.
"""

from __future__ import annotations

import argparse
import asyncio

from asyncjobx.cli import values
from asyncjobx.cli.arrivals import Arrivals
from asyncjobx.cli.interrupts import on_interrupt, while_read
from asyncjobx.cli.output import add_json_flag, say, stdout
from asyncjobx.cli.selection import Selection, add_apps, is_glob, matcher
from asyncjobx.cli.session import open_session
from asyncjobx.cli.views import text_view
from asyncjobx.cli.views.piped import JsonView
from asyncjobx.model.status import AppStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser, "*", "every unfinished app")
    add = parser.add_argument
    add("--forever", action="store_true", help="stay, and pick up new apps (that match APP)")
    add("--no-logs", action="store_true", help="show only states")
    add("--regex", help="show only the lines in which this is found")
    add("--last", type=values.count, metavar="N", help="begin with each log's last N lines")
    add_json_flag(parser, "print one object a line")


async def run(args: argparse.Namespace) -> int:
    async with open_session(args) as session:
        runner, words = session.runner, args.apps
        arrivals = Arrivals(session, matcher(words))
        if args.forever:  # scan first, so that no app is missed between this and the listing
            present = await arrivals.scan()
            words = [w for w in words if not is_glob(w) or any(map(matcher([w]), present))]
        selection = await Selection.of(runner, words)
        if args.apps:
            statuses = [status async for _, status in selection.each(runner.status)]
        else:
            statuses = [status for status in await runner.list() if not status.is_terminal()]
        stream = runner.watch(
            logs=not args.no_logs, forever=args.forever, regex=args.regex, last=args.last
        )
        if not statuses and (selection.exit_code or not args.forever):
            if not args.apps:
                say("No app is unfinished. Name one to see it again, or wait with --forever.")
            return selection.exit_code

        out = stdout()
        view = JsonView(out, ids=True) if args.json else text_view(out, ids=True, table=True)

        def add(status: AppStatus) -> None:
            view.expect(status)
            stream.add(status.handle, uid=status.uid)

        for status in statuses:
            add(status)

        with on_interrupt("Stopped watching. The jobs keep running."), while_read(), view:
            async with stream as events:
                scanning = asyncio.create_task(arrivals.report(add)) if args.forever else None
                try:
                    await view.show(events)
                finally:
                    if scanning:
                        scanning.cancel()
        return max(view.exit_code, selection.exit_code)
