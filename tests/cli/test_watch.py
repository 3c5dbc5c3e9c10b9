import io
import json
import os
import re
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from rich.cells import cell_len

from asyncjobx import AppState, AppStatus
from asyncjobx.cli.views.board import Board
from asyncjobx.cli.views.piped import PlainView
from asyncjobx.cli.views.screen import Screen


def test_a_pipe_is_told_why_an_app_is_still_pending():
    view = PlainView(out := io.StringIO(), ids=True)
    for msg in ("", "InvalidImageName", "InvalidImageName"):
        view._take_status(AppStatus(AppState.PENDING, handle="fake:///a", msg=msg))
    assert out.getvalue() == "a PENDING\na PENDING: InvalidImageName\n"


def test_piped_lines_come_before_the_final_state(cli, gated, spawn):
    cli("run", "--id", "old", "--", "true")
    gated("a", "echo one", "echo two; exit 3")
    process = spawn("watch")
    assert "a/main/0 one\n" in process.stdout
    gated.open()
    rest = process.stdout.read()
    assert rest.endswith("a/main/0 two\na FAILED: main[0] exited with code 3\n")
    assert (process.wait(), "old" in rest) == (1, False)
    assert cli("watch").code == 0


def test_json_and_filters(cli):
    cli("run", "--id", "a", "--", "printf", r'x"\\\té\nb\nc\n')
    *lines, final = cli("watch", "--json", "a").objects
    assert [line["text"] for line in lines] == ['x"\\\té', "b", "c"]
    expected = {"type": "log", "handle": "local:///a", "role": "main", "replica": 0}
    assert lines[0].items() >= {**expected, "stream": "stdout"}.items()
    assert (final["type"], final["state"]) == ("status", "SUCCEEDED")
    assert cli("watch", "a", "--no-logs").out == "a SUCCEEDED\n"
    assert cli("watch", "a", "--last", "1", "--regex", "[xb]").out == "a/main/0 b\na SUCCEEDED\n"


def test_forever_picks_up_new_apps_and_reused_ids(cli, gated, spawn):
    gated("t-first", "echo up")
    process = spawn("watch", "--forever", "--json", "t-*", "none-yet-*")
    texts = (event["text"] for event in map(json.loads, process.stdout) if event["type"] == "log")
    assert next(texts) == "up"
    cli("run", "--id", "other", "--", "echo", "unwanted")
    for text in ("new", "again"):
        cli("run", "--id", "t-new", "--", "echo", text)
        assert next(texts) == text
        cli("delete", "t-new")
    process.send_signal(signal.SIGINT)
    assert process.stderr.read().endswith("The jobs keep running.\n")
    assert process.wait() == 130
    assert cli("status", "--json", "t-first").objects[0]["state"] == "RUNNING"


@pytest.mark.parametrize(("command", "lines"), [(["log", "-f"], 200_000), (["watch"], 1)])
def test_a_closed_pipe_ends_it_quietly(gated, spawn, command, lines):
    gated("a", f"seq {lines}")
    process = spawn(*command, "a")
    process.stdout.readline()
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_the_live_view(gated, terminal):
    wrecker = r"printf '\033[2J\033[H\033]0;title\007\033[?1049h\033[31m[red]x[/red]\n'"
    gated("bar", r"printf '10%%\r50%%\r.'", r"printf '\r100%%\n'")
    gated("bad", f"seq 40; {wrecker}", "exit 3")
    live = terminal("watch", rows=12)
    live.until("2 running", "50%", "bad   │ [red]x[/red]")
    assert not live.echoes
    live.resize(40, 12)
    gated.open()
    assert live.finish() == 1
    text = live.text
    assert re.findall(r"bad   │ (\d+)", text) == [str(number) for number in range(1, 41)]
    assert re.findall(r"bar   │ (.*)", text) == ["100%"]
    assert text.count("2 apps") == 1
    assert [line[:5] for line in text.splitlines()[-2:]] == ["✗ bad", "✓ bar"]
    assert not re.search(rb"\[2J|\[H|title|1049", live.raw)
    assert (live.echoes, live.screen.cursor.hidden) == (True, False)


async def test_the_last_table_fits_a_terminal_that_has_just_shrunk():
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as shown, open(theirs, "w") as out:
        termios.tcsetwinsize(theirs, (24, 80))
        screen = Screen(out, lambda: [f"{screen.columns} columns"])
        termios.tcsetwinsize(theirs, (24, 40))
        screen.close(keep_footer=True)
        assert shown.readline() == b"40 columns\r\n"


def test_an_app_that_has_ended_is_shown_like_any_other(cli, terminal):
    cli("run", "--id", "a", "--", "echo", "bye")
    live = terminal("watch", "a")
    assert live.finish() == 0
    assert re.fullmatch(r"a   │ bye\n.*SUCCEEDED.*\n── 1 app .*\n✓ a .* bye", live.text)


def test_a_flood_loses_no_line(gated, terminal):
    gated("a", "seq 50", "seq 51 1500")
    live = terminal("watch", columns=30, rows=10)
    live.until("a   │ 50", "1 app")
    gated.open()
    assert live.finish() == 0
    assert re.findall(r"^a   │ (.*)", live.text, re.M) == [str(number) for number in range(1, 1501)]
    assert live.text.count("1 app") == 1


def test_sigterm_leaves_the_terminal_as_it_was(cli, terminal):
    live = terminal("watch", "--forever")
    live.until("waiting for apps")
    live.process.terminate()
    assert live.finish() == -signal.SIGTERM
    assert (live.text, live.echoes, live.screen.cursor.hidden) == ("", True, False)


@pytest.mark.parametrize("columns", [1, 12, 40, 80, 250])
@pytest.mark.parametrize("height", [2, 3, 12, 400])
def test_the_table_fits_and_accounts_for_every_app(columns, height):
    board = Board(lambda text, style: text)
    states = [AppState.SUCCEEDED, AppState.RUNNING, AppState.FAILED] * 100
    for number, state in enumerate(states):
        handle = f"local:///{'long-' * 9}{number}"
        board.update(AppStatus(AppState.PENDING, handle=handle), "")
        board.update(AppStatus(state, handle=handle), "")
        board.set_output(handle, "漢字\t\x1b[2J" * 99)
    lines = board.render(columns, height)
    assert len(lines) == min(height, 301)
    assert all(cell_len(line) <= columns and line.isprintable() for line in lines)
    if columns >= 80:
        assert "300 apps  100 failed  100 running  100 succeeded" in lines[0]
    if (columns, height) == (80, 12):
        assert "".join(line[0] for line in lines[1:-1]) == "✗" * 5 + "●" * 5
        assert lines[-1] == "  … 95 failed, 95 running, 100 succeeded"


def test_rows_of_equal_state_are_in_natural_order():
    board = Board(lambda text, style: text)
    for number in [17, 100, 24, 1, 20, 9, 3, 10, 2]:
        for state in [AppState.PENDING, AppState.RUNNING if number % 2 else AppState.FAILED]:
            board.update(AppStatus(state, handle=f"local:///job-{number}"), "")

    def numbers(height):
        return [int(line.split()[1][4:]) for line in board.render(80, height) if "job-" in line]

    assert numbers(20) == [2, 10, 20, 24, 100, 1, 3, 9, 17]
    assert numbers(6) == [2, 10, 1, 3]  # the latest failures, and the first that run


def test_the_demo_ends_by_itself():
    demo = Path(__file__).parents[2] / "examples/demo.py"
    out = subprocess.check_output([sys.executable, demo], text=True)
    assert "evaluate SUCCEEDED" in out
    assert "download/worker/0#1 done" in out
    assert out.partition("--sort loss\n")[2].splitlines()[1].startswith("0.3 ")
