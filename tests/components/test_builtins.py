import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse
import urllib.request

import numpy as np
import pytest

from asyncjobx import AppState, BindMount, ComponentError
from asyncjobx._torchx.results import FsspecResultTracker
from asyncjobx.components import metrics, serve, utils

WORDS = ["two words", "it's", "$HOME", "$$5", "$(date)", "", "a\nb", "*"]
SHOW = "import json, sys; print(json.dumps(sys.argv[1:]))"


def cli(*words):
    return subprocess.run(["asyncjobx", *words], capture_output=True, text=True)


@pytest.mark.parametrize("msg", ["hello world", "-n", r"a\nb %s"])
async def test_echo(finish, msg):
    assert (await finish(utils.echo(msg, num_replicas=2)))[1] == f"{msg}\n" * 2


async def test_touch(finish, project):
    await finish(utils.touch("-a file"))
    assert (project / "-a file").exists()


@pytest.mark.parametrize(
    "make",
    [
        lambda *words: utils.sh("python", "-c", SHOW, *words),
        lambda *words: utils.sh("-c", SHOW, *words, entrypoint="python"),
        lambda *words: utils.python(*words, c=SHOW),
        lambda *words: utils.binary("-c", SHOW, *words, entrypoint="python"),
    ],
)
@pytest.mark.parametrize(("last", "filled"), [("x", "x"), ("${replica_id}'", "0'")])
async def test_text_stays_text(finish, make, last, filled):
    assert json.loads((await finish(make(*WORDS, last)))[1]) == [*WORDS, filled]


async def test_sh_flags(load):
    mounts = "type=bind,src=/a,dst=/b,readonly=false"
    app = await load("utils.sh", ["-h", "gpu.small", "--mounts", mounts, "--env", "A=1", "true"])
    (role,) = app.roles
    assert (role.resource.gpu, role.mounts, role.env["A"]) == (1, [BindMount("/a", "/b")], "1")


@pytest.mark.parametrize("arguments", [{}, {"m": "a", "c": "b"}])
def test_python_needs_one_program(arguments):
    with pytest.raises(ComponentError, match="exactly one of -m, -c, --script"):
        utils.python(**arguments)


async def test_copy(finish, project):
    source = project / "a[1]*"
    source.write_bytes(b"\0data")
    await finish(utils.copy(source.name, f"file://{project}/new/folder/b"))
    assert (project / "new/folder/b").read_bytes() == b"\0data"

    (project / "link").symlink_to(source)
    status, text = await finish(utils.copy(source.name, "link"))
    assert (status.state, source.read_bytes()) == (AppState.FAILED, b"\0data")
    assert "the same file" in text


async def test_booth(finish, project):
    await finish(utils.booth(-1e-30, 0, trial_idx=4, tracker_base="results"))
    assert FsspecResultTracker(project / "results")[4] == {"booth_eval": 74}
    assert os.listdir(project / "results") == ["4"]


@pytest.mark.parametrize("base", ["results", "memory://test-results"])
def test_results(base):
    results = FsspecResultTracker(base)
    results["a/1"] = {"key": 1}
    results.put(2, loss=np.float32(0.5))
    assert (results["a/1"], results.get("2"), results[3]) == ({"key": 1}, {"loss": 0.5}, {})
    with pytest.raises(ValueError, match="cannot be a result's key"):
        results.put("../outside", loss=1)


@pytest.fixture
def board(project):
    """Runs the component with a script in TensorBoard's place."""

    def board(script, **arguments):
        (project / "tensorboard").write_text(f"#!/bin/sh\n{script}\n")
        (project / "tensorboard").chmod(0o755)
        app = metrics.tensorboard("runs", **arguments)
        app.roles[0].env["PATH"] = f"{project}:{os.environ['PATH']}"
        return app

    return board


async def test_tensorboard_runs_between_its_markers(board, local, finish, project):
    script = 'echo "$@"; echo $$ >pid; touch stop; exec sleep 300'
    handle = await local.submit(board(script, start_on_file="go", exit_on_file="stop"))
    async with local.logs(handle, follow=True) as lines:
        assert (await anext(lines)).text == "waiting for go"
    assert not (project / "pid").exists()
    (project / "go").touch()
    status, text = await finish(handle)
    assert status.state is AppState.SUCCEEDED
    assert "--bind_all --port=6006 --logdir=runs" in text
    assert not os.path.exists(f"/proc/{(project / 'pid').read_text().strip()}")


@pytest.mark.parametrize(
    ("script", "arguments", "code"),
    [
        ("exec sleep 300", {"timeout": 0.1}, 0),
        ("exec sleep 300", {"timeout": 0.1, "start_on_file": "never"}, 1),
        ("exit 3", {}, 3),
    ],
)
async def test_tensorboard_endings(board, finish, script, arguments, code):
    status, _ = await finish(board(script, **arguments))
    assert status.roles[0].replicas[0].exit_code == code


@pytest.fixture
def management_api():
    """Stands in for TorchServe: fetches the archive, and refuses a model named `taken`."""
    registered = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            path, _, query = self.path.partition("?")
            params = dict(urllib.parse.parse_qsl(query))
            with urllib.request.urlopen(params.pop("url")) as archive:
                registered.append((path, params, archive.read()))
            self.send_response(409 if params["model_name"] == "taken" else 200)
            self.end_headers()
            self.wfile.write(b"the reply")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", registered
        server.shutdown()


async def test_torchserve(finish, project, management_api):
    url, registered = management_api
    (project / "m.mar").write_bytes(b"weights")
    params = {"model_name": "a&b", "synchronous": True}
    for dryrun in (True, False):
        status, _ = await finish(serve.torchserve("m.mar", url, params=params, dryrun=dryrun))
        assert status.state is AppState.SUCCEEDED
    assert registered == [("/models", {"model_name": "a&b", "synchronous": "true"}, b"weights")]

    status, text = await finish(serve.torchserve("m.mar", url, params={"model_name": "taken"}))
    assert status.state is AppState.FAILED
    assert "answered 409: the reply" in text


async def test_every_builtin_is_listed_with_help_for_each_flag(load):
    rows = [
        r for r in json.loads(cli("builtins", "--json").stdout) if r["distribution"] == "asyncjobx"
    ]
    assert len(rows) == 12
    for row in rows:
        with pytest.raises(ComponentError) as wanted:
            await load(row["name"], ["--help"])
        text = str(wanted.value)
        assert row["help"] and row["help"] in text
        lines = [*text.splitlines(), ""]
        notes = [lines[i + 1] for i, line in enumerate(lines) if line.startswith("  -")]
        assert notes and all(note.startswith("      ") for note in notes), text


async def test_printed_source_is_a_working_component(load, project):
    (project / "mine.py").write_text(cli("builtins", "--print", "dist.spmd").stdout)
    args = ["--script", "t.py", "-j", "2"]
    assert await load("mine.py:spmd", args) == await load("dist.spmd", args)


def test_resources():
    (row,) = json.loads(cli("resources", "--json", "GPU.s*").stdout)
    assert (row["name"], row["cpu"], row["gpu"], row["memMB"]) == ("gpu.small", 8, 1, 32768)
    miss = cli("resources", "gpu.smal")
    assert miss.returncode == 2
    assert "did you mean 'gpu.small'" in miss.stderr


def test_heavy_libraries_wait_until_they_are_needed():
    program = """import sys
from asyncjobx import distributed
from asyncjobx.sync import get_runner
get_runner().dryrun_component("utils.echo", ["--msg", "hi"])
assert (distributed.rank(), distributed.world_size(), distributed.local_rank()) == (0, 1, 0)
print({"docstring_parser", "torch"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
