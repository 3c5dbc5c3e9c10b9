"""Apps that wait in the queue on `local`, with nobody attached"""

import os
import time
from pathlib import Path

import harness
import tools

COMMANDS = 200
WINDOW = 60  # seconds: about the time between two rounds of one of 200 supervisors


def waiting(commands, window):
    """One job has the only GPU, and each command queues another. `nvidia-smi` is a script."""
    program = Path("nvidia-smi")
    program.write_text('#!/bin/sh\n[ "$1" = -L ] && echo "GPU 0: X" || echo "0, 0, 1000"\n')
    program.chmod(0o755)
    os.environ["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    with tools.closed_gate():
        for number in range(commands + 1):
            run = "asyncjobx", "run", "-d", "--gpus", "1", "--id", f"q{number}"
            tools.timed_command(*run, "--", *tools.HOLD)
        listing = tools.timed_command("asyncjobx", "list").output
        tools.check(listing.count("PENDING") == commands, "the apps are not queued")
        pids = tools.supervisor_pids()
        tools.check(len(pids) >= 2 * (commands + 1), "a supervisor or a standby is missing")
        before = sum(map(tools.cpu_seconds, pids))
        time.sleep(window)
        cpu = (sum(map(tools.cpu_seconds, pids)) - before) / window
        megabytes = sum(map(_shared_out_megabytes, pids))
    tools.timed_command("asyncjobx", "wait", "q*")
    return {"cpu": cpu, "megabytes": megabytes}


def _shared_out_megabytes(pid):
    """With each page divided among the processes that share it."""
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 977


def run(report, commands=COMMANDS, window=WINDOW):
    idle = harness.measure(waiting, commands, window)
    text = "{cpu:.2%} of a core, {megabytes:,.0f} MB".format(**idle)
    report.target(f"{commands} commands' apps", text, "1%", idle["cpu"] < 0.01)
