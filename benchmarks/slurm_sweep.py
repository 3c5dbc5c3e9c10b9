"""Submit a Slurm sweep of 1,000 trials

Both run on the login node, as submitit must, and hold their array, so that no trial starts.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import lab
import peers
import tools
from report import duration

TRIALS = 1000
ROUNDS = 3
SERVICES = ["slurm"]


def _check_and_cancel():
    queue = ["squeue", "--me", "--array", "--noheader", "--format=%F"]
    arrays = subprocess.check_output(queue).split()
    subprocess.run(["scancel", "--me"], check=True)
    tools.check(len(arrays) == TRIALS and len(set(arrays)) == 1, "it is not one whole array")


async def ours():
    apps = [tools.app(["echo", str(number)]) for number in range(TRIALS)]
    async with lab.runner(over_ssh=False) as runner:
        await runner.list("slurm")  # as for submitit, imports are not timed
        began, cfg = time.perf_counter(), {"sbatch_flags": ["--hold"]}
        async with runner.map(apps, "slurm", cfg, id_prefix="sweep", wait=False) as stream:
            statuses = [status async for _, status in stream]
        seconds = time.perf_counter() - began
    tools.check(len({status.native_id for status in statuses}) == TRIALS, "jobs are missing")
    _check_and_cancel()
    return seconds


def with_submitit():
    import submitit

    executor = submitit.SlurmExecutor("logs")
    executor.update_parameters(additional_parameters={"hold": True})
    began = time.perf_counter()
    jobs = executor.map_array(print, range(TRIALS))
    seconds = time.perf_counter() - began
    tools.check(len({job.job_id for job in jobs}) == TRIALS, "jobs are missing")
    _check_and_cancel()
    return seconds


def _time_submitit():
    code = f"import sys; sys.path[0] = {sys.path[0]!r}; from slurm_sweep import with_submitit as f"
    return float(subprocess.check_output([peers.PYTHON, "-c", f"{code}; print(f())"]))


async def measure(peer=None):
    times = {"ours": [], "submitit": []}
    for _ in range(ROUNDS):
        with contextlib.chdir(tempfile.mkdtemp(dir=".")):  # without the jobs of earlier rounds
            times["ours"].append(await ours())
            times["submitit"] += [_time_submitit()] if peer else []
    return {who: statistics.median(seconds) for who, seconds in times.items() if seconds}


def run(report):
    problem = peers.install("submitit")
    if figures := lab.figures(report, SERVICES, "slurm_sweep.py", "" if problem else "submitit"):
        mine, theirs = figures["ours"], figures.get("submitit")
        if problem:
            report.row("asyncjobx", duration(mine))
            report.leave_out("submitit", f"no result: {problem}")
            return
        report.row("submitit's map_array", duration(theirs))
        text = f"{duration(mine):<12}{mine / theirs:.2f} x submitit"
        report.target("asyncjobx", text, "quicker", mine < theirs)


if __name__ == "__main__":
    lab.main(measure, SERVICES, *sys.argv[1:])
