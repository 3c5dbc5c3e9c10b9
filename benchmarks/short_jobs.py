"""2,000 `true` jobs, two at a time: `sweep -d --limit 2`, then `wait`"""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import harness
import tools
from report import duration, times

JOBS = 2000
AT_ONCE = 2
TRUE = shutil.which("true")


def floor(jobs=JOBS):
    began = time.perf_counter()
    for number in range(jobs + AT_ONCE):
        if number >= AT_ONCE:
            tools.check(os.wait()[1] == 0, "a job failed")
        if number < jobs:
            os.posix_spawn(TRUE, [TRUE, str(number)], os.environ)
    return {"seconds": time.perf_counter() - began}


def ours(jobs=JOBS):
    grid, began = f"n={','.join(map(str, range(jobs)))}", time.perf_counter()
    flags = "-d", "--id", "s", "--limit", str(AT_ONCE), "--over", grid
    tools.timed_command("asyncjobx", "sweep", *flags, "--", TRUE, "{n}")
    output = tools.timed_command("asyncjobx", "wait", "s").output
    seconds = time.perf_counter() - began
    tools.check(output.count("SUCCEEDED") == jobs, "a job is missing")
    return {"seconds": seconds}


def with_hyperqueue():
    """Its server listens on every address, so it gets a network that has only loopback."""
    isolated = "unshare", "--map-root-user", "--net", "--uts", sys.executable, "-c"
    code = "import short_jobs; print(short_jobs.hyperqueue_seconds())"
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    return {"seconds": float(subprocess.check_output([*isolated, code]).split()[-1])}


def hyperqueue_seconds():
    """Through its Python API. The start of its server and its worker is not in the time."""
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    ip = shutil.which("ip", path=f"/usr/sbin:/sbin:{os.defpath}")
    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    socket.sethostname("localhost")  # its clients connect to the host's name
    os.mkdir(server := os.path.abspath("server"))
    with LocalCluster(server, WorkerConfig(cores=AT_ONCE)) as cluster:
        client, job, began = cluster.client(), Job(), time.perf_counter()
        for number in range(JOBS):
            job.program([TRUE, str(number)])
        tools.check(client.wait_for_jobs([client.submit(job)]), "a job failed")
        return time.perf_counter() - began


def run(report):
    base, mine = harness.side_by_side(5, floor, ours)
    report.row("a posix_spawn loop", duration(base["seconds"]))
    report.against_floor("asyncjobx", mine["seconds"], base["seconds"], 2.5)
    report.peers(lambda peer: times(peer["seconds"], base["seconds"]), hyperqueue=with_hyperqueue)
