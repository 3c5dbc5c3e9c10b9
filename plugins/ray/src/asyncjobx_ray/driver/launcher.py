"""Starts a replica on the node where it was placed, and hands over its output."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from typing import IO, Any

import ray  # type: ignore[import-not-found]

from .gang import STDERR_TAIL_BYTES, error_from_stderr

Piece = tuple[str, Any]
"""`("out", bytes)`, `("err", bytes)`, and last of all `("end", outcome)`."""

_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))  # the folder of our package
# These describe the driver's own job, and would mislead a replica that uses Ray itself.
_PRIVATE = ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_JOB_ID", "RAY_RAYLET_PID")


class Launcher:
    """Runs one attempt at a time, as a Ray actor or inside the driver.

    Output is pulled with `read`, never printed: Ray's forwarding folds repeats and drops lines.
    """

    async def address(self) -> str:
        return str(ray.util.get_node_ip_address())

    async def start(self, spec: dict[str, Any]) -> None:
        spec = {**spec, "archive": spec["archive"] and _find(spec["archive"])}
        self._pieces: asyncio.Queue[Piece] = asyncio.Queue(16)
        self._stderr_tail = b""
        ours, theirs = socket.socketpair()
        self._signals, their_signals = socket.socketpair()
        with theirs, their_signals:
            spec["signals"] = their_signals.fileno()
            process = _spawn_attempt(theirs, their_signals)
        replies, self._control = await asyncio.open_connection(sock=ours)
        self._control.write(json.dumps(spec).encode() + b"\n")
        self._collecting = asyncio.create_task(self._collect(process, replies))

    async def read(self) -> list[Piece]:
        pieces = [await self._pieces.get()]
        return pieces + [self._pieces.get_nowait() for _ in range(self._pieces.qsize())]

    async def signal(self, name: str) -> None:
        # Not on the control socket, where a write after the attempt's end would lose its outcome.
        with contextlib.suppress(OSError):
            self._signals.send(bytes([signal.Signals[f"SIG{name}"]]))

    async def stop(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # it has ended already
            self._control.write_eof()

    async def _collect(
        self, process: subprocess.Popen[bytes], replies: asyncio.StreamReader
    ) -> None:
        pipes = {"out": process.stdout, "err": process.stderr}
        pumps = [asyncio.create_task(self._pump(*item)) for item in pipes.items()]
        try:
            outcome, timeout = json.loads(await replies.read()), None
        except (OSError, ValueError):  # a stray child may hold the pipes open
            outcome, timeout = {"cause": "the process that watched it was killed"}, 2
        for pump in (await asyncio.wait(pumps, timeout=timeout))[1]:
            pump.cancel()
        process.poll()
        self._control.close()
        self._signals.close()
        if outcome.get("code") and not outcome["error"]:
            outcome["error"] = error_from_stderr(self._stderr_tail)
        await self._pieces.put(("end", outcome))

    async def _pump(self, stream: str, pipe: IO[bytes] | None) -> None:
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), pipe
        )
        with contextlib.closing(transport):
            while data := await reader.read(64 * 1024):
                if stream == "err":
                    self._stderr_tail = (self._stderr_tail + data)[-STDERR_TAIL_BYTES:]
                await self._pieces.put((stream, data))


def _spawn_attempt(control: socket.socket, signals: socket.socket) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-E", "-S", "-m", f"{__package__}.attempt"],
        cwd=_ROOT,
        stdin=control.fileno(),
        pass_fds=[signals.fileno()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={name: value for name, value in os.environ.items() if name not in _PRIVATE},
    )


def _find(archive: str) -> str:
    """Ray has unpacked each workspace's package into a folder of the module path."""
    paths = (os.path.join(folder, archive) for folder in sys.path)
    return next(filter(os.path.isfile, paths), archive)
