"""Cancel, rerun and pull. Each takes runs as the user saw them, and never a later run of an id."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from asyncjobx import AsyncJobXError, Runner, UsageError
from asyncjobx_ui.model.runs import Run


@dataclass
class Outcome:
    done: list[str] = field(default_factory=list)
    """For each run that went well: its id, the new handle or the folder."""
    errors: list[str] = field(default_factory=list)


class Actions:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._directory = Path.cwd()
        self._rerunning = asyncio.Lock()

    async def cancel(self, runs: Sequence[Run]) -> Outcome:
        async def cancel(run: Run) -> str:
            await self._runner.cancel(run.handle, uid=run.status.uid)
            return run.id

        outcome = Outcome()
        # Queued apps go first, or they would start in the room that the others leave.
        for running in (False, True):
            chosen = [run for run in runs if (run.phase == "running") == running]
            await self._each(cancel, chosen, outcome, at_once=200)
        return outcome

    async def rerun(self, runs: Sequence[Run], *, current_code: bool) -> Outcome:
        async def rerun(run: Run) -> str:
            # A job that ran in place is rerun from its folder, which is the whole process's.
            source = run.status.source
            async with self._rerunning:
                with contextlib.ExitStack() as stack:
                    with contextlib.suppress(OSError):  # the Runner says so, if it matters
                        stack.enter_context(contextlib.chdir((source and source.directory) or "."))
                    return await self._runner.rerun(
                        run.handle, current_code=current_code, uid=run.status.uid
                    )

        return await self._each(rerun, runs, Outcome(), at_once=1)

    async def pull(self, runs: Sequence[Run], to: str) -> Outcome:
        folder, ids = self._directory / os.path.expanduser(to), Counter(run.id for run in runs)  # noqa: ASYNC240

        async def pull(run: Run) -> str:
            if ids[run.id] > 1:
                raise UsageError(f"{run.id} is the id of several apps; pull each to its own folder")
            return str(await self._runner.pull(run.handle, folder, uid=run.status.uid))

        return await self._each(pull, runs, Outcome(), at_once=4)

    async def _each(
        self,
        act: Callable[[Run], Awaitable[str]],
        runs: Sequence[Run],
        outcome: Outcome,
        *,
        at_once: int,
    ) -> Outcome:
        waiting = iter(runs)

        async def work() -> None:
            for run in waiting:
                try:
                    await self._check_without_uid(run)
                    outcome.done.append(await act(run))
                except AsyncJobXError as error:
                    outcome.errors.append(str(error))

        await asyncio.gather(*(work() for _ in range(min(at_once, len(runs)))))
        return outcome

    async def _check_without_uid(self, run: Run) -> None:
        """Refuse if the id was used again. With no uid, only the submit time can show that."""
        if run.status.uid is None and run.status.submit_time:
            now = await self._runner.status(run.handle)
            if now.submit_time and now.submit_time != run.status.submit_time:
                raise UsageError(f"{run.id} was submitted again meanwhile, so it was left alone")
