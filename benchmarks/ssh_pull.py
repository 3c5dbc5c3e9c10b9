"""`pull` of 1 GB, and of 10,000 files of 1 kB, over SSH

Every copy starts with no connection, so its login is in the time, and goes into an empty folder.
"""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import lab
import tools
from report import duration

ROUNDS = 3
SERVICES = ["slurm", "sshd"]
SCHEDULERS = ("slurm", "ssh")
WORK = {"1 GB": (1, 10**9), "10,000 small files": (10_000, 1000)}
_WRITE = """
import os, random, sys
count, size = map(int, sys.argv[1:])
for number in range(count):
    folder = f"{os.environ['ASYNCJOBX_OUTPUT_DIR']}/{number // 100}"
    os.makedirs(folder, exist_ok=True)
    block = random.Random(number).randbytes(min(size, 10**6))
    with open(f"{folder}/{number}", "wb") as file:
        file.writelines([block] * (size // len(block)))
"""


async def rsync(status):
    source = f"lab:{status.output_dir}/"
    subprocess.run(["rsync", "-a", "-e", shlex.join(lab.ssh()), source, "to/copy"], check=True)


async def tar(status):
    send = shlex.join([*lab.ssh(), "lab", f"tar -cf - -C {status.output_dir} ."])
    subprocess.run(["sh", "-c", f"mkdir to/copy && {send} | tar -xf - -C to/copy"], check=True)


async def pull(status):
    async with lab.runner() as runner:
        os.rename(await runner.pull(status.handle, "to"), "to/copy")


async def _time(copy, status):
    Path("to").mkdir()
    began = time.perf_counter()
    await copy(status)
    seconds = time.perf_counter() - began
    same = subprocess.run(["diff", "-rq", status.output_dir, "to/copy"], check=False)
    tools.check(same.returncode == 0, f"the copy of {copy.__name__} differs")
    shutil.rmtree("to")
    return seconds


async def _measure(count, size):
    app, ends = tools.app([sys.executable, "-c", _WRITE, str(count), str(size)]), {}
    async with lab.runner() as runner:
        for name in SCHEDULERS:
            ends[name] = await runner.wait(await runner.submit(app, name))
            ends[name].raise_for_status()
    os.sync()  # or the first copies would compete with the writing of their source
    copies = {"rsync": (rsync, ends["ssh"]), "tar": (tar, ends["ssh"])}
    copies |= {name: (pull, ends[name]) for name in SCHEDULERS}
    rounds = [{who: await _time(*copy) for who, copy in copies.items()} for _ in range(ROUNDS)]
    return {who: statistics.median(times[who] for times in rounds) for who in copies}


async def measure(*names):
    return {name: await _measure(*WORK[name]) for name in names or WORK}


def run(report):
    for work, times in (lab.figures(report, SERVICES, "ssh_pull.py") or {}).items():
        report.row(work, f"rsync {duration(times['rsync'])}, tar {duration(times['tar'])}")
        for name in SCHEDULERS:
            floor = min(times["rsync"], times["tar"])
            report.against_floor(f"  {name}, {work.split(' ')[-1]}", times[name], floor, 1.5)


if __name__ == "__main__":
    lab.main(measure, SERVICES, *sys.argv[1:])
