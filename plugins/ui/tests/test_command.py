import argparse
import os
import select
import subprocess
import sys
import termios

import pyte
from asyncjobx_ui.command import add_arguments


def test_metadata_is_written_as_in_the_other_commands():
    add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(["--metadata", "team=a,stage=b", "--metadata", 'owner="c"'])
    assert dict(args.metadata) == {"team": "a", "stage": "b", "owner": "c"}


def test_help_does_not_import_textual_and_a_pipe_is_refused():
    command = [sys.executable, "-X", "importtime", "-m", "asyncjobx", "ui"]
    done = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
    assert "--read-only" in done.stdout
    assert "asyncjobx.cli" in done.stderr
    assert "textual" not in done.stderr
    done = subprocess.run(["asyncjobx", "ui"], capture_output=True, text=True)
    assert (done.returncode, "ui needs a terminal" in done.stderr) == (2, True)


def test_it_runs_in_a_terminal_and_leaves_it_as_it_was(tmp_path):
    job = ["printf", r"\033]0;TITLE\007[b]plain words\n"]
    subprocess.run(["asyncjobx", "run", "--id", "job", "--", *job], cwd=tmp_path, check=True)
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    before, screen = termios.tcgetattr(theirs), pyte.Screen(80, 24)
    terminal = pyte.ByteStream(screen)
    environment = {**os.environ, "TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(["asyncjobx", "ui"], env=environment, **streams)

    def read_until(condition):
        while not condition():
            assert select.select([ours], [], [], 60)[0], "\n".join(screen.display)
            terminal.feed(os.read(ours, 65536))

    try:
        read_until(lambda: "[b]plain words" in "".join(screen.display))
        os.write(ours, b"\t/cry/q\r")  # typed ahead, so no letter may count as a command
        read_until(lambda: "/cry/q whole log: 0 lines" in "".join(screen.display))
        os.write(ours, b"q")
        read_until(lambda: not screen.cursor.hidden)
        assert process.wait() == 0
        assert "TITLE" not in screen.title
        assert termios.tcgetattr(theirs) == before
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
