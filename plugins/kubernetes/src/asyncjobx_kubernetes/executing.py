"""Run a command in a replica's container."""

from __future__ import annotations

import asyncio
import contextlib
import re

from asyncjobx import AppState, BackendError, BackendRefusedError, UnknownAppError, UnsupportedError
from asyncjobx.plugins import Console, ExecRequest
from asyncjobx_kubernetes.api.channels import STDERR, STDOUT, Channels, CommandError, open_channels
from asyncjobx_kubernetes.api.client import Client
from asyncjobx_kubernetes.read.apps import App
from asyncjobx_kubernetes.read.records import Pod
from asyncjobx_kubernetes.shell import script

_STARTED = re.compile(rb"asyncjobx ([0-9]+)\r?\n")  # from shell/exec.sh
_NOT_FOUND = re.compile("executable file not found|no such file or directory", re.IGNORECASE)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_STOP_TIMEOUT = 15  # seconds


async def execute(client: Client, app: App | None, request: ExecRequest) -> int:
    if app is None or app.uid != request.status.uid:
        raise UnknownAppError(request.status.handle)
    if word := next(filter(_NOT_UTF8.search, request.command), None):
        raise UnsupportedError(f"{word!r:.80} is not UTF-8, which Kubernetes cannot pass on")
    pod, console = _running_pod(app, request), request.console
    terminal = console.size is not None
    command = [pod.shell, "-c", script("exec"), "asyncjobx", app.uid, *request.command]
    async with open_channels(client, pod, command, terminal=terminal) as channels:
        starting = asyncio.ensure_future(_start(channels))
        try:
            if await asyncio.shield(starting):
                return await _relay(channels, console)
        except (asyncio.CancelledError, OSError, BackendError):
            # An interactive shell ignores SIGTERM, and passes SIGHUP on to its jobs.
            await _stop(client, pod, starting, "HUP" if terminal else "TERM")
            raise
    # The image has no shell, so the pod has no supervisor either, and no variable to adjust.
    async with open_channels(client, pod, request.command, terminal=terminal) as channels:
        try:
            return await _relay(channels, console)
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


async def _start(channels: Channels) -> int | None:
    """The command's process id, or None if there is no shell to start it."""
    printed, errors = b"", b""
    while output := await channels.receive():
        if output[0] == STDERR:
            errors += output[1]
        elif found := _STARTED.search(printed := printed + output[1]):
            # The two channels keep no order between them.
            channels.unread += [(STDOUT, printed[found.end() :]), (STDERR, errors)]
            return int(found[1])
    try:
        channels.exit_code()
    except CommandError as error:
        if _NOT_FOUND.search(str(error)):
            return None
        raise
    cause = (errors + printed).decode(errors="replace").strip()
    raise BackendRefusedError(f"the command did not start: {cause}")


async def _relay(channels: Channels, console: Console) -> int:
    async with console.relaying(channels.send, channels.resize):
        while output := await channels.receive():
            await console.write(output[1], stderr=output[0] == STDERR)
    return channels.exit_code()


async def _stop(
    client: Client, pod: Pod, starting: asyncio.Future[int | None], signal: str
) -> None:
    """End the command and its children, if the server can still be reached."""
    with contextlib.suppress(BackendError, TimeoutError):
        async with asyncio.timeout(_STOP_TIMEOUT):
            if pid := await starting:
                command = [pod.shell, "-c", script("stop"), "asyncjobx", str(pid), signal]
                async with open_channels(client, pod, command) as channels:
                    while await channels.receive():
                        pass
