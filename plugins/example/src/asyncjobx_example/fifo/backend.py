"""The queue itself. It plays the part of `sbatch` and `squeue`, and knows nothing of apps.

Run as a program, it enqueues one job and stays behind as its supervisor. A queue is a folder:

    ID/record.json    the job and how far it has got, written by its supervisor alone
    ID/cancel         asks the supervisor to stop it
    ID/N.stdout       with N.stderr, the output of its Nth process
    .line/TICKET      locked for as long as its supervisor lives, so no pid is ever trusted
    .outputs/         a folder for each run, which outlasts `delete`
    .workspaces/      each run's own copies of its workspaces
"""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncjobx.gang import hide_secrets, import_from_workspace

_VERSION = 1
_TICK = 0.05  # seconds between a supervisor's looks at its job
_STDERR_TAIL = 4000  # bytes
COPY_MTIME = 1_000_000_000
"""Of every file in a fresh copy of a workspace. A file with another time is the job's work."""
Record = dict[str, Any]
Process = subprocess.Popen[bytes]


def enqueue(folder: Path, job: Record, secrets: dict[str, dict[str, str]]) -> None:
    """Does nothing if the folder is taken. The supervisor has this process's environment.

    `secrets` are more variables, by role. They travel through a pipe and stay in its memory.
    """
    subprocess.run(
        [sys.executable, "-P", __file__, folder],
        input=json.dumps([job, secrets]).encode(),
        capture_output=True,
        check=True,
        start_new_session=True,  # so that neither Ctrl-C nor the launcher's death reaches it
    )


def read(folder: Path) -> Record | None:
    """The record of a job whose supervisor died ends as `lost`."""
    try:
        record: Record = json.loads((folder / "record.json").read_bytes())
        if record["version"] > _VERSION:
            raise ValueError("a newer release wrote it")
        if record["end"] or _is_held(folder.parent / ".line" / record["ticket"]):
            return record
        if record != json.loads((folder / "record.json").read_bytes()):
            return read(folder)  # it has just ended, and its id may even be another job's by now
    except FileNotFoundError:
        return None
    return {**record, "end": "lost"}


def uid_of(record: Record) -> str:
    """A record without a uid gets one from its submit time, which no other in the queue has."""
    return str(record.get("uid") or f"{round(record['submit_time'] * 1e6):016x}")


def cancel(folder: Path, uid: str | None) -> None:
    with locked(folder.parent):
        if (record := read(folder)) and uid in (None, uid_of(record)):
            (folder / "cancel").touch()


def delete(folder: Path, uid: str | None) -> None:
    """Without `uid`, it removes only a claim that was cut short."""
    with locked(folder.parent):
        record = read(folder)
        if folder.exists() and uid == (uid_of(record) if record else None):
            with tempfile.TemporaryDirectory(prefix=".trash-", dir=folder.parent) as trash:
                folder.rename(Path(trash, "job"))  # frees the id in one step


@contextlib.contextmanager
def locked(queue: Path) -> Iterator[None]:
    """The queue's lock. No id changes hands inside the block."""
    queue.mkdir(parents=True, exist_ok=True)
    with (queue / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _save(folder: Path, record: Record) -> None:
    (folder / "record.new").write_text(json.dumps(record))
    (folder / "record.new").replace(folder / "record.json")


def _claim(folder: Path, record: Record) -> list[Path] | None:
    """Takes the id and a place in the line. Gives the tickets ahead, or None if the id is taken."""
    line = folder.parent / ".line"
    line.mkdir(parents=True, exist_ok=True)
    with locked(folder.parent):
        if (folder / "record.json").exists():
            return None
        ahead = list(line.iterdir())
        descriptor, ticket = tempfile.mkstemp(dir=line)
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # never closed
        record.update(version=_VERSION, ticket=Path(ticket).name, submit_time=time.time())
        shutil.rmtree(folder, ignore_errors=True)  # a claim that was cut short
        folder.mkdir()
        _save(folder, record)
        return ahead


def _wait_for_turn(folder: Path, ahead: list[Path]) -> bool:
    while not (folder / "cancel").exists():
        if not ahead:
            return True
        if _is_held(ahead[-1]):
            time.sleep(_TICK)
        else:
            ahead.pop().unlink(missing_ok=True)
    return False


def _copy(source: str, copy: str) -> None:
    shutil.copytree(source, copy, symlinks=True)
    for path in [Path(copy), *Path(copy).rglob("*")]:
        os.utime(path, (COPY_MTIME, COPY_MTIME), follow_symlinks=False)
        if not path.is_symlink():
            path.chmod(path.stat().st_mode | 0o200)


def _start(spec: Record, secrets: dict[str, str], log: str, relays: list[Process]) -> Process:
    """It writes to pipes: `echo > /dev/stderr` would reopen a log file, and empty it."""
    with contextlib.ExitStack() as stack:
        for stream in ("stdout", "stderr"):
            file = stack.enter_context(open(f"{log}.{stream}", "wb"))
            # In a session of its own, it outlives every signal to the job.
            cat = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=file, env={}, start_new_session=True
            )
            relays.append(cat)
            stack.enter_context(cat.stdin or contextlib.nullcontext())
        env = os.environ | spec["env"] | secrets
        import_from_workspace(env, spec["cwd"])
        stdout, stderr = (relay.stdin for relay in relays[-2:])
        return subprocess.Popen(
            spec["command"], cwd=spec["cwd"], env=env, stdout=stdout, stderr=stderr
        )


def _run(
    folder: Path, record: Record, secrets: Record, processes: list[Process], relays: list[Process]
) -> str:
    """Returns how the job ended, as soon as that is decided."""
    request = record["request"]
    record["start_time"] = time.time()
    _save(folder, record)
    deadline = time.monotonic() + (request["time_limit"] or float("inf"))
    for index, spec in enumerate(request["processes"]):
        try:
            os.makedirs(record["output_dir"], exist_ok=True)
            if spec["workspace"] and not os.path.exists(spec["cwd"]):
                _copy(spec["workspace"], spec["cwd"])
            own = secrets.get(spec["role"], {})
            processes.append(_start(spec, own, f"{folder}/{index}", relays))
        except (OSError, ValueError) as error:
            record.update(culprit=index, cause=str(error))
            return "failed"
    while True:
        codes = [process.poll() for process in processes]
        if any(codes):
            record["culprit"] = next(index for index, code in enumerate(codes) if code)
            return "failed"
        pairs = zip(codes, request["processes"], strict=True)
        if all(code == 0 or spec["sidecar"] for code, spec in pairs):
            return "succeeded"
        if (folder / "cancel").exists():
            return "cancelled"
        if time.monotonic() > deadline:
            return "timed out"
        time.sleep(_TICK)


def _wait(processes: list[Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))


def _stop(processes: list[Process], relays: list[Process], grace_period: float) -> list[int]:
    os.killpg(0, signal.SIGTERM)
    # A shell dies at once, while the program that it started may be saving a checkpoint.
    # A relay (`cat`) ends only with the last of its writers.
    _wait(processes + relays, grace_period)
    for process in processes:
        process.kill()
    _wait(relays, 1)  # for the last lines
    return [process.wait() for process in processes]


def _tail(path: Path, secrets: dict[str, str]) -> str:
    """It goes into the record, so it must hold no secret that the job printed."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, path.stat().st_size - _STDERR_TAIL))
            tail = hide_secrets(file.read(_STDERR_TAIL), secrets.values(), cut_start=start > 0)
            return tail.decode(errors="replace")
    except OSError:
        return ""


def _supervise(folder: Path, job: Record, secrets: Record) -> None:
    record: Record = {**job, "end": None}
    ahead = _claim(folder, record)
    if ahead is None or os.fork():
        return
    # The job's processes share our process group, so one signal reaches all that they start.
    os.setsid()  # a new one, as the parent may still be on its way to telling `enqueue` all is well
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        os.chdir(folder)
        folder = Path()  # once this job is deleted, its old path may be another's
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):  # `enqueue` returns once its pipes are closed
            os.dup2(nothing, descriptor)
        processes: list[Process] = []
        relays: list[Process] = []
        end = "cancelled"
        if _wait_for_turn(folder, ahead):
            end = _run(folder, record, secrets, processes, relays)
        codes = _stop(processes, relays, record["request"]["grace_period"])
        if "culprit" in record:
            own = secrets.get(record["request"]["processes"][record["culprit"]]["role"], {})
            record["stderr"] = _tail(folder / f"{record['culprit']}.stderr", own)
        _save(folder, {**record, "end": end, "exit_codes": codes, "end_time": time.time()})
    finally:
        os.killpg(0, signal.SIGKILL)  # what the job left behind, and the supervisor with its ticket


if __name__ == "__main__":
    _supervise(Path(sys.argv[1]), *json.load(sys.stdin))
