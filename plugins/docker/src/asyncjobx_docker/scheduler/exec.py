"""Runs a command in a replica's container."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

import anyio

from asyncjobx import BackendError, BackendUnavailableError, UsageError
from asyncjobx.plugins import Backoff, Console, ExecRequest, check_utf8
from asyncjobx_docker.api import archive
from asyncjobx_docker.api.attach import start_attached
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.apps.containers import environment
from asyncjobx_docker.apps.store import Store

_MARK = "ASYNCJOBX_EXEC_ID"
# The API cannot signal a command, so its processes are found by their mark, from inside.
_END_MARKED = """
for signal in "$1" 0 0 0 0 KILL; do
    left=
    for p in /proc/[0-9]*; do grep -qs "$0" $p/environ && kill -$signal ${p#/proc/} && left=1; done
    [ "$left" ] || break
    sleep 1
done"""
# Podman drops the output that it still holds if a command exits with input unread. So a shell
# outlives the command, asks for the end of the input by printing a text, and reads what is left.
# Its own stderr is closed off, or it would report the signal that ended the command.
_READ_ALL_INPUT = """
trap : TERM; exec 3>&2 2>/dev/null
(exec "$@" 2>&3 3>&-)
set -- $?; printf '\\036{mark}' >&3; cat >/dev/null; exit $1"""
# The daemon always has such keys. Its own begin with Ctrl-P, which a shell needs for its history.
_DETACH_KEYS = ",".join(["ctrl-^", "ctrl-@"] * 4)
_NOT_STARTED = b"OCI runtime exec failed"
_MISSING = re.compile(rb"(?i)not found|no such file")
_TIMEOUT = 20  # seconds for the daemon to tell the exit code, or to take the order to end


async def run_command(store: Store, request: ExecRequest) -> int:
    daemon, console = store.daemon, request.console
    for word in request.command:
        check_utf8(word)
    app = await store.read_one(request.app_id, request.status.uid)
    running = {(c.role, c.replica): c.id for c in (app.current() if app else ()) if c and c.running}
    if not (container := running.get((request.role, request.replica))):
        raise UsageError(f"{request.role}[{request.replica}] is no longer running")
    mark, has_terminal = os.urandom(8).hex(), bool(console.size)
    argv, done = list(request.command), ""
    if not has_terminal and await _needs_input_read(daemon, container, console):
        done = f"\x1e{mark}"  # text seldom ends in that character, and so is not held back
        argv = ["/bin/sh", "-c", _READ_ALL_INPUT.format(mark=mark), "sh", *argv]
    command = await daemon.call(
        lambda api: api.containers.container(container).exec(
            argv,
            stdin=True,
            tty=has_terminal,
            environment={_MARK: mark},
            detach_keys=_DETACH_KEYS,
        )
    )
    try:
        return await _attach(daemon, command, console, done.encode())
    except BaseException:
        with anyio.move_on_after(_TIMEOUT, shield=True), contextlib.suppress(BackendError):
            # An interactive shell ignores SIGTERM.
            await _end(daemon, container, mark, "HUP" if has_terminal else "TERM")
        raise


async def _needs_input_read(daemon: Daemon, container: str, console: Console) -> bool:
    """Whether `_READ_ALL_INPUT` is of use here, and would change nothing for the command."""
    if not daemon.is_podman or os.path.samestat(os.fstat(console.stdin), os.stat(os.devnull)):
        return False
    names = environment(await daemon.inspect(container))
    # Some shells drop a variable with a name such as `a.b`.
    is_plain = all(name.isascii() and name.isidentifier() for name in names)
    return is_plain and bool(await archive.stat(daemon, container, "/bin/sh"))


async def _attach(daemon: Daemon, command: Any, console: Console, done: bytes) -> int:
    """`done`, unless it is empty, is the text on stderr that asks for the end of the input."""

    async def resize(size: os.terminal_size) -> None:
        await daemon.call(lambda _: command.resize(h=size.lines, w=size.columns))

    async with (
        start_attached(daemon, command.id, console.size) as attachment,
        contextlib.AsyncExitStack() as relay,
    ):
        await relay.enter_async_context(console.relaying(attachment.send, resize))
        piece = await attachment.receive()
        # dockerd prints this on stdout, and gives 126 for a missing program too.
        if piece and piece[0].startswith(_NOT_STARTED):
            found = await daemon.call(lambda _: command.inspect())
            if not found.get("Pid"):
                await console.write(piece[0], stderr=True)
                return 127 if _MISSING.search(piece[0]) else 126
        held = b""
        while piece:
            data, is_stderr = piece
            if is_stderr and done:
                data, held, has_come = _without(done, held + data)
                if has_come:
                    await relay.aclose()
                    await attachment.end_input()
            await console.write(data, stderr=is_stderr)
            piece = await attachment.receive()
        if held:
            await console.write(held, stderr=True)
    return await _exit_code(daemon, command)


def _without(text: bytes, data: bytes) -> tuple[bytes, bytes, bool]:
    """The rest of the data, its end if the text may begin there, and whether it had the text."""
    before, found, after = data.partition(text)
    start = data.rfind(text[:1])
    if not found and start >= 0 and text.startswith(data[start:]):
        return data[:start], data[start:], False
    return before + after, b"", bool(found)


async def _exit_code(daemon: Daemon, command: Any) -> int:
    backoff = Backoff(0.02, 1)
    with anyio.move_on_after(_TIMEOUT):
        while True:
            found = await daemon.call(lambda _: command.inspect())
            if not found.get("Running") and isinstance(code := found.get("ExitCode"), int):
                return code
            await backoff.sleep()
    raise BackendUnavailableError("the connection to the command was lost")


async def _end(daemon: Daemon, container: str, mark: str, signal: str) -> None:
    async def start(api: Any) -> None:
        script = ["sh", "-c", _END_MARKED, f"{_MARK}={mark}", signal]
        await (await api.containers.container(container).exec(script)).start(detach=True)

    await daemon.call(start)
