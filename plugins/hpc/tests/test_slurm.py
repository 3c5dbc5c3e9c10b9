"""Slurm's own ways, on the real one."""

import asyncio
import json
import os
import sys

import pytest

from asyncjobx import (
    AppDef,
    AppState,
    BackendRefusedError,
    BindMount,
    Resource,
    Role,
    UnknownAppError,
    parse_handle,
)

pytestmark = pytest.mark.service("slurm")
LONG = "echo started; sleep 900"


def job_of(job_dir, handle):
    return (job_dir / "slurm" / parse_handle(handle).app_id / "state/job").read_text().strip()


@pytest.mark.parametrize(("gpu_flag", "per_node"), [("gpus-per-node", 1), ("gres", 2)])
async def test_roles_get_their_own_sizes(bench_for, local_cfg, gpu_flag, per_node):
    bench = await bench_for("slurm", local_cfg, gpu_flag=gpu_flag, replicas_per_node=per_node)
    say = "echo has $ASYNCJOBX_ROLE $SLURM_CPUS_PER_TASK $SLURM_NNODES gpus:$CUDA_VISIBLE_DEVICES"
    roles = [
        bench.role(say, name="big", num_replicas=2, resource=Resource(4, 2, 512)),
        bench.role(say, name="small", resource=Resource(1, 0, 64)),
    ]
    outcome = await bench.run(AppDef("sizes", roles))
    big = ["big 4 2 gpus:0,1"] * 2 if per_node == 1 else ["big 4 1 gpus:0,1", "big 4 1 gpus:2,3"]
    assert sorted(outcome.said("has")) == [*big, "small 1 1 gpus:"], outcome.status


async def test_failures_say_why(bench_for, local_cfg):
    bench = await bench_for("slurm", local_cfg)
    broken = await bench_for("slurm", local_cfg, setup=["module load nothing", "echo unreached"])
    report = json.dumps({"message": "boom\n'quoted'"}, indent=1)
    killed, exited, reported, unprepared = await asyncio.gather(
        bench.run(bench.app("kill -9 $$")),
        bench.run(bench.app("exit 137")),
        bench.run(bench.app('printf %s "$1" >"$TORCHELASTIC_ERROR_FILE"; exit 1', report)),
        broken.run(broken.app("echo ran")),
    )
    assert killed.status.msg == "main[0] was killed by SIGKILL"
    assert exited.status.msg == "main[0] exited with code 137"
    assert json.loads(reported.status.structured_error_msg) == json.loads(report)
    assert (unprepared.status.state, unprepared.texts) == (AppState.FAILED, [])
    assert "module load nothing" in unprepared.status.msg


async def test_a_refused_job_leaves_its_id_free(bench_for, local_cfg, job_dir):
    bench = await bench_for("slurm", local_cfg, partition="nowhere")
    with pytest.raises(BackendRefusedError, match=r"(?i)invalid partition"):
        await bench.submit(bench.app("true"), app_id="refused")
    assert [path.name for path in (job_dir / "slurm").rglob("*")] == [".ended"]


async def test_the_environment_is_the_apps_own(bench_for, local_cfg, monkeypatch, tmp_path):
    inherited = {"SLURM_CPU_BIND": "mask_cpu:0x0", "SLURM_MEM_PER_CPU": "9", "SQUEUE_NAMES": "x"}
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    setup = ["set -eu", "dir=/; job=0; cd /", "export LOADED='by set-up'"]
    bench = await bench_for("slurm", local_cfg, setup=setup)
    env = {"odd.name-1": "x,y", "UID": "7", "BYTES": "\udcff", "ROOT": "${img_root}"}
    role = Role("env", entrypoint="env", env=env, resource=Resource(1, 0, 64))
    outcome = await bench.run(AppDef("env", [role]))
    seen = dict(text.split("=", 1) for text in outcome.texts if "=" in text)
    assert not seen.items() & inherited.items()
    assert seen.items() >= {
        *(("odd.name-1", "x,y"), ("UID", "7"), ("BYTES", "\ufffd"), ("LOADED", "by set-up")),
        *(("ROOT", str(tmp_path)), ("SLURM_CONF", os.environ["SLURM_CONF"])),
    }


async def test_a_sweeps_trials_get_variables_that_our_scripts_also_use(
    bench_for, local_cfg, monkeypatch
):
    for name in ("group", "ids", "index", "size"):
        monkeypatch.setenv(name, name)
    bench = await bench_for("slurm", local_cfg)
    app = bench.app("echo $group $ids $index $size")
    async with bench.runner.map([app] * 2, "slurm", bench.subject.cfg) as stream:
        said = [(await bench.outcome(status.handle)).texts async for _, status in stream]
    assert said == [["group ids index size"]] * 2


async def test_a_job_is_known_by_its_folder_once_renamed(bench_for, local_cfg, job_dir, lab):
    bench = await bench_for("slurm", local_cfg, sbatch_flags=["--hold"])
    renamed, overtaken = [await bench.submit(bench.app("true")) for _ in range(2)]
    job, gone = job_of(job_dir, renamed), job_of(job_dir, overtaken)
    await lab.run("scontrol", "update", f"job={job}", "JobName=the|site's")
    # As if Slurm had lost this one, and given its number to another job.
    await lab.run("scancel", gone)
    (job_dir / "slurm" / parse_handle(overtaken).app_id / "state/job").write_text(f"{job}\n")
    assert (await bench.runner.status(renamed)).state is AppState.PENDING
    assert "has left the queue" in (await bench.runner.status(overtaken)).msg
    await lab.run("scancel", job)
    assert (await bench.wait(renamed)).state is AppState.CANCELLED


async def test_leaving_with_0_when_stopped_is_no_success(bench_for, local_cfg, tmp_path, shims):
    """The program may be gone before any of our scripts gets its signal."""
    ending = tmp_path / "ending"
    shims.add(
        "scontrol",
        f'[ -e {ending} ] || exec "$real" "$@"; echo JobState=COMPLETING; scancel $SLURM_JOB_ID',
    )
    bench = await bench_for("slurm", local_cfg)
    assert (await bench.run(bench.app(f"touch {ending}"))).status.state is AppState.CANCELLED


async def test_outcomes_outlast_the_queue(bench_for, local_cfg, job_dir, lab, shims, eventually):
    bench = await bench_for("slurm", local_cfg)
    held = await bench_for("slurm", local_cfg, sbatch_flags=["--hold"])
    await lab.control("configure", "slurm", "min-job-age=2")
    try:
        good, bad, running = [await bench.submit(bench.app(s)) for s in ("true", "exit 3", LONG)]
        accounted, lost, ours = [await held.submit(held.app("true")) for _ in range(3)]
        orphan = await bench.submit(bench.app("true"), after=[ours])
        await bench.until_line(running, "started")
        await held.runner.cancel(ours)
        await lab.run("scancel", *(job_of(job_dir, h) for h in (running, accounted, lost)))
        handles = [good, bad, running, accounted, lost, ours, orphan]
        names = ",".join(parse_handle(handle).app_id for handle in handles)

        async def forgotten():
            in_accounts = await lab.run("sacct", "-nX", "-j", job_of(job_dir, accounted))
            return "CANCELLED" in in_accounts and not await lab.jobs_named(names)

        await eventually(forgotten)
        async with bench.stranger() as stranger:
            assert (await stranger.status(accounted)).state is AppState.CANCELLED
        await lab.control("configure", "slurm", "accounting=off")
        async with bench.stranger() as stranger:
            statuses = await asyncio.gather(*map(stranger.status, handles))
            late = await bench.submit(bench.app("true"), stranger, after=[good])
            assert (await bench.wait(late, stranger)).state is AppState.SUCCEEDED
            doomed = await bench.submit(bench.app("true"), stranger, after=[good, bad])
            assert (await stranger.status(doomed)).state is AppState.CANCELLED
            with pytest.raises(UnknownAppError):
                await bench.submit(bench.app("true"), stranger, after=[f"{good}-not"])
    finally:
        await lab.control("configure", "slurm")
    assert [status.state.name for status in statuses] == [
        *("SUCCEEDED", "FAILED", "CANCELLED", "CANCELLED", "FAILED", "CANCELLED", "CANCELLED")
    ]
    assert statuses[1].msg == "main[0] exited with code 3"
    assert "not recorded" in statuses[4].msg


async def test_pyxis_gets_the_image(bench_for, local_cfg, shims, job_dir):
    """It is a stand-in, which notes its flags and runs the command."""
    shims.add(
        "srun",
        'for a; do [[ $a == --container* ]] && export FLAGS+=" $a" || rest+=("$a"); done\n'
        'exec "$real" "${rest[@]}"',
    )
    bench = await bench_for("slurm", local_cfg, container="pyxis")
    app = bench.app("echo flags $FLAGS", image="ubuntu:24.04", mounts=[BindMount("/a", "/b")])
    folder = job_dir / "slurm" / "boxed"
    outcome = await bench.run(app, app_id="boxed")
    out = outcome.status.output_dir
    mounts = f"{folder}:{folder},{out}:{out},/a:/b"
    assert outcome.said("flags") == [f"--container-image=ubuntu:24.04 --container-mounts={mounts}"]


ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print("total", total.item())
dist.destroy_process_group()
"""


@pytest.mark.service("sshd", "torch")
async def test_the_command_runs_an_all_reduce_on_two_nodes(ssh_cfg, tmp_path, monkeypatch, lab):
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(ALL_REDUCE)
    (project / "asyncjobx.toml").write_text(
        f"[schedulers.slurm]\nssh_config = '{ssh_cfg['ssh_config']}'\npoll_interval = 0.5\n"
    )
    monkeypatch.chdir(project)
    asyncjobx = os.path.join(os.path.dirname(sys.executable), "asyncjobx")
    command = "run -s slurm -cfg host=lab dist.ddp -j 2x1 --script train.py"
    handle = (await lab.run(asyncjobx, *command.split())).strip()
    assert handle.startswith("slurm://lab/train-")

    monkeypatch.setenv("ASYNCJOBX_HOME", str(tmp_path / "another machine"))
    events = list(
        map(json.loads, (await lab.run(asyncjobx, "watch", "--json", handle)).splitlines())
    )
    assert events[-1]["state"] == "SUCCEEDED"
    totals = [event["replica"] for event in events if event.get("text", "").endswith("total 3")]
    assert sorted(totals) == [0, 1]
