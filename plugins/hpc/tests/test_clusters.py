"""Two clusters that share their job folders. The second is a set of shims with an empty queue."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess

import pytest
from asyncjobx_hpc.slurm import Slurm

from asyncjobx import (
    AppExistsError,
    AppState,
    AsyncJobXError,
    BackendRefusedError,
    BackendUnavailableError,
    Reason,
    SubmitUnknownError,
    UnknownAppError,
)

EMPTY_QUEUE = {
    "squeue": "[[ $* == *--noheader* ]] || echo 'JOBID|STATE|REASON|NAME|WORK_DIR'",
    "bjobs": "echo No job found",
}
NO_HISTORY = {
    "sacct": "echo Slurm accounting storage is disabled; exit 1",
    "bhist": "echo No matching job found; exit 255",
}
EMPTY_HISTORY = dict.fromkeys(NO_HISTORY, ":")
OUTAGE = dict.fromkeys(EMPTY_QUEUE, "echo Please wait, try again; exit 1")
NO_CHANGES = {
    name: f'echo {name} >>"$here/calls"' for name in ("sbatch", "scancel", "bsub", "bkill")
}
SYSTEMS = ["lsf", pytest.param("slurm", marks=pytest.mark.service("slurm"))]


def config(name, controller):
    slurm = f"ClusterName = {name}\nSlurmctldHost[0] = {controller}\nSlurmctldPort = 6817"
    return {
        "scontrol": f'[ "$2" != config ] || exec echo "{slurm}"; exec "$real" "$@"',
        "lsid": f"echo My cluster name is {name}; echo My master name is {controller}",
    }


@pytest.fixture
def login(shims, tmp_path, monkeypatch):
    """Gives a Runner on the login node `host`, where some commands are replaced."""

    @contextlib.asynccontextmanager
    async def login(bench, host, commands, same_home=False):
        own = type(shims)(tmp_path / f"login-{len([*tmp_path.glob('login-*')])}")
        for name, body in commands.items():
            own.add(name, body)
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(own.folder), prepend=":")
            patch.setenv("HOSTNAME", host)
            async with bench.new_runner() if same_home else bench.stranger() as runner:
                yield runner
        assert own.calls() == []

    return login


def as_released(folder, handle):
    """Leaves what the first release recorded of where a job was submitted."""
    app = json.loads((folder / "state/app").read_text())
    app = {key: value for key, value in app.items() if key not in ("cluster", "marks")}
    (folder / "state/app").write_text(json.dumps(app, separators=(",", ":")) + "\n")
    (folder / "role-main.sh").write_text(f"export ASYNCJOBX_HANDLE={handle}\n")


async def test_calls_at_once_ask_for_the_name_once(bench_for, local_cfg, lsf, shims):
    shims.count("lsid")
    bench = await bench_for("lsf", local_cfg)
    await asyncio.gather(*(bench.submit(bench.app("true")) for _ in range(2)))
    assert shims.calls() == ["lsid"]


@pytest.mark.parametrize("system", SYSTEMS)
async def test_another_clusters_apps_are_left_alone(
    bench_for, local_cfg, lsf, login, job_dir, files_in, system
):
    first = await bench_for(system, local_cfg)
    app = first.app("echo started; sleep 900")
    done = first.app('echo kept | tee "$ASYNCJOBX_OUTPUT_DIR/a"')

    async def sweep(runner):
        async with runner.map([app], system, id_prefix="running", wait=False) as results:
            return [result async for _, result in results]

    running = (await sweep(first.runner))[0].handle
    ended = (await first.run(done, app_id="done")).status
    await first.until_line(running, "started")
    before = files_in(job_dir / "outputs"), files_in(job_dir / system / "running-0/state")

    second = config("second", "head") | EMPTY_QUEUE | EMPTY_HISTORY | NO_CHANGES
    async with login(first, "other", second) as runner:
        assert await runner.list(system) == []
        for call in (runner.status, runner.cancel, runner.delete):
            with pytest.raises(BackendRefusedError, match="cluster lab, and this is second"):
                await call(running)
        with pytest.raises(AppExistsError):
            await runner.submit(done, system, app_id="done")
        assert "cluster lab" in str(*await sweep(runner))
        with pytest.raises(BackendRefusedError, match="cluster lab"):
            await runner.submit(app, system, after=[running])
        assert (await first.outcome(ended.handle, runner)).texts == ["kept"]
        for outputs in (False, True):
            with pytest.raises(AsyncJobXError, match="cluster lab"):
                await runner.delete(ended.handle, outputs=outputs)

    # With a stale status, the cancel gets as far as the login node, which here serves both.
    async with login(first, socket.gethostname(), second | OUTAGE, same_home=True) as runner:
        with pytest.raises(BackendRefusedError, match="cluster lab"):
            await runner.cancel(running)

    assert (files_in(job_dir / "outputs"), files_in(job_dir / system / "running-0/state")) == before
    listed = {status.handle: status.state for status in await first.runner.list(system)}
    assert listed == {running: AppState.RUNNING, ended.handle: AppState.SUCCEEDED}


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("system", SYSTEMS)
async def test_a_job_is_lost_only_where_it_was_submitted(
    bench_for, local_cfg, lsf, lab, login, job_dir, files_in, eventually, system, released
):
    bench = await bench_for(system, local_cfg)
    async with login(bench, "login1", config("lab", "head"), same_home=True) as runner:
        handle = await bench.submit(bench.app("echo started; sleep 900"), runner, app_id="a")
    await bench.until_line(handle, "started")
    if released:
        as_released(job_dir / system / "a", f"{system}://me@login1/a")
    before = files_in(job_dir / system / "a/state")

    async def listed(*place):
        async with login(bench, *place) as runner:
            [status] = await runner.list(system)
        return status.reason or status.state

    # It is gone from the queue, on this cluster and on a namesake.
    ours = config("lab", "head") | EMPTY_QUEUE | NO_HISTORY | NO_CHANGES
    other = ours | config("lab", "other")
    async with login(bench, "login2", other) as runner:
        [status] = await runner.list(system)
        assert status.state is AppState.UNKNOWN and "login1" in status.msg
        for call in (runner.status, runner.wait, runner.cancel, runner.delete):
            with pytest.raises(BackendRefusedError, match="may belong to another cluster"):
                await call(handle)
    async with login(bench, "login2", other | OUTAGE, same_home=True) as runner:
        assert (await runner.status(handle)).stale
        with pytest.raises(BackendUnavailableError):
            await runner.cancel(handle)
    assert await listed("login1", ours) is Reason.LOST
    assert await listed("login1", other) is Reason.LOST  # the controller has moved
    assert await listed("login2", ours) is (AppState.UNKNOWN if released else Reason.LOST)
    # One login node may serve two clusters, so accounts that lack the job count for more.
    expected = AppState.UNKNOWN if released and system == "slurm" else Reason.LOST
    assert await listed("login1", ours | EMPTY_HISTORY) is expected
    assert files_in(job_dir / system / "a/state") == before

    # The queue and the history know their own jobs, whatever else has changed.
    moved = config("lab", "other")
    assert await listed("login2", moved) is AppState.RUNNING
    async with login(bench, "login2", moved) as runner:
        await runner.cancel(handle)
        ended = await bench.wait(handle, runner)
    assert ended.state is AppState.CANCELLED
    if system == "slurm":
        await eventually(lambda: lab.run("sacct", "-nX", "--name=a", "-j", ended.native_id))
    for name in ("cancel", "verdict"):
        (job_dir / system / "a/state" / name).unlink(missing_ok=True)
    (job_dir / system / "a/state/batch").write_text("")
    async with login(bench, "login2", moved | EMPTY_QUEUE) as runner:
        await bench.wait(handle, runner)
        await runner.delete(handle)
    assert not (job_dir / system / "a").exists()


@pytest.mark.parametrize(
    ("system", "farewell", "expected"),
    [
        ("slurm", "*** JOB 7 ON n1 CANCELLED AT T DUE TO TIME LIMIT ***", Reason.TIME_LIMIT),
        ("slurm", "*** JOB 7 ON n1 CANCELLED AT T ***", AppState.CANCELLED),
        ("slurm", "*** JOB 7 ON n1 CANCELLED AT T DUE TO PREEMPTION ***", AppState.UNKNOWN),
        ("lsf", "TERM_RUNLIMIT: too long", Reason.TIME_LIMIT),
        ("lsf", "TERM_PREEMPT: job killed after preemption", AppState.UNKNOWN),
    ],
)
async def test_a_log_that_tells_of_a_final_end_counts_on_any_login_node(
    bench_for, local_cfg, login, job_dir, system, farewell, expected
):
    bench, folder = await bench_for(system, local_cfg), job_dir / system / "a"
    accept = {"sbatch": "echo 7", "bsub": "echo 'Job <7> is submitted'"}
    forgetful = config("lab", "head") | EMPTY_QUEUE | NO_HISTORY | accept
    async with login(bench, "login1", forgetful) as runner:
        await runner.submit(bench.app("true"), system, app_id="a")
    as_released(folder, f"{system}://login1/a")
    (folder / "state/batch").write_text("1700000000 begin\n1700000060 stopped\n")
    (folder / "batch.log").write_text(f"{farewell}\n")
    async with login(bench, "login2", forgetful) as runner:
        [status] = await runner.list(system)
    assert expected in (status.state, status.reason)


async def test_a_released_job_is_lost_whichever_jobs_share_its_poll(
    bench_for, local_cfg, lsf, login, job_dir
):
    """`bhist` fails if it finds none of the jobs, and succeeds if it finds any."""
    bench = await bench_for("lsf", local_cfg)
    await bench.run(bench.app("false"), app_id="known")
    (job_dir / "lsf/known/state/batch").write_text("")
    lsf.set("forgetful")
    async with login(bench, "login1", {"bsub": "echo 'Job <7> is submitted'"}) as runner:
        handle = await runner.submit(bench.app("true"), "lsf", app_id="a")
        as_released(job_dir / "lsf/a", "lsf://login1/a")
        [together] = [status for status in await runner.list("lsf") if status.handle == handle]
        alone = await runner.status(handle)
    assert together.reason is alone.reason is Reason.LOST


def test_sacct_is_asked_about_more_jobs_than_one_argument_holds(shims):
    shims.add("sacct", 'tr , "\\n" <<<"${!#}"')
    jobs = [f"12345678_{task}" for task in range(12_000)]
    script = f"{Slurm.commands}\nlist_history {' '.join(jobs)}"
    done = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True)
    assert done.stdout.split() == jobs


@pytest.mark.service("slurm")
async def test_namesakes_with_a_controller_on_localhost_or_one_login_node_differ(
    bench_for, local_cfg, login, monkeypatch
):
    bench = await bench_for("slurm", local_cfg, sbatch_flags=["--hold"])
    async with login(bench, "desk1", config("lab", "localhost"), same_home=True) as runner:
        await bench.submit(bench.app("true"), runner)
    other = config("lab", "localhost") | EMPTY_QUEUE | NO_HISTORY
    for host, conf in [("desk2", os.environ["SLURM_CONF"]), ("desk1", "/etc/other/slurm.conf")]:
        with monkeypatch.context() as patch:
            patch.setenv("SLURM_CONF", conf)
            async with login(bench, host, other) as runner:
                assert [status.state for status in await runner.list("slurm")] == [AppState.UNKNOWN]


@pytest.mark.service("slurm")
async def test_a_namesake_leaves_a_submit_in_doubt_alone(
    bench_for, local_cfg, login, job_dir, monkeypatch
):
    monkeypatch.setattr("asyncjobx.runner.backend._SUBMIT_ATTEMPTS", 1)
    bench = await bench_for("slurm", local_cfg)
    app = bench.app("true")

    async def sweep(runner):
        async with runner.map([app] * 2, "slurm", id_prefix="a", wait=False) as results:
            return [result async for _, result in results]

    async with login(bench, "login1", {"sbatch": "echo timed out; exit 1"}) as runner:
        doubt, _ = await sweep(runner)
    assert isinstance(doubt, SubmitUnknownError)
    async with login(bench, "login2", config("lab", "other") | EMPTY_QUEUE | NO_CHANGES) as runner:
        assert [type(error) for error in await sweep(runner)] == [AppExistsError] * 2
        with pytest.raises(AppExistsError):
            await bench.submit(app, runner, app_id="a-0")
        with contextlib.suppress(UnknownAppError):
            await runner.delete(doubt.handle)
    assert len([*job_dir.glob("slurm/a-*")]) == 2
