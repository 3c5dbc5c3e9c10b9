"""The commands that look at apps and stop them."""

import json
import time
from argparse import ArgumentTypeError

import pytest

from asyncjobx.cli import values
from asyncjobx.testing import FakeScheduler

TWO_ROLES = """
name: two
roles: [{name: w, entrypoint: x, num_replicas: 3}, {name: ps, entrypoint: x}]
"""


@pytest.fixture
def submit(cli, folder):
    (folder / "two.yaml").write_text(TWO_ROLES)

    def run(*app_ids, flags=()):
        for app_id in app_ids:
            result = cli("run", "-s", "fake", "--workspace", "", "--id", app_id, *flags, "two.yaml")
            assert result.code == 0, result.err

    return run


def handles(result):
    return [status["handle"] for status in result.objects]


def test_ids_globs_and_handles(cli, fake, submit):
    submit("a1", "a2", "b")
    found = cli("status", "--json", "b", "a*", "fake:///b", "a3")
    assert handles(found) == ["fake:///b", "fake:///a1", "fake:///a2"]
    assert (found.code, "unknown app: a3" in found.err) == (2, True)
    assert handles(cli("list", "--json", "fake://*2", "b")) == ["fake:///a2", "fake:///b"]
    assert cli("status", "fake*").code == 2  # a glob of ids does not see the scheduler
    fake.jobs.clear()  # one dict serves all of its clusters
    submit("b", flags=["-cfg", "cluster=torchx"])
    assert "several apps" in cli("cancel", "b").err
    assert cli("status", "fake://torchx/b").code == 0  # a place of ours, whatever its name
    assert fake.calls["cancel"] == 0


def test_status_and_list(cli, fake, submit):
    submit("a", "b")
    fake["a"].finish(3, replica=1)
    result = cli("status", "a", "--role", "w")
    assert result.code == 0
    assert "w[1]  FAILED  exit code 3" in result.out
    assert "ps[0]" not in result.out
    assert cli("status", "a", "--roles", "x").code == 2
    [status] = cli("status", "--json", "a").objects
    assert [replica["exit_code"] for replica in status["roles"][0]["replicas"]] == [None, 3, None]
    assert handles(cli("list", "--json", "--state", "failed,running")) == ["fake:///a"]
    assert len(cli("list", "-s", "fake", "--name", "t*").out.splitlines()) == 3
    with fake.outage():
        assert "(stale)" in cli("list", "b").out


def test_status_shows_a_workers_traceback(cli, folder):
    error = {
        "message": {"message": "boom", "extraInfo": {"py_callstack": "Traceback:\nboom\x1b[2J"}}
    }
    (folder / "error.json").write_text(json.dumps(error))
    cli("run", "--id", "a", "--", "sh", "-c", 'cp error.json "$TORCHELASTIC_ERROR_FILE"; exit 1')
    out = cli("status", "a").out
    assert "    Traceback:\n    boom\\x1b[2J" in out
    assert (out.count("Traceback"), "\x1b" in out) == (1, False)


def test_wait(cli, fake, submit):
    submit("a", "b", "c")
    fake["a"].finish()
    fake["b"].finish(3)
    assert cli("wait", "a") == (0, "fake:///a SUCCEEDED\n", "")
    assert cli("wait", "a", "b").code == 1
    late = cli("wait", "c", "--timeout", "0")
    assert (late.code, "left running" in late.err, fake.calls["cancel"]) == (1, True, 0)


def test_log(cli, plugins, submit):
    plugins.append(fake := FakeScheduler(timestamps=True))
    submit("a", "b")
    for replica in range(3):
        fake["a"].write(f"old {replica}\n", replica=replica, time_ns=time.time_ns() - 7200 * 10**9)
    fake["a"].write("new\n")
    fake["a"].write("1%\r2%\rend", role="ps", stream="stderr")
    fake["a"].finish()
    fake["b"].write("first\n")
    fake["b"].requeue()
    fake["b"].write("second\n")
    fake["b"].finish()
    assert cli("log", "fake:///a/w/1,2").out == "w/1 old 1\nw/2 old 2\n"
    assert cli("log", "a/w", "--since", "1h").out == "w/0 new\n"
    assert cli("log", "a/w/0", "--until", "1h").out == "w/0 old 0\n"
    assert cli("log", "a", "--role", "w", "--replica", "0", "--last", "1").out == "w/0 new\n"
    assert cli("log", "a", "--streams", "stderr", "--raw").out == "1%\r2%\rend"
    both = cli("log", "-f", "*", "--regex", "new|sec").out
    assert sorted(both.splitlines()) == ["a/w/0 new", "b/w/0#1 second"]
    lines = cli("log", "--json", "a/ps").objects
    assert "".join(line["text"] + line["end"] for line in lines) == "1%\r2%\rend"
    assert "no role 'x'" in cli("log", "a/x").err


def test_cancel_and_delete(cli, fake, submit):
    submit("done", "going", "stopped")
    fake["done"].finish()
    assert "ended already" in cli("cancel", "done", "stopped").err
    assert fake["stopped"].state.name == "CANCELLED"
    assert cli("delete", "--older-than", "1h").err == "Nothing to delete.\n"
    assert cli("delete", "--older-than", "0", "--dryrun").out == "fake:///done\nfake:///stopped\n"
    assert "7 needs a unit" in cli("delete", "--older-than", "7").err
    assert cli("delete", "--finished", "typo*").code == 2
    assert len(fake.jobs) == 3
    cli("delete", "--finished", "[dg]*")
    assert list(fake.jobs) == ["going", "stopped"]
    cli("delete", "--finished")
    assert list(fake.jobs) == ["going"]
    assert cli("delete", "going") == (0, "", "Deleted fake:///going\n")


def test_durations():
    spelt = ["90", "1.5m", "1h30m", "2H 5s", "1:30:00", "500ms", "7d"]
    assert list(map(values.duration, spelt)) == [90, 90, 5400, 7205, 5400, 0.5, 604_800]
    for text in ("", "h", "-1", "1x", "1h30", "nan", "1:30", "9" * 400):
        with pytest.raises(ArgumentTypeError):
            values.duration(text)
    with pytest.raises(ArgumentTypeError):
        values.moment("999999999w")
