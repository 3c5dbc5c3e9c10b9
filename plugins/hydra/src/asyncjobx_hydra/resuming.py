"""Decides whether a launcher goes on with the interrupted sweep of the same command."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from hydra.errors import CompactHydraException

from asyncjobx import AppState, AppStatus, Runner, UnknownAppError, parse_handle
from asyncjobx_hydra import folders
from asyncjobx_hydra.options import LauncherOptions
from asyncjobx_hydra.record import Entry, Header
from asyncjobx_hydra.trials import Trial


async def trial_statuses(
    runner: Runner, sweep_id: str, options: LauncherOptions
) -> dict[str, AppStatus]:
    """The status of each trial that the sweep has recorded, by its key."""
    found, handles = {}, await runner.trials(sweep_id)
    if handles and options.cfg:
        # This tells the Runner how to connect. The home knows that only once a submit succeeded.
        await runner.list(options.scheduler, options.cfg)

    async def ask(handle: str) -> None:
        with suppress(UnknownAppError):
            key = parse_handle(handle).app_id.removeprefix(f"{sweep_id}-")
            found[re.sub(r"-rerun\d+$", "", key)] = await runner.status(handle)

    await asyncio.gather(*map(ask, handles))
    return found


def can_resume(
    old: Header,
    new: Header,
    entries: dict[int, Entry],
    statuses: Sequence[AppStatus],
    first_batch: Sequence[Trial],
    resume: bool | None,
    say: Callable[[str], None],
) -> bool:
    """Raises if going on could give stale results, and starting anew would repeat much work."""
    if not statuses:
        return False
    pairs = [(trial, entries[trial.num]) for trial in first_batch if trial.num in entries]
    same_trials = all(trial.overrides_digest == entry.overrides for trial, entry in pairs)
    same_config = old.config == new.config and (
        not same_trials or all(trial.config_digest == entry.config for trial, entry in pairs)
    )
    change = _change(old, new, same_config)
    if same_trials and (resume or not change):
        if change:
            say(f"warning: {change}, but the trials that were submitted before that are kept")
        return True

    states = {status.state for status in statuses}
    active = sum(not (s.is_terminal() or s.state is AppState.UNSUBMITTED) for s in statuses)
    has_results = AppState.SUCCEEDED in states and AppState.CANCELLED not in states
    if resume is None and change and (active or has_results):
        raise CompactHydraException(
            f"This command's sweep {old.id} was interrupted, and {change} since.\n"
            "  To go on with it, and keep its trials: add hydra.launcher.resume=true\n"
            "  To start a new sweep:                  add hydra.launcher.resume=false"
            + (
                f"\n  To stop its unfinished trials:         asyncjobx cancel {old.id}"
                * bool(active)
            )
        )
    why = change or "the sweeper chose other trials"
    say(f"Not resuming the interrupted sweep {old.id}: {why}.")
    if active:
        say(f"It has {active} unfinished trials. To stop them: asyncjobx cancel {old.id}")
    return False


def _change(old: Header, new: Header, same_config: bool) -> str | None:
    if not folders.is_prepared(Path(old.folder), old.id):
        return f"{old.folder} was removed"
    if changed := sorted({path for path, _ in old.sources.items() ^ new.sources.items()}):
        more = f" and {len(changed) - 3} more files" if len(changed) > 3 else ""
        return f"{', '.join(changed[:3])}{more} changed"
    return None if same_config else "the config changed"
