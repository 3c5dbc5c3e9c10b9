"""Two clusters that share their job folders. The second is a set of shims with an empty queue."""

import asyncio

import pytest

from asyncjobx import AppExistsError, AppState, AsyncJobXError, BackendRefusedError

SECOND = {
    "scontrol": "echo 'ClusterName             = second'",
    "squeue": "[[ $* == *--noheader* ]] || echo 'JOBID|STATE|REASON|NAME|WORK_DIR'",
    "sacct": ":",
    "lsid": "echo My cluster name is second",
    "bjobs": "echo No job found",
    "bhist": ":",
}
SYSTEMS = ["lsf", pytest.param("slurm", marks=pytest.mark.service("slurm"))]


async def test_calls_at_once_ask_for_the_name_once(bench_for, local_cfg, lsf, shims):
    shims.count("lsid")
    bench = await bench_for("lsf", local_cfg)
    await asyncio.gather(*(bench.submit(bench.app("true")) for _ in range(2)))
    assert shims.calls() == ["lsid"]


@pytest.mark.parametrize("system", SYSTEMS)
async def test_another_clusters_apps_are_left_alone(
    bench_for, local_cfg, lsf, shims, job_dir, tmp_path, monkeypatch, files_in, system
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

    second = type(shims)(tmp_path / "second")
    for name, body in SECOND.items():
        second.add(name, body)
    for name in ("sbatch", "scancel", "bsub", "bkill"):
        second.add(name, f'echo {name} >>"$here/calls"')
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(second.folder), prepend=":")
        async with first.stranger() as runner:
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

        # With a stale status, the cancel gets as far as the login node.
        for name in ("squeue", "bjobs"):
            second.add(name, "echo Please wait, try again; exit 1")
        async with first.new_runner() as runner:
            with pytest.raises(BackendRefusedError, match="cluster lab"):
                await runner.cancel(running)

    assert second.calls() == []
    assert (files_in(job_dir / "outputs"), files_in(job_dir / system / "running-0/state")) == before
    listed = {status.handle: status.state for status in await first.runner.list(system)}
    assert listed == {running: AppState.RUNNING, ended.handle: AppState.SUCCEEDED}
