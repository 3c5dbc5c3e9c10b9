"""A few long-lived shells, which serve every request.

A channel per command would run the user's start-up files each time, which can take seconds.
"""

from __future__ import annotations

import abc
import asyncio
import base64
import contextlib
import os
import re
import shlex
import sys
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Mapping,
)
from typing import NamedTuple, TypeVar

from anyio.abc import ObjectReceiveStream
from anyio.streams.buffered import BufferedByteReceiveStream

from asyncjobx import BackendError, BackendRefusedError, BackendUnavailableError
from asyncjobx.plugins import Console

T = TypeVar("T")
Environment = Mapping[str, str]
ANY_HOST = "any-host.invalid"
"""Looked up in the SSH config, to learn what that gives to every host. Never contacted."""
BASH = ("bash", "--noprofile", "--norc", "-s")
CHUNK = 1 << 20
_SHELLS = 4  # with two pulls and an upload that is 7 channels; sshd allows 10 by default
_TIMEOUT = 100
# A request runs only once all of it has arrived.
_SERVE = b"""\
export -n _request # it may hold secrets
while read -r _size && LC_ALL=C IFS= read -r -N "$_size" _request; do
  eval "$_request" </dev/null 2>&1 || exit
done; exit
"""
# What ssh, a proxy or the account's shell says of a login that another try would not mend.
_LASTING_FAULT = re.compile(
    "Permission denied|Host key verification failed|Too many authentication failures"
    "|[Bb]ad configuration option|Can't open user config|Bad owner or permissions"
    "|unknown key %|Unable to negotiate|jumphost loop"
    r"|administratively prohibited|(exec: \S+|bash): (command )?not found|command not found: "
    "|account is currently not available|(account|password) has expired"
)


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


class Pipe(ObjectReceiveStream[bytes]):
    """The standard input and output of a `BASH` process. Raises only our own errors."""

    inherited: Environment | None = None
    """The variables that it was to inherit from this process. None on another machine."""

    @abc.abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abc.abstractmethod
    async def read(self) -> bytes:
        """At least one byte. The end of the output is an error."""

    @abc.abstractmethod
    def is_open(self) -> bool: ...

    async def send(self, data: bytes) -> None:
        await in_time(self.write(data))

    async def receive(self) -> bytes:
        return await in_time(self.read())


class Transport(abc.ABC):
    @abc.abstractmethod
    async def spawn(self) -> Pipe: ...

    async def spawn_with(self, environment: Environment) -> Pipe:
        """Only a shell on this machine inherits the variables."""
        return await self.spawn()

    @abc.abstractmethod
    async def attach(self, script: str, console: Console) -> int:
        """Run bash with the caller's streams, and with a terminal if the caller has one."""

    async def close(self) -> None:  # noqa: B027
        pass


class RemoteScript:
    """A script as an SSH command. What the start-up files print is kept out of its stdout."""

    def __init__(self, script: str) -> None:
        self._mark = os.urandom(12).hex().encode()
        # The account's shell reads the command, and csh or fish would misread bash's quoting.
        text = base64.b64encode(b"printf %s\n%s" % (self._mark, os.fsencode(script))).decode()
        self.command = shlex.join([*BASH[:-1], "-c", f'eval "$(echo {text} | base64 -d)"'])

    async def copy_stdout(self, chunks: AsyncIterable[bytes], console: Console) -> None:
        greeting: bytes | None = b""
        async for data in chunks:
            if greeting is not None:
                greeting, found, data = (greeting + data).partition(self._mark)
                greeting = None if found else greeting
            await console.write(data)
        await console.write(greeting or b"", stderr=True)  # it may tell why the login failed


def terminal_type(console: Console) -> str | None:
    return (os.environ.get("TERM") or "dumb") if console.size else None


class Reply(BufferedByteReceiveStream):
    """The output of `script`, in which a random mark follows each command's exit code."""

    def __init__(self, pipe: Pipe, *commands: str) -> None:
        super().__init__(pipe)
        self._mark = os.urandom(12).hex()
        end = f"printf %03d{self._mark} $?\n"
        self.script = os.fsencode(end + "".join(f"(\n{command}\n)\n{end}" for command in commands))

    @property
    def request(self) -> bytes:
        """The script as a serving shell reads it."""
        return b"%d\n%s" % (len(self.script), self.script)

    async def result(self) -> Result:
        """The rest of a command's output. The first result is what the start-up files printed."""
        data = await self.receive_until(self._mark.encode(), sys.maxsize)
        return Result(int(data[-3:]), data[:-3])


class Shells:
    """`preamble` runs once in each shell."""

    def __init__(self, transport: Transport, preamble: str) -> None:
        self._transport = transport
        # Ignore these signals, so that a lost connection does not stop a command halfway.
        script = os.fsencode(f"{{\n{preamble}\n}} </dev/null >/dev/null 2>&1\ntrap '' HUP PIPE\n")
        # bash takes its own script from a pipe a byte at a time, and `read -N` takes blocks.
        load = b'LC_ALL=C IFS= read -r -N %d _request && eval "$_request"\n' % len(script)
        self._preamble = load + script
        self._free_shells = asyncio.Semaphore(_SHELLS)
        self._idle: list[Pipe] = []
        self._running: set[asyncio.Task[None]] = set()

    async def run(self, *commands: str, environment: Environment | None = None) -> list[Result]:
        """Run each in a subshell, in order and in one round trip.

        On this machine, they get `environment` and not the one that an idle shell was started with.
        """
        return [result async for result in self.results(*commands, environment=environment)]

    async def results(
        self, *commands: str, environment: Environment | None = None
    ) -> AsyncGenerator[Result, None]:
        """Like `run`, but the caller can work on one result while the next command runs."""
        await self._free_shells.acquire()
        arrived = asyncio.Queue[Result | None]()
        # A plain task, so that a cancelled caller leaves at once while the shell stays usable.
        task = asyncio.create_task(self._run(commands, environment, arrived.put_nowait))
        self._running.add(task)
        task.add_done_callback(self._finished)
        task.add_done_callback(lambda _: arrived.put_nowait(None))
        while result := await arrived.get():
            yield result
        task.result()

    @contextlib.asynccontextmanager
    async def stream(self, command: str, stdin: AsyncIterable[bytes]) -> AsyncIterator[Reply]:
        """Run a command in a shell of its own. It must read all of `stdin` before it writes."""
        async with await self._transport.spawn() as pipe:
            reply = Reply(pipe, command)
            await _log_in(pipe, b"%s{\n%s}; exit\n" % (self._preamble, reply.script), reply)
            async for data in stdin:
                await pipe.send(data)
            yield reply

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        idle, self._idle = self._idle, []
        await asyncio.gather(*(pipe.aclose() for pipe in idle))
        await self._transport.close()

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        self._free_shells.release()
        if not task.cancelled():
            task.exception()  # Its caller may be gone, and asyncio would log the error.

    async def _run(
        self,
        commands: tuple[str, ...],
        environment: Environment | None,
        deliver: Callable[[Result], None],
    ) -> None:
        pipe = await self._take(environment)
        try:
            reply = Reply(pipe, *commands)
            await pipe.send(reply.request)
            await reply.result()
            for _ in commands:
                deliver(await reply.result())
        except BaseException as error:
            await pipe.aclose()
            if isinstance(error, BackendUnavailableError):
                raise ReplyLostError(str(error)) from error
            raise
        self._idle.append(pipe)

    async def _take(self, environment: Environment | None) -> Pipe:
        while self._idle:
            pipe = self._idle.pop()
            if pipe.is_open() and (not environment or pipe.inherited in (None, environment)):
                return pipe
            await pipe.aclose()
        transport = self._transport
        pipe = await (transport.spawn_with(environment) if environment else transport.spawn())
        try:
            # An empty request, so that a failed login is not taken for a lost reply.
            reply = Reply(pipe)
            await _log_in(pipe, self._preamble + _SERVE + reply.request, reply)
        except BaseException:
            await pipe.aclose()
            raise
        return pipe


async def in_time(step: Awaitable[T]) -> T:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_TIMEOUT):  # anyio's would add to the delay of every log line
            return await step
    raise BackendUnavailableError(f"the login node said nothing for {_TIMEOUT} s")


async def _log_in(pipe: Pipe, script: bytes, reply: Reply) -> None:
    """Waits for a shell's first result. Once that has come, any end of the shell is an outage."""
    try:
        await pipe.send(script)
        await reply.result()
    except BackendUnavailableError as error:
        raise login_error(error, reply.buffer) from error


def login_error(error: BackendUnavailableError, printed: bytes) -> BackendError:
    """Why a shell ended before its first result: a refusal, or an outage."""
    said = " ".join(f"{error} {printed[-300:].decode(errors='replace')}".split())
    if "Host key verification failed" in said:
        said += " Check the key, and add it to known_hosts, as by running `ssh` once."
    return (BackendRefusedError if _LASTING_FAULT.search(said) else BackendUnavailableError)(said)
