"""Call a Python function as a job"""

import os
import statistics
import subprocess
import sys
import time

import harness
import peers
import tools
from report import duration, times

TRIPS = 15
CALLS = 200
INTERPRETER = [sys.executable, "-c", "import cloudpickle"]


def _square():
    """A local function, so that every launcher pickles it by value, as it would a script's."""
    return lambda n: n * n


def _round_trip(call, trips=TRIPS):
    """The median, after a first call that loads the launcher."""
    seconds = []
    for n in range(trips + 1):
        began = time.perf_counter()
        tools.check(call(n) == n * n, "a call gave a wrong value")
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def _executor(pool, trips=TRIPS, calls=CALLS):
    """With fewer `calls`, their time is scaled up."""
    trip = _round_trip(lambda n: pool.submit(_square(), n).result(), trips)
    began = time.perf_counter()
    futures = [pool.submit(_square(), n) for n in range(calls)]
    tools.check([f.result() for f in futures] == [n * n for n in range(calls)], "wrong values")
    note = f" ({CALLS // calls} x {calls} calls)" if calls < CALLS else ""
    return {"trip": trip, "all": (time.perf_counter() - began) * CALLS / calls}, note


def floor():
    trip = _round_trip(lambda n: n * n + subprocess.call(INTERPRETER))
    began = time.perf_counter()
    for process in [subprocess.Popen(INTERPRETER) for _ in range(CALLS)]:
        tools.check(process.wait() == 0, "an interpreter failed")
    return {"trip": trip, "all": time.perf_counter() - began}


def ours():
    from asyncjobx.futures import Executor

    with Executor("local") as pool:
        return _executor(pool)[0]


def with_submitit():
    figures, note = _executor(peers.submitit_executor(), 5, CALLS // 10)
    return figures | {"note": note}


def with_executorlib():
    figures, note = _executor(peers.executorlib_executor(os.cpu_count()), 5, CALLS // 10)
    return figures | {"note": note}


def run(report):
    base, mine = harness.side_by_side(3, floor, ours)
    report.row("Python with cloudpickle", duration(base["trip"]))
    report.against_floor("One call's round trip", mine["trip"], base["trip"], 2)
    report.row(f"{CALLS} of those at once", duration(base["all"]))
    report.against_floor(f"{CALLS} calls", mine["all"], base["all"], 1.5)
    report.peers(
        lambda peer: (
            f"one call {times(peer['trip'], base['trip'])}; "
            f"{CALLS} calls {times(peer['all'], base['all'])}{peer['note']}"
        ),
        submitit=with_submitit,
        executorlib=with_executorlib,
    )
