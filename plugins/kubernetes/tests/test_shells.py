"""A lone replica's supervisor runs under the image's own /bin/sh, which in the lab is busybox."""

import asyncio
import os
import shutil
import sys

import pytest

from asyncjobx import AppDef, Checkpoint, Role, Runner

SAVES = (
    "import signal, sys; assert signal.getsignal(2) is signal.default_int_handler; "
    "signal.signal(2, lambda *_: sys.exit(0)); signal.pause()"
)
FAILS = "import os, sys; sys.exit('attempt ' + os.environ['ASYNCJOBX_ATTEMPT'])"
CASES = [  # the program, the Job's two counts, the exit code, and the termination message
    ("pass", 0, 0, 0, "asyncjobx succeeded 0 SUCCEEDED:\n"),
    (FAILS, 0, 1, 211, "asyncjobx failed 1 -\nattempt 1\n"),
    (FAILS, 1, 1, 214, "asyncjobx failed 1 ERROR:0\nattempt 2\n"),
    (SAVES, 0, 0, 212, "asyncjobx succeeded 0 -\n"),
    (SAVES, 0, 1, 214, "asyncjobx succeeded 0 TIME_LIMIT:\n"),
    ("pass", 0, 12, 213, "asyncjobx waiting - INTERRUPTED:0\n"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="the script reads /proc")
@pytest.mark.parametrize("name", ["dash", "bash"])
async def test_the_supervisor_runs_under(name, tmp_path, monkeypatch):
    if not (found := shutil.which(name)):
        pytest.skip(f"there is no {name}")
    (shell := tmp_path / "sh").symlink_to(found)
    monkeypatch.setenv("KUBECONFIG", "/nonexistent/kubeconfig")

    async def attempt(runner, index, program, failures, restarts, *_):
        app = AppDef("a", [Role("main", "image", entrypoint="run", max_retries=1)])
        app.time_limit = 64 if program is SAVES else 900
        app.checkpoint = Checkpoint("INT", before=60, max_continuations=1)
        job = (await runner.dryrun(app, "kubernetes")).request["items"][1]
        script = job["spec"]["template"]["metadata"]["annotations"]["asyncjobx/script"]
        (work := tmp_path / str(index)).mkdir()
        script = script.replace("/.asyncjobx", str(work)).replace("/dev/termination-log", "message")
        (work / "script").write_text(script)
        values = {"SHELL": shell, "FAILURES": failures, "RESTARTS": restarts or "", "REPLICA_ID": 0}
        env = os.environ | {f"ASYNCJOBX_{key}": str(value) for key, value in values.items()}
        command = shell, work / "script", sys.executable, "-Sc", program
        process = await asyncio.create_subprocess_exec(*command, env=env, stderr=-1)
        _, stderr = await process.communicate()
        message = (work / "message").read_text()
        assert stderr.decode() == message.partition("\n")[2]
        return process.returncode, message

    async with asyncio.timeout(120), Runner({}, home=False) as runner:
        ends = await asyncio.gather(*(attempt(runner, i, *case) for i, case in enumerate(CASES)))
    assert ends == [case[3:] for case in CASES]
