"""Inspects and signals this host's processes: through /proc, or `ps` where there is none.

A process is known by its pid and a time at which it was seen. A later one with that pid was born
after that time, so the two are never confused.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable

_SET_PDEATHSIG, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36

PROC = os.path.exists("/proc/self/stat")
RESOLUTION = 0.011 if PROC else 2.0
"""By how much `Process.born` may be early."""
_BOOT_CLOCK: int = getattr(time, "CLOCK_BOOTTIME", 0)
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_TICKS = os.sysconf("SC_CLK_TCK")


class Process:
    __slots__ = ("born", "parent", "session", "zombie")

    def __init__(self, parent: int, session: int, born: float, zombie: bool) -> None:
        self.parent = parent
        self.session = session
        self.born = born
        self.zombie = zombie


class ProcessTree:
    """The only child that this process started, and all that descend from it.

    Call `become_subreaper` first, and start the child in a session of its own.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.code: int | None = None
        """The child's exit code, once `reap` has seen it. A signal is a negative code."""

    def reap(self) -> bool:
        """Collect the processes that have ended. Returns whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def stop(self, grace_period: float) -> None:
        """Send SIGTERM, then SIGKILL after the grace period, and wait until all have ended."""
        if self.reap():
            self._signal(signal.SIGTERM)
        deadline = clock() + grace_period
        while self.reap():
            if clock() > deadline:
                self._signal(signal.SIGKILL)
            time.sleep(0.02)

    def _signal(self, number: int) -> None:
        if not PROC:  # orphans go to init there, so only their group leads to them
            signal_group(self.pid, number)
            return
        snapshot, seen = table(), clock()
        by_parent = children_by_parent(snapshot)
        found = subtrees(by_parent, by_parent.get(os.getpid(), ()))
        for pid in sorted(found, key=lambda pid: snapshot[pid].born):
            send(pid, seen, number)


def clock() -> float:
    """Seconds, on the clock of `Process.born`. All processes of one boot share it."""
    return time.clock_gettime(_BOOT_CLOCK) if PROC else time.time()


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
    """The children of a process that has one thread."""
    if PROC and _LISTS_CHILDREN:
        return [int(child) for child in read(f"/proc/{pid}/task/{pid}/children").split()]
    return children_by_parent(table()).get(pid, [])


def children_by_parent(snapshot: dict[int, Process]) -> dict[int, list[int]]:
    by_parent: dict[int, list[int]] = {}
    for pid, process in snapshot.items():
        by_parent.setdefault(process.parent, []).append(pid)
    return by_parent


def subtrees(
    by_parent: dict[int, list[int]],
    roots: Iterable[int],
    skip: Callable[[int], bool] = lambda _: False,
) -> set[int]:
    """The roots and their descendants, without the branches whose top is to be skipped."""
    found: set[int] = set()
    pending = list(roots)
    while pending:
        if (pid := pending.pop()) not in found and not skip(pid):
            found.add(pid)
            pending += by_parent.get(pid, ())
    return found


def variable(pid: int, name: str) -> str | None:
    """A variable that a process was started with. None without /proc, or for a zombie."""
    environment = read(f"/proc/{pid}/environ") if PROC else b""
    _, found, rest = (b"\0" + environment).partition(f"\0{name}=".encode())
    return rest.partition(b"\0")[0].decode("latin-1") if found else None


def name_of(pid: int) -> bytes:
    return read(f"/proc/{pid}/comm").strip()


def send(pid: int, seen: float, number: int) -> bool:
    """Signal a process if it is still the one that was seen. False if that is not allowed."""
    try:
        if is_alive(pid, seen):
            os.kill(pid, number)
    except ProcessLookupError:
        pass
    except PermissionError:
        return False
    return True


def signal_group(group: int, number: int) -> bool:
    """Returns whether the signal reached any process."""
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


def become_subreaper() -> bool:
    """Have orphaned descendants become this process's children, where the system can."""
    return _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """Have this process killed when its parent ends, where the system can. Fits `preexec_fn`."""
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)


def set_name(name: bytes) -> None:
    """Set the name that `ps` and `name_of` show, of at most 15 bytes."""
    _prctl(_SET_NAME, name)


def _prctl(option: int, value: int | bytes) -> bool:
    try:
        import ctypes

        return PROC and bool(ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0)
    except (ImportError, OSError, AttributeError):
        return False


def read(path: str) -> bytes:
    """A file of /proc; empty if it is gone or we may not read it."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # `open` takes twice as long, after every exit
        try:
            return b"".join(iter(lambda: os.read(descriptor, 16 * 1024), b""))
        finally:
            os.close(descriptor)
    except OSError:
        return b""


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
