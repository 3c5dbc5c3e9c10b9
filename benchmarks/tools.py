"""What the measurements share: jobs, and readings of processes. Linux only."""

import asyncio
import contextlib
import fcntl
import os
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple


def check(condition, problem):
    if not condition:
        raise RuntimeError(f"the work was not done: {problem}")


def app(command):
    from asyncjobx import AppDef, Role

    return AppDef("job", [Role("main", entrypoint=command[0], args=command[1:])])


async def submit_all(runner, command, count):
    return await asyncio.gather(*(runner.submit(app(command)) for _ in range(count)))


async def wait_for_success(runner, handles):
    for status in await asyncio.gather(*map(runner.wait, handles)):
        status.raise_for_status()


HOLD = ["flock", "--shared", "gate", "true"]
"""A command that uses no processor until the gate opens, at the latest when this process ends."""


def then_hold(script):
    return ["sh", "-c", f"{script}; exec {' '.join(HOLD)}"]


gate_opened = threading.Event()


@contextlib.contextmanager
def closed_gate():
    with open("gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        yield
        # Another process lets go of the lock. The call that wakes a thousand jobs returns only
        # once they have run, and here that would count as a stall of the event loop.
        subprocess.Popen(["sleep", "0.1"], pass_fds=[gate.fileno()])
        gate_opened.set()


class Finished(NamedTuple):
    seconds: float
    megabytes: float
    """The peak, but no less than that of this process: the kernel counts from before the exec."""
    output: str


COSTS = ("seconds", "megabytes")


def timed_command(*command, expect=""):
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    check(status == 0 and expect in output, f"{command} gave {output[-500:]!r}")
    return Finished(seconds, usage.ru_maxrss * 1024 / 1e6, output)


def status_field(name, pid="self"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def megabytes(pid="self", *, peak=False):
    return status_field("VmHWM" if peak else "VmRSS", pid) * 1024 / 1e6


def cpu_seconds(pid):
    """Of all its threads, to the nanosecond. This is the number that clock_getcpuclockid gives."""
    return time.clock_gettime(~pid << 3 | 2)


def supervisor_pids():
    """The supervisor, standby and relays of this measurement's home, which their arguments name."""
    mark, pids = f"\0{os.environ['ASYNCJOBX_HOME']}/apps/".encode(), []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if mark in Path(f"/proc/{name}/cmdline").read_bytes():
                pids.append(int(name))
    return pids
