"""From a printed line to its follower, median"""

import asyncio
import ctypes
import os
import statistics
import subprocess
import sys
import time

import harness
import peers
import tools
from report import duration, times

LINES = 100
_SCRIPT = f"""
import posix, time
time.sleep(0.2)
for _ in range({LINES}):
    time.sleep(0.02)
    posix.write(1, b"%r\\n" % time.monotonic())
"""
JOB = [sys.executable, "-I", "-S", "-c", _SCRIPT]
NO_FOLLOW = "cannot follow a log"


def delay(line):
    return time.monotonic() - float(line)


def _median(delays):
    tools.check(len(delays) == LINES, f"{len(delays)} lines came")
    return {"seconds": statistics.median(delays)}


def floor():
    libc, delays, modify = ctypes.CDLL(None), [], 0x2
    with open("log", "ab") as out, open("log", "rb", buffering=0) as log:
        events = libc.inotify_init()
        libc.inotify_add_watch(events, b"log", modify)
        with subprocess.Popen(JOB, stdout=out):
            while len(delays) < LINES:
                os.read(events, 4096)
                delays += map(delay, log.read(65536).splitlines())
    return _median(delays)


async def ours():
    from asyncjobx import Runner

    async with Runner() as runner:
        handle = await runner.submit(tools.app(JOB))
        async with runner.logs(handle, follow=True) as lines:
            return _median([delay(line.text) async for line in lines])


def on_a_plain_loop():
    """Without the harness's timing of each turn, which would show in so short a delay."""
    return asyncio.run(ours())


def with_torchx():
    with peers.torchx_runner() as runner:
        lines = runner.log_lines(peers.torchx_submit(runner, JOB), "main", should_tail=True)
        return _median([delay(line) for line in lines])


def run(report):
    base, mine = harness.side_by_side(3, floor, on_a_plain_loop)
    report.row("inotify", duration(base["seconds"]))
    report.against_floor("asyncjobx", mine["seconds"], base["seconds"], 4)
    report.stall(harness.measure(ours))
    report.peers(
        lambda peer: times(peer["seconds"], base["seconds"]),
        torchx=with_torchx,
        psij=NO_FOLLOW,
        submitit=NO_FOLLOW,
    )
