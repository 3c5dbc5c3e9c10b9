"""Stop apps, and remove their records and logs. That frees their ids, where the backend allows.

Their outputs are kept, and it says where. --outputs removes those too, also for an app that was
deleted before: then it names each folder.

--metadata, --finished and --older-than choose among the named apps, or else among all in this
home. The last two never choose one that has not ended. With -s, the apps are chosen from that
scheduler's own listing, whoever submitted them.
"""

from __future__ import annotations

import argparse
import re
import time

from asyncjobx.cli import values
from asyncjobx.cli.filtering import (
    add_filter_flags,
    choose,
    has_metadata,
    names_scheduler,
    refuse_unused_options,
)
from asyncjobx.cli.interrupts import on_interrupt
from asyncjobx.cli.output import add_json_flag, print_json, say, show
from asyncjobx.cli.selection import Selection, add_apps
from asyncjobx.cli.session import open_session
from asyncjobx.model.errors import UnknownAppError, UsageError
from asyncjobx.model.status import AppStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_apps(parser, "*")
    add_filter_flags(parser)
    add = parser.add_argument
    add("--finished", action="store_true", help="only apps that have ended")
    add("--older-than", type=_age, metavar="AGE", help="that ended over, say, 7d ago")
    add("--outputs", action="store_true", help="remove their outputs too")
    add("--dryrun", "--dry-run", action="store_true", help="print the handles, and delete nothing")
    add_json_flag(parser, "print one line an app")


async def run(args: argparse.Namespace) -> int:
    only_ended = args.finished or args.older_than is not None
    if not (args.apps or args.metadata or only_ended):
        raise UsageError(
            "name the apps to delete, or give --finished or --older-than, or --metadata"
        )
    is_filtered = names_scheduler(args) or args.metadata or only_ended
    async with open_session(args) as session:
        runner = session.runner
        await refuse_unused_options(session, args)
        kept = await session.deleted_with_outputs() if args.outputs and not is_filtered else []

        def is_wanted(status: AppStatus) -> bool:
            is_due = not only_ended or _has_ended(status, args.older_than)
            return is_due and has_metadata(status, args)

        async def look_up(handle: str) -> AppStatus | None:
            try:
                return await runner.status(handle)
            except UnknownAppError:
                if args.dryrun and handle not in kept:
                    raise
                return None  # it may have left outputs, or its submit was cut short

        async def delete(handle: str) -> None:
            status, location, folders = chosen[handle], None, []
            if status and is_filtered and status.uid is None:
                # No uid ties the delete to the chosen run, so check again at the last moment.
                status = await runner.status(handle)
                if not is_wanted(status):
                    say(f"{handle} no longer matches, and is left alone")
                    return
            uid = status.uid if status else None
            if args.outputs and status is None:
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
        chosen: dict[str, AppStatus | None]
        if is_filtered:
            selection, statuses = await choose(session, args, every_run=True)
            chosen = {status.handle: status for status in statuses if is_wanted(status)}
        else:
            selection = await Selection.of(runner, args.apps, kept, every_run=True)
            chosen = {handle: status async for handle, status in selection.each(look_up)}
        selection.handles = list(chosen)
        if not (selection.handles or selection.exit_code):
            say("Nothing to delete.")
        with on_interrupt("Interrupted. Apps that are not named above may remain, and be running."):
            await selection.do(delete)
        return selection.exit_code


def _age(text: str) -> float:
    """Refuse a bare number: 7 may mean days, and as seconds it would delete nearly everything."""
    seconds = values.duration(text)
    if seconds and re.fullmatch(r"[\d.]+", text := text.strip()):
        raise argparse.ArgumentTypeError(f"{text} needs a unit, as in {text}d or {text}s")
    return seconds


def _has_ended(status: AppStatus, seconds_ago: float | None) -> bool:
    if seconds_ago is None or not status.is_terminal():
        return status.is_terminal()
    ended = status.end_time or status.submit_time
    return ended is not None and ended.timestamp() < time.time() - seconds_ago
