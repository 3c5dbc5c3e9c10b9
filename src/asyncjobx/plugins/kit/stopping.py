"""Stop the rest of a gang when a status read sees that one replica has failed for good."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar, cast

from asyncjobx.model.errors import AsyncJobXError
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.kit.pacing import together

S = TypeVar("S", bound=AppStatus | AsyncJobXError)
log = logging.getLogger("asyncjobx")


class GangStopper:
    """For a backend that lets the other replicas run on, which would wait for ever.

    Keep one for each scheduler, and end `poll` with:

        stops = {app_id: partial(self._stop, job) for app_id, job in failed.items()}
        return await self._stopper.stop(statuses, stops)

    Report such an app as not yet terminal. The Runner then polls it again, which also repeats
    a stop that failed.
    """

    def __init__(self) -> None:
        self._reported: set[tuple[str, str | None]] = set()

    async def stop(
        self, statuses: Mapping[str, S], stops: Mapping[str, Callable[[], Awaitable[object]]]
    ) -> dict[str, S]:
        """Run the stops concurrently.

        A stop that fails, as it does for a user who may only read, does not fail the poll or the
        other stops. A warning is logged once.

        Args:
            statuses: What `poll` has read, by app id.
            stops: The call that stops an app, for each app that needs it, by app id.

        Returns:
            The statuses to report. Where a stop failed, the app's `msg` says so.
        """
        result = dict(statuses)

        async def stop_one(app_id: str) -> None:
            status = cast(AppStatus, statuses[app_id])
            run = (app_id, status.uid)
            try:
                await stops[app_id]()
            except AsyncJobXError as error:
                problem = f"other replicas are still running, and stopping them failed: {error}"
                msg = f"{status.msg}; {problem}" if status.msg else problem
                result[app_id] = cast(S, dataclasses.replace(status, msg=msg))
                if run not in self._reported:
                    self._reported.add(run)
                    log.warning("%s: %s", app_id, msg)
            else:
                self._reported.discard(run)

        await together(map(stop_one, stops))
        return result
