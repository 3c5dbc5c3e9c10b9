"""Starts the apps that wait for GPUs, in the order of their submits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import anyio

from asyncjobx_docker.api.daemon import NotFoundError
from asyncjobx_docker.api.tasks import all_of
from asyncjobx_docker.apps import gpus
from asyncjobx_docker.apps.lock import app_lock
from asyncjobx_docker.apps.state import App
from asyncjobx_docker.apps.store import Store
from asyncjobx_docker.supervision.control import Control

QUEUE = ".gpus"
"""Stands for the queue where an app's id is expected. No id begins with a dot."""


class GpuQueue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._control = Control(store)
        self._advancing = anyio.Lock()
        self._names: dict[str, list[str] | None] = {}
        """By container, whose requests never change."""

    async def advance(self) -> None:
        """Admit all apps whose turn it is. The caller must hold no app's lock."""
        async with self._advancing, app_lock(self._store.daemon, QUEUE):
            found = (await self._store.read(None)).values()
            apps = [app for app in found if isinstance(app, App) and not app.has_ended]
            queued = [app for app in apps if app.is_queued and app.step.verdict is None]
            if not queued:
                return
            ids = {container.id for app in apps for container in app.containers}
            self._names = {key: names for key, names in self._names.items() if key in ids}
            # A replica that has ended may be retried, so its app keeps its GPUs.
            held = await self._held_by(app for app in apps if not app.is_queued)
            for app in sorted(queued, key=lambda app: (app.rules.time, app.id)):
                uuids = app.rules.gpu_uuids
                taken = set().union(*(gpus.numbers(names, uuids) for names in held))
                free = [number for number in range(len(uuids)) if number not in taken]
                if len(free) < app.rules.gpus:
                    return
                if admitted := await self._control.admit(app, free):
                    held += await self._held_by([admitted])

    async def _held_by(self, apps: Iterable[App]) -> list[list[str] | None]:
        async def names(container: str) -> list[str] | None:
            if container not in self._names:
                with contextlib.suppress(NotFoundError):
                    inspection = await self._store.daemon.inspect(container)
                    self._names[container] = gpus.names_held(inspection)
            return self._names.get(container, [])

        return await all_of(names(c.id) for app in apps for c in app.current() if c)
