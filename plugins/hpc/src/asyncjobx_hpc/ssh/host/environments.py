"""The environment that jobs inherit: the login's, changed by `setup`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from asyncjobx import BackendRefusedError
from asyncjobx.plugins import SharedConnection

Environment = dict[str, str]
# Two NULs end the output, as a daemon that `setup` starts may keep the pipe open.
_SCRIPT = """{
%s
_setup=(%s)
run_setup_lines </dev/null >&2 && command -p env -0
printf '\\0\\0'; exit
}
"""


class Environments:
    def __init__(self) -> None:
        self._login = dict(os.environ)
        self._functions = (Path(__file__).parents[2] / "scripts/setup.sh").read_text()
        self._setups: dict[tuple[str, ...], SharedConnection[Environment]] = {}

    async def after(self, setup: Sequence[str]) -> Environment:
        """Submits that come while their `setup` is running share that run."""
        if not (lines := tuple(setup)):
            return self._login
        shared = SharedConnection(functools.partial(self._run, lines), lambda _: False)
        return await self._setups.setdefault(lines, shared).get()

    async def _run(self, lines: Sequence[str]) -> Environment:
        with tempfile.TemporaryFile() as log:
            bash = await asyncio.create_subprocess_exec(
                *("bash", "--noprofile", "--norc", "-s"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                env=self._login,
                limit=1 << 26,
            )
            assert bash.stdin and bash.stdout
            bash.stdin.write(os.fsencode(_SCRIPT % (self._functions, shlex.join(lines))))
            bash.stdin.close()
            with contextlib.suppress(asyncio.IncompleteReadError):  # a line has ended the shell
                listing = os.fsdecode(await bash.stdout.readuntil(b"\0\0"))
                if entries := [entry.partition("=") for entry in listing.split("\0") if entry]:
                    return {name: value for name, _, value in entries}
            log.seek(max(0, log.seek(0, os.SEEK_END) - 500))
            said = " ".join(log.read().decode(errors="replace").split())
        raise BackendRefusedError(f"setup failed, so nothing was submitted: {said or 'it exited'}")
