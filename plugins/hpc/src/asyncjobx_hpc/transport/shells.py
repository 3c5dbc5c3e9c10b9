"""A few long-lived shells, which serve every request.

A channel per command would run the user's start-up files each time, which can take seconds.
"""

from __future__ import annotations

import abc
import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Awaitable
from typing import NamedTuple, TypeVar

import anyio

from asyncjobx import BackendUnavailableError

T = TypeVar("T")
ANY_HOST = "any-host.invalid"
"""Looked up in the SSH config, to learn what that gives to every host. Never contacted."""
BASH = ("bash", "--noprofile", "--norc", "-s")
CHUNK = 1 << 20
_SHELLS = 4
_STREAMS = 2  # with the shells and an upload that is 7 channels; sshd allows 10 by default
_TIMEOUT = 100
# A request runs only once all of it has arrived, and survives the loss of its connection.
_SERVE = """
trap : HUP PIPE
while read -r size && LC_ALL=C IFS= read -r -N "$size" request; do
  eval "$request" </dev/null 2>&1 || exit
done; exit
"""


class ReplyLostError(BackendUnavailableError):
    """The request was sent, and so may have run."""


class Result(NamedTuple):
    code: int
    output: bytes

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")

    @property
    def complaint(self) -> str:
        return " ".join(self.text[-2000:].split()) or f"exit code {self.code}"


class Pipe(abc.ABC):
    """The standard input and output of a `BASH` process. Raises only our own errors."""

    @abc.abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abc.abstractmethod
    async def read(self) -> bytes:
        """At least one byte. The end of the output is an error."""

    @abc.abstractmethod
    def is_open(self) -> bool: ...

    @abc.abstractmethod
    async def aclose(self) -> None: ...


class Transport(abc.ABC):
    @abc.abstractmethod
    async def spawn(self) -> Pipe: ...

    async def close(self) -> None:  # noqa: B027
        pass


class Reader:
    """Reads a pipe in pieces of the caller's choice."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._buffer = memoryview(b"")

    async def some(self, most: int) -> bytes:
        if not self._buffer:
            self._buffer = memoryview(await _in_time(self._pipe.read()))
        data, self._buffer = self._buffer[:most], self._buffer[most:]
        return bytes(data)

    async def exactly(self, count: int) -> bytes:
        parts = []
        while count:
            parts.append(await self.some(count))
            count -= len(parts[-1])
        return b"".join(parts)

    async def until(self, mark: bytes) -> bytes:
        """What comes before the mark, which is dropped."""
        data = bytearray()
        while (at := data.find(mark)) < 0:
            data += await self.some(CHUNK)
        self._buffer = memoryview(bytes(data[at + len(mark) :]) + self._buffer)
        return bytes(data[:at])


class Shells:
    """`preamble` runs once in each shell."""

    def __init__(self, transport: Transport, preamble: str) -> None:
        self._transport = transport
        self._preamble = f"{{\n{preamble}\n}} </dev/null >/dev/null 2>&1\necho\n"
        self._streams = asyncio.Semaphore(_STREAMS)
        self._uploading = anyio.Lock()
        self._free_shells = asyncio.Semaphore(_SHELLS)
        self._idle: list[Pipe] = []
        self._running: set[asyncio.Task[list[Result]]] = set()

    async def run(self, *commands: str) -> list[Result]:
        """Run each in a subshell, in order and in one round trip."""
        await self._free_shells.acquire()
        # A plain task, so that a cancelled caller leaves at once while the shell stays usable.
        task = asyncio.create_task(self._run(commands))
        self._running.add(task)
        task.add_done_callback(self._finished)
        return await asyncio.shield(task)

    @contextlib.asynccontextmanager
    async def stream(self, command: str, data: bytes) -> AsyncIterator[Reader]:
        """Run a command with much output in a shell of its own. It must read `data` first."""
        async with self._streams, contextlib.aclosing(await self._transport.spawn()) as pipe:
            script = os.fsencode(f"{self._preamble}{{\n{command}\n}}; exit\n")
            await _in_time(pipe.write(script + data))
            yield Reader(pipe)

    async def put(self, source: anyio.AsyncFile[bytes], size: int, path: str) -> str:
        """Copy `size` bytes to a file, through a shell of its own. Returns the error, if any."""
        mark, path = os.urandom(12).hex(), shlex.quote(path)
        # After an error the rest is still read, so that the sender gets to hear of it.
        save = f"cat >{path} || {{ echo failed; rm -f {path}; cat >/dev/null; }}"
        script = f"printf {mark}; head -c {size} | {{ {save}; }} 2>&1; printf {mark}; exit\n"
        async with self._uploading, contextlib.aclosing(await self._transport.spawn()) as pipe:
            reader = Reader(pipe)
            await _in_time(pipe.write(os.fsencode(script)))
            await reader.until(mark.encode())  # start-up files may have printed something
            while data := await source.read(CHUNK):
                await _in_time(pipe.write(data))
            return (await reader.until(mark.encode())).decode(errors="replace")

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        idle, self._idle = self._idle, []
        await asyncio.gather(*(pipe.aclose() for pipe in idle))
        await self._transport.close()

    def _finished(self, task: asyncio.Task[list[Result]]) -> None:
        self._running.discard(task)
        self._free_shells.release()
        if not task.cancelled():
            task.exception()  # Its caller may be gone, and asyncio would log the error.

    async def _run(self, commands: tuple[str, ...]) -> list[Result]:
        pipe = await self._take()
        try:
            results = await _exchange(pipe, commands)
        except BaseException as error:
            await pipe.aclose()
            if isinstance(error, BackendUnavailableError):
                raise ReplyLostError(str(error)) from error
            raise
        self._idle.append(pipe)
        return results

    async def _take(self) -> Pipe:
        while self._idle:
            pipe = self._idle.pop()
            if pipe.is_open():
                return pipe
            await pipe.aclose()
        pipe = await self._transport.spawn()
        try:
            await _in_time(pipe.write(os.fsencode(self._preamble + _SERVE.lstrip())))
            await _exchange(pipe, ())  # so that a failed login is not taken for a lost reply
        except BaseException:
            await pipe.aclose()
            raise
        return pipe


async def _in_time(step: Awaitable[T]) -> T:
    with anyio.move_on_after(_TIMEOUT):
        return await step
    raise BackendUnavailableError(f"the login node said nothing for {_TIMEOUT} s")


async def _exchange(pipe: Pipe, commands: tuple[str, ...]) -> list[Result]:
    mark = os.urandom(12).hex()
    steps = "".join(f"(\n{command}\n)\nprintf '{mark}%03d' $?\n" for command in commands)
    request = f"printf {mark}...\n{steps}printf {mark}end".encode(errors="surrogateescape")
    await _in_time(pipe.write(b"%d\n%s" % (len(request), request)))
    reply, end = bytearray(), f"{mark}end".encode()
    while reply.find(end, max(0, len(reply) - 4096)) < 0:
        reply += await _in_time(pipe.read())
    # Before the first mark comes whatever the start-up files printed.
    _, *parts = bytes(reply).split(mark.encode())
    return [Result(int(parts[n + 1][:3]), parts[n][3:]) for n in range(len(commands))]
