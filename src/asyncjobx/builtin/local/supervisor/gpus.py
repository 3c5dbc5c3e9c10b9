"""Asks `nvidia-smi` which GPUs this machine has, and how full they are.

A device's key is its UUID where that is known, so that two names for one GPU are one device.
"""

from __future__ import annotations

import os
import re

from asyncjobx.builtin.local.records.owners import MARKER

VISIBLE = "CUDA_VISIBLE_DEVICES"
_TIMEOUT = 30


class Gpus:
    def __init__(self) -> None:
        self._installed: dict[str, dict[str, str]] = {}  # by program
        self._environment = dict(os.environ)

    def find_program(self, environment: dict[str, str]) -> str | None:
        """The submitter's `nvidia-smi`. It runs in that environment from now on."""
        self._environment = environment
        folders = f"{environment.get('PATH', '')}:{os.defpath}".split(":")
        paths = (f"{folder}/nvidia-smi" for folder in folders if folder.startswith("/"))
        return next((path for path in paths if os.access(path, os.X_OK)), None)

    def installed(self, program: str | None) -> dict[str, str]:
        """Each GPU's key by its index. Raises `TimeoutError` if the driver hangs."""
        if program and not self._installed.get(program):
            lines = re.findall(r"(?m)^GPU (\d+):(?:.*\(UUID: (\S+)\))?", self._ask(program, "-L"))
            self._installed[program] = {index: uuid or index for index, uuid in lines}
        return self._installed[program] if program else {}

    def named(self, program: str | None, names: str) -> dict[str, str]:
        """The devices in a value of `CUDA_VISIBLE_DEVICES`: each one's name by its key."""
        installed, devices = self.installed(program), {}
        for name in map(str.strip, names.split(",")):
            if name in ("", "NoDevFiles") or name.startswith("-"):
                break  # as CUDA does
            uuids = (key for key in installed.values() if key.startswith(name))  # it may be short
            devices[installed.get(name) or next(uuids, name)] = name
        return devices

    def usage(self, program: str) -> dict[str, int]:
        """The percentage of each GPU's memory that is in use, where the driver tells."""
        query = "--query-gpu=index,memory.used,memory.total", "--format=csv,noheader,nounits"
        try:
            installed, table = self.installed(program), self._ask(program, *query)
        except TimeoutError:
            return {}
        rows = re.findall(r"(?m)^(\d+), *(\d+), *([1-9]\d*)", table)
        return {installed.get(i, i): 100 * int(used) // int(total) for i, used, total in rows}

    def _ask(self, *command: str) -> str:
        """Ignores the exit code, as one faulty GPU fails a listing that has all the others."""
        import subprocess

        env = {name: value for name, value in self._environment.items() if name != MARKER}
        try:
            done = subprocess.run(command, capture_output=True, env=env, timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{command[0]} did not answer in {_TIMEOUT} seconds") from None
        except OSError:
            return ""
        return done.stdout.decode(errors="replace")
