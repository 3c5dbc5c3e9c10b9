"""Starts an app's replicas, and carries out the steps that the gang rules decide."""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any

from . import placement
from .cluster import draining_nodes
from .formats import FORMAT
from .gang import CheckpointRules, Drop, End, Gang, Restart, RoleRules, Signal
from .replica import Change, Replica

_DRAIN_POLL = 2.0  # seconds between two questions about draining nodes
_MAX_PLACES = 10  # folders that a report names, as every listing repeats it
_RULES = ("num_replicas", "min_replicas", "max_retries", "retry_policy", "sidecar")


class Supervisor:
    def __init__(self, spec: dict[str, Any], publish: Callable[[dict[str, Any]], None]) -> None:
        self._spec = spec
        self._publish = publish
        self._changes: asyncio.Queue[Change | None] = asyncio.Queue()
        self._replicas = [
            Replica(spec, role, number, self._changes)
            for role in spec["roles"]
            for number in range(role["num_replicas"])
        ]
        self._gang = Gang(
            [RoleRules(*(role[key] for key in _RULES)) for role in spec["roles"]],
            spec["time_limit"],
            max_interruptions=spec["max_interruptions"],
            checkpoint=spec["checkpoint"] and CheckpointRules(**spec["checkpoint"]),
        )
        self._facts: dict[str, Any] = {"format": FORMAT}
        self._began = 0.0  # the start, or the latest continuation
        self._reported: dict[str, Any] = {}

    async def run(self) -> bool:
        """Returns whether the app succeeded. No replica is running by then."""
        work = asyncio.create_task(self._work())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, work.cancel)
        try:
            end = await work
        except asyncio.CancelledError:
            end = End("FAILED", None, "its driver was told to stop", "INTERRUPTED")
        except Exception as error:
            end = End("FAILED", None, f"its driver failed: {error!r:.1000}", "LOST")
        self._facts.update(ended=True, msg=end.cause, reason=end.reason)
        if end.failed is not None:
            failed = self._replicas[end.failed]
            culprit = {"role": failed.role["name"], "replica": failed.number}
            self._facts["failure"] = culprit | failed.outcome
            self._facts["reason"] = failed.outcome.get("reason", end.reason)
        await _stop(self._replicas)
        self._report()
        return end.state == "SUCCEEDED"

    async def _work(self) -> End:
        if cause := await placement.place(self._replicas, self._spec, self._report_pending):
            return End("FAILED", None, cause, "START_FAILED")
        self._facts.update(started=time.time(), msg="")
        self._began = time.monotonic()
        for replica in self._replicas:
            replica.start(self._replicas[0])
        while not self._gang.end:
            if change := await self._next_change():
                await self._handle_change(change)
            if self._changes.empty():  # an exit that came before the time limit counts
                await self._leave_draining_nodes()
                await self._carry_out(self._gang.time_passed(self._elapsed()))
                self._report()
        return self._gang.end

    async def _next_change(self) -> Change | None:
        """Wait for a change. Returns None when it is time to check the time limit or drains."""
        timeout, deadline = _DRAIN_POLL, self._gang.deadline
        if deadline is not None:
            timeout = min(timeout, deadline - self._elapsed())
        # Before Python 3.12, `wait_for` can swallow the cancellation that stops the app.
        timer = asyncio.get_running_loop().call_later(timeout, self._changes.put_nowait, None)
        change = await self._changes.get()
        timer.cancel()
        return change

    async def _handle_change(self, change: Change) -> None:
        replica, ended = change
        if not ended or ended.cancelled():
            return
        ended.result()  # a fault of our own ends the app
        if replica.has_news and replica.state == "FAILED":
            # Peers of a lost node often fail before Ray notices. That must not spend a retry.
            await asyncio.gather(*(other.wait_if_lost() for other in self._replicas))
        interrupted = [other for other in self._replicas if other.interrupted]
        for exited in [*interrupted, replica]:
            if exited.has_news:
                await self._carry_out(self._tell_gang(exited))

    def _tell_gang(self, exited: Replica) -> Restart | Drop | End | None:
        for index, replica in enumerate(self._replicas):
            self._gang.set_placed(index, replica.placed)
        index, exited.counted = self._replicas.index(exited), True
        if exited.state == "SUCCEEDED":
            return self._gang.succeeded(index)
        if exited.interrupted or exited.state == "RUNNING":  # on a draining node
            return self._gang.interrupted(index, self._elapsed())
        return self._gang.failed(index, self._elapsed())

    async def _carry_out(self, step: Restart | Drop | Signal | End | None) -> None:
        if isinstance(step, Signal):
            await _signal(self._replicas, step.name)
        elif isinstance(step, Restart):
            await self._restart([self._replicas[index] for index in step.replicas])
            if step.reason == "TIME_LIMIT":
                self._began = time.monotonic()

    async def _restart(self, again: list[Replica]) -> None:
        await _stop(again)
        placement.renew_drained(self._replicas)
        for replica in again:
            replica.unplace_if_lost()
            replica.start(self._replicas[0])
        # The gang must wait for at least one replica, or no exit would ever end it.
        if not any(r.placed and not r.counted and not r.role["sidecar"] for r in self._replicas):
            again[0].placed = True

    async def _leave_draining_nodes(self) -> None:
        """Interrupt the replicas on draining nodes. All that this stops may save first."""
        gang = self._gang
        if gang.end or gang.signalled is not None or not (nodes := draining_nodes()):
            return
        evicted: list[Replica] = []
        again: list[Replica] = []
        for replica in self._replicas:
            if replica.state == "RUNNING" and replica.node in nodes and replica not in again:
                evicted.append(replica)
                if isinstance(step := self._tell_gang(replica), Restart):
                    again += [r for i in step.replicas if (r := self._replicas[i]) not in again]
        leaving = self._replicas if gang.end else {*evicted, *again}
        if gang.checkpoint:
            await _signal(leaving, gang.checkpoint.signal)
            running = (r for r in leaving if r.state == "RUNNING" and not r.role["sidecar"])
            if saving := [replica.task for replica in running if replica.task]:
                await asyncio.wait(saving, timeout=gang.checkpoint.before)
        await _stop(leaving)
        for replica in evicted:
            replica.state = "FAILED"
            replica.outcome |= {"reason": "INTERRUPTED", "cause": "its node is being drained"}
        if again and not gang.end:
            await self._restart(again)

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _report_pending(self, why: str) -> None:
        self._facts["msg"] = why
        self._report()

    def _report(self) -> None:
        roles: dict[str, list[Any]] = {}
        for replica in self._replicas:
            roles.setdefault(replica.role["name"], []).append(replica.report())
        report = {**self._facts, "restarts": self._gang.restarts, "roles": roles}
        if left := [place for replica in self._replicas for place in replica.left]:
            report |= {"left": left[:_MAX_PLACES], "num_left": len(left)}
        if report != self._reported:
            self._publish(report)
            self._reported = report


async def _signal(replicas: Iterable[Replica], name: str) -> None:
    await asyncio.gather(*(replica.signal(name) for replica in replicas))


async def _stop(replicas: Iterable[Replica]) -> None:
    await asyncio.gather(*(replica.stop() for replica in replicas))
