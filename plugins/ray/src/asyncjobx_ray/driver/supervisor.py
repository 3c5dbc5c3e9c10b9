"""Places an app's replicas together, and applies its retries, elasticity and time limit."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from .cluster import Group
from .formats import FORMAT
from .replica import Replica

_SPARE_PATIENCE = 3.0  # seconds that the first start waits for replicas above the minimum


class Supervisor:
    def __init__(self, spec: dict[str, Any], publish: Callable[[dict[str, Any]], None]) -> None:
        self._spec = spec
        self._publish = publish
        self._changed = asyncio.Event()
        self._replicas = [
            Replica(spec, role, number, self._changed.set)
            for role in spec["roles"]
            for number in range(role["num_replicas"])
        ]
        self._dropped: set[Replica] = set()
        self._retries: Counter[str] = Counter()
        self._facts: dict[str, Any] = {"format": FORMAT}

    async def run(self, interrupted: asyncio.Event) -> bool:
        """Returns whether the app succeeded. No replica is running by then."""
        work = asyncio.create_task(self._work())
        interruption = asyncio.create_task(interrupted.wait())
        await asyncio.wait([work, interruption], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            work.cancel()
            self._facts["msg"] = "its driver was told to stop"
        elif error := work.exception():
            self._facts["msg"] = f"its driver failed: {error!r:.1000}"
        succeeded = work.done() and not work.exception() and work.result()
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
        limit = self._spec["time_limit"]
        try:
            return await asyncio.wait_for(self._supervise(), limit)
        except asyncio.TimeoutError:  # noqa: UP041 (another class in Python 3.10)
            self._facts["msg"] = f"it reached its time limit of {limit:g} s"
            return False

    async def _place(self) -> bool:
        essential = [replica for replica in self._replicas if replica.essential]
        group = Group([replica.role["bundle"] for replica in essential], self._spec["strategy"])
        for index, replica in enumerate(essential):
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
        spare = [replica for replica in self._replicas if not replica.essential]
        for replica in spare:
            replica.group = Group([replica.role["bundle"]], "PACK")
        if waits := [asyncio.create_task(replica.group.placed()) for replica in spare]:
            for wait in (await asyncio.wait(waits, timeout=_SPARE_PATIENCE))[1]:
                wait.cancel()
        return True

    async def _supervise(self) -> bool:
        while True:
            await self._changed.wait()
            self._changed.clear()
            for replica in self._replicas:
                if replica.task and replica.task.done() and not replica.task.cancelled():
                    replica.task.result()  # a fault of our own ends the app
                failed = replica.state == "FAILED" and replica not in self._dropped
                if failed and not await self._recover(replica):
                    return False
            if not any(map(self._is_awaited, self._replicas)):
                return True
            self._report()

    def _is_awaited(self, replica: Replica) -> bool:
        return replica.placed and replica.state != "SUCCEEDED" and replica not in self._dropped

    async def _recover(self, failed: Replica) -> bool:
        role = failed.role
        alive = [replica for replica in self._replicas if replica not in self._dropped]
        peers = [replica for replica in alive if replica.role is role]
        if self._retries[role["name"]] < role["max_retries"]:
            self._retries[role["name"]] += 1
            again = {"REPLICA": [failed], "ROLE": peers, "APPLICATION": alive}[role["retry_policy"]]
            await _stop(again)
            for replica in again:
                replica.start(self._replicas[0])
            return True
        self._dropped.add(failed)
        if sum(peer.placed for peer in peers if peer is not failed) >= role["min_replicas"]:
            return True
        self._facts["failure"] = {"role": role["name"], "replica": failed.number, **failed.outcome}
        return False

    def _report(self) -> None:
        roles: dict[str, list[Any]] = {}
        for replica in self._replicas:
            roles.setdefault(replica.role["name"], []).append(replica.report())
        self._publish({**self._facts, "restarts": sum(self._retries.values()), "roles": roles})


async def _stop(replicas: Iterable[Replica]) -> None:
    await asyncio.gather(*(replica.stop() for replica in replicas))
