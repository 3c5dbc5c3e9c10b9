"""What a scheduler gets to run a command in a job: the command, and the caller's streams."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from asyncjobx.model.status import AppStatus

_CHUNK = 1 << 16
_RESIZE_INTERVAL = 0.25  # SIGWINCH belongs to the program, so the size is polled
_STOP_TIMEOUT = 5.0


@dataclass(frozen=True)
class Console:
    """The caller's standard streams, as descriptors that stay the caller's.

    Give them to a local process with `run`, or connect them to a remote one with `relaying`,
    and `write` what it prints.
    """

    stdin: int
    stdout: int
    stderr: int

    @property
    def size(self) -> os.terminal_size | None:
        """The terminal's size. With one, give the command a pseudo-terminal."""
        if not (os.isatty(self.stdin) and os.isatty(self.stdout)):
            return None
        columns, lines = os.get_terminal_size(self.stdout)
        return os.terminal_size((columns or 80, lines or 24))

    async def run(
        self, argv: Sequence[str], env: Mapping[str, str] | None = None, cwd: str | None = None
    ) -> int:
        """Run a process on this machine with these streams. Cancelling the call ends the process.

        Args:
            env: The whole environment. By default it is this process's.

        Returns:
            The exit code, which is 128 + N after signal N.

        Raises:
            OSError: The program cannot be started.
        """
        process = await asyncio.create_subprocess_exec(
            *argv, env=env, cwd=cwd, stdin=self.stdin, stdout=self.stdout, stderr=self.stderr
        )
        try:
            with self._interrupts_left_to_command():
                code = await process.wait()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
                await asyncio.wait([asyncio.create_task(process.wait())], timeout=_STOP_TIMEOUT)
                process.kill()
            raise
        return code if code >= 0 else 128 - code

    @contextlib.asynccontextmanager
    async def relaying(
        self,
        send: Callable[[bytes], Awaitable[object]],
        resize: Callable[[os.terminal_size], Awaitable[object]],
    ) -> AsyncGenerator[None, None]:
        """Pass the caller's input on to a remote command, while the `async with` block lasts.

        A terminal is in raw mode, so that Ctrl-C reaches the command. An error in either function
        only ends its calls, as a command may exit without reading its input.

        Args:
            send: Called with each piece of the input, and with `b""` at its end.
            resize: Called with the terminal's size, at the start and after each change.
        """
        with self._raw_mode():
            tasks = [asyncio.create_task(work) for work in (self._send(send), self._resize(resize))]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def write(self, data: bytes, *, stderr: bool = False) -> None:
        """Pass on what the command printed. It waits for a slow reader."""
        await asyncio.to_thread(_write_all, self.stderr if stderr else self.stdout, data)

    async def _send(self, send: Callable[[bytes], Awaitable[object]]) -> None:
        while data := await self._read():
            await send(data)
        await send(b"")

    async def _resize(self, resize: Callable[[os.terminal_size], Awaitable[object]]) -> None:
        last = None
        while size := self.size:
            if size != last:
                await resize(last := size)
            await asyncio.sleep(_RESIZE_INTERVAL)

    async def _read(self) -> bytes:
        # A thread that waits in `read` could not be cancelled, and would take the next input.
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        with contextlib.suppress(PermissionError):  # a plain file is always ready
            loop.add_reader(self.stdin, ready.set)
            try:
                await ready.wait()
            finally:
                loop.remove_reader(self.stdin)
        try:
            return os.read(self.stdin, _CHUNK)
        except OSError as error:
            if error.errno != errno.EIO:  # the terminal has hung up
                raise
            return b""

    @contextlib.contextmanager
    def _interrupts_left_to_command(self) -> Iterator[None]:
        """A terminal sends Ctrl-C to both processes, and a prompt such as Python's survives it."""
        if not self.size or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    @contextlib.contextmanager
    def _raw_mode(self) -> Iterator[None]:
        if not self.size:
            yield
            return
        before = termios.tcgetattr(self.stdin)
        tty.setraw(self.stdin, termios.TCSADRAIN)
        try:
            yield
        finally:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self.stdin, termios.TCSADRAIN, before)


@dataclass(frozen=True, kw_only=True)
class ExecRequest:
    """A command for one replica, which was running in `status`."""

    app_id: str
    status: AppStatus
    role: str
    replica: int
    command: Sequence[str]
    """The program and its arguments, never empty. They stay text, so quote them for a shell.

    If the program is missing, the exit code is 127.
    """
    console: Console


def _write_all(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        select.select([], [descriptor], [])  # the caller's descriptor may be non-blocking
        left = left[os.write(descriptor, left) :]
