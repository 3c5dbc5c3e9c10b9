"""Launches an app's replicas that are due, and turns each into a process."""

from __future__ import annotations

import errno
import itertools
import os
import time
from collections.abc import Iterable, Iterator

from asyncjobx.builtin.local.records import journal, layout
from asyncjobx.builtin.local.records.owners import MARKER
from asyncjobx.builtin.local.records.state import STARTING, Record, Replica
from asyncjobx.builtin.local.supervisor import sessions
from asyncjobx.builtin.local.supervisor.app import App, Run
from asyncjobx.builtin.local.supervisor.gpus import VISIBLE
from asyncjobx.builtin.local.supervisor.needs import devices_of
from asyncjobx.builtin.local.supervisor.pipes import Pipes
from asyncjobx.builtin.local.supervisor.relay_client import Relays
from asyncjobx.gang import ERROR_FILE_ENV, import_from_workspace
from asyncjobx.gang.processes import clock

NEVER_STARTED = "its supervisor was lost before it could start"
# These say what in a job's environment is its own, and not for a job that it submits.
_WORK_PATH, _SECRET_NAMES = "ASYNCJOBX_WORK_PATH", "ASYNCJOBX_SECRET_NAMES"


def launch_if_ready(app: App) -> None:
    state = app.state
    if app.must_check_code:
        return
    if state.due and not (state.after or state.is_queued) and state.due.isdisjoint(app.runs):
        indexes = sorted(state.due)
        if find_programs(app, indexes):
            times = {"time": time.time(), "clock": clock()}
            app.record({"event": "launch", "replicas": indexes, **times})


def find_programs(app: App, indexes: list[int]) -> bool:
    """Find every replica's program before any of them starts. The app fails if one is missing."""
    if app.environment is None:
        app.stop("FAILED", "LOST", NEVER_STARTED, indexes[0])
        return False
    for index in indexes:
        try:
            app.starting[index] = _find_program(app, app.state.replicas[index])
        except (OSError, *journal.MALFORMED) as error:
            _cannot_start(app, index, error)
            return False
    return True


def spawn_all(apps: Iterable[App], relays: Relays) -> list[Run]:
    """Spawn the apps' launched replicas in order, and journal each before the next.

    A spawn leaves the processor's caches cold, so several are prepared together beforehand.
    """
    commands = (command for app in apps for command in _prepare(app))
    spawned = []
    while batch := list(itertools.islice(commands, relays.batch_size)):
        for command, pipes in zip(batch, relays.open([c.run for c in batch]), strict=True):
            try:
                if command.run.replica.phase == STARTING and _spawn(command, pipes):
                    spawned.append(command.run)
            finally:
                pipes.close()
    return spawned


class _Command:
    def __init__(self, run: Run, program: str) -> None:
        role = run.app.state.roles[run.replica.role]
        self.run = run
        self.program = program
        self.arguments = [run.app.fill(word, run.replica) for word in role["command"]]
        self.env = environment_of(run)
        self.cwd: str = role["cwd"]


def _prepare(app: App) -> Iterator[_Command]:
    while app.starting:
        index = next(iter(app.starting))
        try:
            _make_folder(app.state.claim["outputs"])
            yield _Command(Run(app, index), app.starting.pop(index))
        except (OSError, *journal.MALFORMED) as error:
            _cannot_start(app, index, error)
            app.starting.clear()
            app.writer.flush()


def _make_folder(path: str) -> None:
    try:
        os.mkdir(path)  # much quicker than `makedirs`, and nearly always enough
    except OSError:
        os.makedirs(path, exist_ok=True)


def _find_program(app: App, replica: Replica) -> str:
    role = app.state.roles[replica.role]
    cwd, name = role["cwd"], app.fill(role["command"][0], replica)
    if not os.path.isdir(cwd):
        raise FileNotFoundError(errno.ENOENT, f"its folder {cwd} does not exist")
    for folder in [""] if "/" in name else _search_path(app, replica):
        path = f"{folder}/{name}" if folder.startswith("/") else os.path.join(cwd, folder, name)
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    if os.path.exists(os.path.join(cwd, name)):
        raise PermissionError(errno.EACCES, "it is not executable")
    raise FileNotFoundError(errno.ENOENT, "no such file" if "/" in name else "not found on PATH")


def _search_path(app: App, replica: Replica) -> list[str]:
    role, request = app.state.roles[replica.role], app.state.request
    own, inherited = role["env"].get("PATH"), app.environment or {}
    folders = (app.fill(own, replica) if own else inherited.get("PATH") or os.defpath).split(":")
    if not own and inherited.get(_WORK_PATH) in folders and _has_workspace(app, role):
        folders.remove(inherited[_WORK_PATH])  # its programs would hide this workspace's
    folders.insert(0 if request["prepend_cwd"] else len(folders), role["cwd"])
    # Each only once, so that the next job down removes this one's workspace for good.
    return list(dict.fromkeys([*folders, *request["extra_path"]]))


def _has_workspace(app: App, role: Record) -> bool:
    return f"/{layout.WORKSPACES}/{app.state.token}/" in role["cwd"]


def _inherited(app: App) -> dict[str, str]:
    """The submitter's variables. If the submitter is a job, its secrets stay with it."""
    env = dict(app.environment or {})
    for name in ("ASYNCJOBX_CHECKPOINT_BEFORE", *env.pop(_SECRET_NAMES, "").split()):
        env.pop(name, None)
    return env


def environment_of(run: Run) -> dict[str, str]:
    app, replica = run.app, run.replica
    role = app.state.roles[replica.role]
    env = {
        **_inherited(app),
        "PATH": ":".join(_search_path(app, replica)),
        "PWD": role["cwd"],
        "PYTHONUNBUFFERED": "1",
        "PET_LOG_DIR": f"{app.logs}/{run.stem}.torchelastic",
        ERROR_FILE_ENV: app.error_file(run),
    }
    if devices := devices_of(app.state, replica):
        env[VISIBLE] = devices
        env.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # else its numbers are not nvidia-smi's
    for name, value in role["env"].items():
        if name != "PATH" or not app.state.request["prepend_cwd"]:
            env[name] = app.fill(value, replica) if "${" in value else value
    if secrets := app.secrets.get(role["name"]):
        env |= {**secrets, _SECRET_NAMES: "".join(f" {name}" for name in secrets)}
    if _has_workspace(app, role):
        env[_WORK_PATH] = role["cwd"]
        import_from_workspace(env, role["cwd"])
    env["ASYNCJOBX_OUTPUT_DIR"] = app.state.claim["outputs"]
    env["ASYNCJOBX_ATTEMPT"] = str(replica.attempt)
    env[MARKER] = run.marker
    return env


def _spawn(command: _Command, pipes: Pipes) -> bool:
    run, app = command.run, command.run.app
    try:
        actions, fields = pipes.file_actions(), pipes.fields
        os.chdir(command.cwd)  # posix_spawn has no other way, and this process has one thread
        run.pid = sessions.spawn(command.program, command.arguments, command.env, actions)
    except (OSError, *journal.MALFORMED) as error:
        _cannot_start(app, run.index, error)
        app.writer.flush()
        return False
    finally:
        os.chdir("/")
    run.seen = clock()
    app.record(
        {"event": "spawn", "replica": run.index, "pid": run.pid, **fields, "clock": run.seen}
    )
    app.runs[run.index] = run
    app.writer.flush(announce=False)
    return True


def _cannot_start(app: App, index: int, error: Exception) -> None:
    program = app.state.roles[app.state.replicas[index].role]["command"][:1]
    why = getattr(error, "strerror", None) or f"the request is malformed ({error!r})"
    if app.secrets and not isinstance(error, OSError):
        why = "the request is malformed"  # the error may quote a secret
    if isinstance(error, FileNotFoundError) and error.filename and os.path.isdir(app.logs):
        why = "the interpreter that it names does not exist"
    cause = f"cannot start {' '.join(map(repr, program))}: {why}"
    app.stop("FAILED", "START_FAILED", cause, index)
