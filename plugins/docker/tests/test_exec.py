"""What the conformance suite leaves out of `exec`: terminals, and commands that are cut short."""

import asyncio
import os
import termios
from pathlib import Path

import pytest

from asyncjobx import AppState

pytestmark = pytest.mark.service("podman", "dockerd")
CFG = {"network": "host"}


@pytest.fixture(params=["podman", "dockerd"])
def daemon(request):
    request.getfixturevalue(request.param)


async def test_a_terminal_is_resized_and_no_end_of_a_command_is_the_replicas(daemon, lab):
    handle = await lab.submit(lab.app("until [ -e /done ]; do sleep 0.1; done"))
    ours, theirs = os.openpty()
    os.set_blocking(ours, False)
    shown = bytearray()

    def shows(text):
        try:
            shown.extend(os.read(ours, 1000))
        except BlockingIOError:
            return text in shown

    def run(script, stdin=None):
        command = ["sh", "-c", script]
        return asyncio.create_task(lab.runner.exec(handle, command, stdin=stdin, stdout=theirs))

    termios.tcsetwinsize(ours, (31, 99))
    script = """
        size() { until [ "$(stty size 2>&1)" = "$1" ]; do sleep 0.1; done; echo "is $1"; }
        size "31 99"; size "40 120"; trap 'echo interrupted; kill -9 $$' INT; echo ready
        while :; do sleep 0.1; done"""
    in_terminal = run(script, stdin=theirs)
    await lab.until(lambda: shows(b"is 31 99"))
    termios.tcsetwinsize(ours, (40, 120))
    await lab.until(lambda: shows(b"ready"))
    os.write(ours, b"\x03")
    assert (await in_terminal, b"is 40 120" in shown) == (137, True)

    cancelled = run("trap 'touch /done; exit 1' TERM; echo waiting; sleep 900 & wait")
    await lab.until(lambda: shows(b"waiting"))
    cancelled.cancel()
    await asyncio.wait([cancelled])
    status = await lab.wait(handle)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 0)
    os.close(ours)
    os.close(theirs)


async def test_unread_input_costs_no_output(daemon, lab, tmp_path):
    handle = await lab.submit(lab.app("exec sleep 900"), grace_period=0)
    paths = Path("/dev/zero"), tmp_path / "out", tmp_path / "err"
    for ending, expected in ("exit 3", 3), ("kill -9 $$", 137):
        with paths[0].open() as stdin, paths[1].open("w") as stdout, paths[2].open("w") as stderr:
            streams = {
                "stdin": stdin.fileno(),
                "stdout": stdout.fileno(),
                "stderr": stderr.fileno(),
            }
            command = ["sh", "-c", f"seq 200000; printf end >&2; {ending}"]
            code = await lab.runner.exec(handle, command, **streams)
        assert (code, len(paths[1].read_text().split()), paths[2].read_text()) == (
            expected,
            200000,
            "end",
        )
