"""A lock per app that all clients of a daemon share.

Starting a container that has ended runs it again, so two processes must never both find one
waiting and start it. Each leaves a volume as its ticket, and goes on only if it sees no other.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

from asyncjobx import BackendError, BackendUnavailableError
from asyncjobx.plugins import Backoff, retrying
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.api.formats import reading

T = TypeVar("T")

_TURN_LABEL = "asyncjobx.turn"
_HOLDER_LABEL = "asyncjobx.holder"
_LEASE = 60  # seconds after which a ticket is void
_SETTLING = 1.0  # seconds for the daemon to finish what a dead holder had asked for
_in_use: set[str] = set()


class AppLock:
    def __init__(self, daemon: Daemon, app_id: str) -> None:
        self._daemon = daemon
        self._app_id = app_id
        self._tickets: list[str] = []
        self._issued = 0.0

    async def keep(self) -> None:
        """Call before each step of long work. Raises if others may think the turn over."""
        age = time.monotonic() - self._issued
        if age > _LEASE * 3 / 4:
            raise BackendUnavailableError(f"{self._daemon.host} took too long to answer")
        if age > _LEASE / 4:
            await self._issue()

    async def during(self, work: Awaitable[T]) -> T:
        """Keep the turn through one long step, such as a copy. If it is lost, the step stops."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=_LEASE / 8)
                await self.keep()
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def take(self) -> None:
        backoff = Backoff(0.05, 2)
        while True:
            if not await self._is_contested():
                await self._issue()
                if not await self._is_contested():
                    return
                await self.give_up()
            await backoff.sleep()

    async def give_up(self) -> None:
        tickets, self._tickets = self._tickets, []
        try:
            for name in tickets:
                with contextlib.suppress(BackendError):  # the ticket lapses by itself
                    await retrying(functools.partial(self._daemon.remove, f"volumes/{name}"))
        finally:
            _in_use.difference_update(tickets)

    async def _issue(self) -> None:
        name = f"asyncjobx.{self._app_id}.turn-{os.urandom(8).hex()}"
        holder = json.dumps([_machine(), os.getpid(), self._daemon.now()])
        self._issued = time.monotonic()
        self._tickets.append(name)
        _in_use.add(name)
        labels = {_TURN_LABEL: self._app_id, _HOLDER_LABEL: holder}
        await self._daemon.call("POST", "volumes/create", {"Name": name, "Labels": labels})

    async def _is_contested(self) -> bool:
        filters = {"label": [f"{_TURN_LABEL}={self._app_id}"]}
        reply = await self._daemon.call("GET", "volumes", filters=filters)
        with reading("the list of volumes"):
            others = [v for v in reply["Volumes"] or () if v["Name"] not in self._tickets]
            void = [volume["Name"] for volume in others if self._is_void(volume)]
        if void:
            await asyncio.sleep(_SETTLING)
        for name in void:
            await self._daemon.remove(f"volumes/{name}")
        return len(void) < len(others)

    def _is_void(self, volume: dict[str, Any]) -> bool:
        machine, pid, issued = json.loads(volume["Labels"][_HOLDER_LABEL])
        if volume["Name"] in _in_use:
            return False
        if abs(self._daemon.now() - issued) > _LEASE:
            return True
        return machine == _machine() and (pid == os.getpid() or not _is_alive(pid))


@contextlib.asynccontextmanager
async def app_lock(daemon: Daemon, app_id: str) -> AsyncIterator[AppLock]:
    held = AppLock(daemon, app_id)
    try:
        await held.take()
        yield held
    finally:
        await held.give_up()


@functools.cache
def _machine() -> str:
    """Names the processes among which a pid means the same."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
