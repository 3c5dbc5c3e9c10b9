"""`sweep --log`: copies each trial's log to stderr."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator

from asyncjobx.cli.views.piped import PlainView
from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.model.events import CallEvent
from asyncjobx.plugins.contracts.hooks import hookimpl
from asyncjobx.runner.runner import Runner


class TrialLogs:
    """A plugin, since `Runner.map` tells a trial's handle only once it has ended."""

    def __init__(self) -> None:
        self._runner: Runner | None = None
        self._copying: list[asyncio.Task[None]] = []

    @hookimpl
    def asyncjobx_event(self, event: object) -> None:
        if not isinstance(event, CallEvent) or event.api != "schedule" or event.error:
            return
        if event.handle and self._runner:
            self._copying.append(asyncio.create_task(_copy(self._runner, event.handle)))

    @contextlib.asynccontextmanager
    async def shown(self, runner: Runner) -> AsyncIterator[None]:
        self._runner = runner
        try:
            yield
            await asyncio.gather(*self._copying)
        finally:
            for task in self._copying:
                task.cancel()


async def _copy(runner: Runner, handle: str) -> None:
    with contextlib.suppress(AsyncJobXError):  # the final table reports the outcome
        async with runner.logs(handle, follow=True) as lines:
            await PlainView(sys.stderr, ids=True).show(lines)
