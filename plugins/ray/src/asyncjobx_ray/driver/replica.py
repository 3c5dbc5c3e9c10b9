"""One replica across its attempts."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from typing import Any

from . import formats
from .cluster import Group, Lost, OutOfMemory

Change = tuple["Replica", asyncio.Task[None] | None]
"""A replica has started running, or else the attempt with that task has ended."""


class Replica:
    def __init__(
        self,
        spec: dict[str, Any],
        role: dict[str, Any],
        number: int,
        changes: asyncio.Queue[Change | None],
    ) -> None:
        self.role = role
        self.number = number
        self.required = number < role["min_replicas"]
        self.placed = self.required  # no replica starts before the required ones have room
        self.state = "PENDING"
        self.attempt = 0
        self.host = ""
        self.node = ""
        self.counted = False  # the gang knows how this attempt ended, or need not know
        self.outcome: dict[str, Any] = {}
        self.left: list[str] = []  # HOST:FOLDER of each attempt whose files stayed on its node
        self.task: asyncio.Task[None] | None = None
        self.group: Group
        self.index = 0
        self._spec = spec
        self._changes = changes
        self._launcher: Any = None
        self._kept: dict[str, str] = {}  # where its attempts' files went in the output folder
        self._stopping = False
        self._signal = ""
        self._has_host = asyncio.Event()  # also set if this attempt will never find one
        self._launched = False

    @property
    def is_active(self) -> bool:
        return self.task is not None and not self.task.done()

    @property
    def has_news(self) -> bool:
        """Whether its attempt has ended by itself, and the gang has not been told yet."""
        return not self.is_active and not self.counted

    @property
    def interrupted(self) -> bool:
        return self.outcome.get("reason") == "INTERRUPTED"

    def start(self, rank0: Replica) -> None:
        if self.task:
            self.attempt += 1
        self.state, self.outcome, self._signal = "PENDING", {}, ""
        self.counted = self._stopping = self._launched = False
        self._has_host.clear()
        self.task = asyncio.create_task(self._run(rank0))
        self.task.add_done_callback(lambda task: self._changes.put_nowait((self, task)))

    async def signal(self, name: str) -> None:
        """Send the checkpoint's signal to the program: now, or as soon as it has started."""
        self._signal = name
        if self.state == "RUNNING":
            with contextlib.suppress(Lost):
                await self._launcher.signal(name)

    async def wait_if_lost(self) -> None:
        """Ask its node for a sign of life. If Ray finds it dead, wait for the attempt's end."""
        if self.task and self.state == "RUNNING":
            try:
                await self._launcher.address()
            except Lost:
                await asyncio.wait([self.task], timeout=5)

    async def stop(self) -> None:
        self.counted = True
        if not self.task or self.task.done():
            return
        self._stopping = True
        await asyncio.sleep(0)  # a task that is cancelled before it begins writes no ending
        if not self._launched:  # a launch that is on its way to an actor cannot be cancelled
            self.task.cancel()
        elif self.state == "RUNNING":
            with contextlib.suppress(Lost):
                await self._launcher.stop()
        await asyncio.wait([self.task])

    def forget_node(self) -> None:
        self._launcher, self.node = None, ""

    def unplace_if_lost(self) -> None:
        """The app must not wait for a spare replica whose node is gone: there may be no other."""
        self.placed = self.required or self._launcher is not None

    def report(self) -> list[Any]:
        return [self.state, self.attempt, self.outcome.get("code"), self.host]

    async def _run(self, rank0: Replica) -> None:
        name = formats.attempt_name(self.role["name"], self.number, self.attempt)
        try:
            if await self._wait_for_host():
                await rank0._has_host.wait()
                await self._launch(rank0.host)
                await self._copy_output(name)
        except Lost as error:
            self.forget_node()
            self.outcome = _loss(error, self._launched)
        finally:
            write_log(formats.ending(name))
            succeeded = self.outcome.get("code") == 0 and "cause" not in self.outcome
            self.state = "SUCCEEDED" if succeeded else "FAILED"
            if self._stopping or self._signal:
                self.state = "CANCELLED"

    async def _wait_for_host(self) -> bool:
        # The app does not wait for a replica that is not placed, so that one needs no timeout.
        limit = self._spec["placement_timeout"] if self.placed else 0
        try:
            await asyncio.wait_for(self._find_host(), limit or None)
        except asyncio.TimeoutError:  # noqa: UP041 (another class in Python 3.10)
            cause = f"it had no node within {limit:g} s (placement_timeout)"
            self.outcome = {"reason": "START_FAILED", "cause": cause}
            return False
        finally:
            self._has_host.set()
        self.placed = True
        return True

    async def _find_host(self, tries: int = 3) -> None:
        self.node = await self.group.placed(self.index)  # Ray replaces a lost node
        self._launcher = self._launcher or self.group.launcher(self.index, self.node)
        try:
            self.host = await self._launcher.address()
        except Lost:
            # Ray counts a dead node as alive for a while. Nothing ran, so no retry is spent.
            self._launcher = None
            if tries == 1:
                raise
            await self._find_host(tries - 1)

    async def _launch(self, rank0_host: str) -> None:
        self._launched = True
        await self._launcher.start(self._attempt_spec(rank0_host))
        self.state = "RUNNING"
        self._changes.put_nowait((self, None))
        if self._stopping:
            await self._launcher.stop()
        elif self._signal:
            await self._launcher.signal(self._signal)

    def _attempt_spec(self, rank0_host: str) -> dict[str, Any]:
        role, spec = self.role, self._spec
        facts = {"attempt": self.attempt, "rank0_host": rank0_host, "replica_id": self.number}
        own = {name: value.format(**facts) for name, value in spec["replica_env"].items()}
        return {
            "command": role["command"],
            # Ray gives its address to the driver alone, and a replica may be on any node.
            "env": {"RAY_ADDRESS": os.environ["RAY_ADDRESS"], **role["env"], **own},
            "macros": {**spec["macros"], "replica_id": str(self.number)},
            "directory": role["directory"],
            "archive": role["archive"],
            "grace_period": spec["grace_period"],
            "output_dir": spec["output_dir"],
            "kept": self._kept,
        }

    async def _copy_output(self, name: str) -> None:
        while True:
            for kind, value in await self._launcher.read():
                if kind == "end":
                    self._kept = value.pop("kept", self._kept)
                    if "left" in value:
                        self.left.append(value.pop("left"))
                    self.outcome = value
                    return
                write_log(formats.output(name, kind, value))
            await asyncio.sleep(0)


def write_log(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _loss(error: BaseException, launched: bool) -> dict[str, Any]:
    """The outcome of an attempt whose launcher is gone."""
    if isinstance(error, OutOfMemory):
        return {"reason": "OUT_OF_MEMORY", "cause": "Ray killed it, as its node was low on memory"}
    last_line = " ".join(str(error).strip().splitlines()[-1:])[:500]
    cause = f"its Ray worker or node was lost: {last_line}"
    return {"reason": "INTERRUPTED" if launched else "START_FAILED", "cause": cause}
