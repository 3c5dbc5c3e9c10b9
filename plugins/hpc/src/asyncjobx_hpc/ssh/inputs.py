"""Sends large inputs to the agent ahead of the submits that need them."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from asyncjobx_hpc.ssh.connection import Connection

_MAX_INLINE = 1 << 15
_PIECE = 4 << 20


@dataclass
class _Upload:
    key: int
    users: int = 0
    sent: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Inputs:
    """Submits that overlap, as those of a `map` do, send the same content once."""

    def __init__(self) -> None:
        self._uploads: dict[tuple[Connection, bytes], _Upload] = {}
        self._keys = itertools.count()

    @contextlib.asynccontextmanager
    async def sent(
        self, agent: Connection, inputs: Mapping[str, bytes]
    ) -> AsyncIterator[dict[str, bytes | int]]:
        """By name, a small content, or the key under which the agent holds a large one."""
        async with contextlib.AsyncExitStack() as stack:
            yield {
                name: content
                if len(content) <= _MAX_INLINE
                else await stack.enter_async_context(self._held(agent, content))
                for name, content in inputs.items()
            }

    @contextlib.asynccontextmanager
    async def _held(self, agent: Connection, content: bytes) -> AsyncIterator[int]:
        upload = self._uploads.setdefault((agent, content), _Upload(next(self._keys)))
        upload.users += 1
        try:
            async with upload.lock:  # if the sender is cancelled, the next one goes on
                while upload.sent < len(content):
                    piece = content[upload.sent : upload.sent + _PIECE]
                    await agent.call("put_input", upload.key, upload.sent, data=piece)
                    upload.sent += len(piece)
            yield upload.key
        finally:
            upload.users -= 1
            if not upload.users:
                del self._uploads[agent, content]
                agent.tell("drop_input", upload.key)
