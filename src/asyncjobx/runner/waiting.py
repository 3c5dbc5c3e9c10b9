"""`Runner.wait` with a timeout."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque

from asyncjobx.model.errors import UsageError
from asyncjobx.model.status import AppStatus, WaitTimeoutError
from asyncjobx.runner.backend import Backend
from asyncjobx.runner.statuses.sightings import addressed


async def wait_at_most(
    timeout: float, backend: Backend, app_id: str, uid: str | None, handle: str
) -> AppStatus:
    """Return the final status, or raise `WaitTimeoutError` with the last one that was seen."""
    if not isinstance(timeout, int | float) or math.isnan(timeout):
        raise UsageError(f"timeout: expected a number of seconds, not {timeout!r}")
    seen: deque[AppStatus] = deque(maxlen=1)
    if timeout <= 0:  # The caller asks whether the app has ended, so wait for one status.
        seen.append((await backend.sight(app_id, uid, unsubmitted=True))[0])
        if seen[0].is_terminal():
            return seen[0]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            return await backend.wait(app_id, uid, seen.append)
    raise WaitTimeoutError(handle, timeout, addressed(seen[0], handle) if seen else None)
