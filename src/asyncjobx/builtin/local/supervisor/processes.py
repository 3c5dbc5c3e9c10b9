"""Looks at and signals this host's processes: through /proc, or `ps` where there is none.

A process is known by its pid and a time at which it was seen. A later one with that pid was born
after that time, so the two are never confused.
"""

from __future__ import annotations

import os
import time

MARKER = "ASYNCJOBX_LOCAL_RUN"
"""A variable that tells which attempt a process descends from, wherever it has moved."""
SUPERVISOR = "supervisor:"
"""How the marker of a supervisor starts. One that a job started outlives that job."""
_RELAY = b"asyncjobx-relay"  # its name: as a fork, it has its supervisor's marker and arguments
_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36

PROC = os.path.exists("/proc/self/stat")
RESOLUTION = 0.011 if PROC else 2.0
"""By how much `Process.born` may be early."""
_TICKS = os.sysconf("SC_CLK_TCK")


class Process:
    __slots__ = ("born", "parent", "session", "zombie")

    def __init__(self, parent: int, session: int, born: float, zombie: bool) -> None:
        self.parent = parent
        self.session = session
        self.born = born
        self.zombie = zombie


def clock() -> float:
    """Seconds, on the clock of `Process.born`. All processes of one boot share it."""
    return time.clock_gettime(_BOOT_CLOCK) if PROC else time.time()


_BOOT_CLOCK: int = getattr(time, "CLOCK_BOOTTIME", 0)


def table() -> dict[int, Process]:
    if not PROC:
        return _ask_ps("-A")
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return {pid: process for pid in pids if (process := look_up(pid))}


def look_up(pid: int) -> Process | None:
    if not PROC:
        return _ask_ps("-p", str(pid)).get(pid)
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) < 20:
        return None
    zombie = fields[0] in b"ZX" and int(fields[17]) <= 1  # else only its first thread has ended
    return Process(int(fields[1]), int(fields[3]), int(fields[19]) / _TICKS, zombie)


def is_alive(pid: int, seen: float) -> bool:
    process = look_up(pid)
    return process is not None and not process.zombie and process.born <= seen


def children(pid: int) -> list[int]:
    """Of a process with one thread."""
    try:
        return [int(child) for child in _read(f"/proc/{pid}/task/{pid}/children").split()]
    except OSError:
        return [child for child, process in table().items() if process.parent == pid]


def marker(pid: int) -> str | None:
    key = f"\0{MARKER}=".encode()
    if PROC:
        _, found, rest = (b"\0" + read(f"/proc/{pid}/environ")).partition(key)
        return rest.partition(b"\0")[0].decode("latin-1") if found else None
    return None


def is_relay(pid: int) -> bool:
    return read(f"/proc/{pid}/comm").strip() == _RELAY


def send(pid: int, seen: float, signal: int) -> bool:
    """Signal a process if it is still the one that was seen. False if that is not allowed."""
    try:
        if is_alive(pid, seen):
            os.kill(pid, signal)
    except ProcessLookupError:
        pass
    except PermissionError:
        return False
    return True


def become_subreaper() -> bool:
    """Have orphaned descendants become this process's children, where the system can."""
    return _prctl(_SET_CHILD_SUBREAPER, 1)


def become_relay() -> None:
    _prctl(_SET_NAME, _RELAY)


def _prctl(option: int, value: int | bytes) -> bool:
    try:
        import ctypes

        return PROC and bool(ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0)
    except (ImportError, OSError, AttributeError):
        return False


def read(path: str) -> bytes:
    """A file of /proc; nothing if it is gone or closed to us."""
    try:
        return _read(path)
    except OSError:
        return b""


def _read(path: str) -> bytes:
    """Takes half the time of `open`, and runs after each exit."""
    descriptor, blocks = os.open(path, os.O_RDONLY), []
    try:
        while block := os.read(descriptor, 16 * 1024):
            blocks.append(block)
        return b"".join(blocks)
    finally:
        os.close(descriptor)


def run(*command: str) -> str:
    import subprocess

    env = {"PATH": "/bin:/usr/bin:/sbin:/usr/sbin", "LC_ALL": "C"}
    return subprocess.run(command, capture_output=True, text=True, env=env, check=False).stdout


def _ask_ps(*selection: str) -> dict[int, Process]:
    found, now = {}, clock()
    columns = [word for name in ("pid", "ppid", "etime", "stat") for word in ("-o", f"{name}=")]
    for line in run("ps", *selection, *columns).splitlines():
        pid, parent, elapsed, state = line.split()
        parts = reversed(elapsed.replace("-", ":").split(":"))  # [[days-]hours:]minutes:seconds
        age = sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
        try:
            session = os.getsid(int(pid))
        except OSError:
            session = 0
        found[int(pid)] = Process(int(parent), session, now - age - 1, state.startswith("Z"))
    return found
