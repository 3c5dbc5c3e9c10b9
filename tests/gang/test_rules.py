import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

import asyncjobx.gang
from asyncjobx.gang import (
    MAX_ERROR_BYTES,
    CheckpointRules,
    Drop,
    End,
    Gang,
    Restart,
    RoleRules,
    Signal,
    error_from_stderr,
    error_line,
    read_error_file,
    read_stderr_tail,
    shorten_error,
)
from asyncjobx.model.status import error_text
from asyncjobx.testing.scenarios import SCENARIOS


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_the_scenarios(scenario):
    gang, replayed, names = Gang(scenario.roles), Gang(scenario.roles), scenario.replicas()
    attempts = [0] * len(names)
    for name, attempt, code in scenario.steps():
        index = names.index(name)
        assert (gang.end, attempts[index]) == (None, attempt)
        if step := gang.failed(index) if code else gang.succeeded(index):
            replayed.apply(step)
        for restarted in step.replicas if isinstance(step, Restart) else ():
            attempts[restarted] += 1
    culprit = names.index(scenario.culprit) if scenario.culprit else None
    assert gang.end == replayed.end == End(scenario.state, culprit)
    assert "".join(map(str, attempts)) == scenario.attempts
    assert sum(gang.retries) == sum(replayed.retries) == scenario.restarts


def test_no_retry_begins_past_the_time_limit():
    gang = Gang([RoleRules(max_retries=5)], time_limit=10)
    assert (gang.time_passed(9), gang.failed(0, 9)) == (None, Restart([0], 0))
    cause = "the app ran past its time limit of 10 s"
    assert gang.failed(0, 10) == End("FAILED", None, cause, "TIME_LIMIT")
    assert (gang.failed(0), gang.succeeded(0), gang.time_passed(11)) == (None, None, None)


def test_a_lost_outcome_lets_the_others_finish_and_is_no_success():
    gang = Gang([RoleRules(2, max_retries=1)])
    assert gang.lost(0) is None
    assert gang.succeeded(1) == End("FAILED", 0, "its outcome is lost", "LOST")


def test_a_program_that_cannot_run_is_not_retried():
    step = Gang([RoleRules(max_retries=1)]).cannot_run(0, "no")
    assert step == End("FAILED", 0, "no", "START_FAILED")


def test_interruptions_and_retries_have_separate_budgets():
    gang = Gang([RoleRules(2, max_retries=1, retry_policy="REPLICA")], max_interruptions=1)
    assert gang.interrupted(1) == Restart([1], 1, "INTERRUPTED")
    assert gang.failed(1) == Restart([1], 1)
    assert gang.interrupted(0) == End("FAILED", 0, reason="INTERRUPTED")
    assert gang.restarts == 2


def test_a_sidecar_decides_no_success():
    gang = Gang([RoleRules(), RoleRules(3, sidecar=True)])
    assert (gang.succeeded(1), gang.lost(2)) == (None, None)
    assert gang.succeeded(0) == End("SUCCEEDED")


def test_after_the_signal_all_get_their_time_and_no_exit_code_counts():
    rules = {"time_limit": 100, "checkpoint": CheckpointRules("USR1", 30, 2)}
    gang, replayed = Gang([RoleRules(2)], **rules), Gang([RoleRules(2)], **rules)
    assert (gang.deadline, gang.time_passed(69)) == (70, None)
    steps = [gang.time_passed(70), gang.failed(0, 71), gang.succeeded(1)]
    assert steps == [Signal("USR1", 70), None, Restart([0, 1], None, "TIME_LIMIT")]

    steps += [gang.time_passed(500), gang.time_passed(529), gang.time_passed(530)]  # a late signal
    assert steps[3:] == [Signal("USR1", 500), None, steps[2]]
    steps.append(gang.time_passed(70))
    for step in filter(None, steps):
        replayed.apply(step)
    for each in (gang, replayed):
        assert each.succeeded(0) is None
        assert (each.succeeded(1).reason, each.end.state, each.restarts) == (
            "TIME_LIMIT",
            "FAILED",
            2,
        )


@pytest.mark.parametrize(
    ("stderr", "line"),
    [
        ("Traceback\n  raise KeyError\nKeyError: 'x'\n[W] NCCL error on exit\n", "KeyError: 'x'"),
        ("[rank1]: RuntimeError: CUDA\nerrors may be late\n", "[rank1]: RuntimeError: CUDA"),
        ("cp: a: No such file or directory\r\nbye\r\n", "cp: a: No such file or directory"),
        ("1%\r50%\r\x1b[31mloss is NaN\x1b[0m\n\n", "loss is NaN"),
        ("ValueError: handled\n" + "step\n" * 2000 + "diverged", "diverged"),
        ("WARNING:root:out of memory, trying 32\nloss is NaN\n[W101 x] error\n", "loss is NaN"),
        ("INFO: started\n", "INFO: started"),
        (" \n", ""),
    ],
    ids=range(8),
)
def test_the_last_error_line(stderr, line, tmp_path):
    (tmp_path / "log").write_bytes(stderr.encode())
    error = read_stderr_tail(f"{tmp_path}/log")
    assert error == error_from_stderr(stderr.encode())
    assert error_line(error) == line
    assert line in error_text(error)


def test_an_error_has_no_secret_in_any_spelling():
    value = "{\n  it's \"é\\ a/b\r\n  second-line\n}"
    said = f"KeyError: {value!r} {value.encode()} {quote(value)} sec\x1b[1mond-line\n{value}"
    report = shorten_error(json.dumps({"message": said.replace("\x1b[1m", "")}).encode(), [value])
    for text in (
        json.loads(report)["message"],
        error_text(error_from_stderr(said.encode(), [value])),
    ):
        assert text.startswith("KeyError: '{\\n  ***\\r\\n  ***\\n}'")
        assert not re.search("a/b|line", text)
    assert "line" not in error_from_stderr(b"second-line" + b"." * 3995, [value])
    assert "sec" not in shorten_error(b"." * (MAX_ERROR_BYTES - 5) + b"second-line", [value])


def test_a_spare_counts_only_once_it_is_placed():
    waiting, placed = Gang([RoleRules(2, 1)]), Gang([RoleRules(2, 1)])
    for gang in (waiting, placed):
        gang.set_placed(1, False)
    placed.set_placed(1, True)
    assert (waiting.failed(0), placed.failed(0)) == (End("FAILED", 0), Drop(0))


def test_a_long_error_file_keeps_its_traceback(tmp_path):
    stack = "Traceback\n" + "frame\n" * 20_000 + "ValueError: the cause"
    report = {"message": {"message": "ValueError", "extraInfo": {"py_callstack": stack}}}
    (tmp_path / "error").write_text(json.dumps(report))
    text, _ = read_error_file(str(tmp_path / "error"))
    assert len(text) <= 32_000
    assert error_text(text).startswith("Traceback\n")
    assert error_text(text).endswith("\nValueError: the cause")
    assert shorten_error(stack.encode()).endswith("the cause")


def test_what_is_no_file_reads_as_empty(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert [read_error_file(f"{tmp_path}/{name}")[0] for name in ("pipe", "absent", "")] == [""] * 3


def test_the_package_runs_alone_and_imports_nothing_slow():
    folder = Path(asyncjobx.gang.__file__).parents[1]
    script = f"import sys; sys.path.append({str(folder)!r}); import gang; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-ISc", script], text=True).split()
    assert not {"asyncjobx", "typing", "dataclasses", "asyncio"} & set(modules)
