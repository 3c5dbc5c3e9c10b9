"""What watching many jobs costs the cluster, counted at its commands and at sshd."""

import asyncio

import pytest
from asyncjobx_hpc.slurm import Slurm

from asyncjobx import AppState, LogLine, Resource, Runner, StatusChange

pytestmark = pytest.mark.service("slurm", "sshd")
JOBS = 1000
QUEUED = 100  # real jobs, which every later poll of the suite lists for five minutes


@pytest.fixture
def polls(monkeypatch):
    polls, poll = [], Slurm.poll

    async def counted(self, app_ids):
        polls.append(len(app_ids))
        return await poll(self, app_ids)

    monkeypatch.setattr(Slurm, "poll", counted)
    return polls


def logins_and_channels(lab):
    log = lab.sshd_log()
    return log.count("Accepted publickey"), log.count("Starting session")


async def test_watching_many_queued_jobs(ssh_cfg, sh, lab, shims, polls):
    # Each takes a whole node, so four run and the others queue.
    app = sh("echo started; sleep 900", resource=Resource(cpu=32, gpu=0, memMB=64))
    config = {"schedulers": {"slurm": {**ssh_cfg, "poll_interval": 1}}}
    try:
        async with Runner(config, home=False) as runner:
            handles = await asyncio.gather(*(runner.submit(app, "slurm") for _ in range(QUEUED)))
        shims.count("squeue", "sacct", "scontrol", "sinfo")
        logins, channels = logins_and_channels(lab)
        states, speakers = {}, set()
        async with Runner(config, home=False) as runner, runner.watch(handles, logs=True) as events:
            async for event in events:
                if isinstance(event, StatusChange):
                    states[event.handle] = event.status.state
                elif isinstance(event, LogLine):
                    speakers.add(event.handle)
                if len(states) == QUEUED and len(speakers) == 4:
                    break
            await asyncio.gather(*map(runner.status, handles))
        calls = shims.calls()
    finally:
        await lab.run("scancel", "--me", "--state=PENDING")
        await lab.run("scancel", "--me")
    assert list(states.values()).count(AppState.PENDING) == QUEUED - 4
    assert max(polls) == QUEUED
    assert 0 < len(calls) <= len(polls) < 50
    logins_now, channels_now = logins_and_channels(lab)
    assert logins_now - logins == 1
    assert channels_now - channels <= 5


async def test_following_a_thousand_running_jobs(bench_for, ssh_cfg, job_dir, lab, shims):
    """The lab cannot run so many, so they are copies of one job's folder, and a listing."""
    bench = await bench_for("slurm", ssh_cfg, poll_interval=1)
    first = await bench.submit(bench.app("echo one; sleep 900"), app_id="job")
    await bench.until_line(first, "one")
    state = {path.name: path.read_text() for path in (job_dir / "slurm/job/state").iterdir()}
    logs, rows = {}, ["JOBID|STATE|REASON|NAME|WORK_DIR"]
    for n in range(JOBS):
        folder, number = job_dir / f"slurm/job{n}", 10**6 + n
        for part in ("state", "logs"):
            (folder / part).mkdir(parents=True)
        for name, text in {**state, "job": f"{number}\n"}.items():
            (folder / "state" / name).write_text(text)
        logs[f"{first}{n}"] = folder / "logs/main.0.0.out"
        logs[f"{first}{n}"].write_text("one\n")
        rows.append(f"{number}|RUNNING|None|job{n}|{folder}")
    (shims.folder / "listing").write_text("\n".join(rows))
    shims.add("squeue", 'cat "$here/listing"')
    shims.add("wc", 'echo $# >>"$here/calls"; exec "$real" "$@"')
    logins, channels = logins_and_channels(lab)
    heard, lines, talkers = {handle: [] for handle in logs}, 0, list(logs)[::10]
    async with (
        bench.deadline(),
        bench.stranger() as runner,
        runner.watch(logs, logs=True) as events,
    ):
        async for event in events:
            if isinstance(event, LogLine):
                heard[event.handle].append(event.text)
                if (lines := lines + 1) == JOBS + len(talkers):
                    break
                if lines == JOBS:
                    for handle in talkers:
                        with logs[handle].open("a") as log:
                            log.write("two\n")
    shims.add("squeue", 'exec "$real" "$@"')
    assert heard == {handle: ["one", "two"] if handle in talkers else ["one"] for handle in logs}
    # How the files fall into batches depends on timing, so these bounds are loose.
    assert len(shims.calls()) < 2 * JOBS  # not a command for each file, let alone each look
    assert max(map(int, shims.calls())) > JOBS / 4
    logins_now, channels_now = logins_and_channels(lab)
    assert logins_now - logins == 1
    assert channels_now - channels <= 5
