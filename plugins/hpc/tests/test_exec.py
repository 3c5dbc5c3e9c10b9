"""`exec` beyond the conformance suite: terminals, callers that go, and each kind of Slurm job."""

import asyncio
import fcntl
import os
import select
import struct
import subprocess
import termios

import pytest

from asyncjobx import AppDef, AppState, Resource, Secret, UnsupportedError, set_overlay

LONG = "sleep 900 & wait"
WAYS = ["slurm local", "slurm asyncssh", "slurm ssh", "ssh asyncssh"]
slurm = pytest.mark.service("slurm")


async def running(bench, handle):
    def all_run(status):
        return {r.state for role in status.roles for r in role.replicas} == {AppState.RUNNING}

    await bench.until(handle, lambda status: status.state is AppState.RUNNING and all_run(status))
    return handle


@pytest.fixture
def printed(tmp_path):
    async def printed(bench, handle, script, **where):
        with open(path := tmp_path / os.urandom(4).hex(), "wb") as file:
            streams = {"stdout": file.fileno(), "stderr": file.fileno()}
            async with bench.deadline():
                code = await bench.runner.exec(handle, ["sh", "-c", script], **streams, **where)
        return code, path.read_text()

    return printed


@pytest.mark.service("slurm", "sshd")
@pytest.mark.parametrize("way", WAYS)
async def test_a_terminal_and_a_caller_that_goes(
    bench_for, ssh_cfg, shims, printed, eventually, tmp_path, way
):
    """With `shims`, the login prints a greeting."""
    scheduler, transport = way.split()
    if scheduler == "ssh":
        del ssh_cfg["poll_interval"]
    bench = await bench_for(scheduler, ssh_cfg, transport=transport)
    handle = await running(bench, await bench.submit(bench.app(LONG)))
    assert await printed(bench, handle, "printf a; kill -9 $$") == (137, "a")
    reader, writer = os.pipe()
    os.close(reader)
    async with bench.deadline():
        assert await bench.runner.exec(handle, ["yes"], stdout=writer) == 141
    os.close(writer)

    master, terminal = os.openpty()
    os.set_blocking(master, False)
    screen, callers = bytearray(), []

    def resize(lines, columns):
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def shows(text):
        if select.select([master], [], [], 0)[0]:
            screen.extend(os.read(master, 4096))
        assert text in screen or callers[-1].poll() is None, screen
        return text in screen

    def call(script, *prefix, **streams):
        command = [*prefix, "asyncjobx", "exec", handle, "--", "sh", "-c", script]
        env = {**os.environ, "ASYNCJOBX_HOME": str(bench.home), "TERM": "vt220"}
        callers.append(subprocess.Popen(command, env=env, cwd=tmp_path, **streams))
        return callers[-1]

    login = f'transport = "{transport}"\nssh_config = "{ssh_cfg["ssh_config"]}"'
    (tmp_path / "asyncjobx.toml").write_text(f"[schedulers.{scheduler}]\n{login}\n")
    try:
        resize(31, 101)
        script = 'trap "exit 9" INT; while :; do echo $TERM $(stty size); sleep 0.1; done'
        caller = call(script, "setsid", "-c", stdin=terminal, stdout=terminal, stderr=terminal)
        await eventually(lambda: shows(b"vt220 31 101"))
        resize(42, 77)
        await eventually(lambda: shows(b"vt220 42 77"))
        os.write(master, b"\x03")
        await eventually(lambda: caller.poll() is not None)
        assert caller.returncode == 9, screen

        pid = tmp_path / "pid"
        script = f"trap '' TERM; sleep 900 & echo $! >{pid}; wait"
        caller = call(script, stdin=subprocess.DEVNULL)
        child = os.pidfd_open(int(await eventually(lambda: pid.exists() and pid.read_text())))
        caller.kill()
        await eventually(lambda: select.select([child], [], [], 0)[0])
        os.close(child)
    finally:
        for caller in callers:
            caller.kill()
            caller.wait()
        os.close(master)
        os.close(terminal)
    status = await bench.runner.status(handle)
    assert (status.state, status.num_restarts) == (AppState.RUNNING, 0)


@slurm
async def test_each_replica_of_a_heterogeneous_job_is_found(
    bench_for, local_cfg, printed, tmp_path, monkeypatch
):
    monkeypatch.setenv("TEST_TOKEN", "hunter22")
    setup = ["export LOADED=yes"]
    bench = await bench_for("slurm", local_cfg, setup=setup, replicas_per_node=2)
    script, resource = f"until [ -e {tmp_path}/end ]; do sleep 0.1; done", Resource(1, 1, 64)
    env = {"TOKEN": Secret.from_env("TEST_TOKEN"), "odd-name": "${replica_id}"}
    roles = [
        bench.role(script, name="head", resource=resource),
        bench.role(script, name="worker", resource=resource, num_replicas=4, env=env),
    ]
    set_overlay(roles[0], "slurm", "sbatch", {"nodelist": "n1"})
    set_overlay(roles[1], "slurm", "sbatch", {"nodelist": "n2,n3"})
    handle = await running(bench, await bench.submit(AppDef("two", roles)))
    # The nodes are one machine, so only the step's own environment tells which it runs on.
    node = "$(grep -ao 'SLURMD_NODENAME=n.' /proc/$PPID/environ)"
    say = f"echo {node} $CUDA_VISIBLE_DEVICES $LOADED $TOKEN $TORCHELASTIC_ERROR_FILE; exit 3"
    assert await asyncio.gather(
        printed(bench, handle, say), printed(bench, handle, say, role="worker", replica=3)
    ) == [(3, "SLURMD_NODENAME=n1 0 yes\n"), (3, "SLURMD_NODENAME=n3 1 yes hunter22\n")]
    last = asyncio.create_task(printed(bench, handle, f"touch {tmp_path}/end; exec sleep 900"))
    assert (await bench.wait(handle)).state is AppState.SUCCEEDED
    assert (await last)[0] in (137, 143)


@slurm
async def test_each_task_of_an_array_is_found(bench_for, local_cfg, printed):
    bench = await bench_for("slurm", local_cfg)
    async with bench.runner.map([bench.app(LONG)] * 2, "slurm", local_cfg, wait=False) as stream:
        statuses = {index: status async for index, status in stream}
    for index, status in statuses.items():
        say = "grep -ao 'SLURM_JOB_ID=[0-9]*' /proc/$PPID/environ; echo $SLURM_JOB_ID"
        handle = await running(bench, status.handle)
        _, text = await printed(bench, handle, f"{say} $SLURM_ARRAY_TASK_ID")
        step, job, task = text.split()
        assert (step, task) == (f"SLURM_JOB_ID={job}", str(index))


@slurm
async def test_a_pyxis_container_is_refused(bench_for, local_cfg, shims, printed):
    shims.add("srun", 'for w; do [[ $w == --container* ]] || a+=("$w"); done; exec $real "${a[@]}"')
    bench = await bench_for("slurm", local_cfg, container="pyxis")
    handle = await running(bench, await bench.submit(bench.app(LONG, image="busybox")))
    with pytest.raises(UnsupportedError, match="pyxis container"):
        await printed(bench, handle, "true")
