"""No job runs twice, no line is lost or repeated, and no state is invented.

Set ASYNCJOBX_TEST_SEEDS=N to run the seeded tests for longer.
"""

import asyncio
import contextlib
import json
import os
import random
import sys
from pathlib import Path

import pytest

from asyncjobx import (
    AppDef,
    AppState,
    BackendUnavailableError,
    LogLine,
    StatusChange,
    SubmitUnknownError,
    parse_handle,
)

pytestmark = pytest.mark.service("slurm", "sshd")
SEEDS = range(int(os.environ.get("ASYNCJOBX_TEST_SEEDS", 1)))
TRUE_STATES = {AppState.SUBMITTED, AppState.PENDING, AppState.RUNNING, AppState.SUCCEEDED}
LINES = 200
# Each line is written in two parts. The job ends once the file $1 exists.
COUNT = (
    f"i=0; while [ $i -lt {LINES} ]; do printf 'line '; sleep 0.01; echo $i; i=$((i+1)); done; "
    'until [ -e "$1" ]; do sleep 0.05; done'
)
TIMED_OUT = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
RACER = """
import asyncio, json, sys
from asyncjobx import AppDef, AppExistsError, Role, Runner
async def main(app_id, word, cfg):
    app = AppDef("race", [Role("main", entrypoint="echo", args=[word])])
    async with Runner({}, home=False) as runner:
        await runner.list("slurm", json.loads(cfg))
        print("ready", flush=True)
        input()
        try:
            print("won", await runner.submit(app, "slurm", json.loads(cfg), app_id=app_id))
        except AppExistsError as error:
            print("lost", error.handle)
asyncio.run(main(*sys.argv[1:]))
"""


def new_id():
    return f"f{os.urandom(6).hex()}"


async def submit_until_known(bench, app):
    app_id = new_id()
    async with bench.deadline():
        while True:  # an outage may last longer than the Runner waits
            with contextlib.suppress(SubmitUnknownError, BackendUnavailableError):
                return await bench.submit(app, app_id=app_id)


async def follow_counting_jobs(bench, handles, on_line=None):
    """Follows jobs that run `COUNT` to their end, awaiting `on_line(lines so far)` on the way."""
    texts, states, lines = {handle: [] for handle in handles}, set(), 0
    async with bench.deadline(), bench.runner.watch(handles, logs=True) as events:
        async for event in events:
            if isinstance(event, StatusChange):
                states.add(event.status.state)
            elif isinstance(event, LogLine):
                texts[event.handle].append(event.text)
                if on_line:
                    await on_line(lines := lines + 1)
    assert list(texts.values()) == [[f"line {n}" for n in range(LINES)]] * len(handles)
    assert AppState.SUCCEEDED in states
    assert states <= TRUE_STATES


async def check_one_job_each(lab, handles):
    for handle in handles:
        assert len(await lab.jobs_named(parse_handle(handle).app_id)) == 1


class BadLink:
    """A way to sshd that delays and throttles replies, and drops the next few when told to."""

    def __init__(self, chance):
        self.chance = chance
        self.to_drop = self.dropped = 0
        self.tasks = set()

    async def serve(self, reader, writer):
        self.tasks.add(asyncio.current_task())
        sshd_reader, sshd_writer = await asyncio.open_connection("127.0.0.1", 2222)
        pumps = [
            asyncio.create_task(self.pass_requests(reader, sshd_writer)),
            asyncio.create_task(self.pass_replies(sshd_reader, writer)),
        ]
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for end in writer, sshd_writer:
            end.transport.abort()
        await asyncio.gather(*pumps, return_exceptions=True)

    async def pass_requests(self, reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async def pass_replies(self, reader, writer):
        while data := await reader.read(self.chance.choice([40, 1000, 65536])):
            if self.to_drop and self.chance.random() < 0.1:
                self.to_drop, self.dropped = self.to_drop - 1, self.dropped + 1
                return
            await asyncio.sleep(self.chance.choice([0] * 20 + [0.01, 0.01, 0.2]))
            writer.write(data)


@pytest.fixture
async def bad_link(ssh_cfg, tmp_path, seed):
    link, config = BadLink(random.Random(seed)), Path(ssh_cfg["ssh_config"])
    async with await asyncio.start_server(link.serve, "127.0.0.1", 0) as server:
        port = str(server.sockets[0].getsockname()[1])
        keys, known_hosts = config.with_name("known_hosts").read_text(), tmp_path / "known_hosts"
        known_hosts.write_text(keys.replace(":2222 ", f":{port} "))
        first = f"Port {port}\nUserKnownHostsFile {known_hosts}\n"
        (tmp_path / "ssh_config").write_text(first + config.read_text())
        link.cfg = {**ssh_cfg, "ssh_config": str(tmp_path / "ssh_config")}
        yield link
    await asyncio.gather(*link.tasks)


async def test_eight_processes_race_for_one_id(bench_for, ssh_cfg, lab):
    app_id, words, pipe = new_id(), ["this", "that"] * 4, asyncio.subprocess.PIPE
    cfg = json.dumps({**ssh_cfg, "transport": "ssh"})
    racers = [
        await asyncio.create_subprocess_exec(
            sys.executable, "-c", RACER, app_id, word, cfg, stdin=pipe, stdout=pipe
        )
        for word in words
    ]
    assert [await racer.stdout.readline() for racer in racers] == [b"ready\n"] * 8
    said = await asyncio.gather(*(racer.communicate(b"\n") for racer in racers))
    verdicts, handles = zip(*(out.decode().split() for out, _ in said), strict=True)
    [handle] = set(handles)
    bench = await bench_for("slurm", ssh_cfg)
    async with bench.stranger() as stranger:
        [winner] = (await bench.outcome(handle, stranger)).texts
    assert list(verdicts) == ["won" if word == winner else "lost" for word in words]
    assert len(await lab.jobs_named(app_id)) == 1


async def test_a_lost_sbatch_reply_is_made_up_for(bench_for, local_cfg, shims, lab):
    shims.add("sbatch", f'"$real" "$@" >/dev/null; {TIMED_OUT}')
    bench, app_id = await bench_for("slurm", local_cfg, sbatch_flags=["--hold"]), new_id()
    handle = await bench.submit(bench.app("true"), app_id=app_id)
    assert len(await lab.jobs_named(app_id)) == 1
    assert (await bench.runner.status(handle)).state is AppState.PENDING


async def test_of_two_jobs_for_one_app_only_one_runs(bench_for, local_cfg, shims, lab, eventually):
    shims.add("sbatch", f'for n in 1 2; do "$real" "$@" <batch.sh >/dev/null; done; {TIMED_OUT}')
    bench, app_id = await bench_for("slurm", local_cfg), new_id()
    handle = await bench.submit(bench.app("echo ran"), app_id=app_id)

    async def both_ended():
        return not await lab.run("squeue", "-h", "-n", app_id)

    await eventually(both_ended)
    outcome = await bench.outcome(handle)
    assert (outcome.status.state, outcome.texts) == (AppState.SUCCEEDED, ["ran"])


async def test_a_submit_in_doubt_can_be_finished_by_another(bench_for, local_cfg, shims):
    shims.add("sbatch", TIMED_OUT)
    bench, app_id = await bench_for("slurm", local_cfg), new_id()
    with pytest.raises(SubmitUnknownError):
        await bench.submit(bench.app("echo ran"), app_id=app_id)
    # The next submitter is killed, on the login node, while it holds the claim.
    die = 'read -r _ pid _ <state/sending; kill -9 "$pid"; exit 1'
    shims.add("sbatch", f'mkdir "$here/once" 2>/dev/null && {{ {die}; }}; exec "$real" "$@"')
    async with bench.stranger() as stranger:
        handle = await bench.submit(bench.app("echo ran"), stranger, app_id=app_id)
        assert (await bench.outcome(handle, stranger)).texts == ["ran"]


async def test_a_vanished_file_system_ends_no_job(bench_for, local_cfg, job_dir):
    bench = await bench_for("slurm", local_cfg, sbatch_flags=["--hold"])
    handle = await bench.submit(bench.app("true"))
    await bench.until(handle, lambda status: status.state is AppState.PENDING)
    away = job_dir.rename(job_dir.with_name("unmounted"))
    status = await bench.runner.status(handle)
    async with bench.new_runner() as newcomer:
        assert not (await newcomer.status(handle)).is_terminal()
    away.rename(job_dir)
    assert (status.state, status.stale) == (AppState.PENDING, True)


async def test_replies_that_are_cut_short_end_no_job(bench_for, local_cfg, shims):
    bench = await bench_for("slurm", local_cfg, sbatch_flags=["--hold"])
    handle = await bench.submit(bench.app("true"))
    await bench.until(handle, lambda status: status.state is AppState.PENDING)
    header = '"$real" "$@" | head -n 1'
    shims.add("sacct", "kill -9 $$")
    for squeue in f"{header}; exit 1", f"{header}; kill -9 $$", header:  # the last has no such job
        shims.add("squeue", squeue)
        status = await bench.runner.status(handle)
        assert (status.state, status.stale) == (AppState.PENDING, True)
    shims.add("squeue", 'exec "$real" "$@"')


def write_impatient_conf(shims, more=""):
    """With it, Slurm's commands give up on slurmctld after a second, not nine."""
    conf = Path(os.environ["SLURM_CONF"]).read_text()
    (shims.folder / "slurm.conf").write_text(f"{conf}MessageTimeout=2\n{more}")


@pytest.mark.parametrize("command", ["scontrol", "srun"])
async def test_a_job_that_starts_while_slurmctld_is_away_waits_for_it(
    bench_for, local_cfg, shims, eventually, command
):
    # A closed port, since for two minutes after a real restart Slurm may hold back a first step.
    write_impatient_conf(shims, "SlurmctldPort=16816\n")
    away = '[[ $2 == hostnames || $2 == job ]] || echo >>"$here/tries"'
    away = f'[ -n "$SLURM_JOB_ID" ] || exec "$real" "$@"; {away}'
    shims.add(command, f'{away}\nSLURM_CONF=$here/slurm.conf exec "$real" "$@"')
    bench, tries = await bench_for("slurm", local_cfg), shims.folder / "tries"
    handle = await bench.submit(bench.app("echo $ASYNCJOBX_RANK0_HOST $ASYNCJOBX_ATTEMPT"))
    await eventually(lambda: tries.exists() and tries.stat().st_size > 1)
    shims.add(command, 'exec "$real" "$@"')
    outcome = await bench.outcome(handle)
    assert (outcome.status.state, outcome.status.num_restarts) == (AppState.SUCCEEDED, 0)
    assert outcome.texts == ["127.0.0.1 0"]


async def test_every_role_waits_for_slurmctld_whatever_the_others_print(
    bench_for, local_cfg, shims
):
    said = "srun: error: Unable to contact slurm controller" + "\\nsrun: Check SLURM_JOB_ID" * 3
    once = f'mkdir "$here/$1" 2>/dev/null && {{ printf "{said}\\n"; exit 1; }}'
    shims.add("srun", f'{once}\nexec "$real" "$@"')
    bench = await bench_for("slurm", local_cfg)
    outcome = await bench.run(AppDef("two", [bench.role("echo ran", name=name) for name in "ab"]))
    assert (outcome.status.state, outcome.texts) == (AppState.SUCCEEDED, ["ran", "ran"])


async def test_an_outage_that_never_ends_frees_the_nodes(bench_for, local_cfg, shims):
    shims.add("srun", 'echo "srun: error: Task launch failed: Connection refused"; exit 1')
    bench = await bench_for("slurm", local_cfg)
    plan = await bench.runner.dryrun(bench.app("true"), "slurm")
    script = plan.request.files["batch.sh"]
    plan.request.files["batch.sh"] = script.replace("outage_limit=3600", "outage_limit=1")
    status = await bench.wait(await bench.runner.schedule(plan))
    assert status.state is AppState.FAILED
    assert "could not start" in status.msg and "Connection refused" in status.msg


async def test_a_registry_that_is_away_is_no_outage_of_slurm(bench_for, local_cfg, shims):
    said = "slurmstepd: error: pyxis:     curl: (28) Connection timed out"
    shims.add("srun", f'echo srun >>"$here/calls"; echo "{said}"; exit 1')
    bench = await bench_for("slurm", local_cfg)
    outcome = await bench.run(bench.app("true"))
    assert (outcome.status.state, shims.calls()) == (AppState.FAILED, ["srun"])


async def test_a_step_that_has_run_is_not_run_again_for_an_outage(bench_for, local_cfg, shims):
    shims.add("srun", '"$real" "$@"; echo "srun: error: Unable to contact it"; exit 1')
    bench = await bench_for("slurm", local_cfg)
    outcome = await bench.run(bench.app("echo ran"))
    assert (outcome.status.state, outcome.texts) == (AppState.FAILED, ["ran"])


async def test_jobs_run_and_end_while_slurmctld_is_away(bench_for, local_cfg, lab, tmp_path, shims):
    write_impatient_conf(shims)
    for name in ("squeue", "scontrol"):
        shims.add(name, 'SLURM_CONF=$here/slurm.conf exec "$real" "$@"')
    bench, done = await bench_for("slurm", local_cfg), tmp_path / "done"
    app = bench.app(COUNT, str(done))
    handle, late = await bench.submit(app), None

    async def on_line(lines):
        nonlocal late
        if lines == 1:
            await lab.control("stop", "slurmctld")
            late = asyncio.create_task(submit_until_known(bench, app))
        elif lines == LINES:
            await bench.until(handle, lambda status: status.stale)
            done.touch()

    try:
        await follow_counting_jobs(bench, [handle], on_line)
    finally:
        await lab.control("start", "slurmctld")
    await follow_counting_jobs(bench, [await late])
    await check_one_job_each(lab, [handle, await late])


@pytest.mark.parametrize("transport", ["asyncssh", "ssh"])
@pytest.mark.parametrize("seed", SEEDS)
async def test_sshd_restarts_mid_submit_and_mid_stream(
    bench_for, ssh_cfg, shims, lab, eventually, tmp_path, seed, transport
):
    chance, gate = random.Random(f"{seed}{transport}"), shims.folder / "gate"
    pause = f'touch "$here/inside"; until [ -e {gate} ]; do sleep 0.05; done'
    steps = [pause, 'said=$("$real" "$@") || exit']
    chance.shuffle(steps)  # the cut comes before Slurm has the job, or after
    shims.add("sbatch", "\n".join([*steps, 'echo "$said"']))
    bench = await bench_for("slurm", ssh_cfg, transport=transport)
    done, cuts = tmp_path / "done", sorted(chance.sample(range(1, 4 * LINES), 3))
    app = bench.app(COUNT, str(done))
    submits = asyncio.gather(*(submit_until_known(bench, app) for _ in range(4)))
    await eventually((shims.folder / "inside").exists)
    await lab.control("restart", "sshd")
    gate.touch()

    async def on_line(lines):
        if lines in cuts:
            await lab.control("restart", "sshd")
        if lines == cuts[-1]:
            done.touch()

    await follow_counting_jobs(bench, await submits, on_line)
    await check_one_job_each(lab, await submits)


@pytest.mark.parametrize("transport", ["asyncssh", "ssh"])
@pytest.mark.parametrize("seed", SEEDS)
async def test_replies_are_dropped_delayed_and_throttled(
    bad_link, bench_for, lab, eventually, tmp_path, transport
):
    (project := tmp_path / "project").mkdir()
    (project / "count.sh").write_text(COUNT)
    (project / "ballast").write_bytes(bytes(500_000))
    bench, done = await bench_for("slurm", bad_link.cfg, transport=transport), tmp_path / "done"
    app = bench.app('sh count.sh "$1"', str(done), workspace=project)
    bad_link.to_drop = 4
    handles = await asyncio.gather(*(submit_until_known(bench, app) for _ in range(4)))

    async def on_line(lines):
        if lines % LINES == 1:
            bad_link.to_drop += 1
        if lines == 4 * LINES:
            await eventually(lambda: not bad_link.to_drop)
            done.touch()

    await follow_counting_jobs(bench, handles, on_line)
    await check_one_job_each(lab, handles)
    assert bad_link.dropped == 8


async def test_a_login_node_that_falls_silent_is_given_up(bench_for, ssh_cfg, shims, monkeypatch):
    bench = await bench_for("slurm", ssh_cfg, sbatch_flags=["--hold"])
    handle = await bench.submit(bench.app("true"))
    await bench.until(handle, lambda status: status.state is AppState.PENDING)
    shims.add("squeue", 'until [ -e "$here/go" ]; do sleep 0.05; done; exec "$real" "$@"')
    with monkeypatch.context() as patch:
        patch.setattr("asyncjobx_hpc.transport.shells._TIMEOUT", 1)
        status = await bench.runner.status(handle)
    (shims.folder / "go").touch()
    assert (status.state, status.stale) == (AppState.PENDING, True)
    assert not (await bench.runner.status(handle)).stale
