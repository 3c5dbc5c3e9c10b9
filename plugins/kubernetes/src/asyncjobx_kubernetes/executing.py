"""Run a command in a replica's container."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shlex
from typing import NamedTuple

import anyio

from asyncjobx import (
    AppState,
    BackendError,
    BackendRefusedError,
    BackendUnavailableError,
    UnknownAppError,
)
from asyncjobx.plugins import Console, ExecRequest, check_utf8
from asyncjobx_kubernetes.api.channels import (
    CUT_SHORT,
    STDERR,
    STDOUT,
    V4,
    V5,
    Channels,
    CommandError,
    open_channels,
)
from asyncjobx_kubernetes.api.client import Client
from asyncjobx_kubernetes.read.apps import App
from asyncjobx_kubernetes.read.records import Pod
from asyncjobx_kubernetes.shell import script

_STARTED = re.compile(rb"asyncjobx ([0-9]+) ([0-9]+)\r?\n")  # from shell/exec.sh
# The shell stays, so its arguments move to a variable, where a `pgrep -f` does not match them.
_RUN_SCRIPT = 'export ASYNCJOBX_SCRIPT="$1"; exec "$0" -c \'eval "$ASYNCJOBX_SCRIPT"\' asyncjobx'
_CODE_DIGITS = 3
_NOT_FOUND = re.compile("executable file not found|no such file or directory", re.IGNORECASE)
_STOP_TIMEOUT = 15  # seconds


class _Started(NamedTuple):
    shell: int
    command: int
    """Both are process ids."""


async def execute(client: Client, app: App | None, request: ExecRequest) -> int:
    if app is None or app.uid != request.status.uid:
        raise UnknownAppError(request.status.handle)
    for word in request.command:
        check_utf8(word)
    pod, console = _running_pod(app, request), request.console
    terminal = console.size is not None
    arguments = shlex.join([app.uid, *request.command])
    command = [pod.shell, "-c", _RUN_SCRIPT, pod.shell, f"set -- {arguments}\n{script('exec')}"]
    # A terminal has Ctrl-D, while any other command would wait for ever for its input to end.
    protocols = (V5, V4) if terminal else (V5,)
    async with open_channels(client, pod, command, protocols, terminal=terminal) as channels:
        starting = asyncio.ensure_future(_start(channels))
        try:
            if started := await asyncio.shield(starting):
                return await _relay_until_reported(client, pod, channels, console, started.shell)
        except (asyncio.CancelledError, OSError, BackendError):
            # An interactive shell ignores SIGTERM, and passes SIGHUP on to its jobs.
            await _stop(client, pod, starting, "HUP" if terminal else "TERM")
            raise
    # The image has no shell, so the pod has no supervisor either, and no variable to adjust.
    try:
        return await _run_without_shell(client, pod, request)
    except CommandError as error:
        if not _NOT_FOUND.search(str(error)):
            raise
        await console.write(f"{request.command[0]}: not found\n".encode(), stderr=True)
        return 127


def _running_pod(app: App, request: ExecRequest) -> Pod:
    place = request.role, request.replica
    for pod in reversed(app.pods):
        if (pod.role, pod.replica) == place and pod.state is AppState.RUNNING:
            return pod
    raise BackendRefusedError(f"{request.role}[{request.replica}] is no longer running")


async def _start(channels: Channels) -> _Started | None:
    """None if there is no shell to start the command."""
    printed, errors = b"", b""
    while output := await channels.receive():
        if output[0] == STDERR:
            errors += output[1]
        elif found := _STARTED.search(printed := printed + output[1]):
            # The two channels keep no order between them.
            channels.unread += [(STDOUT, printed[found.end() :]), (STDERR, errors)]
            return _Started(int(found[1]), int(found[2]))
    try:
        channels.exit_code()
    except CommandError as error:
        if _NOT_FOUND.search(str(error)):
            return None
        raise
    cause = (errors + printed).decode(errors="replace").strip()
    raise BackendRefusedError(f"the command did not start: {cause}")


async def _run_without_shell(client: Client, pod: Pod, request: ExecRequest) -> int:
    """Only the runtime can tell the exit code, so this never uses version 5."""
    console, terminal = request.console, request.console.size is not None
    stdin = not os.path.samestat(os.fstat(console.stdin), os.stat(os.devnull))
    spdy = stdin and not terminal  # for input that has to end; more proxies pass on a websocket
    async with (
        open_channels(
            client, pod, request.command, [V4], terminal=terminal, stdin=stdin, spdy=spdy
        ) as channels,
        console.relaying(channels.send, channels.resize),
    ):
        while output := await channels.receive():
            await console.write(output[1], stderr=output[0] == STDERR)
    return channels.exit_code()


class _ExitReport:
    """Takes the exit code that `shell/exec.sh` reports out of the output, wherever that is cut."""

    def __init__(self, pid: int) -> None:
        self.code: int | None = None
        self.held = b""
        """The end of the output so far, if it may be the start of the report."""
        self._prefix = b"\x1easyncjobx %d " % pid

    def remove_from(self, data: bytes) -> bytes:
        data, self.held = self.held + data, b""
        if found := re.search(self._prefix + b"([0-9]{%d})" % _CODE_DIGITS, data):
            self.code = int(found[1])
            return data[: found.start()] + data[found.end() :]
        start = data.rfind(self._prefix[:1], 1 - len(self._prefix) - _CODE_DIGITS)
        if start >= 0 and self._prefix.startswith(data[start : start + len(self._prefix)]):
            data, self.held = data[:start], data[start:]
        return data


async def _relay_until_reported(
    client: Client, pod: Pod, channels: Channels, console: Console, pid: int
) -> int:
    """Relay a command whose shell waits until its report, and so its output, has arrived."""
    report, terminal = _ExitReport(pid), console.size is not None
    async with console.relaying(channels.send, channels.resize):
        while report.code is None and (output := await channels.receive()):
            data, stderr = output[1], output[0] == STDERR
            data = report.remove_from(data) if stderr or terminal else data
            await console.write(data, stderr=stderr)
        if report.code is None:  # the shell was killed, or the connection was lost
            await console.write(report.held, stderr=not terminal)
        elif not terminal:
            with contextlib.suppress(OSError):  # the input may have ended already
                await channels.send(b"")
            await _release(client, pod, channels, console, pid)
    if terminal and report.code is not None:  # it has one stream, so no output is still behind
        with contextlib.suppress(BackendError):  # the container may have ended
            await _run_script(client, pod, 'kill -HUP "-$1"', str(pid))
        return report.code
    try:
        code = channels.exit_code()
    except CommandError:
        if report.code is None:
            raise
        return report.code  # the runtime lost the waiting shell, as when its container ends
    if not code:  # the shell never ends with 0
        raise BackendUnavailableError(CUT_SHORT)
    return code if report.code is None else report.code


async def _release(
    client: Client, pod: Pod, channels: Channels, console: Console, pid: int
) -> None:
    """Let the shell end, and relay the last output, which can be a little behind the report."""
    try:
        await _run_script(client, pod, 'kill "$1"', str(pid))
        failure = None
    except BackendError as error:  # it does not matter if the container has ended
        failure = error
    while True:
        with anyio.move_on_after(_STOP_TIMEOUT if failure else None) as waiting:
            output = await channels.receive()
        if failure and waiting.cancelled_caught:
            raise failure
        if not output:
            return
        await console.write(output[1], stderr=output[0] == STDERR)


async def _stop(
    client: Client, pod: Pod, starting: asyncio.Future[_Started | None], signal: str
) -> None:
    """End the command and its children, if the server can still be reached."""
    with contextlib.suppress(BackendError, TimeoutError):
        async with asyncio.timeout(_STOP_TIMEOUT):
            if started := await starting:
                await _run_script(client, pod, script("stop"), signal, *map(str, started))


async def _run_script(client: Client, pod: Pod, text: str, *arguments: str) -> None:
    command = [pod.shell, "-c", text, "asyncjobx", *arguments]
    async with open_channels(client, pod, command) as channels:
        while await channels.receive():
            pass
    channels.exit_code()  # raises if the script did not run
