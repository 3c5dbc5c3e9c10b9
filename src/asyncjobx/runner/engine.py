"""Creates and closes the parts behind a Runner."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from asyncjobx.config.settings import Config, ConfigSource
from asyncjobx.home.layout import Home, default_home
from asyncjobx.model.events import CallEvent, StatusChange
from asyncjobx.model.status import AppStatus
from asyncjobx.plugins.loading.registry import Registry
from asyncjobx.runner.routing import Router
from asyncjobx.runner.submitting.planner import Planner
from asyncjobx.runner.tasks import log
from asyncjobx.runner.tracking import Tracking

if TYPE_CHECKING:
    from asyncjobx.plugins.contracts.workspace import Progress

HomeSource = str | os.PathLike[str] | bool | None


class Engine:
    """Making one reads files and imports plugins, and so blocks; it starts no task."""

    def __init__(
        self,
        config: ConfigSource,
        home: HomeSource,
        plugins: Iterable[object],
        profile: str | None,
        progress: Progress,
    ) -> None:
        path = default_home() if home is None or isinstance(home, bool) else home
        self.home = None if home is False else Home(path)
        if self.home:
            self.home.check()
        self.config = Config.load(
            config, home=self.home.path if self.home else None, profile=profile
        )
        self.registry = Registry(self.config.plugins, plugins)
        self.registry.check_objects()
        self.listeners = self.registry.hooks("asyncjobx_event")
        self._faulty_listeners: set[str] = set()
        self.tracking = Tracking(self.config, self.registry, self.home)
        self.router = Router(self.config, self.registry, self.home, self.state_changed)
        self.planner = Planner(self.registry, self.router, self.tracking, self.home, progress)
        self.streams: set[AbstractAsyncContextManager[object]] = set()
        self.closed = False

    def emit(self, event: CallEvent | StatusChange) -> None:
        for distribution, listener in self.listeners:
            try:
                listener(event=event)
            except Exception as error:
                if distribution not in self._faulty_listeners:
                    log.warning("the asyncjobx_event hook of %s failed: %r", distribution, error)
                log.debug("in the asyncjobx_event hook of %s", distribution, exc_info=True)
                self._faulty_listeners.add(distribution)

    async def close(self) -> None:
        self.closed = True
        await asyncio.gather(*(stream.__aexit__(None, None, None) for stream in list(self.streams)))
        try:
            await self.planner.close()
        finally:
            await self.router.close()
            await self.tracking.close()

    def state_changed(self, status: AppStatus) -> None:
        self.tracking.changed(status)
        if self.listeners:
            self.emit(StatusChange(status.handle, status))
