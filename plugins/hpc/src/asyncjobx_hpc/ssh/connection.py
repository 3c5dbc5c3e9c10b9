"""Calls to an agent. Any number of them share its one channel."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import warnings
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

from anyio.streams.buffered import BufferedByteReceiveStream

from asyncjobx import AsyncJobXError, BackendUnavailableError, PlanWarning, UsageError
from asyncjobx_hpc.ssh.host import wire
from asyncjobx_hpc.ssh.host.wire import Message
from asyncjobx_hpc.transport.shells import Pipe, ReplyLostError


class Connection:
    def __init__(self, host: str, pipe: Pipe, output: BufferedByteReceiveStream) -> None:
        self._host = host
        self._pipe = pipe
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Queue[Message]] = {}
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue()
        self._lost = ""
        # Plain tasks, because a connection outlives the call that opened it.
        self._tasks = [asyncio.create_task(self._read(output)), asyncio.create_task(self._write())]

    def is_open(self) -> bool:
        return not self._lost

    async def call(self, method: str, *arguments: object, data: bytes = b"") -> Any:
        with self._calling(method, arguments, data) as call:
            return (await self._next(call)).value

    def tell(self, method: str, *arguments: object) -> None:
        """A call whose reply is dropped."""
        self._send(Message(next(self._numbers), method, arguments))

    async def stream(
        self, method: str, *arguments: object, window: int = wire.WINDOW
    ) -> AsyncGenerator[Message, None]:
        """The agent runs at most `window` ahead, so that a slow reader holds up no other call."""
        with self._calling(method, arguments) as call:
            self._send(Message(call, wire.CREDIT, window))
            used = 0
            while (message := await self._next(call)).kind == wire.ITEM:
                used += message.cost
                if used >= window // 2:
                    self._send(Message(call, wire.CREDIT, used))
                    used = 0
                yield message

    async def close(self) -> None:
        self._lose("the connection was closed")
        await asyncio.wait(self._tasks)
        await self._pipe.aclose()

    @contextlib.contextmanager
    def _calling(
        self, method: str, arguments: Sequence[object], data: bytes = b""
    ) -> Iterator[int]:
        if self._lost:
            raise BackendUnavailableError(self._lost)
        call = next(self._numbers)
        try:
            self._send(Message(call, method, arguments, data))
        except TypeError as error:
            raise UsageError(f"the request must be JSON: {error}") from None
        self._replies[call] = asyncio.Queue()
        try:
            yield call
        finally:
            if self._replies.pop(call, None):
                self._send(Message(call, wire.STOP))

    async def _next(self, call: int) -> Message:
        while (message := await self._replies[call].get()).kind == wire.WARNING:
            warnings.warn(f"{self._host}: {message.value}", PlanWarning, stacklevel=1)
        if message.kind != wire.ITEM:
            del self._replies[call]
        if isinstance(message.value, AsyncJobXError):
            raise message.value
        return message

    def _send(self, message: Message) -> None:
        if not self._lost:
            self._unsent.put_nowait(message.encode())

    async def _read(self, output: BufferedByteReceiveStream) -> None:
        try:
            while True:
                message = await wire.receive(output.receive_exactly)
                if replies := self._replies.get(message.call):
                    replies.put_nowait(message)
        except AsyncJobXError as error:
            self._lose(str(error))
        except ValueError as error:
            self._lose(f"something on {self._host} wrote into the connection: {error}")

    async def _write(self) -> None:
        try:
            while True:
                frames = [await self._unsent.get()]
                frames += [self._unsent.get_nowait() for _ in range(self._unsent.qsize())]
                await self._pipe.write(b"".join(frames))
        except AsyncJobXError as error:
            self._lose(str(error))

    def _lose(self, why: str) -> None:
        if self._lost:
            return
        self._lost = why
        for task in self._tasks:
            task.cancel()
        for call, replies in self._replies.items():
            replies.put_nowait(Message(call, wire.ERROR, ReplyLostError(why)))
