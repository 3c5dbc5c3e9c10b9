"""Runs one attempt of one replica, and sees to it that none of its processes is left.

Standard input is a socket that brings the order and takes the outcome. Its end means stop, so the
replica ends with whoever started it, however that one dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any

from . import outputs

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MACRO = re.compile(r"\$\{(\w+)\}")
_MAX_ERROR = 16 * 1024


class Command:
    """A process and all that descend from it."""

    def __init__(self, order: dict[str, Any], folder: str, scratch: str) -> None:
        values = {**order["macros"], "img_root": folder}

        def fill(text: str) -> str:
            return _MACRO.sub(lambda macro: values.get(macro[1], macro[0]), text)

        env = {name: fill(value) for name, value in order["env"].items()}
        env = {**os.environ, "PWD": folder, "TORCHELASTIC_ERROR_FILE": f"{scratch}/error", **env}
        self.error_file = os.path.join(folder, env["TORCHELASTIC_ERROR_FILE"])
        self.code: int | None = None
        self._process = subprocess.Popen(
            [fill(word) for word in order["command"]],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )

    def reap(self) -> bool:
        """Returns whether any process is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._process.pid:
                    self.code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def stop(self, grace_period: float) -> None:
        if self.reap():
            self._signal(signal.SIGTERM)
        deadline = time.monotonic() + grace_period
        while self.reap():
            if time.monotonic() > deadline:
                self._signal(signal.SIGKILL)
            time.sleep(0.02)

    def _signal(self, number: int) -> None:
        for pid in _descendants() if os.path.isdir("/proc") else [-self._process.pid]:
            with contextlib.suppress(OSError):
                os.kill(pid, number)


def main() -> None:
    if os.fork():  # Ray kills its workers' children outright, which would orphan the replica.
        os._exit(0)
    os.setsid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray blocks SIGINT
    control = socket.socket(fileno=0)
    order = json.loads(control.makefile("rb").readline())
    scratch = tempfile.mkdtemp(prefix="asyncjobx-")
    outcome = _attempt(order, scratch, control)
    with contextlib.suppress(OSError):
        control.sendall(json.dumps(outcome).encode())


def _attempt(order: dict[str, Any], scratch: str, control: socket.socket) -> dict[str, Any]:
    """Run the command and keep its files. `scratch` is removed, unless it has their only copy."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    output_dir, kept = order["output_dir"], order["kept"]
    try:
        folder = _folder(order, scratch)
        if output_dir:
            os.makedirs(output_dir, exist_ok=True)
        # A folder of the node's own is not removed, so nothing has to be saved from it.
        before = outputs.stamps(folder) if output_dir and not order["directory"] else None
        command = Command(order, folder, scratch)
    except Exception as error:
        shutil.rmtree(scratch, ignore_errors=True)
        return {"cause": f"cannot start it: {error}"}
    outcome = {**_wait(command, order["grace_period"], control, signals), "kept": kept}
    try:
        if before is not None:
            outputs.keep_changes(folder, before, output_dir, kept)
    except OSError as error:
        left = f"{socket.gethostname()}:{folder}"
        outcome["cause"] = f"cannot copy its files to {output_dir}, so they stay in {left}: {error}"
        with contextlib.suppress(OSError):  # a cancelled or retried replica's cause is not shown
            print(f"asyncjobx: {outcome['cause']}", file=sys.stderr, flush=True)
    else:
        shutil.rmtree(scratch, ignore_errors=True)
    return outcome


def _wait(
    command: Command, grace_period: float, control: socket.socket, signals: int
) -> dict[str, Any]:
    while command.reap() and command.code is None:
        ready = select.select([control.fileno(), signals], [], [])[0]
        if control.fileno() in ready or signal.SIGTERM in os.read(signals, 4096):
            break
    command.stop(grace_period)
    outcome: dict[str, Any] = {"code": command.code}
    if command.code and os.path.isfile(command.error_file):
        with contextlib.suppress(OSError), open(command.error_file, errors="replace") as file:
            outcome["error"] = file.read(_MAX_ERROR)
    return outcome


def _folder(order: dict[str, Any], scratch: str) -> str:
    if order["directory"] and os.path.isdir(order["directory"]):
        return str(order["directory"])
    if order["directory"]:
        raise OSError(f"its image {order['directory']} is not a folder on this node")
    folder = f"{scratch}/work"
    os.mkdir(folder)
    if order["archive"]:
        import tarfile

        with tarfile.open(order["archive"]) as archive:
            # The submitter's own code, whose links and modes must stay as they are.
            archive.extraction_filter = lambda member, _: member
            archive.extractall(folder)
    return folder


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    main()
