"""Seeded faults against sweeps. `ASYNCJOBX_TEST_SEEDS=20` runs them for longer."""

import asyncio
import os
import random

import pytest

from asyncjobx import AppState, AppStatus, BackendUnavailableError, SubmitUnknownError

SEEDS = range(int(os.environ.get("ASYNCJOBX_TEST_SEEDS", 1)))
TIMED_OUT = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
TRIALS = 5


async def sweep_until_known(bench, apps, name):
    """As a user does, who runs the same command again after an outage."""
    subject, arguments = bench.subject, {"id_prefix": name, "limit": 2, "wait": False}
    async with bench.deadline():
        while True:
            async with (
                bench.new_runner() as launcher,
                launcher.map(apps, subject.scheduler, subject.cfg, **arguments) as stream,
            ):
                results = {key: result async for key, result in stream}
            errors = [result for result in results.values() if not isinstance(result, AppStatus)]
            assert all(isinstance(e, BackendUnavailableError | SubmitUnknownError) for e in errors)
            if not errors:
                return [results[key] for key in sorted(results)]


@pytest.mark.service("slurm")
@pytest.mark.parametrize("seed", SEEDS)
async def test_racing_launchers_and_lost_replies_make_one_task_a_trial(
    bench_for, local_cfg, lab, shims, seed
):
    chance, name = random.Random(seed), f"s{os.urandom(4).hex()}"
    size, lost = chance.choice([2, 3, 9]), chance.sample("123", 2)
    shims.add(
        "scontrol", f'[ "$2" != config ] || exec echo MaxArraySize = {size}; exec "$real" "$@"'
    )
    shims.add(
        "sbatch",
        'n=1; until mkdir "$here/call$n" 2>/dev/null; do n=$((n+1)); done; '
        f'case $n in {"|".join(lost)}) "$real" "$@" >/dev/null; {TIMED_OUT};; esac; '
        'exec "$real" "$@"',
    )
    bench = await bench_for("slurm", local_cfg, sbatch_flags=["--hold"])
    apps = [bench.app(f"echo {number}") for number in range(TRIALS)]
    sweeps = await asyncio.gather(*(sweep_until_known(bench, apps, name) for _ in range(2)))
    statuses = await asyncio.gather(*(bench.runner.status(s.handle) for s in sweeps[0]))
    rows = map(str.split, (await lab.run("squeue", "-h", "-r", "-o", "%i %j")).splitlines())
    assert sorted(row[0] for row in rows if row[1].startswith(name)) == sorted(
        status.native_id for status in statuses
    )
    assert [status.uid for status in sweeps[1]] == [status.uid for status in statuses]
    assert {status.state for status in statuses} == {AppState.PENDING}


@pytest.mark.service("sshd")
@pytest.mark.parametrize("seed", SEEDS)
async def test_sshd_restarts_during_a_sweep_and_its_pulls(
    bench_for, ssh_cfg, lab, eventually, files_in, tmp_path, seed
):
    chance, ran, to = random.Random(seed), tmp_path / "ran", tmp_path / "to"
    del ssh_cfg["poll_interval"]
    bench = await bench_for("ssh", ssh_cfg)
    script = 'echo $2 >>"$1"; yes $2 | head -c 2000000 >"$ASYNCJOBX_OUTPUT_DIR/out"'
    apps = [bench.app(script, str(ran), str(number)) for number in range(TRIALS)]

    async def cut_after(condition):
        await eventually(condition)
        await asyncio.sleep(chance.random() / 20)
        await lab.control("restart", "sshd")

    async def pull(handle):
        assert (await bench.wait(handle)).state is AppState.SUCCEEDED
        return files_in(await bench.runner.pull(handle, to))

    statuses, _ = await asyncio.gather(sweep_until_known(bench, apps, "s"), cut_after(ran.exists))
    *pulled, _ = await asyncio.gather(*(pull(s.handle) for s in statuses), cut_after(to.exists))
    assert pulled == [{"out": b"%d\n" % number * 1_000_000} for number in range(TRIALS)]
    assert sorted(ran.read_text().split()) == [*map(str, range(TRIALS))]
