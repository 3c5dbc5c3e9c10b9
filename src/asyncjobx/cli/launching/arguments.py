"""What `run` and `sweep` work out before they submit."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from asyncjobx._torchx import notes
from asyncjobx.cli import values
from asyncjobx.cli.flags import merged_cfg
from asyncjobx.cli.output import say
from asyncjobx.cli.selection import Selection
from asyncjobx.model.errors import UsageError
from asyncjobx.model.events import Notice, StatusChange
from asyncjobx.model.status import AppState

if TYPE_CHECKING:
    from asyncjobx.cli.session import Session
    from asyncjobx.model.app import AppDef
    from asyncjobx.plugins.contracts.scheduler import Capabilities


class Launch(NamedTuple):
    arguments: dict[str, Any]
    """For `Runner.dryrun` and `Runner.map`."""
    scheduler: str
    capabilities: Capabilities


def check_detach(args: argparse.Namespace) -> None:
    if args.detach and (args.wait or args.log):
        raise UsageError(
            f"-d returns at once, so it cannot go with --{'log' if args.log else 'wait'}"
        )


async def prepare(args: argparse.Namespace, session: Session, apps: Collection[AppDef]) -> Launch:
    check_detach(args)
    config, cfg = session.engine.config, merged_cfg(args)
    target = await session.engine.router.target(args.scheduler, cfg)
    capabilities = target.backend.capabilities
    if not args.scheduler:
        notes.note_default_scheduler(config)
    notes.note_shadowed(session.engine.registry, args.scheduler or config.scheduler)
    notes.note_double_dollar(apps)

    workspace = args.workspace
    if workspace is None and all(role.workspace is None for app in apps for role in app.roles):
        workspace = await session.runner.default_workspace(args.scheduler, cfg)
    if args.workspace == "":
        for role in (role for app in apps for role in app.roles):
            role.workspace = None

    selection = Selection(session.runner)
    arguments = {
        "scheduler": args.scheduler,
        "cfg": cfg,
        "workspace": workspace or None,
        "after": await _dependencies(session, selection, args.after),
        "parent_run_id": args.parent_run_id and await _parent(selection, args.parent_run_id),
    }
    return Launch(arguments, target.name, capabilities)


async def _dependencies(session: Session, selection: Selection, words: list[str]) -> list[str]:
    """The handles for `--after`, once all are submitted: a backend waits only for jobs it has."""
    handles = [handle for word in words for handle in await selection.resolve(word)]
    trials = [handle for handle in handles if handle in selection.values]
    statuses = await asyncio.gather(*map(session.runner.status, trials))
    if waiting := {s.handle for s in statuses if s.state is AppState.UNSUBMITTED}:
        say(f"Waiting for {values.plural(len(waiting), 'trial')} in --after to be submitted.")
        async with session.runner.watch(waiting) as events:
            async for event in events:
                if isinstance(event, Notice) and event.kind in ("unknown", "error"):
                    raise UsageError(f"--after: {event.message}")
                if isinstance(event, StatusChange) and event.status.state != AppState.UNSUBMITTED:
                    waiting.discard(event.handle)
                if not waiting:
                    break
    return handles


async def _parent(selection: Selection, word: str) -> str:
    """Trackers know an app by its handle. Any other word is a group's name, and stays."""
    with contextlib.suppress(UsageError):
        if len(handles := (await selection.read_home()).get(word, [])) == 1:
            return handles[0]
    return word
