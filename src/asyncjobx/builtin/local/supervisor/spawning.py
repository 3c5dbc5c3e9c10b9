"""Turns one replica of a request into a process."""

from __future__ import annotations

import errno
import os
import re
import signal

from asyncjobx.builtin.local.records.owners import MARKER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from asyncjobx.builtin.local.records.state import Record, Replica, State
    from asyncjobx.builtin.local.supervisor.app import App

_MACRO = re.compile(r"\$\{(img_root|app_id|replica_id|rank0_env)\}")
_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_MAX_ERROR_BYTES = 256 * 1024
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def marker(state: State, index: int) -> str:
    return f"{state.token}.{index}.{state.replicas[index].attempt}"


def find_program(state: State, replica: Replica, inherited: dict[str, str]) -> str:
    """The file that the replica runs. Raises `OSError` if there is none."""
    role = state.roles[replica.role]
    cwd, name = role["cwd"], _fill(role["command"][0], role, replica)
    if not os.path.isdir(cwd):
        raise FileNotFoundError(errno.ENOENT, f"its folder {cwd} does not exist")
    folders = [""] if "/" in name else _search_path(state, replica, inherited)
    for folder in folders:
        path = f"{folder}/{name}" if folder.startswith("/") else os.path.join(cwd, folder, name)
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    if os.path.exists(os.path.join(cwd, name)):
        raise PermissionError(errno.EACCES, "it is not executable")
    raise FileNotFoundError(errno.ENOENT, "no such file" if "/" in name else "not found on PATH")


def spawn(app: App, index: int, program: str, file_actions: list[Any]) -> int:
    state, inherited, replica = app.state, app.environment or {}, app.state.replicas[index]
    role, stem = state.roles[replica.role], f"{app.logs}/{replica.file_stem(replica.attempt)}"
    env = {
        **inherited,
        "PATH": ":".join(_search_path(state, replica, inherited)),
        "PWD": role["cwd"],
        "PYTHONUNBUFFERED": "1",
        "PET_LOG_DIR": f"{stem}.torchelastic",
        _ERROR_FILE: f"{stem}.error.json",
    }
    if devices := role.get("cuda_devices"):
        env["CUDA_VISIBLE_DEVICES"] = devices[replica.number]
    for name, value in role["env"].items():
        if name != "PATH" or not state.request["prepend_cwd"]:
            env[name] = _fill(value, role, replica) if "${" in value else value
    env |= app.secrets.get(role["name"], {})
    env["ASYNCJOBX_OUTPUT_DIR"] = state.claim["outputs"]
    env["ASYNCJOBX_ATTEMPT"] = str(replica.attempt)
    env[MARKER] = marker(state, index)
    os.chdir(role["cwd"])  # posix_spawn has no other way, and this process has one thread
    try:
        return os.posix_spawn(
            program,
            [_fill(word, role, replica) for word in role["command"]],
            env,
            file_actions=file_actions,
            setsid=True,
            setsigdef=_IGNORED_BY_PYTHON,
        )
    finally:
        os.chdir("/")


def error_report(state: State, replica: Replica, logs: str) -> Record:
    """What an exit record says of the attempt's error file."""
    role = state.roles[replica.role]
    path = f"{logs}/{replica.file_stem(replica.attempt)}.error.json"
    if own := role["env"].get(_ERROR_FILE):
        path = os.path.join(role["cwd"], _fill(own, role, replica))
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            text = os.read(descriptor, _MAX_ERROR_BYTES).decode(errors="replace").strip()
            return {"error": text, "error_time": os.fstat(descriptor).st_mtime} if text else {}
        finally:
            os.close(descriptor)
    except OSError:
        return {}


def make_output_folder(folder: str) -> None:
    try:
        os.mkdir(folder)
    except (FileExistsError, FileNotFoundError):
        os.makedirs(folder, exist_ok=True)


def make_log_folder(log_dir: str, app_id: str) -> str:
    """A new folder: the logs of an earlier app with this id stay as they are."""
    os.makedirs(log_dir, exist_ok=True)
    folder, count = os.path.join(log_dir, app_id), 1
    while True:
        try:
            os.mkdir(folder)
            return folder
        except FileExistsError:
            count += 1
            folder = os.path.join(log_dir, f"{app_id}~{count}")


def _search_path(state: State, replica: Replica, inherited: dict[str, str]) -> list[str]:
    role, request = state.roles[replica.role], state.request
    own = role["env"].get("PATH")
    path = _fill(own, role, replica) if own else inherited.get("PATH") or os.defpath
    folders = path.split(":")
    folders.insert(0 if request["prepend_cwd"] else len(folders), role["cwd"])
    return folders + [folder for folder in request["extra_path"] if folder not in folders]


def _fill(text: str, role: Record, replica: Replica) -> str:
    if "${" not in text:
        return text
    values = {**role["macros"], "replica_id": str(replica.number)}
    return _MACRO.sub(lambda macro: values[macro[1]], text)
