"""The supervisor, outside the cluster. A lone replica's runs under the image's own /bin/sh."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from asyncjobx_kubernetes.shell import script

from asyncjobx import AppDef, Checkpoint, RetryPolicy, Role, Runner

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script reads /proc")
# Once it is ready for the signal, the supervisor's clock jumps to the time for that.
SAVES = (
    "import os, signal, sys, time; assert signal.getsignal(2) is signal.default_int_handler; "
    "signal.signal(2, lambda *_: sys.exit(0)); "
    "os.mkdir(os.environ['READY']); time.sleep(120)"
)
FAILS = "import os, sys; sys.exit('attempt ' + os.environ['ASYNCJOBX_ATTEMPT'])"
KILLS_ITS_GROUP = "import os, signal; signal.signal(15, signal.SIG_IGN); os.kill(0, 15)"
CASES = [  # the program, the Job's two counts, the exit code, and the termination message
    ("pass", 0, 0, 0, "asyncjobx succeeded 0 SUCCEEDED:\n"),
    (KILLS_ITS_GROUP, 0, 0, 0, "asyncjobx succeeded 0 SUCCEEDED:\n"),
    (FAILS, 0, 1, 211, "asyncjobx failed 1 -\nattempt 1\n"),
    (FAILS, 1, 1, 214, "asyncjobx failed 1 ERROR:0\nattempt 2\n"),
    (SAVES, 0, 0, 212, "asyncjobx saved 0 -\n"),
    (SAVES, 0, 1, 214, "asyncjobx saved 0 TIME_LIMIT:\n"),
    ("pass", 0, 12, 213, "asyncjobx waiting - INTERRUPTED:0\n"),
]


@pytest.fixture(params=["dash", "bash"])
async def attempt(request, tmp_path, monkeypatch):
    """Runs the first replica's pod, and returns its exit code and termination message."""
    if not (found := shutil.which(request.param)):
        pytest.skip(f"there is no {request.param}")
    (shell := tmp_path / "sh").symlink_to(found)
    monkeypatch.setenv("KUBECONFIG", "/nonexistent/kubeconfig")

    async def run(
        program, failures=0, restarts=0, *, env=(), cfg=None, inbox="", count="", **fields
    ):
        app = AppDef("a", [Role("main", "image", entrypoint="run", **{"max_retries": 1} | fields)])
        app.time_limit = 900
        app.checkpoint = Checkpoint("INT", before=60, max_continuations=1)
        job = (await runner.dryrun(app, "kubernetes", cfg)).request["items"][1]
        uid = job["metadata"]["labels"]["asyncjobx/uid"]
        script = job["spec"]["template"]["metadata"]["annotations"]["asyncjobx/script"]
        work = Path(tempfile.mkdtemp(dir=tmp_path))
        for old, new in {
            "env -i /.asyncjobx/bin/httpd": "true",  # `inbox` speaks for the peers
            "silence='15'": "silence='1'",
            "/.asyncjobx": str(work),
            "/dev/termination-log": "message",
            "now=${now%.*};": "now=${now%.*}; [ ! -e ready ] || now=$((now + 850));",
        }.items():
            script = script.replace(old, new)
        (work / "script").write_text(script)
        Path(f"{work}-pod").mkdir()
        Path(f"{work}-pod/uid").write_text("abc")
        (work / "bin").mkdir()  # its `wget` speaks for the counter
        reply = f"case $* in *end) echo {uid} 0;; *) echo {uid} {count};; esac"
        (work / "bin/wget").write_text(f"#!/bin/sh\n{reply}")
        (work / "bin/wget").chmod(0o755)
        (work / "inbox").write_text(inbox)
        values = {"SHELL": shell, "FAILURES": failures, "RESTARTS": restarts or "", "REPLICA_ID": 0}
        own = {f"ASYNCJOBX_{key}": str(value) for key, value in values.items()}
        own["READY"] = str(work / "ready")
        command = shell, work / "script", sys.executable, "-Sc", program
        process = await asyncio.create_subprocess_exec(
            *command, env=os.environ | own | dict(env), stderr=-1, start_new_session=True
        )
        _, stderr = await asyncio.wait_for(process.communicate(), 120)
        message = (work / "message").read_text()
        assert cfg or stderr.decode() == message.partition("\n")[2]
        return process.returncode, message

    async with Runner({}, home=False) as runner:
        yield run


async def test_each_end_has_its_code_and_message(attempt):
    ends = await asyncio.gather(*(attempt(*case[:3]) for case in CASES))
    assert ends == [case[3:] for case in CASES]


async def test_a_new_leader_continues_an_app_that_had_the_signal(attempt, tmp_path):
    gang = {"num_replicas": 2, "retry_policy": RetryPolicy.REPLICA, "inbox": "1 0 0 saved\n"}
    end = await attempt("pass", 0, 1, env={"ASYNCJOBX_OUTPUT_DIR": str(tmp_path)}, **gang)
    assert end == (212, "asyncjobx waiting - -\n")


async def test_an_interruption_spends_no_continuation(attempt, tmp_path):
    fresh, continued = (Path(tempfile.mkdtemp(dir=tmp_path)) for _ in range(2))
    (continued / ".continuations").write_text("attempt 0\n")
    goes_on, ends = "asyncjobx saved 0 -\n", "asyncjobx saved 0 TIME_LIMIT:\n"
    assert await asyncio.gather(
        attempt(SAVES, 0, 3, max_retries=0),
        attempt(SAVES, 1, 3, max_retries=0),
        attempt("pass", 0, 11, max_retries=0),
        attempt(SAVES, 0, 3, env={"ASYNCJOBX_OUTPUT_DIR": str(fresh)}),
        attempt(SAVES, 0, 3, env={"ASYNCJOBX_OUTPUT_DIR": str(continued)}),
        attempt(SAVES, 0, 3, count=0),
        attempt(SAVES, 0, 3, count=1),
        attempt("pass", 0, 11, count=0),
        attempt("pass", 0, 11, count=1),
    ) == [
        (211, goes_on),
        (214, ends),
        (213, "asyncjobx waiting - INTERRUPTED:0\n"),
        (212, goes_on),
        (214, ends),
        (212, goes_on),
        (214, ends),
        (213, "asyncjobx waiting - INTERRUPTED:0\n"),
        (0, "asyncjobx succeeded 0 SUCCEEDED:\n"),
    ]
    assert [file.read_text() for file in fresh.glob(".continuations")] == ["attempt 3\n"]
    assert not (continued / ".continuations").exists()


async def test_the_termination_message_holds_no_secret(attempt):
    secrets = {"SHORT": "hf_a", "state": "hf_a*[b] $c\\d\n", "KEY": "first\nsecond", "NONE": ""}
    named = {"secret_env": {name: f"tokens/{name}" for name in secrets}}

    async def tail(text, cfg):
        program = f"import sys; sys.exit({text!r})"
        return (await attempt(program, env=secrets, cfg=cfg))[1].partition("\n")[2]

    assert await asyncio.gather(
        tail("?token=hf_a*[b] $c\\d&hf_a hf_a\nfirst\nsecond", named),
        tail("second\n" + "x" * 2995, named),  # the cut is inside the secret
        tail("hf_a", {"env_from_secrets": ["tokens"]}),
    ) == ["?token=***&*** ***\n***\n***\n", "x" * 2995 + "\n", ""]


def test_an_evicted_leader_offers_its_log_until_a_peer_has_it(tmp_path):
    """The shell plays both pods, a minute after the offer began."""
    steps = """
    uid=u leader=host replicas=2 roles=1 role_0='0 2 2 0 REPLICA 0' interval=1 silence=15
    tick=1 now=60 terminated=1 handed_over_at=0
    mkdir -p www/cgi-bin peer; serve_logs; echo ' ready ' >orders; echo asyncjobx-log a >held
    http_get() { QUERY_STRING=${2#u.logs?} sh "$OLDPWD/www/cgi-bin/u.logs"; }
    offer() { take_report 1 0 0 $1; tally; offer_logs; echo $log_offer; }
    offer running
    offer left
    (cd peer; http_get host u.logs >/dev/null)  # a reply that has not arrived
    offer running
    (cd peer; take_logs; cat held)
    offer running
    """
    functions = (script("leader") + script("logs")).replace("PATH=/.asyncjobx/bin\n", "")
    text = functions.replace("/.asyncjobx", str(tmp_path)) + steps
    said = subprocess.check_output(["sh", "-c", text], cwd=tmp_path, text=True)
    assert said.splitlines() == ["ready", "-", "ready", "asyncjobx-log a", "-"]


@pytest.mark.skipif(not shutil.which("busybox"), reason="there is no busybox")
def test_the_program_starts_though_a_child_exits_meanwhile(tmp_path):
    [function] = [line for line in script("replica").splitlines() if line.startswith("write_go()")]
    race = "mkfifo go; sleep 0.1 & (sleep 0.3; timeout 30 cat go) & write_go echo; wait"
    command = ["busybox", "sh", "-c", f"{function}\n{race}"]
    assert subprocess.check_output(command, cwd=tmp_path, timeout=60) == b"\n"


@pytest.mark.parametrize("client", ["wget", "bash"])
async def test_a_lone_replica_asks_its_counter_with_its_images_tools(client, tmp_path):
    for tool in (client, "timeout", "tail"):
        if not (found := shutil.which(tool)):
            pytest.skip(f"there is no {tool}")
        (tmp_path / tool).symlink_to(found)

    async def echo(request):
        return web.Response(text=f"{request.path_qs}\n")

    [function] = re.findall(r"^http_get\(\).*?^\)$", script("replica"), re.MULTILINE | re.DOTALL)
    async with RawTestServer(echo) as server:
        command = ["/bin/sh", "-c", f"{function}\nhttp_get 127.0.0.1 'uid?2'"]
        env = {"PATH": str(tmp_path), "port": str(server.port)}
        reply = await asyncio.to_thread(subprocess.check_output, command, env=env)
    assert reply == b"/cgi-bin/uid?2\n"
