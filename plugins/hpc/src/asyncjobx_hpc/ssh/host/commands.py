"""A command of `exec` on the host, between pipes or a pseudo-terminal that the agent relays."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import signal
import struct
import termios
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asyncjobx.plugins import Console

_CHUNK = 1 << 16
_READS = 64  # enough to empty a pipe or a terminal, and a bound if a child keeps writing
_STOP_TIMEOUT = 2


@dataclass(frozen=True)
class _Session(Console):
    """Runs the command in a session of its own, so that its children end with it."""

    term: str | None

    async def run(
        self, argv: Sequence[str], env: Mapping[str, str] | None = None, cwd: str | None = None
    ) -> int:
        process = await asyncio.create_subprocess_exec(
            *argv,
            env={**(env or {}), "TERM": self.term} if self.term else env,
            cwd=cwd,
            stdin=self.stdin,
            stdout=self.stdout,
            stderr=self.stderr,
            start_new_session=True,
            preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if self.term else None,
        )
        ended = asyncio.create_task(process.wait())
        try:
            code = await asyncio.shield(ended)
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGHUP if self.term else signal.SIGTERM)
                await asyncio.wait([ended], timeout=_STOP_TIMEOUT)
                os.killpg(process.pid, signal.SIGKILL)
            raise
        return code if code >= 0 else 128 - code


class Command:
    """With `term`, the caller's `$TERM`, it has a terminal of that `size`."""

    def __init__(self, term: str | None, size: Sequence[int] | None) -> None:
        self._outputs: dict[str, int] = {}
        if term and size:
            self._outputs["stdout"], stdin = os.openpty()
            self._input, stdout, stderr = os.dup(self._outputs["stdout"]), stdin, stdin
            self.resize(size)
        else:
            stdin, self._input = os.pipe()
            self._outputs["stdout"], stdout = os.pipe()
            self._outputs["stderr"], stderr = os.pipe()
        self._console = _Session(stdin, stdout, stderr, term)

    async def run(
        self, start: Callable[[Console], Coroutine[Any, Any, int]]
    ) -> AsyncGenerator[tuple[str | int | None, bytes], None]:
        """Yields None once it takes input, then each stream's name with data, then the code."""
        loop, console = asyncio.get_running_loop(), self._console
        reader, woken = asyncio.StreamReader(), asyncio.Event()
        transport, protocol = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(self._input, "wb")
        )
        self._writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        task = asyncio.create_task(start(console))
        task.add_done_callback(lambda _: woken.set())
        try:
            yield None, b""
            has_ended = False
            while not has_ended:
                for descriptor in self._outputs.values():
                    loop.add_reader(descriptor, woken.set)
                try:
                    await woken.wait()
                finally:
                    for descriptor in self._outputs.values():
                        loop.remove_reader(descriptor)
                woken.clear()
                has_ended = task.done()
                for item in self._printed():
                    yield item
            yield task.result(), b""
        finally:
            task.cancel()
            while not task.done():  # a second cancel must not cut the command's stop short
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
            transport.close()
            theirs = console.stdin, console.stdout, console.stderr
            for descriptor in {*self._outputs.values(), *theirs}:
                os.close(descriptor)

    async def write(self, data: bytes) -> None:
        """No data is the end of the input."""
        if not data:
            self._writer.close()
            return
        self._writer.write(data)
        await self._writer.drain()

    def resize(self, size: Sequence[int]) -> None:
        columns, lines = size
        window = struct.pack("4H", lines, columns, 0, 0)
        fcntl.ioctl(self._outputs["stdout"], termios.TIOCSWINSZ, window)

    def _printed(self) -> Iterator[tuple[str, bytes]]:
        for name, descriptor in self._outputs.items():
            os.set_blocking(descriptor, False)
            with contextlib.suppress(BlockingIOError):
                for _ in range(_READS):
                    yield name, os.read(descriptor, _CHUNK)
