"""The `ssh` scheduler, on the real sshd. The host's side runs on Python 3.10."""

import asyncio
import contextlib
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import pytest
from asyncjobx_hpc.ssh.connection import Connection
from asyncjobx_hpc.ssh.scheduler import Ssh

from asyncjobx import (
    AppDef,
    AppState,
    BackendRefusedError,
    BindMount,
    LogLine,
    PlanWarning,
    Reason,
    Resource,
    Role,
    Runner,
    Secret,
    UnknownAppError,
    UnsupportedError,
)
from asyncjobx.futures import Executor
from asyncjobx.sync import get_runner
from asyncjobx.testing import SchedulerConformance, Subject

pytestmark = pytest.mark.service("sshd", "oldpython")
HOLD = "until [ -e {0} ]; do sleep 0.05; done"


@pytest.fixture
def cfg(job_dir):
    return {
        "host": "lab",
        "ssh_config": os.environ["ASYNCJOBX_TEST_SSH_CONFIG"],
        "python": os.environ["ASYNCJOBX_TEST_OLD_PYTHON"],
        "job_dir": str(job_dir),
        "grace_period": 2,
    }


@pytest.fixture
def account():
    """The home folder on the host. Name it before `bench_for`, which must delete its apps first."""
    home = Path(os.environ["ASYNCJOBX_TEST_SSH_HOME"])
    yield home
    (home / ".bash_profile").unlink(missing_ok=True)
    shutil.rmtree(home / ".asyncjobx", ignore_errors=True)


def command_lines():
    lines = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            lines.append(path.read_bytes())
    return lines


@pytest.mark.second_subject
class TestSsh(SchedulerConformance):
    @pytest.fixture
    def subject(self, cfg, lab, job_dir, files_in):
        async def dump():
            while True:
                with contextlib.suppress(FileNotFoundError):  # a file went while it was read
                    return str([files_in(job_dir), command_lines()])

        return Subject(
            "ssh",
            cfg,
            config={"schedulers": {"ssh": cfg}},
            outage=lambda: lab.without("sshd"),
            cut_streams=lambda: lab.control("restart", "sshd"),
            dump=dump,
        )


async def test_a_cut_during_a_submit_starts_one_job(bench_for, cfg, lab, sh, tmp_path, eventually):
    """The first cut comes before the host has the app, and the second loses the host's answer."""
    runs, go, agent = tmp_path / "runs", tmp_path / "go", tmp_path / "agent"
    setup = [f"echo $PPID >{agent}", HOLD.format(go)]
    bench = await bench_for("ssh", cfg, setup=setup)
    submit = asyncio.create_task(bench.submit(sh(f"echo run >>{runs}")))
    await eventually(agent.exists)
    agent.unlink()
    await lab.control("restart", "sshd")
    pid = await eventually(lambda: agent.exists() and agent.read_text().strip())
    session = (await lab.run("ps", "-o", "ppid=", "-p", pid)).strip()
    await lab.run("kill", "-STOP", session)  # this sshd passes nothing on from now
    go.touch()
    await eventually(runs.exists)
    assert not submit.done()
    await lab.control("restart", "sshd")
    assert (await bench.wait(await submit)).state is AppState.SUCCEEDED
    assert runs.read_text() == "run\n"


async def test_laptops_share_the_hosts_own_queue(account, bench_for, cfg, sh, tmp_path):
    (account / ".bash_profile").write_text("export CUDA_VISIBLE_DEVICES=4,5")
    del cfg["job_dir"]
    one, other = await bench_for("ssh", cfg), await bench_for("ssh", cfg, host="root@lab")

    def app(name, gpus=1):
        script = f"echo on $CUDA_VISIBLE_DEVICES; {HOLD.format(tmp_path / name)}"
        return sh(script, resource=Resource(1, gpus, 1))

    first = await one.submit(app("first"))
    await one.until_line(first, "on 4")
    second = await other.submit(app("second"))
    await other.until_line(second, "on 5")
    third = await one.submit(app("third"))
    status = await one.runner.status(third)
    assert (status.state, status.msg) == (AppState.PENDING, "waiting for 1 GPU")
    async with Runner({}, account / ".asyncjobx") as on_the_host:
        assert len(await on_the_host.list("local")) == 3
    with pytest.raises(UnsupportedError, match="3 GPUs"):
        await one.submit(app("never", gpus=3))
    (tmp_path / "second").touch()
    await one.until_line(third, "on 5")


async def test_a_limited_sweep_needs_no_launcher(bench_for, cfg, lab, sh, tmp_path, project, shims):
    shims.count("tar")
    bench, go = await bench_for("ssh", cfg), tmp_path / "go"
    script = f"mkdir {tmp_path}/turn && {HOLD.format(go)}; cat same; rmdir {tmp_path}/turn"
    logins = lab.sshd_log().count("Accepted publickey")
    async with bench.new_runner() as launcher:
        apps = [sh(script) for _ in range(12)]
        arguments = {"limit": 1, "id_prefix": "w", "workspace": str(project), "wait": False}
        async with launcher.map(apps, "ssh", cfg, **arguments) as results:
            handles = [status.handle async for _, status in results]
    assert lab.sshd_log().count("Accepted publickey") == logins + 1
    assert shims.calls() == ["tar"]
    go.touch()
    outcomes = await asyncio.gather(*map(bench.outcome, handles))
    assert [(o.status.state, o.texts) for o in outcomes] == [(AppState.SUCCEEDED, ["code"])] * 12


async def test_an_upload_is_checked_and_goes_with_its_last_app(
    bench_for, cfg, sh, project, job_dir
):
    bench = await bench_for("ssh", cfg)
    first = await bench.run(sh("cat same; echo new >same"), workspace=str(project))
    next(job_dir.glob("uploads/*/files/same")).unlink()  # as by a purge of old files
    second = await bench.run(sh("cat same"), workspace=str(project))
    assert first.texts == second.texts == ["code"]
    await asyncio.gather(*(bench.runner.delete(run.status.handle) for run in (first, second)))
    assert not os.listdir(job_dir / "uploads")


@pytest.mark.parametrize("transport", ["asyncssh", "ssh"])
async def test_a_job_gets_the_hosts_environment(
    account, bench_for, cfg, sh, monkeypatch, tmp_path, transport
):
    monkeypatch.setenv("LAPTOP", "mine")
    monkeypatch.setenv("TOKEN", "hush")
    (account / ".bash_profile").write_text("echo Hello; export A=login B=login C=login")
    bench = await bench_for("ssh", cfg, transport=transport)
    env = {"C": "role", "D": Secret.from_env("TOKEN")}
    app = sh('echo "$A $B $C $D ${LAPTOP-unset} $PWD"', env=env)
    daemon = f"({HOLD.format(tmp_path / 'go')}) &"
    setups = {"one": ["export B=one C=one", daemon], "two": ["export B=two"], "login": []}

    async def run(setup):
        handle = await bench.runner.submit(app, "ssh", {**bench.subject.cfg, "setup": setup})
        return (await bench.outcome(handle)).texts

    try:
        said = await asyncio.gather(*map(run, setups.values()))
    finally:
        (tmp_path / "go").touch()
    assert said == [[f"login {name} role hush unset {account}"] for name in setups]


def test_an_executor_sends_the_host_none_of_the_submitters_variables(cfg, monkeypatch):
    monkeypatch.setenv("LAPTOP", "never sent")
    call, sent = Connection.call, []

    def record(connection, method, *arguments, **keywords):
        if method == "submit":
            sent.append(pickle.dumps(arguments))
        return call(connection, method, *arguments, **keywords)

    monkeypatch.setattr(Connection, "call", record)
    with Executor("ssh", cfg, env={"ROLE": "is sent"}) as pool:
        pool.submit(print)
    assert [(b"is sent" in data, b"never sent" in data) for data in sent] == [(True, False)]


async def test_what_cannot_work_is_told(bench_for, cfg, sh, tmp_path):
    bench = await bench_for("ssh", cfg)
    for setup, said in [("echo no venv; false", "no venv.*code 1"), ("exit", "it exited")]:
        with pytest.raises(BackendRefusedError, match=f"nothing was submitted: {said}"):
            await bench.runner.submit(sh(), "ssh", {**cfg, "setup": [setup]})
    assert await bench.runner.list("ssh", cfg) == []
    with pytest.raises(UnsupportedError, match="ssh cannot mount"):
        await bench.runner.dryrun(sh(mounts=[BindMount("/a", "/b")]), "ssh", cfg)
    with pytest.warns(PlanWarning, match="lab: role main: a replica asks for 9999 CPUs"):
        await bench.submit(sh(resource=Resource(9999, 0, 1)))
    (script := tmp_path / "script").write_text("#!/no/such/shell\n")
    script.chmod(0o755)
    (app := sh()).roles[0].entrypoint = str(script)
    status = (await bench.run(app)).status
    assert status.reason is Reason.START_FAILED and "interpreter" in status.msg
    for transport in ("asyncssh", "ssh"):
        with pytest.raises(BackendRefusedError, match=r"no Python 3\.10 or later at /bin/false"):
            await bench.runner.list("ssh", {**cfg, "python": "/bin/false", "transport": transport})


async def test_python_is_found_where_there_is_only_python3(bench_for, cfg, sh, tmp_path):
    (python3 := tmp_path / "python3").symlink_to(cfg["python"])
    bench = await bench_for("ssh", cfg, python=str(python3), setup=["PATH=/nowhere"])
    (app := sh("import sys; print(sys.version_info[:2])")).roles[0].entrypoint = "python"
    assert (await bench.run(app)).texts == ["(3, 10)"]


def test_an_executor_runs_a_call_for_each_cpu_by_default(cfg, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    with Executor("ssh", cfg | {"python": sys.executable}) as pool, get_runner() as runner:
        running, held = pool.submit(signal.pause), pool.submit(abs, -1)
        statuses = [runner.status(future.handle) for future in (running, held)]
        running.cancel()
    assert (bool(statuses[0]), statuses[1], held.result()) == (True, None, 1)


async def test_an_edited_request_runs(bench_for, cfg, sh):
    bench = await bench_for("ssh", cfg)
    plan = await bench.runner.dryrun(sh(), "ssh", cfg)
    plan.request["setup"].append("export A=a")
    plan.request["roles"]["main"]["env"]["B"] = "b"
    plan.request["roles"]["main"]["command"][-1] = "echo $A $B"
    assert (await bench.outcome(await bench.runner.schedule(plan))).texts == ["a b"]


async def test_a_host_that_only_a_handle_names_gets_no_agent(
    account, cfg, tmp_path, monkeypatch, eventually
):
    seen, config = tmp_path / "seen", tmp_path / "ssh_config"
    (account / ".bash_profile").write_text(f"echo ${{SSH_AUTH_SOCK:+keys}}. >>{seen}")
    config.write_text(f"ForwardAgent yes\n{Path(cfg['ssh_config']).read_text()}")
    monkeypatch.setenv("SSH_AUTH_SOCK", address := f"{account}/agent")
    keys = await asyncio.create_subprocess_exec("ssh-agent", "-D", "-a", address)
    try:
        await eventually(Path(address).exists)
        for named in ({}, {"host": "lab"}):
            options = {"ssh_config": str(config), "transport": "ssh", **named}
            async with Runner({"schedulers": {"ssh": options}}, home=False) as runner:
                with pytest.raises(UnknownAppError):
                    await runner.status("ssh://lab/a")
    finally:
        keys.terminate()
        await keys.wait()
    assert seen.read_text().split() == [".", "keys."]


async def test_the_code_is_sent_once_and_mended(cfg, account):
    async def connect():
        async with Runner({}, home=False) as runner:
            assert await runner.list("ssh", {**cfg, "python": None}) == []
        return {path: path.stat().st_ino for path in code.rglob("agent.py")}

    shutil.rmtree(code := account / ".asyncjobx-jobs/ssh/code", ignore_errors=True)
    [agent] = first = await connect()
    assert await connect() == first
    agent.write_text("raise SystemExit")
    assert await connect() != first


async def test_an_exit_reaches_its_waiter_without_a_poll(bench_for, cfg, sh, tmp_path, monkeypatch):
    bench, go, polled, poll = await bench_for("ssh", cfg), tmp_path / "go", [], Ssh.poll

    async def noting(self, app_ids):
        polled.append(replies := await poll(self, app_ids))
        return replies

    monkeypatch.setattr(Ssh, "poll", noting)
    for _ in range(5):  # a poll that is under way for another reason may see the end first
        go.unlink(missing_ok=True)
        polled.clear()
        handle = await bench.submit(sh(f"echo up; {HOLD.format(go)}; exit 3"))
        waiting = asyncio.create_task(bench.wait(handle))
        await bench.until_line(handle, "up")
        await bench.runner.status(handle)
        go.touch()
        ended = await waiting
        if not any(status.is_terminal() for replies in polled for status in replies.values()):
            break
    else:
        pytest.fail("every end was polled")
    assert ended.state is AppState.FAILED
    assert ended == await bench.runner.status(handle)


async def test_an_unread_log_holds_up_nothing(bench_for, cfg, sh):
    bench = await bench_for("ssh", cfg)
    handle = await bench.submit(sh(f'{sys.executable} -c \'print(("x" * 999 + "\\n") * 8000)\''))
    async with bench.deadline(), bench.runner.logs(handle, follow=True) as lines:
        await anext(lines)
        assert (await bench.wait(handle)).state is AppState.SUCCEEDED
        assert sum([isinstance(line, LogLine) async for line in lines]) == 8000


async def test_a_rerun_from_any_home_compares_the_code_on_the_host(account, cfg, tmp_path):
    (script := account / "rerun.sh").write_text('test "$KEY" = canary')
    app = AppDef("a", [Role("main", entrypoint="sh", args=[script.name])])
    config = {"schedulers": {"ssh": cfg}}
    async with Runner(config) as runner, Runner(config, home=tmp_path / "other") as other:
        handle = await runner.submit(app, "ssh", {"setup": ["export KEY=canary"]})
        for reader in (runner, other):
            assert (await reader.wait(handle, 60)).options["setup"] == ["export KEY=***"]
            again = await reader.wait(await reader.rerun(handle), 60)
            assert again.state is AppState.SUCCEEDED
        script.write_text("true")
        changed = await other.wait(await other.rerun(handle), 60)
        assert changed.reason is Reason.START_FAILED and "code has changed" in changed.msg


@pytest.mark.filterwarnings("error::asyncjobx.PlanWarning")
async def test_a_gpu_that_only_setup_finds_is_not_warned_of(cfg, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A (UUID: GPU-a)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    app = AppDef("a", [Role("main", entrypoint="true", resource=Resource(1, 1, 1))])
    async with Runner({}) as runner:
        handle = await runner.submit(app, "ssh", {**cfg, "setup": [f"PATH={tmp_path}:$PATH"]})
        assert (await runner.wait(handle, 60)).state is AppState.SUCCEEDED
