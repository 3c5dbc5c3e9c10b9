"""What the driver does on the real head. Jobs are dear, so each one shows several things."""

import asyncio
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from asyncjobx_ray import logs
from asyncjobx_ray.client import Client
from asyncjobx_ray.options import RayOptions

from asyncjobx import (
    AppDef,
    AppState,
    Checkpoint,
    LogLine,
    Notice,
    Reason,
    Resource,
    Role,
    set_overlay,
)

pytestmark = pytest.mark.service("ray")


def role(name, script, cpu=1, gpu=0, **fields):
    resource = Resource(cpu=cpu, gpu=gpu, memMB=10)
    return Role(name, entrypoint="sh", args=["-c", script], resource=resource, **fields)


def states(status):
    return [replica.state.name for role in status.roles for replica in role.replicas]


async def read(runner, handle, **query):
    async with runner.logs(handle, **query) as lines:
        return [line.text if isinstance(line, LogLine) else line async for line in lines]


async def first_line(runner, handle):
    async with runner.logs(handle, follow=True) as lines:
        return (await anext(lines)).text


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


TRAIN = """#!/bin/sh
[ "$1" = "$PWD" ] && [ -L link ] && [ ! -e secret ] || exit 9
echo "$ASYNCJOBX_ROLE $ASYNCJOBX_REPLICA_ID $(cat link) $FROM_OVERLAY gpus=$CUDA_VISIBLE_DEVICES"
printf 'a\\\\n\\tb 5%% \\303\\251\\377' >&2
"""
APP = """
name: two roles
metadata: {ray: overlay.yaml}
roles:
- {name: ps, entrypoint: ./train.sh, args: ["${img_root}"], num_replicas: 2}
- {name: gpu, entrypoint: ./train.sh, args: ["${img_root}"], resource: {cpu: 1, gpu: 4, memMB: 10}}
"""


def test_the_command_runs_a_workspace_and_a_stranger_watches_it(tmp_path, ask_ray):
    def command(*arguments, home):
        env = {**os.environ, "ASYNCJOBX_HOME": str(tmp_path / home)}
        env["RAY_API_SERVER_ADDRESS"] = os.environ["ASYNCJOBX_TEST_RAY_ADDRESS"]
        done = subprocess.run(["asyncjobx", *arguments], cwd=code, env=env, capture_output=True)
        assert done.returncode == 0, done
        return done.stdout.decode()

    code, app_id = tmp_path / "code", f"My_app.{os.getpid()}"
    code.mkdir()
    files = {"train.sh": TRAIN, "app.yaml": APP, "data": "v1", "secret": "", ".gitignore": "secret"}
    files["overlay.yaml"] = "job: {runtime_env: {env_vars: {FROM_OVERLAY: merged}}}"
    for name, text in files.items():
        (code / name).write_text(text)
    (code / "train.sh").chmod(0o755)
    (code / "link").symlink_to("data")

    cfg = f"dashboard_address={os.environ['ASYNCJOBX_TEST_RAY_ADDRESS']}"
    handle = command("run", "-s", "ray", "-cfg", cfg, "--id", app_id, "app.yaml", home="a").strip()
    events = map(json.loads, command("watch", "--json", handle, home="empty").splitlines())
    lines = {(e["role"], e["replica"], e["stream"]): e["text"] for e in events if "text" in e}
    assert lines.pop(("ps", 0, "stdout")) == "ps 0 v1 merged gpus="
    assert lines.pop(("ps", 1, "stdout")) == "ps 1 v1 merged gpus="
    said, _, gpus = lines.pop(("gpu", 0, "stdout")).partition("=")
    assert (said, sorted(gpus.split(","))) == ("gpu 0 v1 merged gpus", ["0", "1", "2", "3"])
    assert list(lines.values()) == ["a\\n\tb 5% é\ufffd"] * 3
    assert ask_ray(f"/api/jobs/{app_id}")["status"] == "SUCCEEDED"


async def test_a_gang_waits_for_room_as_a_whole(runner, proxy, until):
    # Its child ignores SIGTERM, in a session of its own.
    stubborn = """setsid sh -c 'trap "" TERM; echo $$; exec sleep 900' & wait"""
    holder = AppDef("holder", [role("main", stubborn, cpu=10)])
    holder = await runner.submit(holder, "ray", {"grace_period": 0.2})
    proxy.answer("GET .*/tail", 400, "no sockets here", times=100)
    pid = await first_line(runner, holder)

    roles = [role("a", "echo a", cpu=2, num_replicas=2), role("b", "echo b", cpu=4)]
    gang = await runner.submit(AppDef("gang", roles))
    status = await until(gang, lambda status: "to be free" in status.msg)
    assert status.msg == (
        "waiting for 2 x (2 CPU, 10 MB) and 1 x (4 CPU, 10 MB) to be free at once"
    )
    assert (status.state, states(status)) == (AppState.PENDING, ["PENDING"] * 3)

    await runner.cancel(holder)
    status = await runner.wait(holder)
    assert (status.state, states(status)) == (AppState.CANCELLED, ["CANCELLED"])
    assert not is_alive(pid)
    assert states(await runner.wait(gang)) == ["SUCCEEDED"] * 3
    assert await read(runner, gang, role="a", replica=1) == ["a"]
    assert await read(runner, holder) == [pid]


async def test_a_gang_that_cannot_fit_says_why(runner, until):
    huge = AppDef("huge", [role("main", "echo ran", gpu=8, num_replicas=2)])
    elastic = AppDef("elastic", [role("main", "echo ran", cpu=9, num_replicas=2, min_replicas=1)])
    waiting, hasty, elastic = await asyncio.gather(
        runner.submit(huge),
        runner.submit(huge, "ray", {"placement_timeout": 0.5}),
        runner.submit(elastic),
    )
    reason = "the cluster's present nodes cannot hold 2 x (1 CPU, 8 GPU, 10 MB) (SPREAD)"
    status = await until(waiting, lambda status: status.msg == reason)
    assert status.state is AppState.PENDING
    await runner.cancel(waiting)
    assert (await runner.wait(waiting)).state is AppState.CANCELLED

    status = await runner.wait(hasty)
    assert (status.state, status.reason) == (AppState.FAILED, Reason.START_FAILED)
    assert status.msg.startswith("not placed within 0.5 s (placement_timeout): ")
    assert await read(runner, hasty) == []

    status = await runner.wait(elastic)
    assert (status.state, states(status)) == (AppState.SUCCEEDED, ["SUCCEEDED", "CANCELLED"])


async def test_a_restart_while_an_actor_starts_runs_no_attempt_twice(runner, tmp_path):
    """The GPU replica needs an actor, which is not up when its peer fails."""
    ran = tmp_path / "ran"
    fails = f"""[ $ASYNCJOBX_ATTEMPT = 1 ] || exit 3; until grep -qs 1 {ran}; do sleep 0.1; done
        echo '{{"message": "no data"}}' >../own.json; kill -KILL $$"""
    stays = f"echo $ASYNCJOBX_ATTEMPT $$ >>{ran}.pids; echo $ASYNCJOBX_ATTEMPT >>{ran}; sleep 900"
    env = {"TORCHELASTIC_ERROR_FILE": "../own.json"}
    app = AppDef("race", [role("cpu", fails, max_retries=1, env=env), role("gpu", stays, gpu=1)])
    status = await runner.wait(await runner.submit(app))
    assert status.msg == "cpu[0] was killed by SIGKILL: no data"
    assert json.loads(status.structured_error_msg) == {"message": "no data"}
    assert (status.num_restarts, states(status)) == (1, ["FAILED", "CANCELLED"])
    assert status.roles[1].replicas[0].exit_code == -signal.SIGTERM
    runs = dict(line.split() for line in Path(f"{ran}.pids").read_text().splitlines())
    assert not any(map(is_alive, runs.values()))


async def test_replicas_end_with_a_killed_driver(runner, proxy, ask_ray, monkeypatch):
    monkeypatch.setattr(logs, "_LINGER", 0)
    script = "echo $$; seq 30000; exec sleep 900"
    app = AppDef("orphan", [role("main", script, num_replicas=3)])
    set_overlay(app, "ray", "job", {"metadata": {"owner": "me"}})
    handle = await runner.submit(app)
    seen = {0: [], 1: [], 2: []}
    async with runner.logs(handle, follow=True) as lines:
        while sum(map(len, seen.values())) < 3 * 30001:
            line = await anext(lines)
            seen[line.replica].append(line.text)
    assert all(texts[1:] == [str(n) for n in range(1, 30001)] for texts in seen.values())
    assert proxy.count("GET .*/logs.*") == 1  # for six streams

    app_id = handle.rpartition("/")[2]
    job = ask_ray(f"/api/jobs/{app_id}")
    assert job["metadata"]["owner"] == "me"
    client = Client(proxy.address, RayOptions(dashboard_address=proxy.address))
    released = await client.released_ids()
    await client.close()
    assert released[app_id] is False
    os.kill(int(job["driver_info"]["pid"]), signal.SIGKILL)
    status = await runner.wait(handle)
    assert (status.state, states(status)) == (AppState.FAILED, ["CANCELLED"] * 3)
    assert "driver was killed by signal 9" in status.msg
    assert status.reason is Reason.LOST
    while any(is_alive(texts[0]) for texts in seen.values()):
        await asyncio.sleep(0.05)
    ending = await read(runner, handle, replica=0, streams="stdout", last=1)
    assert "30000" in ending
    assert [item.kind for item in ending if isinstance(item, Notice)] == ["gap"]


def has_second_node(ask_ray):
    nodes = ask_ray("/api/v0/nodes")["data"]["result"]["result"]
    return any(node["state"] == "ALIVE" and not node["is_head_node"] for node in nodes)


@pytest.fixture
def second_node(ask_ray):
    """Another node of the test's cluster, at 127.0.0.2."""

    folder = Path(os.environ["ASYNCJOBX_TEST_RAY_PYTHON"]).parent
    flags = "--address=127.0.0.1:6379 --node-ip-address=127.0.0.2"
    flags += " --dashboard-agent-listen-port=8276 --dashboard-agent-grpc-port=8277"
    flags += " --runtime-env-agent-port=8278 --metrics-export-port=8279"
    flags += " --num-cpus=1 --object-store-memory=80000000 --disable-usage-stats --block"
    flags += " --min-worker-port=20000 --max-worker-port=20100"
    env = {**os.environ, "PATH": f"{folder}:/usr/bin:/bin", "RAY_enable_worker_prestart": "0"}
    env |= {"RAY_agent_register_timeout_ms": "240000", "RAY_worker_register_timeout_seconds": "240"}
    node_id = os.urandom(28).hex()
    env |= {"RAY_memory_monitor_refresh_ms": "0", "RAY_OVERRIDE_NODE_ID_FOR_TESTING": node_id}
    # As in services/recipes/ray.sh: the raylet would not wait for a slow agent to write this.
    session = Path(os.environ["ASYNCJOBX_TEST_LAB"], "ray/session_latest")
    (session / f"dashboard_agent_listen_port_{node_id}").write_text("8276")
    node = subprocess.Popen(["ray", "start", *flags.split()], env=env, start_new_session=True)
    try:
        while not (
            has_second_node(ask_ray) and (session / f"runtime_env_agent_port_{node_id}").exists()
        ):
            assert node.poll() is None
            time.sleep(0.2)
        node.drain = ["ray", "drain-node", "--address=127.0.0.1:6379", f"--node-id={node_id}"]
        node.drain += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test"]
        node.env = env
        yield node
    finally:
        os.killpg(node.pid, signal.SIGKILL)
        node.wait()
        while has_second_node(ask_ray):
            time.sleep(0.2)


async def test_a_gang_spans_nodes_and_a_lost_node_costs_no_retry(
    runner, second_node, tmp_path, tmp_path_factory
):
    (tmp_path / "data").write_text("v1")
    script = "touch $ASYNCJOBX_REPLICA_ID.$ASYNCJOBX_ATTEMPT"
    script += "; echo $(cat data) $ASYNCJOBX_RANK0_HOST $RAY_ADDRESS"
    # The lost replica exits with 0, and its peer fails at once, as it would in a collective.
    script = f"trap 'touch {tmp_path}/gone; exit 0' TERM; {script}; [ $ASYNCJOBX_ATTEMPT = 1 ]"
    script += f" && exit; until [ -e {tmp_path}/gone ]; do sleep 0.02; done; exit 3"
    app = AppDef("spread", [role("main", script, num_replicas=2)])
    cfg = {"output_root": str(tmp_path_factory.mktemp("outputs"))}
    handle = await runner.submit(app, "ray", cfg, workspace=tmp_path)
    async with runner.logs(handle, follow=True) as lines:
        said = [(await anext(lines)).text for _ in range(2)]
    hosts = [replica.hostname for replica in (await runner.status(handle)).roles[0].replicas]
    assert sorted(hosts) == ["127.0.0.1", "127.0.0.2"]
    assert said == [f"v1 {hosts[0]} 127.0.0.1:6379"] * 2

    os.killpg(second_node.pid, signal.SIGKILL)
    status = await runner.wait(handle)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 1), status.msg
    assert [replica.hostname for replica in status.roles[0].replicas] == ["127.0.0.1"] * 2
    # The lost node's machine is still up, so its replica's file comes too.
    assert sorted(os.listdir(status.output_dir)) == ["0.0", "0.1", "1.0", "1.1"]
    assert (await read(runner, handle)).count("v1 127.0.0.1 127.0.0.1:6379") >= 2


async def test_a_restart_does_not_wait_for_a_spare_replica_without_a_node(
    runner, second_node, until
):
    """The required replicas fill the head, so the spare one is on the second node."""
    script = "[ $ASYNCJOBX_ATTEMPT = 1 ] || sleep 900"
    elastic = role("elastic", script, num_replicas=2, min_replicas=1)
    app = AppDef("spare", [role("chief", script, cpu=15), elastic])
    handle = await runner.submit(app, "ray", {"placement_strategy": "STRICT_PACK"})
    await until(handle, lambda status: states(status) == ["RUNNING"] * 3)
    os.killpg(second_node.pid, signal.SIGKILL)
    status = await runner.wait(handle, timeout=120)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 1), status.msg
    assert states(status) == ["SUCCEEDED", "SUCCEEDED", "CANCELLED"]


async def test_a_gang_saves_and_leaves_a_draining_node(runner, second_node):
    script = """[ $ASYNCJOBX_ATTEMPT = 1 ] && exit; sleep 900 & child=$!
        trap 'echo signal' USR1; echo ready; wait; sleep 1; kill $child && echo saved"""
    app = AppDef("drained", [role("main", script, num_replicas=2)], time_limit=900)
    app.checkpoint = Checkpoint("USR1", before=600)
    handle = await runner.submit(app)
    async with runner.logs(handle, follow=True) as lines:
        assert [(await anext(lines)).text for _ in range(2)] == ["ready"] * 2
    await asyncio.to_thread(subprocess.check_call, second_node.drain, env=second_node.env)
    status = await runner.wait(handle, timeout=120)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 1), status.msg
    assert [replica.hostname for replica in status.roles[0].replicas] == ["127.0.0.1"] * 2
    for replica in range(2):
        said = await read(runner, handle, replica=replica)
        assert [text for text in said if isinstance(text, str)] == ["ready", "signal", "saved"]
