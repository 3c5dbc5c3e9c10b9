"""The detached process that restarts, stops and times the apps of one daemon.

It keeps nothing of its own: all is in the daemon, so a successor goes on where it was killed,
and supervisors of several users or machines can serve one daemon together.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import sys
import time

from asyncjobx import AppState, AsyncJobXError, BackendRefusedError
from asyncjobx.plugins import Backoff
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.apps import policy
from asyncjobx_docker.apps.lock import app_lock
from asyncjobx_docker.apps.state import App
from asyncjobx_docker.apps.store import Store
from asyncjobx_docker.supervision.control import Control
from asyncjobx_docker.supervision.spawning import release_lock, spawn_supervisor

log = logging.getLogger(__name__)
_SWEEP_INTERVAL = 10  # seconds between the lists that repair what events miss
_PATIENCE = 24 * 3600  # seconds of an outage before it leaves; any reader brings it back
_CANCELLER_FIRST = 5  # seconds, past the grace period, for a canceller to stop the app itself


class Supervisor:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._store = Store(daemon)
        self._control = Control(daemon, self._store)
        self._supervised: dict[str, tuple[asyncio.Event, asyncio.Task[None]]] = {}
        self._idle_sweeps = 0

    async def serve(self) -> None:
        """Returns once two sweeps in a row have found nothing to do."""
        listening = asyncio.create_task(self._listen())
        answered, backoff = time.monotonic(), Backoff(0.5, _SWEEP_INTERVAL)
        try:
            while time.monotonic() < answered + _PATIENCE:
                try:
                    await self._sweep()
                except AsyncJobXError as error:
                    log.debug("%s", error)
                    await backoff.sleep()
                    continue
                backoff.reset()
                answered = time.monotonic()
                self._idle_sweeps = 0 if self._supervised else self._idle_sweeps + 1
                if self._idle_sweeps == 2:
                    return
                await asyncio.sleep(_SWEEP_INTERVAL)
        finally:
            tasks = [listening, *(task for _, task in self._supervised.values())]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def unfinished_apps(self) -> list[App]:
        apps = (await self._store.read(None)).values()
        return [app for app in apps if isinstance(app, App) and app.needs_supervisor]

    async def _sweep(self) -> None:
        apps = {app.id: app for app in await self.unfinished_apps()}
        for app_id in {*apps, *self._supervised}:
            if app_id not in apps or app_id not in self._supervised or self._has_work(apps[app_id]):
                self._wake(app_id)

    def _has_work(self, app: App) -> bool:
        due = policy.next_step(app, self._daemon.now())
        return bool(due or app.step.verdict is not None or app.waiting() or app.superseded())

    async def _listen(self) -> None:
        backoff = Backoff(0.2, 5)
        while True:
            with contextlib.suppress(AsyncJobXError):
                async with contextlib.aclosing(self._store.changes()) as changes:
                    async for app_ids in changes:
                        backoff.reset()
                        for app_id in app_ids:
                            self._wake(app_id)
            await backoff.sleep()
            with contextlib.suppress(AsyncJobXError):
                await self._sweep()

    def _wake(self, app_id: str) -> None:
        self._idle_sweeps = 0
        if app_id not in self._supervised:
            woken = asyncio.Event()
            self._supervised[app_id] = woken, asyncio.create_task(self._supervise(app_id, woken))
        self._supervised[app_id][0].set()

    async def _supervise(self, app_id: str, woken: asyncio.Event) -> None:
        backoff = Backoff(0.2, _SWEEP_INTERVAL)
        try:
            while True:
                woken.clear()
                try:
                    rest = await self._act(app_id)
                except AsyncJobXError as error:
                    log.debug("%s: %s", app_id, error)
                    if isinstance(error, BackendRefusedError):
                        return  # the next sweep tries again
                    rest = backoff.delay(error)
                if rest is None and not woken.is_set():
                    return
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), rest)
        except Exception:
            log.exception("supervising %s failed", app_id)
        finally:
            del self._supervised[app_id]

    async def _act(self, app_id: str) -> float | None:
        """Do the next thing. Returns the seconds until the app needs a look; None for never."""
        app, now = await self._store.read_one(app_id), self._daemon.now()
        if app and app.has_ended and len(app.rules.replicas) > 1:
            # Docker has addresses for few networks. Podman refuses while the containers exist.
            with contextlib.suppress(BackendRefusedError):
                await self._store.remove_network(app_id, app.rules.life)
        if not app or not app.needs_supervisor:
            return None
        rules, step = app.rules, policy.next_step(app, now)
        if app.step.verdict is not None:
            # A second SIGTERM would interrupt a job that is saving its work after the first.
            wait = app.step.time + rules.grace_period + _CANCELLER_FIRST - now
            if app.step.verdict is AppState.CANCELLED and wait > 0:
                return wait
            if left := await self._control.drop_waiting(app):
                await self._control.stop(left.running(), rules.grace_period)
        elif step and step.verdict is not None:
            await self._store.write(app, step)
            return 0
        elif superseded := app.superseded():
            await self._control.stop(superseded, rules.grace_period)
        elif app.waiting():
            async with app_lock(self._daemon, app_id) as held:
                await self._control.start(app_id, held)
        elif step:
            await self._control.restart(app_id)
            return 0
        else:
            return rules.time + rules.time_limit - now if rules.time_limit else _PATIENCE
        return 1  # as a rule, the event that follows comes sooner


async def main(host: str, trusted: bool) -> None:
    daemon = Daemon(host, trusted=trusted)
    try:
        supervisor = Supervisor(daemon)
        await supervisor.serve()
        await asyncio.to_thread(release_lock, host)
        # An app that came just now found the post still held.
        if await supervisor.unfinished_apps():
            await asyncio.to_thread(spawn_supervisor, host, trusted)
    finally:
        await daemon.close()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
    log.info("supervisor %d serves %s", os.getpid(), sys.argv[1])
    asyncio.run(main(sys.argv[1], "--trusted" in sys.argv[2:]))
