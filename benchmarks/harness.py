"""Runs each measurement in a fresh process, with a temporary home and working directory.

A measurement is a function, plain or async, that returns its figures as a dict. It raises if the
work was not done. As a script, this file is that fresh process.
"""

import asyncio
import gc
import importlib
import inspect
import json
import os
import selectors
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
import tools

_TIMEOUT = 300
# An installed package has bytecode, and most programs buffer their output.
_DROPPED = ("PYTHON", "ASYNCJOBX_", "TORCHX")


class MeasurementError(Exception):
    pass


def measure(function, *arguments, python=sys.executable):
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)}
        env |= {"HOME": folder, "TMPDIR": folder, "ASYNCJOBX_HOME": f"{folder}/home"}
        env["PATH"] = f"{Path(python).parent}:{os.defpath}"
        call = json.dumps([function.__module__, function.__name__, arguments])
        log = Path(folder, "measurement.log")
        with log.open("w") as out:
            try:
                command = [python, Path(__file__).resolve(), call]
                subprocess.run(
                    command, cwd=folder, env=env, stdout=out, stderr=out, timeout=_TIMEOUT
                )
                return json.loads(Path(folder, "figures.json").read_text())
            except subprocess.TimeoutExpired:
                raise MeasurementError(f"not done in {_TIMEOUT} s") from None
            except FileNotFoundError:
                raise MeasurementError(log.read_text()[-2000:].strip() or "it died") from None


def side_by_side(rounds, *functions):
    """Each function's figures: medians, and the longest stall. They take turns, to share noise."""
    results = [[measure(function) for function in functions] for _ in range(rounds)]
    return [_summary(runs) for runs in zip(*results, strict=True)]


def measure_peer(peer, function):
    if problem := peers.install(peer):
        raise MeasurementError(problem)
    return measure(function, python=peers.PYTHON)


def _summary(runs):
    return {
        key: (max if key.startswith("stall") else statistics.median)(run[key] for run in runs)
        for key in runs[0]
    }


class _Stopwatch(selectors.DefaultSelector):
    """Times each turn of the event loop, and collections, which stop it from any thread.

    A task that ticks would find the same, but would keep an idle process busy.
    """

    def __init__(self):
        super().__init__()
        self.longest = dict.fromkeys(("stall", "stall_cpu", "stall_let_go", "stall_let_go_cpu"), 0)
        self._turn_began = self._collection_began = None

    def select(self, timeout=None):
        if self._turn_began:
            self._note(self._turn_began)
        try:
            return super().select(timeout)
        finally:
            self._turn_began = _now()

    def on_collection(self, phase, _info):
        if phase == "start":
            self._collection_began = _now()
        else:
            self._note(self._collection_began)

    def _note(self, began):
        name, longest = began[0], self.longest
        longest[name] = max(longest[name], time.perf_counter() - began[1])
        longest[f"{name}_cpu"] = max(longest[f"{name}_cpu"], time.thread_time() - began[2])


def _now():
    # Once the gate is open, all the held jobs run at once and take the processors.
    name = "stall_let_go" if tools.gate_opened.is_set() else "stall"
    return name, time.perf_counter(), time.thread_time()


def _main():
    module, name, arguments = json.loads(sys.argv[1])
    figures = getattr(importlib.import_module(module), name)(*arguments)
    if inspect.iscoroutine(figures):
        # Programs import before they start their loop.
        from asyncjobx import Runner  # noqa: F401

        stopwatch = _Stopwatch()
        gc.callbacks.append(stopwatch.on_collection)
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(stopwatch)) as runner:
            figures = runner.run(figures)
        figures |= stopwatch.longest
        figures["stall_of_all"] = max(figures["stall"], figures["stall_let_go"])
    Path("figures.json").write_text(json.dumps(figures))
    os._exit(0)  # a peer may take a minute to close


if __name__ == "__main__":
    _main()
