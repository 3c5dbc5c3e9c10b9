"""From a job's exit to its waiter, median"""

import os
import select
import statistics
import sys
import time
from pathlib import Path

import harness
import peers
import tools
from report import duration, times

JOBS = 25
# The job's last act is to note the time, on a clock that all processes share.
_SCRIPT = """
import posix, time
file = posix.open("exit", posix.O_WRONLY | posix.O_CREAT | posix.O_TRUNC)
time.sleep(0.05 + posix.urandom(1)[0] / 10000)
posix.write(file, b"%r" % time.monotonic())
posix._exit(0)
"""
JOB = [sys.executable, "-I", "-S", "-c", _SCRIPT]


def delay():
    now, note = time.monotonic(), Path("exit")
    exited = float(note.read_text())
    note.unlink()
    return now - exited


def _median(run_job, count=JOBS):
    delays = []
    for _ in range(count):
        tools.check(run_job(), "a job failed")
        delays.append(delay())
    return {"seconds": statistics.median(delays)}


def floor():
    def run_job():
        pid = os.posix_spawn(JOB[0], JOB, os.environ)
        descriptor = os.pidfd_open(pid)
        select.select([descriptor], [], [])
        os.close(descriptor)
        return os.waitpid(pid, 0)[1] == 0

    return _median(run_job)


async def ours():
    from asyncjobx import Runner

    delays = []
    async with Runner() as runner:
        for _ in range(JOBS):
            (await runner.wait(await runner.submit(tools.app(JOB)))).raise_for_status()
            delays.append(delay())
    return {"seconds": statistics.median(delays)}


def with_torchx():
    """It looks every 10 s by default, so a job that ends halfway between looks is the median."""
    job = ["sh", "-c", 'sleep 5; exec "$@"', "-", *JOB]
    with peers.torchx_runner() as runner:
        return _median(lambda: runner.wait(peers.torchx_submit(runner, job)).state == 4, 1)


def with_psij():
    executor = peers.psij_executor()
    return _median(lambda: peers.psij_submit(executor, JOB).wait().exit_code == 0)


def with_submitit():
    executor = peers.submitit_executor()
    return _median(lambda: peers.submitit_submit(executor, JOB).result() == 0, 3)


def run(report):
    base, mine = harness.side_by_side(3, floor, ours)
    report.row("pidfd", duration(base["seconds"]))
    report.against_floor("asyncjobx", mine["seconds"], base["seconds"], 4)
    report.stall(mine)
    report.peers(
        lambda peer: times(peer["seconds"], base["seconds"]),
        torchx=with_torchx,
        psij=with_psij,
        submitit=with_submitit,
    )
