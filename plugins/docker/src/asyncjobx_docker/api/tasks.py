"""Runs calls to the daemon concurrently."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


async def all_of(calls: Iterable[Awaitable[T]], at_once: int | None = None) -> list[T]:
    """Like `gather`, but an error is raised only when no call is left running.

    A task group would cancel the others. The daemon would still carry out their requests, possibly
    after the caller has cleaned up.
    """
    results, pending = [], iter(calls)
    while batch := list(islice(pending, at_once)):
        for result in await asyncio.gather(*batch, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results
