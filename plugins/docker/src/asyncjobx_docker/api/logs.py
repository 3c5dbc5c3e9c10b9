"""Reads a container's log records."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from asyncjobx.plugins import LogChunk
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.api.formats import LogFrames


def records(
    daemon: Daemon, container: str, since_ns: int | None, **params: Any
) -> contextlib.aclosing[AsyncGenerator[list[LogChunk], None]]:
    """Batches of them. `params` choose the streams, as in `stderr=True`."""
    if since_ns and since_ns > 10**9:
        # A little early: Podman's `since` is exclusive, and passes through a float.
        params["since"] = "{}.{:09}".format(*divmod(since_ns - 10**6, 10**9))

    async def read() -> AsyncGenerator[list[LogChunk], None]:
        frames, path = LogFrames(), f"containers/{container}/logs"
        async with daemon.request("GET", path, timestamps=True, **params) as response:
            async for chunk in response.content.iter_any():
                if batch := frames.feed(chunk):
                    yield batch
        frames.end()

    return contextlib.aclosing(read())


async def time_of_last(daemon: Daemon, container: str, count: int) -> int | None:
    """Where the last `count` records of both streams begin.

    That is all the daemon's `tail` is good for: it counts both streams together, and Podman's
    rejoins split lines wrongly.
    """
    async with records(daemon, container, None, stdout=True, stderr=True, tail=count) as batches:
        async for batch in batches:
            return batch[0].time_ns
    return None
