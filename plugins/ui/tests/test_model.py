import asyncio

import pytest
from asyncjobx_ui.model import logs
from asyncjobx_ui.model.fleet import Fleet, Trial
from asyncjobx_ui.model.results import Cell, Result, sort_results
from asyncjobx_ui.model.rows import matching
from asyncjobx_ui.model.runs import Run
from asyncjobx_ui.widgets.plot import scatter

from asyncjobx import AppState, AppStatus, Reason


def failed(message):
    return Run(AppStatus(AppState.FAILED, msg=message, handle="local:///job", reason=Reason.ERROR))


def test_results_sort_as_numbers_with_nan_and_nothing_last():
    values = [float("nan"), "10", 9, "run-10", None, [1e-3], float("-inf"), "run-9"]
    results = [Result(failed(""), {} if v is None else {"x": Cell.of(v)}) for v in values]
    for descending, order in [(False, [6, 5, 2, 1, 7, 3, 0, 4]), (True, [1, 2, 5, 6, 3, 7, 0, 4])]:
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


@pytest.mark.parametrize(
    ("words", "found"),
    [("seed=1", "a"), ("!seed=1", "bc"), ("seed=", "ab"), ("team=nlp", "a"), ("nlp", "abc")],
)
async def test_a_filters_key_and_value_match_whole(runner, words, found):
    fleet = Fleet(runner)
    for app_id, team, values in [
        ("a", "nlp", {"seed": "1"}),
        ("b", "nlp-2", {"seed": "10"}),
        ("c", "nlp-2", {"data_seed": "1"}),
    ]:
        handle = f"fake:///{app_id}"
        fleet.runs[handle] = Run(
            AppStatus(AppState.RUNNING, handle=handle, metadata={"team": team})
        )
        fleet.trials[handle] = Trial("w", 0, values)
    assert "".join(run.id for run in matching(fleet, words)) == found
