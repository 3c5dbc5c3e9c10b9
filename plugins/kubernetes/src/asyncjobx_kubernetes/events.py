"""Explain the waits that only Events report, such as a refused pod or a failed mount."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from asyncjobx import AppState, AppStatus, BackendError
from asyncjobx.plugins import list_at, text_at
from asyncjobx_kubernetes import schema
from asyncjobx_kubernetes.api.client import Client
from asyncjobx_kubernetes.read.apps import INCOMPLETE, App
from asyncjobx_kubernetes.read.fields import explanation

_EXPLAIN_AFTER = timedelta(seconds=5)
_CACHE_SECONDS = 15
_MAX_EVENTS = 1000
_QUERY = {"fieldSelector": "type=Warning,reason!=FailedScheduling,reason!=BackoffLimitExceeded"}


class Events:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._warnings: dict[str, str] = {}
        self._read_at = -float("inf")

    async def explain(self, apps: Sequence[tuple[App, AppStatus]]) -> None:
        """Fills in `msg`, with one list for all apps."""
        overdue = datetime.now(UTC) - _EXPLAIN_AFTER
        silent = [
            (app, status)
            for app, status in apps
            if status.state is AppState.PENDING
            and (not status.msg or status.msg == INCOMPLETE)
            and (status.submit_time or overdue) < overdue
        ]
        if silent and time.monotonic() - self._read_at > _CACHE_SECONDS:
            self._read_at = time.monotonic()
            with contextlib.suppress(BackendError):  # the status is true without them
                self._warnings = await self._read()
        for app, status in silent:
            pending = [pod for pod in app.pods if pod.state is AppState.PENDING]
            short = [job for job in app.jobs if len(app.pods_of(job)) < job.completions]
            for record in (*pending, *short, *(() if app.pods else app.roots)):
                if warning := self._warnings.get(record.uid):
                    status.msg = f"{record.role or record.name} cannot start: {warning}"
                    break

    async def _read(self) -> dict[str, str]:
        warnings, count = {}, 0
        async with contextlib.aclosing(self._client.pages(schema.EVENT, _QUERY)) as pages:
            async for page in pages:
                for event in list_at(page, "items"):
                    warnings[text_at(event, "involvedObject", "uid")] = explanation(event)
                if (count := count + len(page["items"])) >= _MAX_EVENTS:
                    break
        return warnings
