"""Notices what would have gone differently in TorchX, and says so in a line."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from asyncjobx._torchx.hints import GUIDE, has_torchx
from asyncjobx.cli.output import note
from asyncjobx.model.errors import AsyncJobXError, InvalidHandleError

if TYPE_CHECKING:
    from asyncjobx.config.settings import Config
    from asyncjobx.model.app import AppDef
    from asyncjobx.plugins.loading.registry import Registry

_BARE_MACRO = re.compile(r"\$(img_root|app_id|replica_id|rank0_env)\b")


def looks_like_old_handle(word: str) -> bool:
    """TorchX has its session's name where we have a location, which may be a host to log in to."""
    scheduler, _, rest = word.partition("://")
    location = rest.partition("/")[0]
    old = location == "torchx" or (scheduler == "local_cwd" and bool(location))
    return old and "@" not in scheduler and not _is_bridged(scheduler)


def _is_bridged(scheduler: str) -> bool:
    """TorchX's own code serves such a scheduler, and knows the ids that it gave."""
    from asyncjobx.plugins.loading.registry import current_registry

    try:
        return has_torchx() and bool(
            current_registry().find("schedulers", scheduler).provider.adapt
        )
    except AsyncJobXError:
        return False


def old_handle_error(word: str) -> InvalidHandleError:
    return InvalidHandleError(f"{word} is a TorchX handle, which only TorchX can follow {GUIDE}")


def note_double_dollar(apps: Iterable[AppDef]) -> None:
    """Note `$$` and macros without braces, except in roles that still follow TorchX's rules."""
    roles = (r for app in apps for r in app.roles if not hasattr(r, "follows_torchx_macros"))
    text = " ".join(str(text) for role in roles for text in (*role.args, *role.env.values()))
    if "$$" in text:
        note(f"$$ reaches the job as $$, where TorchX made it $ {GUIDE}")
    if bare := _BARE_MACRO.search(text):
        note(f"{bare[0]} is left as it is; the macro needs braces: ${{{bare[1]}}} {GUIDE}")


def note_default_scheduler(config: Config) -> None:
    """For a run that names no scheduler."""
    if any(("scheduler",) in layer for layer in config.layers):
        return
    settings = [setting for _, setting in config.scheduler_options(["local_docker"])]
    set_up = any(setting.lenient for setting in settings)  # only a .torchxconfig's are lenient
    if has_torchx() or (set_up and not config.scheduler_options(["local", "local_cwd"])):
        from importlib.metadata import entry_points

        theirs = next((p.name for p in entry_points(group="torchx.schedulers")), "local_docker")
        note(
            f"running on local, where TorchX's default is {theirs}; "
            f"choose with -s, or once in the configuration {GUIDE}"
        )


def note_shadowed(registry: Registry, scheduler: str) -> None:
    """In TorchX a plugin's scheduler replaces the built-in one of its name. Here it yields."""
    entries = registry.offers("schedulers").get(scheduler, ())
    theirs = [entry for entry in entries if entry.provider.adapt]
    if theirs and not (winner := registry.find("schedulers", scheduler)).provider.adapt:
        note(
            f"{scheduler} is {winner.distribution}'s; "
            f"for the TorchX plugin write `-s {scheduler}@{theirs[0].distribution}` {GUIDE}"
        )
