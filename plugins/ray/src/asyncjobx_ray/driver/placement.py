"""Finds room for an app's replicas: one group for the required ones, and one for each spare."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

from .cluster import Group, draining_nodes
from .replica import Replica

_SPARE_TIMEOUT = 3.0  # seconds that the first start waits for replicas above the minimum


async def place(replicas: list[Replica], spec: dict[str, Any], tell: Callable[[str], None]) -> str:
    """Wait for room, and `tell` why meanwhile. Returns the cause if there was none in time."""
    required = [replica for replica in replicas if replica.required]
    group = Group([replica.role["bundle"] for replica in required], spec["strategy"])
    for index, replica in enumerate(required):
        replica.group, replica.index = group, index
    limit, began = spec["placement_timeout"], time.monotonic()
    placed = asyncio.create_task(group.placed())
    while (await asyncio.wait([placed], timeout=1))[1]:
        why = group.why_pending()
        if limit and time.monotonic() - began > limit:
            return f"not placed within {limit:g} s (placement_timeout): {why}"
        tell(why)
    placed.result()
    # Spare replicas ask only now, so that they hold nothing while the app cannot run.
    spare = [replica for replica in replicas if not replica.required]
    for replica in spare:
        replica.group = Group([replica.role["bundle"]], "PACK")
    if waits := [asyncio.create_task(replica.group.placed()) for replica in spare]:
        await asyncio.wait(waits, timeout=_SPARE_TIMEOUT)
    for replica, wait in zip(spare, waits, strict=True):
        replica.placed = wait.done()
        wait.cancel()
    return ""


def renew_drained(replicas: list[Replica]) -> None:
    """Place anew each group that is on a draining node, unless a replica still runs in it.

    Ray moves a bundle only once its node is dead, and cannot release a part of a group.
    """
    if not (nodes := draining_nodes()):
        return
    drained = {replica.group for replica in replicas if replica.node in nodes}
    drained -= {replica.group for replica in replicas if replica.is_active}
    for group in drained:
        group.renew()
    for replica in replicas:
        if replica.group in drained or (replica.node in nodes and not replica.is_active):
            replica.forget_node()
