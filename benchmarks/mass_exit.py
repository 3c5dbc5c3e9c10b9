"""The event loop's longest stall when 1,000 followed jobs end at once"""

import asyncio
import os
import resource

import harness
import tools
from report import duration

JOBS = 1000
JOB = tools.then_hold("echo ready")


async def floor():
    """It only reaps the jobs, so its stall is what they take from it by running."""
    loop, ended = asyncio.get_running_loop(), asyncio.Queue()

    def reap(descriptor, pid):
        loop.remove_reader(descriptor)
        os.close(descriptor)
        ended.put_nowait(os.waitpid(pid, 0)[1])

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tools.closed_gate():
        for _ in range(JOBS):
            pid = os.posix_spawnp(tools.HOLD[0], tools.HOLD, os.environ)
            loop.add_reader(descriptor := os.pidfd_open(pid), reap, descriptor, pid)
        await asyncio.sleep(1)
    tools.check(not any([await ended.get() for _ in range(JOBS)]), "a job failed")
    return {}


async def ours():
    from asyncjobx import AppState, LogLine, Runner, StatusChange

    async with Runner() as runner, runner.watch(logs=True) as events:
        with tools.closed_gate():
            for handle in await tools.submit_all(runner, JOB, JOBS):
                events.add(handle)
            lines = 0
            while lines < JOBS:
                lines += isinstance(await anext(events), LogLine)
            await asyncio.sleep(1)
        states = [event.status.state async for event in events if isinstance(event, StatusChange)]
    tools.check(states.count(AppState.SUCCEEDED) == JOBS, "a job failed")
    return {}


def run(report):
    def describe(figures):
        return f"{duration(figures['stall_let_go'])}, CPU {duration(figures['stall_let_go_cpu'])}"

    base, mine = harness.side_by_side(3, floor, ours)
    report.row("a pidfd for each job", describe(base))
    report.target("asyncjobx", describe(mine), "50 ms", mine["stall_let_go"] <= 0.05)
