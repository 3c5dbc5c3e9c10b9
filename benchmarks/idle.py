"""1,000 idle jobs with their logs followed, under `ulimit -n 1024`"""

import asyncio
import os
import resource
import subprocess
import threading
import time

import harness
import peers
import tools

JOBS = 1000
JOB = tools.then_hold("echo ready")
HELPERS = 7  # at least: two supervisors, their standbys, and a relay for every 480 jobs
WINDOW = 35  # seconds: long enough to take in one of the slow polls that repair missed events


def _reading(pid, cpu_before, seconds):
    return {
        "cpu": (tools.cpu_seconds(pid) - cpu_before) / seconds,
        "threads": tools.status_field("Threads", pid),
        "megabytes": tools.megabytes(pid),
    }


def _observe(pids, seconds):
    before = [tools.cpu_seconds(pid) for pid in pids]
    time.sleep(seconds)
    return [_reading(pid, cpu, seconds) for pid, cpu in zip(pids, before, strict=True)]


async def ours():
    """One Runner submits and follows. A `watch` command follows the same jobs meanwhile."""
    from asyncjobx import LogLine, Runner

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    async with Runner() as runner:
        with tools.closed_gate():
            handles = await tools.submit_all(runner, JOB, JOBS)
            async with runner.watch(handles, logs=True) as events:
                ready = set()
                while len(ready) < JOBS:
                    if isinstance(event := await anext(events), LogLine):
                        ready.add(event.handle)
                watch = await asyncio.to_thread(_start_watch)
                pids = [os.getpid(), watch.pid, *await asyncio.to_thread(tools.supervisor_pids)]
                sdk, command, *supervisors = await asyncio.to_thread(_observe, pids, WINDOW)
        await tools.wait_for_success(runner, handles)
    await asyncio.to_thread(watch.communicate)
    tools.check(watch.returncode == 0, "watch failed")
    tools.check(len(supervisors) >= HELPERS, "a supervisor, a standby or a relay is missing")
    return {
        "sdk": sdk,
        "watch": command,
        "supervisors": {key: sum(each[key] for each in supervisors) for key in sdk},
    }


def _start_watch():
    watch, ready = subprocess.Popen(["asyncjobx", "watch"], stdout=subprocess.PIPE), 0
    while ready < JOBS:
        tools.check(line := watch.stdout.readline(), "watch ended early")
        ready += line.endswith(b" ready\n")
    return watch


def _once_settled():
    time.sleep(1)
    return _observe([os.getpid()], 5)[0]


def with_torchx():
    """Its `wait` blocks, so each job gets a thread. Starting all would take it three minutes."""
    runner = peers.torchx_runner()
    with tools.closed_gate():
        handles = [peers.torchx_submit(runner, JOB) for _ in range(JOBS // 5)]
        waiters = [threading.Thread(target=runner.wait, args=[h], daemon=True) for h in handles]
        for waiter in waiters:
            waiter.start()
        figures = _once_settled()
        tools.check(all(waiter.is_alive() for waiter in waiters), "a job ended")
    return {**figures, "jobs": len(handles)}


def with_psij():
    executor = peers.psij_executor()  # it watches all its jobs, and calls back
    with tools.closed_gate():
        jobs = [peers.psij_submit(executor, JOB) for _ in range(JOBS)]
        figures = _once_settled()
    tools.check(all(job.wait().exit_code == 0 for job in jobs), "a job failed")
    return figures


def _describe(figures):
    return "{cpu:.2%} of a core, {threads} threads, {megabytes:.0f} MB".format(**figures)


def run(report):
    mine = harness.measure(ours)
    for who, key in (("asyncjobx, SDK", "sdk"), ("asyncjobx watch", "watch")):
        own = mine[key]
        cpu = own["cpu"] + mine["supervisors"]["cpu"]
        met = cpu < 0.01 and own["threads"] <= 8 and own["megabytes"] <= 60
        report.target(who, _describe(own), "1%, 8 threads, 60 MB", met)
    report.row("supervisors and relays", _describe(mine["supervisors"]))
    report.stall(mine)
    report.peers(
        lambda peer: f"{_describe(peer)}, for the status of {peer.get('jobs', JOBS):,} jobs",
        torchx=with_torchx,
        psij=with_psij,
        submitit="not run: it keeps two interpreters for each job",
    )
