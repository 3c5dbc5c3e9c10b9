"""The status of 1,000 Slurm jobs over SSH, against one `squeue` over an open connection.

usage: services/with slurm sshd -- .venv/bin/python benchmarks/slurm_status.py

The last line is JSON. `ours_s` is `runner.status` for all jobs at once, in a Runner that has asked
before. `first_s` is the same in a connected Runner that has not, and so reads every job's folder,
as it always does for running jobs. `commands` is the most scheduler commands that either took.
"""

import argparse
import asyncio
import os
import statistics
import time
import warnings
from pathlib import Path

import lab

from asyncjobx import AppDef, AppState, Resource, Role, Runner

RUNNING = 32  # the others are held, as every job's scripts share this machine's processors
SQUEUE = "squeue --me --noheader --states=all --format='%i|%T|%j'"
COMMANDS = ("squeue", "sacct", "scontrol", "sinfo", "sstat")
BUDGET = 25  # seconds, after which a busy machine makes do with fewer repeats
PAUSE = 0.6  # a Runner keeps 0.5 s between polls


async def submit(runner, jobs):
    role = Role("main", entrypoint="sleep", args=["900"], resource=Resource(1, 0, 64))
    app, held = AppDef("bench", [role]), {"sbatch_flags": ["--hold"]}
    handles = await asyncio.gather(
        *(runner.submit(app, "slurm", held if n >= RUNNING else {}) for n in range(jobs))
    )
    for handle in handles[:RUNNING]:
        while not has_started(await runner.status(handle)):
            await asyncio.sleep(PAUSE)
    return handles


def has_started(status):
    return status.roles[0].replicas[0].state is AppState.RUNNING


async def time_floor(connection, jobs):
    await asyncio.sleep(PAUSE)
    began = time.perf_counter()
    reply = await connection.run(SQUEUE, check=True)
    rows = [line.split("|") for line in reply.stdout.splitlines()]
    elapsed = time.perf_counter() - began
    assert len(rows) >= jobs
    return elapsed


async def time_ours(runner, handles):
    await asyncio.sleep(PAUSE)
    began = time.perf_counter()
    statuses = await asyncio.gather(*map(runner.status, handles))
    elapsed = time.perf_counter() - began
    expected = [AppState.RUNNING] * RUNNING + [AppState.PENDING] * (len(handles) - RUNNING)
    assert [(s.state, s.stale) for s in statuses] == [(state, False) for state in expected]
    return elapsed


async def time_first(config, home, handles):
    async with Runner(config, home) as runner:
        await runner.status(handles[0])
        return await time_ours(runner, handles)


async def count_commands(config, home, handles, shims):
    """Apart from the timing, since it puts a script before each command."""
    calls, profile = shims / "calls", Path(os.environ["ASYNCJOBX_TEST_SSH_HOME"], ".bashrc")
    shims.mkdir()
    for name in COMMANDS:
        script = f'#!/bin/sh\necho {name} >>{calls}\nPATH=${{PATH#*:}} exec {name} "$@"\n'
        (shims / name).write_text(script)
        (shims / name).chmod(0o755)
    profile.write_text(f"PATH={shims}:$PATH\n")
    counts = []
    try:
        async with Runner(config, home) as runner:
            for _ in range(2):
                calls.write_text("")
                await time_ours(runner, handles)
                counts.append(len(calls.read_text().split()))
    finally:
        profile.unlink()
    assert min(counts) > 0, "the commands were not counted"
    return max(counts)


async def measure(jobs, repeats):
    scratch = Path.cwd()
    with warnings.catch_warnings(action="ignore"):  # about ciphers that are not used here
        import asyncssh

    ssh_config, home = os.environ["ASYNCJOBX_TEST_SSH_CONFIG"], scratch / "home"
    options = {"host": "lab", "ssh_config": ssh_config, "job_dir": str(scratch / "jobs")}
    config = {"schedulers": {"slurm": options}}
    times = {"floor_s": [], "ours_s": [], "first_s": []}
    async with (
        asyncssh.connect("lab", config=[ssh_config], agent_path=None) as connection,
        Runner(config, home) as runner,
    ):
        try:
            began = time.perf_counter()
            handles = await submit(runner, jobs)
            print(f"submitted {jobs} jobs in {time.perf_counter() - began:.1f} s", flush=True)
            await time_ours(runner, handles)
            deadline = time.monotonic() + BUDGET
            for repeat in range(repeats):
                if repeat >= 3 and time.monotonic() > deadline:
                    break
                times["floor_s"].append(await time_floor(connection, jobs))
                times["ours_s"].append(await time_ours(runner, handles))
                times["first_s"].append(await time_first(config, home, handles))
            commands = await count_commands(config, home, handles, scratch / "shims")
        finally:
            await connection.run("scancel --me")
    medians = {name: round(statistics.median(values), 5) for name, values in times.items()}
    print(f"medians of {len(times['floor_s'])} repeats")
    for name, median in medians.items():
        print(f"{name:8} {median * 1000:7.1f} ms {median / medians['floor_s']:5.1f} x the floor")
    return {**medians, "commands": commands}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=11)
    arguments = parser.parse_args()
    lab.main(measure, ["slurm", "sshd"], arguments.jobs, arguments.repeats)


if __name__ == "__main__":
    main()
