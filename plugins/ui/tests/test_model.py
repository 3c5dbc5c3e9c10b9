import asyncio

import pytest
from asyncjobx_ui.model import logs
from asyncjobx_ui.model.results import Cell, Result, sort_results
from asyncjobx_ui.model.rows import by_cause
from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.widgets.plot import scatter

from asyncjobx import AppState, AppStatus, Reason

OOM = "torch.OutOfMemoryError: CUDA out of memory"
CAUSES = {
    OOM: [
        f"w[0] exited with code 1: {OOM}. Tried to allocate 2.00 GiB. GPU 0 has 79 GiB",
        f"trainer[13] exited with code 1: [rank13]: {OOM}. Tried to allocate 20 MiB. Process 7",
    ],
    "FileNotFoundError: [Errno 2] No such file: '…'": [
        "w[0] exited with code 1: FileNotFoundError: [Errno 2] No such file: '/data/a.tar'",
        "w[1] exited with code 2: FileNotFoundError: [Errno 2] No such file: 'val/b-17.tar'",
    ],
    "ValueError: shape […] on …, loss …": [
        "w[0] exited with code 1: ValueError: shape [3, 224] on node-7, loss nan",
        "w[0] exited with code 1: ValueError: shape [1, 2, 3] on 10.0.0.2, loss -1e+30",
    ],
    "cannot reach …": ["cannot reach job-w-bcdfg", "cannot reach job-w-xzwvt"],
    "exited with code 3": ["a[0] exited with code 3", "b[7] exited with code 3"],
    "exited with code 137": ["a[0] exited with code 137"],
    "killed by SIGSEGV": ["w[0] was killed by SIGSEGV: step", "w[2] was killed by SIGSEGV"],
    "killed by SIGKILL": ["w[0] was killed by SIGKILL"],
    "KeyError: 'lr'": ["w[0] exited with code 1: KeyError: 'lr'"],
    "KeyError: 'seed'": ["w[0] exited with code 1: KeyError: 'seed'"],
    "S3Error: no": ["w[0] exited with code 1: S3Error: no"],
    "H5Error: no": ["w[0] exited with code 1: H5Error: no"],
    "no reason was given": [""],
}


def failed(message):
    return Run(AppStatus(AppState.FAILED, msg=message, handle="local:///job", reason=Reason.ERROR))


def test_failures_group_by_cause_whatever_their_numbers_and_replicas():
    groups = by_cause([failed(message) for messages in CAUSES.values() for message in messages])
    assert {group.title: [run.status.msg for run in group.runs] for group in groups} == CAUSES


def test_results_sort_as_numbers_with_nan_and_nothing_last():
    values = [float("nan"), "10", 9, "abc", None, 1e-3]
    results = [Result(failed(""), {} if v is None else {"x": Cell.of(v)}) for v in values]
    for descending, order in [(False, [5, 2, 1, 3, 0, 4]), (True, [1, 2, 5, 3, 0, 4])]:
        assert sort_results(results, "x", descending=descending) == [results[i] for i in order]


@pytest.mark.parametrize(
    "xs", [["0.001", "0.01", "0.1"], ["adam", "lion", "sgd"], [-1e308, 0, 1e308]]
)
def test_the_plot_places_points_on_log_text_and_linear_axes(xs):
    pairs = [*zip(xs, [3, 1, 2], strict=True), (xs[0], float("inf"))]
    results = [Result(failed(""), {"x": Cell.of(x), "y": Cell.of(y)}) for x, y in pairs]
    lines = scatter(results, "x", "y", None, 26, 6).plain.split("\n")
    assert [line.find("●") for line in lines[1:4]] == [4, 24, 14]


async def test_a_window_stays_bounded_and_keeps_the_lines_in_view(runner, submit, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LINES", 100)
    job = await submit("long")
    job.write("".join(f"{n}\n" for n in range(1000)) + "x" * 50_000 + "\n\rbar 1\rbar 2\n")
    job.finish()
    run = Run(await runner.wait("fake:///long"))
    window = logs.LogWindow(runner, run, logs.Choice(), from_start=True)
    window.keep_from(0)
    reading = asyncio.create_task(window.read())
    while not window.paused:
        assert not reading.done()
        await asyncio.sleep(0.01)
    assert [line.text for line in window.lines] == [*map(str, range(100))]
    window.keep_from(None)
    await reading
    texts = [line.text for line in window.lines]
    assert texts == [*map(str, range(902, 1000)), "x" * logs.MAX_WIDTH + "…", "bar 2"]


async def test_a_flood_is_skipped_and_no_line_is_shown_twice(runner, submit, monkeypatch):
    for name, value in {"TAIL": 5, "_FLOOD": 8, "_FLOOD_SECONDS": 600, "_FLOOD_PAUSE": 0}.items():
        monkeypatch.setattr(logs, name, value)
    job = await submit("flood")
    job.write("0\n")
    window = logs.LogWindow(runner, Run(await runner.status("fake:///flood")), logs.Choice())
    reading = asyncio.create_task(window.read())
    while not window.lines:
        await asyncio.sleep(0.01)
    job.write("".join(f"{n}\n" for n in range(1, 10)))
    job.finish()
    await reading
    assert window.has_skipped
    assert [line.text for line in window.lines] == [*"56789"]
