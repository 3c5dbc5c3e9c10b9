"""The process that runs one attempt of one replica, and leaves none of its processes behind.

Standard input is a socket: the attempt's spec arrives on it, and the outcome is sent back. When it
closes, the attempt is stopped. So a replica ends with its launcher, however the launcher dies.
Each byte on a second socket is the number of a signal for the program.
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
import threading
from typing import Any

from . import outputs
from .gang import ERROR_FILE_ENV, import_from_workspace, processes, read_error_file

_MACRO = re.compile(r"\$\{(\w+)\}")


def main() -> None:
    if os.fork():  # Ray kills its workers' children outright, which would orphan the replica.
        os._exit(0)
    os.setsid()
    processes.become_subreaper()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray blocks SIGINT
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)  # a node that `nohup` or `&` started ignores some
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
    terminated = threading.Event()
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    output_dir, kept = spec["output_dir"], spec["kept"]
    try:
        folder = _folder(spec, scratch)
        if output_dir:
            os.makedirs(output_dir, exist_ok=True)
        # An image folder stays on the node, so nothing has to be copied from it.
        before = outputs.stamps(folder) if not spec["directory"] else None
        tree, error_file = _start(spec, folder, scratch)
    except Exception as error:
        shutil.rmtree(scratch, ignore_errors=True)
        return {"reason": "START_FAILED", "cause": f"cannot start it: {error}"}
    _wait(tree, control.fileno(), spec["signals"], signals, terminated)
    tree.stop(spec["grace_period"])
    error_text = read_error_file(error_file)[0] if tree.code else ""
    outcome = {"code": tree.code, "error": error_text, "kept": kept}
    if terminated.is_set():  # as when the machine shuts down, so the exit code means nothing
        outcome |= {"reason": "INTERRUPTED", "cause": "its node sent it SIGTERM"}
    if before is not None and not output_dir:
        return outcome | _leave_on_node(spec["macros"]["app_id"], scratch, folder, before)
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


def _leave_on_node(
    app_id: str, scratch: str, folder: str, before: outputs.Stamps
) -> dict[str, str]:
    """With no output folder, the attempt's files stay here. `left` says where, if it wrote any."""
    with contextlib.suppress(OSError):  # what cannot be read or tidied stays as it is
        if not outputs.reduce_to_changes(folder, before):
            shutil.rmtree(scratch, ignore_errors=True)
            return {}
    with contextlib.suppress(OSError):
        # The id in its name lets users find the folder when the app's status is gone.
        named = f"{scratch}.{app_id}"
        os.rename(scratch, named)
        folder = os.path.join(named, os.path.basename(folder))
    return {"left": f"{socket.gethostname()}:{folder}"}


def _wait(
    tree: processes.ProcessTree, control: int, relayed: int, own: int, terminated: threading.Event
) -> None:
    """Pass signals on to the program, until it ends or is to be stopped."""
    while tree.reap() and tree.code is None and not terminated.is_set():
        ready = select.select([control, relayed, own], [], [])[0]
        if own in ready:
            os.read(own, 4096)
        if control in ready:
            return
        if relayed in ready:
            for number in os.read(relayed, 64):
                os.kill(tree.pid, number)  # it is not reaped yet, so the pid is still its own


def _start(spec: dict[str, Any], folder: str, scratch: str) -> tuple[processes.ProcessTree, str]:
    """Returns the command's processes and the path of its error file."""
    values = {**spec["macros"], "img_root": folder}

    def fill(text: str) -> str:
        return _MACRO.sub(lambda macro: values.get(macro[1], macro[0]), text)

    env = {name: fill(value) for name, value in spec["env"].items()}
    env = {**os.environ, "PWD": folder, ERROR_FILE_ENV: f"{scratch}/error", **env}
    import_from_workspace(env, folder)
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
