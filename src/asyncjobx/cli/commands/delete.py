"""Stop apps, and remove their records and logs. That frees their ids, where the backend allows.

Their outputs are kept, and it says where. --outputs removes those too, also for an app that was
deleted before: then it names each folder.

--finished and --older-than choose among the named apps, or else among all in this home, and
never choose one that has not ended.
"""

from __future__ import annotations

import argparse
import time

from asyncjobx.cli import values
from asyncjobx.cli.interrupts import on_interrupt
from asyncjobx.cli.output import add_json_flag, print_json, say, show
from asyncjobx.cli.selection import Selection, add_apps
from asyncjobx.cli.session import open_session
from asyncjobx.model.errors import UnknownAppError, UsageError
from asyncjobx.model.status import AppStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser, "*")
    add = parser.add_argument
    add("--finished", action="store_true", help="only apps that have ended")
    add("--older-than", type=values.duration, metavar="AGE", help="that ended over, say, 7d ago")
    add("--outputs", action="store_true", help="remove their outputs too")
    add("--dryrun", "--dry-run", action="store_true", help="print the handles, and delete nothing")
    add_json_flag(parser, "print one line an app")


async def run(args: argparse.Namespace) -> int:
    only_ended = args.finished or args.older_than is not None
    if not (args.apps or only_ended):
        raise UsageError("name the apps to delete, or give --finished or --older-than")
    async with open_session(args) as session:
        runner = session.runner
        with_kept = args.outputs and not only_ended
        kept = await session.deleted_with_outputs() if with_kept else []
        selection = await Selection.of(runner, args.apps, kept, every_run=True)
        uids: dict[str, str | None] = {}

        async def choose(handle: str) -> AppStatus | None:
            try:
                return await runner.status(handle)
            except UnknownAppError:
                if only_ended or (args.dryrun and handle not in kept):
                    raise
                return None  # it may have left outputs, or its submit was cut short

        async def delete(handle: str) -> None:
            uid, location, folders = uids[handle], None, []
            if args.outputs and chosen[handle] is None:
                backend, app_id = await session.engine.router.route(handle)
                folders = [left.location for left in await backend.records.outputs(app_id)]
            if not args.dryrun:
                location = await runner.delete(handle, outputs=args.outputs, uid=uid)
            if args.json:
                line = {"handle": handle, "uid": uid, "deleted": not args.dryrun}
                print_json({**line, "outputs": location, "earlier_outputs": folders})
                return
            if args.dryrun:
                show(handle)
            else:
                stay = f" (uid {uid}); its outputs stay in {location}" if location else ""
                say(f"Deleted {handle}{stay}")
            for folder in folders:
                say(f"{'Would remove' if args.dryrun else 'Removed'} {folder}")

        # Choose the runs first: a new app may take an id before we get to deleting it.
        if args.apps:
            chosen = {handle: status async for handle, status in selection.each(choose)}
        else:
            chosen = {status.handle: status for status in await runner.list()}
        for handle, status in chosen.items():
            if not only_ended or (status and _has_ended(status, args.older_than)):
                uids[handle] = status.uid if status else None
        selection.handles = list(uids)
        if not (selection.handles or selection.exit_code):
            say("Nothing to delete.")
        with on_interrupt("Interrupted. Apps that are not named above may remain, and be running."):
            await selection.do(delete)
        return selection.exit_code


def _has_ended(status: AppStatus, seconds_ago: float | None) -> bool:
    if seconds_ago is None or not status.is_terminal():
        return status.is_terminal()
    ended = status.end_time or status.submit_time
    return ended is not None and ended.timestamp() < time.time() - seconds_ago
