"""`asyncjobx ui` in a terminal, with 10,000 apps and with a log of 3 GB

The key that is timed is `s`, which sorts the whole list again. Its time runs until an emulated
terminal shows the new order, so it includes the emulator's own.
"""

import asyncio
import contextlib
import itertools
import os
import select
import statistics
import subprocess
import termios
import time

import harness
import pyte
import tools
from report import duration

LINE = "step 123456  loss 0.123456  lr 0.0001  grad_norm 1.2345  tokens/s 123456"


class Terminal:
    def __init__(self, *words):
        self._ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (40, 160))
        self._screen = pyte.Screen(160, 40)
        self._stream = pyte.ByteStream(self._screen)
        self._orders = itertools.cycle(["id", "state", "run time", "newest"])
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        env = {**os.environ, "TERM": "xterm-256color", "COLUMNS": "160", "LINES": "40"}
        self._process = subprocess.Popen(
            ["asyncjobx", "ui", *words], env=env, start_new_session=True, **streams
        )
        os.close(theirs)

    def close(self):
        self._process.kill()
        self._process.wait()

    def shows(self, text):
        return text in "\n".join(self._screen.display)

    def press(self, keys, expect):
        """The seconds until the screen shows `expect`."""
        began = time.perf_counter()
        os.write(self._ours, keys.encode())
        while not self.shows(expect):
            tools.check(time.perf_counter() < began + 200, "\n".join(self._screen.display))
            self._read(1)
        return time.perf_counter() - began

    def sort_until(self, is_done):
        """Presses `s` twice a second, and gives the figures."""
        times, costs, pid = [], [], self._process.pid
        while len(times) < 12 or not is_done():
            before = tools.cpu_seconds(pid)
            times.append(self.press("s", f" by {next(self._orders)} "))
            costs.append(tools.cpu_seconds(pid) - before)
            rested = time.monotonic() + 0.5
            while (left := rested - time.monotonic()) > 0:
                self._read(left)
        return {
            "median": statistics.median(times),
            "longest": max(times),
            "cpu": statistics.median(costs),
            "most_cpu": max(costs),
            "megabytes": tools.megabytes(pid, peak=True),
        }

    def _read(self, timeout):
        while select.select([self._ours], [], [], timeout)[0]:
            self._stream.feed(os.read(self._ours, 1 << 16))
            timeout = 0


async def _run_apps(count):
    from asyncjobx import Runner

    async with Runner() as runner, runner.map([tools.app(["true"])] * count, limit=200) as results:
        async for _, status in results:
            status.raise_for_status()


def time_keys(count):
    with contextlib.closing(Terminal()) as terminal:
        start = terminal.press("", f"{count:,} apps")
        until = time.monotonic() + 70  # long enough for a second listing of the home
        return {"start": start, **terminal.sort_until(lambda: time.monotonic() > until)}


def many_apps(count):
    asyncio.run(_run_apps(count))
    return time_keys(count)


def search_log():
    with contextlib.closing(Terminal("huge")) as terminal:
        start, began = terminal.press("", "THE END"), time.perf_counter()
        terminal.press("\t/", "Search")
        terminal.press("NEEDLE\r", "searching")
        terminal.press("\t", "/ filter")
        figures = terminal.sort_until(lambda: not terminal.shows("searching"))
        tools.check(terminal.shows("whole log: 1 line"), "the search missed its line")
        return {"start": start, "search": time.perf_counter() - began, **figures}


def huge_log():
    script = f"echo NEEDLE; yes '{LINE}' | head -c 3GB; echo; echo THE END"
    tools.timed_command("asyncjobx", "run", "-d", "--id", "huge", "--", "sh", "-c", script)
    tools.timed_command("asyncjobx", "wait", "huge")
    return search_log()


def _describe(figures):
    return (
        f"opens in {duration(figures['start'])}; a key takes {duration(figures['median'])}, "
        f"at most {duration(figures['longest'])} (of the UI's processor time, "
        f"{duration(figures['cpu'])} and {duration(figures['most_cpu'])}); "
        f"{figures['megabytes']:.0f} MB"
    )


def run(report):
    few, many = harness.measure(many_apps, 10), harness.measure(many_apps, 10_000)
    log = harness.measure(huge_log)
    report.row("10 apps", _describe(few))
    report.target("10,000 apps", _describe(many), "3 x a key", many["median"] <= 3 * few["median"])
    met = log["megabytes"] <= 1.5 * few["megabytes"]
    report.target("searching 3 GB", _describe(log), "1.5 x the memory", met)
    report.row("  the whole search", duration(log["search"]))
