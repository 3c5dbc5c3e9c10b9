"""`--metadata`, and choosing apps from a scheduler's listing with `-s`."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from asyncjobx.cli.flags import add_scheduler_flags, merged_cfg
from asyncjobx.cli.selection import Selection, matcher
from asyncjobx.model.errors import UnknownAppError, UsageError
from asyncjobx.model.grammar import parse_pairs
from asyncjobx.model.status import AppState, AppStatus, is_terminal

if TYPE_CHECKING:
    from asyncjobx.cli.session import Session
    from asyncjobx.runner.runner import Runner


class _Pairs(argparse.Action):
    """Refuses an empty value and a repeated key, which would each choose other apps than meant."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        try:
            pairs, earlier = parse_pairs(values), getattr(namespace, self.dest)
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        if not pairs:
            raise argparse.ArgumentError(self, f"expected key=value, not {values!r}")
        for key, value in pairs.items():
            count = len(re.findall(rf"(?:^|[,;])\s*{re.escape(key)}\s*=", values))
            if count > 1 or earlier.get(key, value) != value:
                raise argparse.ArgumentError(self, f"{key} is given twice")
        setattr(namespace, self.dest, earlier | pairs)


def add_metadata_flag(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--metadata", action=_Pairs, default={}, metavar="K=V,...", help=help)


def add_filter_flags(parser: argparse.ArgumentParser) -> None:
    add_scheduler_flags(parser)
    add_metadata_flag(parser, "only apps that have all these values")


def names_scheduler(args: argparse.Namespace) -> bool:
    if args.scheduler == "":  # an unset shell variable must not mean all of the home's apps
        raise UsageError("-s needs a scheduler's name")
    return bool(args.scheduler or merged_cfg(args))


def has_metadata(status: AppStatus, args: argparse.Namespace) -> bool:
    return bool(args.metadata.items() <= status.metadata.items())


async def word_matcher(runner: Runner, words: list[str]) -> Callable[[str], object]:
    """Like `matcher`, and a sweep's id means its trials."""
    trials = {handle for word in words for handle in await runner.trials(word)}
    matches = matcher(words)
    return lambda handle: handle in trials or matches(handle)


async def choose(
    session: Session, args: argparse.Namespace, *, every_run: bool = False, ended: bool = True
) -> tuple[Selection, list[AppStatus]]:
    """The apps that APP, `-s` and `--metadata` all allow. Trouble is in the selection.

    Without `ended`, a listing leaves out the apps that have ended.
    """
    runner = session.runner
    if not names_scheduler(args) and args.apps:
        selection = await Selection.of(runner, args.apps, every_run=every_run)
        named = [status async for _, status in selection.each(runner.status)]
        statuses = [status for status in named if has_metadata(status, args)]
        if named and not statuses:
            selection.fail(UsageError("none of the named apps has this --metadata"))
        return selection, statuses
    selection = Selection(runner, every_run=every_run)
    states = None if ended else [state for state in AppState if not is_terminal(state)]
    cfg = merged_cfg(args)
    statuses = await runner.list(args.scheduler, cfg, state=states, metadata=args.metadata)
    if names_scheduler(args) and (args.apps or args.metadata):
        statuses += await _unsubmitted(session, args, {status.handle for status in statuses})
    listed, chosen = [status.handle for status in statuses], set[str]()
    for word in args.apps:
        try:
            chosen.update(await selection.among(word, listed))
        except UsageError as error:
            selection.fail(error)
    return selection, [status for status in statuses if status.handle in chosen or not args.apps]


async def _unsubmitted(
    session: Session, args: argparse.Namespace, listed: set[str]
) -> list[AppStatus]:
    """This home's trials that the scheduler has yet to get, and so does not list."""
    from asyncjobx.home.sweeps import Sweeps

    if (home := session.engine.home) is None:
        return []
    target = await session.engine.router.target(args.scheduler, merged_cfg(args), partial=True)
    ids = await asyncio.to_thread(Sweeps(home, target.place).maybe_unsubmitted)

    async def look_up(handle: str) -> AppStatus | None:
        with contextlib.suppress(UnknownAppError):  # it was deleted meanwhile
            return await session.runner.status(handle)
        return None

    handles = dict.fromkeys(target.backend.prefix + app_id for app_id in ids)
    found = await asyncio.gather(*(look_up(handle) for handle in handles if handle not in listed))
    return [status for status in found if status and has_metadata(status, args)]


async def refuse_unused_options(session: Session, args: argparse.Namespace) -> None:
    """`delete -cfg partition=gpu` must not delete the apps of every partition."""
    from asyncjobx.runner.statuses.listing import unused_options

    if names_scheduler(args):
        target = await session.engine.router.target(args.scheduler, merged_cfg(args), partial=True)
        if unused := ", ".join(await unused_options(target)):
            raise UsageError(
                f"{target.name} does not list by {unused}, so -cfg would not narrow the choice. "
                "To select apps, use --metadata K=V"
            )
