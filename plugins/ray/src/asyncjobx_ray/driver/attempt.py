"""The process that runs one attempt of one replica, and leaves none of its processes behind.

Standard input is a socket: the attempt's spec arrives on it, and the outcome is sent back. When it
closes, the attempt is stopped. So a replica ends with its launcher, however the launcher dies.
"""

from __future__ import annotations

import contextlib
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
from typing import Any

from . import outputs
from .gang import ERROR_FILE_ENV, processes, read_error_file

_MACRO = re.compile(r"\$\{(\w+)\}")


def main() -> None:
    if os.fork():  # Ray kills its workers' children outright, which would orphan the replica.
        os._exit(0)
    os.setsid()
    processes.become_subreaper()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray blocks SIGINT
    control = socket.socket(fileno=0)
    spec = json.loads(control.makefile("rb").readline())
    scratch = tempfile.mkdtemp(prefix="asyncjobx-")
    outcome = _attempt(spec, scratch, control)
    with contextlib.suppress(OSError):
        control.sendall(json.dumps(outcome).encode())


def _attempt(spec: dict[str, Any], scratch: str, control: socket.socket) -> dict[str, Any]:
    """Run the command and keep its files. `scratch` is removed, unless it has their only copy."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    output_dir, kept = spec["output_dir"], spec["kept"]
    try:
        folder = _folder(spec, scratch)
        if output_dir:
            os.makedirs(output_dir, exist_ok=True)
        # An image folder stays on the node, so nothing has to be copied from it.
        before = outputs.stamps(folder) if output_dir and not spec["directory"] else None
        tree, error_file = _start(spec, folder, scratch)
    except Exception as error:
        shutil.rmtree(scratch, ignore_errors=True)
        return {"cause": f"cannot start it: {error}"}
    while tree.reap() and tree.code is None:
        ready = select.select([control.fileno(), signals], [], [])[0]
        if control.fileno() in ready or signal.SIGTERM in os.read(signals, 4096):
            break
    tree.stop(spec["grace_period"])
    error_text = read_error_file(error_file)[0] if tree.code else ""
    outcome = {"code": tree.code, "error": error_text, "kept": kept}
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


def _start(spec: dict[str, Any], folder: str, scratch: str) -> tuple[processes.ProcessTree, str]:
    """Returns the command's processes and the path of its error file."""
    values = {**spec["macros"], "img_root": folder}

    def fill(text: str) -> str:
        return _MACRO.sub(lambda macro: values.get(macro[1], macro[0]), text)

    env = {name: fill(value) for name, value in spec["env"].items()}
    env = {**os.environ, "PWD": folder, ERROR_FILE_ENV: f"{scratch}/error", **env}
    process = subprocess.Popen(
        [fill(word) for word in spec["command"]],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=processes.die_with_parent,
    )
    process.returncode = 0  # or else Popen would reap the child, and take its exit code from us
    return processes.ProcessTree(process.pid), os.path.join(folder, env[ERROR_FILE_ENV])


def _folder(spec: dict[str, Any], scratch: str) -> str:
    if spec["directory"] and os.path.isdir(spec["directory"]):
        return str(spec["directory"])
    if spec["directory"]:
        raise OSError(f"its image {spec['directory']} is not a folder on this node")
    folder = f"{scratch}/work"
    os.mkdir(folder)
    if spec["archive"]:
        import tarfile

        with tarfile.open(spec["archive"]) as archive:
            # This is the submitter's own code, so its links and modes stay as they are.
            archive.extraction_filter = lambda member, _: member
            archive.extractall(folder)
    return folder


if __name__ == "__main__":
    main()
