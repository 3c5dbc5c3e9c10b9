import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from asyncjobx import AppState, Checkpoint, ComponentError
from asyncjobx.components import dist
from asyncjobx.components.structured_arg import StructuredJArgument, StructuredNameArgument

WORDS = ["two words", "$$5", "${local_rank}", "$(date)", "", "a\nb", "--r", "--", "it's"]

ALL_REDUCE = """
import json, os, pathlib, sys, time
import torch
from asyncjobx import distributed as d

name = os.environ["ASYNCJOBX_APP_ID"]
assert d.init_pg() == d.local_device() == torch.device("cpu")
with d.on_rank0_first(), open(f"{name}.order", "a") as order:
    print(d.rank(), file=order)
with d.on_local_rank0_first():
    mine = pathlib.Path(f"{name}.node{os.environ['GROUP_RANK']}")
    mine.touch() if d.is_local_rank0() else mine.stat()
pathlib.Path(f"{name}.ready").touch()
while not os.path.exists(os.environ["WAIT_FOR"]):
    time.sleep(0.05)
total = torch.tensor([d.rank() + 1])
torch.distributed.all_reduce(total)
result = [total.item(), d.world_size(), d.local_rank(), sys.argv[1:]]
pathlib.Path(f"{name}.{d.rank()}").write_text(json.dumps(result))
torch.distributed.destroy_process_group()
"""

FAILS = """
import os, torch, torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print("attempt", os.environ["ASYNCJOBX_ATTEMPT"], "sum", total.item(), os.environ["MASTER_ADDR"])

def step():
    raise ValueError("loss is nan")

step() if dist.get_rank() == 1 else dist.all_reduce(total)
"""

# Ranks 0 to 2 leave at once, so that rank 3 outlives both a failed sibling and replica 0's store.
SAVES = """
import os, pathlib, signal, subprocess, sys, time

rank, heard = 2 * int(os.environ["ASYNCJOBX_REPLICA_ID"]) + int(os.environ["LOCAL_RANK"]), []
for name in ("USR1", "USR2", "TERM", "INT", "HUP"):
    signal.signal(signal.Signals[f"SIG{name}"], lambda number, _: heard.append(number))
loader = subprocess.Popen(["sleep", "600"])
pathlib.Path(f"{rank}.new").write_text(f"{os.getppid()} {loader.pid}")
os.rename(f"{rank}.new", f"{rank}.ready")
while len(heard) < 5 or (rank == 3 and not os.path.exists("go")):
    time.sleep(0.02)
print("rank", rank, "saved", sorted(heard), loader.poll())
sys.exit(3 if rank == 2 else 0)
"""


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.service("torch")
async def test_two_apps_at_once_on_one_port(local, finish, project, port):
    (project / "train.py").write_text(ALL_REDUCE)
    for name, marker in [("first", "second.ready"), ("second", "first.ended")]:
        env = {"WAIT_FOR": marker}
        app = dist.ddp(*WORDS, script="train.py", j="2x2", env=env, rdzv_port=port)
        await local.submit(app, app_id=name)
    for name in ("first", "second"):
        status, text = await finish(f"local:///{name}")
        assert status.state is AppState.SUCCEEDED, text
        (project / f"{name}.ended").touch()
        results = [json.loads((project / f"{name}.{rank}").read_text()) for rank in range(4)]
        assert results == [[10, 4, rank % 2, WORDS] for rank in range(4)]
        assert (project / f"{name}.order").read_text().startswith("0\n")


@pytest.mark.service("torch")
async def test_a_retry_meets_again_and_the_culprits_traceback_shows(finish, project, port):
    (project / "train.py").write_text(FAILS)
    status, text = await finish(dist.ddp(m="train", j="2x1", max_retries=1, rdzv_port=port))
    assert status.state is AppState.FAILED
    assert "attempt 0 sum 2.0" in text and "attempt 1 sum 2.0" in text
    assert "in step" in status.format(), text
    assert "ValueError: loss is nan" in status.format()


@pytest.mark.service("torch")
async def test_one_node_gives_the_workers_exit_code(finish, project):
    (project / "random.py").write_text("raise SystemExit(9)")  # must not reach torchrun itself
    (project / "job").mkdir()
    (project / "job/train.py").write_text("raise SystemExit(7)")
    status, text = await finish(dist.ddp(script="job/train.py", j="1"))
    assert status.roles[0].replicas[0].exit_code == 7, text
    assert "rank 0 exited with code 7" in status.format()


@pytest.mark.service("torch")
async def test_workers_get_each_signal_once_and_the_time_to_save(local, finish, project, port):
    async def until(condition):
        async with asyncio.timeout(180):
            while not condition():
                await asyncio.sleep(0.05)

    def has_ended(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout
        return state.strip()[:1] in (b"", b"Z")

    (project / "train.py").write_text(SAVES)
    handle = await local.submit(dist.ddp(script="train.py", j="2x2", rdzv_port=port))
    await until(lambda: len(list(project.glob("*.ready"))) == 4)
    pids = [(project / f"{rank}.ready").read_text().split() for rank in range(4)]
    nodes, loaders = zip(*pids, strict=True)
    signals = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
    for number in signals:
        for node in (nodes[3], nodes[0]):
            os.kill(int(node), number)
    await until(lambda: has_ended(nodes[0]))
    (project / "go").touch()
    status, text = await finish(handle)
    for rank in range(4):
        assert f"rank {rank} saved {sorted(map(int, signals))} None" in text
    assert sorted(replica.exit_code for replica in status.roles[0].replicas) == [0, 3]
    assert re.search(r"rank [02] exited with code 3", status.format())
    await until(lambda: all(map(has_ended, loaders)))


@pytest.mark.service("torch")
async def test_a_crash_counts_again_once_the_time_to_save_is_over(finish, project, port):
    (project / "t.py").write_text(
        "import os, signal, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: open('signalled', 'w'))\n"
        "if os.environ['RANK'] == '1': open('ready', 'w'); time.sleep(900)\n"
        "while not os.path.exists('ready'): time.sleep(0.05)\n"
        "os.kill(os.getppid(), signal.SIGUSR1)\n"
        "while not os.path.exists('signalled'): time.sleep(0.05)\n"
        "raise RuntimeError('boom')\n"
    )
    app = dist.ddp(script="t.py", j="1x2", rdzv_port=port)
    app.checkpoint = Checkpoint(before=1)
    status, _ = await finish(app)
    assert "RuntimeError: boom" in status.msg


def test_a_signal_that_comes_while_workers_start_reaches_them():
    program = """if True:
        import signal
        from types import SimpleNamespace as Object
        from asyncjobx.components._jobs.torchrun_node import forward_signals

        class SubprocessContext:
            _poll = _close = None

            def _start(self):
                self.subprocess_handlers = {0: Object(proc=Object(send_signal=print))}
                signal.raise_signal(signal.SIGUSR1)

        forward_signals(Object(SubprocessContext=SubprocessContext))
        SubprocessContext()._start()
    """
    assert int(subprocess.check_output([sys.executable, "-c", program])) == signal.SIGUSR1


def test_the_packed_program_is_current_and_leaves_room_on_aws_batch():
    script = Path(__file__).parents[2] / "scripts/pack-torchrun"
    subprocess.run([sys.executable, script, "--check"], check=True)
    assert len(json.dumps(dist.ddp(script="train.py", j="2x2").roles[0].args)) < 5500


@pytest.mark.service("torch")
@pytest.mark.parametrize(("host", "backend"), [("::1", "c10d"), ("127.1.2.3", "static")])
async def test_other_addresses_of_rank_0(finish, project, port, host, backend):
    if host == "::1" and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    (project / "t.py").write_text("import os; print('rank', os.environ['RANK'], 'ran')")
    app = dist.ddp(script="t.py", j="2x1", rdzv_port=port, rdzv_backend=backend)
    (role,) = app.roles
    role.entrypoint, role.args = "env", [f"ASYNCJOBX_RANK0_HOST={host}", "sh", *role.args]
    status, text = await finish(app)
    assert status.state is AppState.SUCCEEDED, text
    assert "rank 0 ran" in text and "rank 1 ran" in text


@pytest.mark.service("torch")
def test_init_pg_without_torchrun():
    program = "from asyncjobx.distributed import *; print(init_pg(), rank(), world_size())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "cpu 0 1\n"


@pytest.mark.parametrize(
    ("make", "arguments", "expected"),
    [
        (dist.ddp, {"j": "4"}, (None, 1, 4)),
        (dist.ddp, {"j": "4", "h": "gpu.medium"}, (None, 1, 4)),
        (dist.ddp, {"j": "2:3x8"}, (2, 3, 8)),
        (dist.torchrun, {"j": "4"}, (None, 1, 4)),
        (dist.torchrun, {"j": "4", "h": "gpu.medium"}, (None, 4, 2)),
        (dist.spmd, {"j": "2:4", "h": "gpu.large"}, (2, 4, 4)),
        (dist.spmd, {"j": "2x3", "h": "cpu.small"}, (None, 2, 3)),
    ],
)
def test_topologies(make, arguments, expected):
    (role,) = make(script="t.py", **arguments).roles
    assert (role.min_replicas, role.num_replicas) == expected[:2]
    assert f"--nproc_per_node={expected[2]}" in role.args


@pytest.mark.parametrize("j", ["", "0x1", "1x0", "3:2x1", "2x", "1:2", "axb"])
def test_bad_topologies(j):
    with pytest.raises(ComponentError, match="j must look like"):
        dist.ddp(script="t.py", j=j)


@pytest.mark.parametrize(
    ("size", "warned"), [({}, True), ({"cpu": 8}, False), ({"gpu": 8}, False), ({"j": "2"}, False)]
)
async def test_more_workers_than_cpus_and_no_gpu_is_warned_of(local, size, warned):
    plan = await local.dryrun(dist.ddp(script="t.py", **{"j": "2x8", **size}))
    assert any("workers with cpu=2, memMB=1024 and no GPU" in w for w in plan.warnings) == warned


def test_torchxs_helpers_for_components():
    assert dist.parse_nnodes("1:2x4") == (1, 2, 4, "1:2")
    assert dist.parse_nnodes("4") == (1, 1, 4, "1")
    assert str(StructuredJArgument.parse_from(h="gpu.large", j="2")) == "2x4"
    assert str(StructuredNameArgument.parse_from("exp/", m="pkg.train")) == "exp/train"
    with pytest.raises(ValueError, match="elastic"):
        StructuredJArgument.parse_from(h="gpu.large", j="1:2")


def test_spmd_counts_gpus():
    with pytest.raises(ComponentError, match="has no GPUs"):
        dist.spmd(script="t.py", h="cpu.small", j="2")
    with pytest.warns(UserWarning, match="has 2 GPUs"):
        dist.spmd(script="t.py", h="gpu.medium", j="1x8")


@pytest.mark.parametrize(
    ("arguments", "experiment", "run", "role"),
    [
        ({"script": "a/my train (2).py"}, "default-experiment", "my train (2)", "my_train__2_"),
        ({"script": ".é.py", "name": "exp/"}, "exp", ".é", "_"),
        ({"m": "pkg.train", "name": "exp/one"}, "exp", "one", "train"),
        ({"m": "pkg.train", "name": "one"}, "default-experiment", "one", "train"),
    ],
)
async def test_names(local, arguments, experiment, run, role):
    app = (await local.dryrun(dist.ddp(**arguments))).app
    assert (app.name, app.roles[0].name) == (run, role)
    assert app.roles[0].env["TORCHX_TRACKING_EXPERIMENT_NAME"] == experiment
    assert app.roles[0].resource.memMB > 0
    assert "$$" not in "".join(app.roles[0].args)  # `run` would remark on it
