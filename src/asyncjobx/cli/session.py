"""The Runner of a command, and the registry in which commands are found."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import re
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING, NamedTuple

from asyncjobx.cli import plugin
from asyncjobx.config.settings import Config
from asyncjobx.home.layout import default_home
from asyncjobx.plugins.loading.registry import Registry

if TYPE_CHECKING:
    from asyncjobx.plugins.contracts.workspace import Progress
    from asyncjobx.runner.engine import Engine
    from asyncjobx.runner.runner import Runner


class Session(NamedTuple):
    runner: Runner
    engine: Engine
    """Has the `config`, the `registry` and the `home`."""

    async def deleted_with_outputs(self) -> list[str]:
        """The handles of the deleted apps whose outputs are still kept."""
        import asyncio

        from asyncjobx.home.deleted import KEPT_OUTPUTS
        from asyncjobx.runner.statuses.home_listing import home_handles

        home, router = self.engine.home, self.engine.router
        return await asyncio.to_thread(home_handles, home, router, KEPT_OUTPUTS) if home else []


@contextlib.asynccontextmanager
async def open_session(
    args: argparse.Namespace, progress: Progress | None = None, plugins: Iterable[object] = ()
) -> AsyncIterator[Session]:
    from asyncjobx.cli.interrupts import repeats_ignored
    from asyncjobx.runner.runner import Runner, engine_of

    runner = Runner(plugins=[plugin, *plugins], profile=args.profile, progress=progress)
    with repeats_ignored():
        async with runner:
            yield Session(runner, await engine_of(runner))


def command_registry(profile: str | None) -> Registry:
    """Make the registry for commands. Built-in ones stay unless an `allow` rule names commands."""
    policy = Config.load(home=default_home(), profile=profile).plugins
    allow = []
    for rules in policy.allow:
        by_distribution = not rules or any(":" not in rule for rule in rules)
        names_commands = any(re.match(r"commands?\s*:", rule) for rule in rules)
        spared = by_distribution and not names_commands
        allow.append([*rules, plugin.distribution] if spared else rules)
    return Registry(dataclasses.replace(policy, allow=allow), [plugin])
