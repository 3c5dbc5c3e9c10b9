"""On `ssh`: from a printed line to its follower, and from an exit to its waiter, medians"""

import shlex
import statistics
import subprocess
from pathlib import Path

import exit_latency
import lab
import line_latency
import tools
from report import duration, times

ROUNDS = 3
SERVICES = ["sshd"]


def _median(delays, count):
    tools.check(len(delays) == count, f"{len(delays)} of {count} came")
    return statistics.median(delays)


def floor():
    log = Path("log").resolve()
    log.write_text("ready\n")
    # `--pid` ends tail with its connection: $PPID is that connection's sshd.
    command = [*lab.ssh(), "lab", f"exec tail -f --pid=$PPID {log}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tail, log.open("ab") as out:
        tail.stdout.readline()
        with subprocess.Popen(line_latency.JOB, stdout=out):
            lines = (tail.stdout.readline() for _ in range(line_latency.LINES))
            delays = [line_latency.delay(line) for line in lines]
        tail.terminate()
    return _median(delays, line_latency.LINES)


def echo_after_exit():
    """The least that a waiter could do: a shell on the host runs the job and then prints a line."""
    loop = f"cd {Path.cwd()}; while read _; do {shlex.join(exit_latency.JOB)}; echo; done"
    pipes, delays = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}, []
    with subprocess.Popen([*lab.ssh(), "lab", loop], **pipes) as shell:
        for _ in range(exit_latency.JOBS):
            shell.stdin.write(b"\n")
            shell.stdout.read(1)
            delays.append(exit_latency.delay())
    return statistics.median(delays)


async def line(runner):
    handle = await runner.submit(tools.app(line_latency.JOB), "ssh")
    async with runner.logs(handle, follow=True) as lines:
        return _median([line_latency.delay(line.text) async for line in lines], line_latency.LINES)


async def exit_(runner):
    app = tools.app(["env", f"--chdir={Path.cwd()}", *exit_latency.JOB])
    delays = []
    for _ in range(exit_latency.JOBS):
        (await runner.wait(await runner.submit(app, "ssh"))).raise_for_status()
        delays.append(exit_latency.delay())
    return statistics.median(delays)


async def measure():
    async with lab.runner() as runner:
        rounds = [
            (floor(), await line(runner), echo_after_exit(), await exit_(runner))
            for _ in range(ROUNDS)
        ]
    medians = map(statistics.median, zip(*rounds, strict=True))
    return dict(zip(("floor", "line", "echo", "exit"), medians, strict=True))


def run(report):
    if figures := lab.figures(report, SERVICES, "ssh_latency.py"):
        report.row("tail -f through ssh", duration(figures["floor"]))
        report.against_floor("a line", figures["line"], figures["floor"], 3)
        report.against_floor("an exit", figures["exit"], figures["floor"], 3)
        report.row("`JOB; echo` through ssh", times(figures["echo"], figures["floor"]))


if __name__ == "__main__":
    lab.main(measure, SERVICES)
