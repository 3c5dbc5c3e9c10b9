"""`exec` on `local`. The conformance suite checks the environment and streams on each scheduler."""

import os
import signal
import subprocess

import pytest

from asyncjobx.gang import processes


@pytest.fixture
def job(cli, gated, spawn):
    gated("job", "echo up")
    assert spawn("log", "-f", "--raw", "job").stdout.readline() == "up\n"
    return "job"


def test_words_stay_text_and_the_exit_code_is_the_commands(job, spawn):
    script = 'cat; printf "[%s]" "$ASYNCJOBX_APP_ID" "$@"; exit 3'
    words = ["sh", "-c", script, "sh", "--", "--help", "$HOME", ""]
    process = spawn("exec", "job/main/0", "--", *words, stdin=subprocess.PIPE)
    assert process.communicate("in ") == ("in [job][--][--help][$HOME][]", "")
    assert process.returncode == 3


@pytest.mark.parametrize(
    ("app", "message"),
    [("job/mian", "did you mean 'main'"), ("job/main/1", "no replica 1"), ("job/main/0,1", "one")],
)
def test_a_wrong_replica_is_named(job, cli, app, message):
    result = cli("exec", app, "--", "true")
    assert (result.code, message in result.err) == (2, True), result.err


def test_the_command_ends_with_its_caller_and_the_job_goes_on(job, spawn, cli):
    process = spawn("exec", job, "--", "sh", "-c", "echo $$; exec sleep 300")
    pid = int(process.stdout.readline())
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert processes.look_up(pid) is None
    assert cli("status", "--json", job).objects[0]["state"] == "RUNNING"


def test_a_shell_has_the_terminal(job, spawn):
    ours, theirs = os.openpty()
    process = spawn("exec", job, stdin=theirs, stdout=theirs, stderr=theirs)
    os.write(ours, b'[ -t 0 ] && [ "$ASYNCJOBX_APP_ID" = job ] && exit 5; exit 1\n')
    assert process.wait(60) == 5
    os.close(ours)
    os.close(theirs)
