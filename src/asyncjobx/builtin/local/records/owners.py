"""Who runs an app: a supervisor and its standby, on one host and boot."""

from __future__ import annotations

import fcntl
import os
import signal

from asyncjobx.builtin.local.records.state import Record
from asyncjobx.gang import processes

LOCKS = ".supervisors"
MARKER = "ASYNCJOBX_LOCAL_RUN"
"""A variable that tells which attempt a process descends from, wherever it has moved."""
SUPERVISOR = "supervisor:"
"""How the marker of a supervisor starts. A supervisor that a job started outlives that job."""
CANCEL_SIGNAL = signal.SIGURG  # ignored by default, so it cannot harm another process


def marker_of(pid: int) -> str | None:
    return processes.variable(pid, MARKER)


def this_host() -> Record:
    if not processes.PROC:
        boot = processes.run("sysctl", "-n", "kern.bootsessionuuid").strip()
        return {"host": os.uname().nodename, "boot": boot, "pid_namespace": ""}
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    boot = processes.read("/proc/sys/kernel/random/boot_id").decode().strip()
    return {"host": os.uname().nodename, "boot": boot, "pid_namespace": namespace}


def is_here(owner: Record, here: Record) -> bool:
    """Whether the owner ran on this host. A container has its own name, but the host's boot id."""
    return bool(owner["host"] == here["host"] or (here["boot"] and owner["boot"] == here["boot"]))


def shares_pids(owner: Record, here: Record) -> bool:
    same = owner["boot"] == here["boot"] and owner["pid_namespace"] == here["pid_namespace"]
    return same and is_here(owner, here)


def lock_path(directory: str, owner_id: str) -> str:
    return f"{directory}/{LOCKS}/{os.path.basename(owner_id)}"


def hold_lock(descriptor: int) -> None:
    """Lock the file until the descriptor is closed, if the file system has locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:
        return


def is_gone(directory: str, owner: Record, here: Record) -> bool:
    """True only when it is certain that supervisor and standby have both ended."""
    if not is_here(owner, here):
        return False
    try:
        with open(lock_path(directory, owner["id"]), "rb", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        unlocked = True
    except BlockingIOError:
        return False
    except OSError as error:
        unlocked = isinstance(error, FileNotFoundError)
    if shares_pids(owner, here):
        return not any(processes.is_alive(pid, owner["clock"]) for pid in owner["pids"])
    return unlocked or bool(owner["boot"] != here["boot"])


def wake(owner: Record, here: Record) -> None:
    """Have the owner look for cancel requests now, and not at its next round."""
    if shares_pids(owner, here):
        for pid in owner["pids"]:
            processes.send(pid, owner["clock"], CANCEL_SIGNAL)


def check(owner: Record) -> None:
    """Raises `ValueError` or the like unless the record is fit for this module."""
    texts = owner["id"] + owner["host"] + owner["boot"] + owner["pid_namespace"]
    if "\0" in texts or not (owner["id"].isalnum() and owner["clock"] >= 0):
        raise ValueError("a malformed owner")
    if not all(type(pid) is int and 0 < pid < 2**31 for pid in owner["pids"]):
        raise ValueError("a malformed pid")
