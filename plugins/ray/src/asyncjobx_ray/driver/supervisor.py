"""Places an app's replicas together, and carries out the steps that the gang rules decide."""

from __future__ import annotations

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any

from .cluster import Group
from .formats import FORMAT
from .gang import Gang, Restart, RoleRules
from .replica import Change, Replica

_SPARE_TIMEOUT = 3.0  # seconds that the first start waits for replicas above the minimum
_RULES = ("num_replicas", "min_replicas", "max_retries", "retry_policy")


class Supervisor:
    def __init__(self, spec: dict[str, Any], publish: Callable[[dict[str, Any]], None]) -> None:
        self._spec = spec
        self._publish = publish
        self._changes: asyncio.Queue[Change] = asyncio.Queue()
        self._replicas = [
            Replica(spec, role, number, self._changes)
            for role in spec["roles"]
            for number in range(role["num_replicas"])
        ]
        rules = [RoleRules(*(role[key] for key in _RULES)) for role in spec["roles"]]
        self._gang = Gang(rules, spec["time_limit"])
        self._facts: dict[str, Any] = {"format": FORMAT}

    async def run(self) -> bool:
        """Returns whether the app succeeded. No replica is running by then."""
        work, succeeded = asyncio.create_task(self._work()), False
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, work.cancel)
        try:
            succeeded = await work
        except asyncio.CancelledError:
            self._facts["msg"] = "its driver was told to stop"
        except Exception as error:
            self._facts["msg"] = f"its driver failed: {error!r:.1000}"
        await _stop(self._replicas)
        self._facts["ended"] = True
        self._report()
        return succeeded

    async def _work(self) -> bool:
        if not await self._place():
            return False
        self._facts.update(started=time.time(), msg="")
        for replica in self._replicas:
            replica.start(self._replicas[0])
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._supervise(), self._gang.time_limit)
        end = self._gang.end or self._gang.time_passed(math.inf)
        assert end
        self._facts["msg"] = end.cause
        if end.failed is not None:
            failed = self._replicas[end.failed]
            culprit = {"role": failed.role["name"], "replica": failed.number}
            self._facts["failure"] = culprit | failed.outcome
        return end.state == "SUCCEEDED"

    async def _place(self) -> bool:
        required = [replica for replica in self._replicas if replica.required]
        group = Group([replica.role["bundle"] for replica in required], self._spec["strategy"])
        for index, replica in enumerate(required):
            replica.group, replica.index = group, index
        limit, began = self._spec["placement_timeout"], time.monotonic()
        placed = asyncio.create_task(group.placed())
        while (await asyncio.wait([placed], timeout=1))[1]:
            reason = group.why_pending()
            if limit and time.monotonic() - began > limit:
                self._facts["msg"] = f"not placed within {limit:g} s (placement_timeout): {reason}"
                return False
            if reason != self._facts.get("msg"):
                self._facts["msg"] = reason
                self._report()
        placed.result()
        # Spare replicas ask only now, so that they hold nothing while the app cannot run.
        spare = [replica for replica in self._replicas if not replica.required]
        for replica in spare:
            replica.group = Group([replica.role["bundle"]], "PACK")
        if waits := [asyncio.create_task(replica.group.placed()) for replica in spare]:
            for wait in (await asyncio.wait(waits, timeout=_SPARE_TIMEOUT))[1]:
                wait.cancel()
        return True

    async def _supervise(self) -> None:
        """Tell the gang of each exit, in the order in which they came, until the app ends."""
        began = time.monotonic()
        while not self._gang.end:
            replica, ended = await self._changes.get()
            if ended and not ended.cancelled():
                ended.result()  # a fault of our own ends the app
                if ended is replica.task:  # or else a restart has replaced that attempt
                    await self._handle_exit(replica, time.monotonic() - began)
            if self._changes.empty():
                self._report()

    async def _handle_exit(self, exited: Replica, elapsed: float) -> None:
        for index, replica in enumerate(self._replicas):
            self._gang.set_placed(index, replica.placed)
        index = self._replicas.index(exited)
        if exited.state == "SUCCEEDED":
            self._gang.succeeded(index)
        elif isinstance(step := self._gang.failed(index, elapsed), Restart):
            await _stop(again := [self._replicas[i] for i in step.replicas])
            for replica in again:
                # The gang must wait for at least one replica, or no exit would ever end it.
                if replica is not exited:
                    replica.unplace_if_lost()
                replica.start(self._replicas[0])

    def _report(self) -> None:
        roles: dict[str, list[Any]] = {}
        for replica in self._replicas:
            roles.setdefault(replica.role["name"], []).append(replica.report())
        self._publish({**self._facts, "restarts": sum(self._gang.retries), "roles": roles})


async def _stop(replicas: Iterable[Replica]) -> None:
    await asyncio.gather(*(replica.stop() for replica in replicas))
