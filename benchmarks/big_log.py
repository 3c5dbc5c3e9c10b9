"""`log --last 10` of a 5 GB log

The file is sparse but for its last 100,000 lines. Reading the hole would take seconds.
"""

import os
import statistics
from pathlib import Path

import harness
import tools
from report import duration

FIRST_LINES = {"small": 99_991, "large": 1}
HOLE = 5 * 10**9


def _put_hole_before(app_id):
    [log] = Path(os.environ["ASYNCJOBX_HOME"]).glob(f"apps/**/{app_id}/*.stdout")
    lines = log.read_bytes()
    with log.open("wb") as file:
        file.seek(HOLE)
        file.write(lines)


def _tail(app_id):
    done = tools.timed_command("asyncjobx", "log", "--raw", "--last", "10", app_id)
    last = [str(number) for number in range(99_991, 100_001)]
    tools.check(done.output.split() == last, f"it printed {done.output[:100]!r}")
    return done.seconds


def ours():
    for app_id, first in FIRST_LINES.items():
        command = "seq", str(first), "100000"
        tools.timed_command("asyncjobx", "run", "-d", "--id", app_id, "--", *command)
        tools.timed_command("asyncjobx", "wait", app_id)
    _put_hole_before("large")
    rounds = [{app_id: _tail(app_id) for app_id in FIRST_LINES} for _ in range(7)]
    return {app_id: statistics.median(each[app_id] for each in rounds) for app_id in FIRST_LINES}


def run(report):
    figures = harness.measure(ours)
    report.row("a log of 10 lines", duration(figures["small"]))
    met = figures["large"] <= 1.5 * figures["small"]
    report.target("a log of 5 GB", duration(figures["large"]), "1.5 x that", met)
