"""Damaged files and odd flags give a sound result or one of our own errors, and nothing else."""

import argparse
import contextlib
import io
import json
import os
import pickle
import re
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from asyncjobx import AppDef, AsyncJobXError, FunctionError, Role
from asyncjobx.builtin.local.supervisor.queue_file import QueueFile
from asyncjobx.cli.commands import sweep as sweep_command
from asyncjobx.cli.launching.app_source import apply_flags
from asyncjobx.functions import job
from asyncjobx.functions.outcomes import Outcome
from asyncjobx.home.layout import Home, Place
from asyncjobx.home.sweeps import Sweeps
from asyncjobx.model.serial import app_from_dict, app_to_dict
from asyncjobx.model.validation import checked_copy
from asyncjobx.runner.outputs.manifest import Manifest

few = settings(max_examples=settings.default.max_examples // 2)
VALUES = [b"null", b"[]", b"{}", b'"x"', b'"../x"', b'"\\u0000"', b"1e999", b"-1", b"7", b"[[]]"]
NOISE = [b"", b"\n", b"\0" * 9, b"\xff", b"9" * 5000, b"[" * 5000]
TOKEN = re.compile(rb'"[^"]*"|[\w.]+|\[[^][]*\]|\{[^{}]*\}')


@st.composite
def damaged(draw, data):
    """With a few values replaced, or with bytes torn out and others put in."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        if draw(st.booleans()) and (token := TOKEN.search(data, start)):
            (start, end), new = token.span(), draw(st.sampled_from(VALUES))
        else:
            end, new = start + draw(st.integers(0, 40)), draw(st.sampled_from(NOISE))
        data = data[:start] + new + data[end:]
    return data


def lines(*records):
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def begin(*trials):
    return {"type": "begin", "at": 1.0, "format": 1, "trials": trials, "resume": "run it again"}


SWEEP = lines(
    begin(
        ["a", "s-a", "job", {"n": "1"}, False], ["b", "s-b-rerun2", "job", {}, False, {"t": "x"}]
    ),
    {"type": "cancelled", "key": "a"},
    {"type": "end", "at": 2.0},
    {"type": "deleted", "key": "a"},
)


@few
@given(damaged(SWEEP))
def test_a_sweeps_journal(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(AsyncJobXError):
        home, place = Home(folder), Place("local", "asyncjobx", "")
        (path := home.folder(place, "sweeps")).mkdir(parents=True)
        (path / "s").write_bytes(data + b"\n" + lines(begin(["z", "s-z", "job", {}, False])))
        sweep = Sweeps(home, place).read("s")
        assert sweep.trial("s-z")
        for trial in sweep.trials.values():
            assert sweep.trial(trial.app_id) is trial
            assert len(sweep.earlier_runs(trial)) == sweep.reruns(trial)
            assert [*map(type, (trial.name, trial.values, trial.metadata))] == [str, dict, dict]


def join(token, **needs):
    owner = {"id": "o", "host": "h", "boot": "b", "pid_namespace": "n", "pids": [1, 2], "clock": 1}
    return {"event": "join", "token": token, "id": token, "owner": owner, "needs": needs}


QUEUE = lines(
    join("a", gpus=1, pool={"g": "0", "h": "1"}, counts={"apps": [1, 2]}),
    {"event": "grant", "token": "a", "devices": ["g"]},
    {"event": "usage", "percent": {"h": 9}, "clock": 1.0},
    {"event": "ask", "clock": 2.0},
    join("b", gpus=1, pool={"g": "0", "h": "1"}, counts={"apps": [1, 2]}, pinned=["i"], parent="a"),
    join("c", counts={"apps": [1, 2]}),
    {"event": "leave", "token": "c"},
)


@few
@given(damaged(QUEUE))
def test_the_queues_file(data):
    """Every supervisor of the host reads it, so one bad record could end them all."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "queue").write_bytes(data)
        with (file := QueueFile(f"{folder}/queue")):
            file.append([join("new", counts={"sweep s": [1, 1]})])
    ledger = file.ledger
    assert "new" in [ticket.token for ticket in ledger.allocate()]
    assert all(isinstance(device, str) for device in ledger.held() | ledger.filled())
    assert isinstance(ledger.asked + ledger.measured, float)
    for ticket in ledger.tickets.values():
        assert isinstance(ticket.record["id"], str)
        assert ticket.owner.keys() >= {"id", "host", "boot", "pids"}


@few
@given(damaged(lines({"uid": "old", "made": False}, ["d/pulled", "1 2 3"], ["gone", "1 2 3"])))
def test_a_pulls_manifest(data):
    with tempfile.TemporaryDirectory() as to:
        Path(to, "a/d").mkdir(parents=True)
        for name in ("a/d/pulled", "a/mine", "x"):
            Path(to, name).touch()
        Path(to, ".a.pulled").write_bytes(data)
        (manifest := Manifest(Path(to, "a"))).open("new")
        assert not manifest.wrote("mine", os.stat(f"{to}/a/mine"))
        assert Path(to, "x").exists()
        assert len([*Path(to).glob("a*/d/pulled")]) == 1


REPORT = {"time": 1.0, "summary": ["KeyError\n"], "traceback": "Traceback", "note": "a note"}
HEADS = [f"{kind} 0 {job.PYTHON}\n".encode() for kind in ("value", "error", "problem")]
PICKLE = pickle.dumps(KeyError("k"))


@few
@given(
    st.sampled_from([HEADS[0], HEADS[1] + lines(REPORT), HEADS[2] + b"why\n"]).flatmap(damaged),
    st.integers(0, len(PICKLE)),
)
def test_a_functions_outcome(head, kept):
    """The pickle is only cut short, as loading a garbled one may do anything."""
    try:
        outcome = Outcome("local:///a", "w[0]", io.BytesIO(head + PICKLE[:kept]))
    except ValueError:
        return
    assert isinstance(outcome.time, int | float)
    if outcome.kind == "error":
        assert isinstance(outcome.error(), KeyError | FunctionError)
    elif outcome.kind == "value":
        with contextlib.suppress(FunctionError):
            assert outcome.value().args == ("k",)


class Parser(argparse.ArgumentParser):
    def error(self, message):
        raise AsyncJobXError(message)


sweep_command.add_arguments(PARSER := Parser())
PARTS = [*"019.,;=@:'\" -\n\0٣\udcffkmhGT", "USR1", "GiB", "1e9", "nan", "9" * 400, "9" * 5000]
FLAGS = ["metadata", "checkpoint", "continuations", "mem", "gpus", "cpus", "replicas", "retries"]
# Before Python 3.13, argparse turns the value `--` into a list.
TEXTS = st.lists(st.sampled_from(PARTS), max_size=5).map("".join).filter(lambda text: text != "--")


@settings(max_examples=2 * settings.default.max_examples)
@given(st.sampled_from(FLAGS), TEXTS)
def test_a_flag_gives_an_app_that_can_be_stored(flag, text):
    app = AppDef("job", [Role("main", entrypoint="true")])
    try:
        args = PARSER.parse_args(["--over=n=1", f"--{flag}={text}", "--", "true"])
        app = checked_copy(apply_flags(app, args, None))
    except AsyncJobXError:
        return
    assert app_from_dict(json.loads(json.dumps(app_to_dict(app), allow_nan=False))) == app
