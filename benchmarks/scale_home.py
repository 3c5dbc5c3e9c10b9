"""`watch` and `list` with 10,000 and 100,000 ended apps in the home"""

import asyncio
import json
import os
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import tools
from report import duration

SIZES = (10_000, 100_000)
KINDS = ("local", "remote")
TRIALS = 100  # in each sweep
ROUNDS = 5
LIST_LIMIT = 6  # a third of the 18 x that it took when it read every record


async def _run_one(kind, app_id):
    from asyncjobx import Runner
    from asyncjobx.testing import FakeScheduler

    fake = FakeScheduler()
    fake.on_submit = lambda job: job.finish()
    async with Runner(plugins=[fake]) as runner:
        scheduler = "local" if kind == "local" else "fake"
        handle = await runner.submit(tools.app(["true"]), scheduler, app_id=app_id)
        await tools.wait_for_success(runner, [handle])


def _place():
    from asyncjobx.home.layout import Home, default_home

    home = Home(default_home())
    return home, home.places()[0]


def _app_id(number):
    return f"sweep{number // TRIALS}-{number % TRIALS}"


def _fill_home(kind, size):
    """Copies of one real run's record, as running them all would take minutes."""
    asyncio.run(_run_one(kind, _app_id(0)))
    home, place = _place()
    folder = home.folder(place)
    records = {path.name: path.read_text() for path in (folder / _app_id(0)).iterdir()}
    for app_id in map(_app_id, range(1, size)):
        os.mkdir(f"{folder}/{app_id}")
        for name, text in records.items():
            Path(f"{folder}/{app_id}/{name}").write_text(text.replace(_app_id(0), app_id))


def _record_sweeps(size):
    from asyncjobx.home.sweeps import Sweeps, Trial

    sweeps = Sweeps(*_place())
    for first in range(0, size, TRIALS):
        trials = [Trial(f"{n}", _app_id(first + n), "job", {"n": f"{n}"}) for n in range(TRIALS)]
        sweeps.end(sweeps.begin(f"sweep{first // TRIALS}", trials, "run it again"))


def _elsewhere(function, *arguments):
    """A command's peak memory is never less than that of this process."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def _command(home, *words, expect=""):
    return tools.timed_command("env", f"ASYNCJOBX_HOME={home}", "asyncjobx", *words, expect=expect)


def _watch(home):
    return _command(home, "watch", expect="No app is unfinished").seconds


def _watch_forever(home):
    """Until it shows the one running app."""
    command = ["env", f"ASYNCJOBX_HOME={home}", "asyncjobx", "watch", "--forever"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        line, seconds = process.stdout.readline(), time.perf_counter() - began
        process.kill()
    tools.check(b"RUNNING" in line, f"watch --forever gave {line!r}")
    return seconds


def _medians(rounds, *timers):
    times = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def _starts(home):
    """For each command, its time in the home and in one that has no ended app."""
    figures = {"watch": _medians(ROUNDS, lambda: _watch(home), lambda: _watch("empty"))}
    with tools.closed_gate():
        held = {h: _command(h, "run", "-d", "--", *tools.HOLD).output for h in (home, "empty")}
        forever = _medians(ROUNDS, lambda: _watch_forever(home), lambda: _watch_forever("empty"))
    for where, output in held.items():
        handle = next(word for word in output.split() if word.startswith("local://"))
        _command(where, "delete", handle)
    return figures | {"watch --forever": forever}


def _lists(home, size):
    """The time for each app: that of `list`, and the floor's."""

    def listing(where, lines):
        done = _command(where, "list")
        tools.check(done.output.count("SUCCEEDED") == lines, "apps are missing")
        return done.seconds

    def floor():
        began = time.perf_counter()
        with open("lines") as lines:
            tools.check(sum(1 for _ in map(json.loads, lines)) == size, "lines are missing")
        return time.perf_counter() - began

    timers = lambda: listing(home, size), lambda: listing("empty", 0), floor
    full, empty, parsed = _medians(ROUNDS if size <= 10_000 else 1, *timers)
    return (full - empty) / size, parsed / size


def ours(kind, size):
    home = os.environ["ASYNCJOBX_HOME"]
    _elsewhere(_fill_home, kind, size)
    figures = {"": _starts(home)}
    first = _command(home, "list")
    line = _command(home, "list", "--json", _app_id(0)).output
    tools.check(json.loads(line)["state"] == "SUCCEEDED", line)
    with open("lines", "w") as lines:
        lines.writelines([line] * size)
    figures[""]["list"] = _lists(home, size)
    _elsewhere(_record_sweeps, size)
    figures[" trials"] = _starts(home) | {"list": _lists(home, size)}
    return {"rows": figures, "first": first[:2]}


def run(report):
    for size in SIZES:
        for kind in KINDS:
            figures = harness.measure(ours, kind, size)
            for suffix, rows in figures["rows"].items():
                apps = f"{size:,} {kind}{suffix}"
                for command in ("watch", "watch --forever"):
                    report.against_floor(f"{command}, {apps} ", *rows[command], 1.5)
                each, floor = rows["list"]
                text = f"{each * 1e6:.0f} us an app, {each / floor:.1f} x the floor"
                report.target(f"list, {apps} ", text, f"{LIST_LIMIT} x", each <= LIST_LIMIT * floor)
            seconds, megabytes = figures["first"]
            report.row("  the first list", f"{duration(seconds)}, {megabytes:.0f} MB")
