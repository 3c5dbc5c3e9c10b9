"""Runs a command in a replica's container."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

import anyio

from asyncjobx import BackendError, BackendUnavailableError, UsageError
from asyncjobx.plugins import Backoff, Console, ExecRequest
from asyncjobx_docker.api.attach import start_attached
from asyncjobx_docker.api.daemon import Daemon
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
# The daemon always has such keys. Its own begin with Ctrl-P, which a shell needs for its history.
_DETACH_KEYS = ",".join(["ctrl-^", "ctrl-@"] * 4)
_NOT_STARTED = b"OCI runtime exec failed"
_MISSING = re.compile(rb"(?i)not found|no such file")
_TIMEOUT = 20  # seconds for the daemon to tell the exit code, or to take the order to end


async def run_command(store: Store, request: ExecRequest) -> int:
    daemon, console = store.daemon, request.console
    app = await store.read_one(request.app_id, request.status.uid)
    running = {(c.role, c.replica): c.id for c in (app.current() if app else ()) if c and c.running}
    if not (container := running.get((request.role, request.replica))):
        raise UsageError(f"{request.role}[{request.replica}] is no longer running")
    mark, has_terminal = os.urandom(8).hex(), bool(console.size)
    command = await daemon.call(
        lambda api: api.containers.container(container).exec(
            list(request.command),
            stdin=True,
            tty=has_terminal,
            environment={_MARK: mark},
            detach_keys=_DETACH_KEYS,
        )
    )
    try:
        return await _attach(daemon, command, console)
    except BaseException:
        with anyio.move_on_after(_TIMEOUT, shield=True), contextlib.suppress(BackendError):
            # An interactive shell ignores SIGTERM.
            await _end(daemon, container, mark, "HUP" if has_terminal else "TERM")
        raise


async def _attach(daemon: Daemon, command: Any, console: Console) -> int:
    async def resize(size: os.terminal_size) -> None:
        await daemon.call(lambda _: command.resize(h=size.lines, w=size.columns))

    async with (
        start_attached(daemon, command.id, console.size) as attachment,
        console.relaying(attachment.send, resize),
    ):
        piece = await attachment.receive()
        # dockerd prints this on stdout, and gives 126 for a missing program too.
        if piece and piece[0].startswith(_NOT_STARTED):
            found = await daemon.call(lambda _: command.inspect())
            if not found.get("Pid"):
                await console.write(piece[0], stderr=True)
                return 127 if _MISSING.search(piece[0]) else 126
        while piece:
            await console.write(piece[0], stderr=piece[1])
            piece = await attachment.receive()
    return await _exit_code(daemon, command)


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
