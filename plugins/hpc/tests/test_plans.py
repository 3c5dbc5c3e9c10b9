"""What a dry run gives. No service is needed."""

import re
import socket
import subprocess

import pytest

from asyncjobx import (
    AppDef,
    BindMount,
    DeviceMount,
    InvalidAppError,
    InvalidHandleError,
    InvalidOptionError,
    Resource,
    Role,
    Runner,
    UnsupportedError,
    VolumeMount,
    Workspace,
    parse_handle,
    set_overlay,
)

GPU = Resource(cpu=8, gpu=2, memMB=4096)


async def plan(app, scheduler="slurm", **cfg):
    async with Runner({}, home=False) as runner:
        return await runner.dryrun(app, scheduler, cfg, app_id="job")


async def flags(app, **cfg):
    return (await plan(app, **cfg)).request.command


def starting(words, prefix):
    return [word for word in words if word.startswith(prefix)]


async def test_each_role_is_a_component_of_its_own_size():
    roles = [
        Role("trainer", entrypoint="t", num_replicas=4, resource=GPU),
        Role("reader", entrypoint="r", resource=Resource(cpu=2, gpu=0, memMB=100)),
    ]
    set_overlay(roles[1], "slurm", "sbatch", {"partition": "cpu", "exclusive": True})
    command = await flags(AppDef("a", roles, time_limit=61), partition="gpu", mail_type="END")
    first, second = (set(part.split()) for part in " ".join(command).split(" : "))
    shared = {"--job-name=job", "--time=2", "--ntasks-per-node=1", "--requeue"}
    assert first >= shared | {"--nodes=4", "--cpus-per-task=8", "--mem=4096M", "--gpus-per-node=2"}
    assert first >= {"--partition=gpu", "--mail-type=END", "--open-mode=append"}
    assert second == shared | {
        *("--nodes=1", "--ntasks=1", "--cpus-per-task=2", "--mem=100M"),
        *("--partition=cpu", "--exclusive"),
    }


async def test_torchxs_options_reach_sbatch(sh):
    cfg = {"account": "a", "qos": "q", "constraint": "c", "comment": "x y", "time": "2:00:00"}
    cfg |= {"partition": "p", "mail-user": "me@example.com", "mail-type": "END"}
    assert set(await flags(sh(), **cfg)) >= {f"--{name}={value}" for name, value in cfg.items()}


@pytest.mark.parametrize(
    ("cfg", "memory", "gpus"),
    [
        ({"sbatch_flags": ["--mem-per-gpu=8G"]}, ["--mem-per-gpu=8G"], "--gpus-per-node=2"),
        ({"gpu_flag": "gres", "nomem": True}, [], "--gres=gpu:2"),
        ({"gpu_flag": "gpus-per-task"}, ["--mem=4096M"], "--gpus-per-task=2"),
        ({"sbatch_flags": "gres=gpu:a100:2"}, ["--mem=4096M"], "--gres=gpu:a100:2"),
        ({"gpu_flag": "gres", "sbatch_flags": ["--gpus=4"]}, ["--mem=4096M"], "--gpus=4"),
        ({"replicas_per_node": 2}, ["--mem=8192M"], "--gpus-per-node=4"),
    ],
)
async def test_there_is_one_memory_flag_and_one_gpu_flag(sh, cfg, memory, gpus):
    command = await flags(sh(resource=GPU, num_replicas=2), **cfg)
    assert starting(command, "--mem") == memory
    assert starting(command, "--g") == [gpus]


@pytest.mark.parametrize(
    ("scheduler", "cfg"),
    [
        *(("slurm", {"sbatch_flags": [f]}) for f in ("--array=1-9", "-p", "--output=x", ":")),
        ("slurm", {"srun_flags": ["--ntasks=2"]}),
        ("slurm", {"replicas_per_node": 0}),
        ("slurm", {"poll_interval": 0}),
        ("lsf", {"bsub_flags": ["-J", "other"]}),
        *(("slurm", {"host": h}) for h in ("-oProxyCommand=x", "-l@h", "a b", "$(id)", "h:/x", "")),
        *(("lsf", {"jobdir": folder}) for folder in ("/a/%j", "/a\nb", "/a:b")),
    ],
)
async def test_bad_options_are_refused(sh, scheduler, cfg):
    with pytest.raises(InvalidOptionError):
        await plan(sh(), scheduler, **cfg)


async def test_an_overlay_cannot_take_over_the_job(sh):
    app = sh()
    set_overlay(app, "slurm", "sbatch", {"job-name": "other"})
    with pytest.raises(InvalidAppError, match="job-name"):
        await plan(app)


@pytest.mark.parametrize(
    ("cfg", "location"),
    [
        ({}, socket.gethostname()),
        ({"host": "me@login:2200"}, "me@login:2200"),
        ({"host": "[::1]", "job_dir": "/scratch//me/./jobs/"}, "[::1]:/scratch/me/jobs"),
        ({"host": "login", "job_dir": "jobs"}, "login:~/jobs"),
        ({"host": "login", "job_dir": "~/.asyncjobx-jobs"}, "login"),
    ],
)
async def test_the_handle_says_where_the_job_folder_is(sh, cfg, location):
    assert parse_handle((await plan(sh(), **cfg)).handle).location == location


@pytest.mark.parametrize("transport", ["ssh", "asyncssh"])
@pytest.mark.parametrize("location", ["", "-oProxyCommand%3Dx", "-F@h", "h%3Bid", "h:99999", "h:x"])
async def test_a_bad_location_reaches_no_client(location, transport):
    async with Runner({"schedulers": {"slurm": {"transport": transport}}}, home=False) as runner:
        with pytest.raises(InvalidHandleError):
            await runner.status(f"slurm://{location}/job")


async def test_what_needs_a_container_is_refused_or_warned_of(sh):
    [warning] = (await plan(sh(image="ubuntu"))).warnings
    assert "image is not used" in warning
    assert not (await plan(sh(mounts=[BindMount("/data", "/data")]))).warnings
    with pytest.raises(UnsupportedError, match="container"):
        await plan(sh(mounts=[BindMount("/data", "/elsewhere")]))
    with pytest.raises(UnsupportedError, match="VolumeMount"):
        await plan(sh(image="ubuntu", mounts=[VolumeMount("v", "/v")]), container="pyxis")
    with pytest.raises(UnsupportedError, match="in its image"):
        await plan(sh(image="i", workspace=Workspace({}, "abc")), "lsf", container="none")


async def test_a_workspace_in_an_image_runs_through_pyxis(sh):
    mounts = [BindMount("/data", "/in", read_only=True)]
    app = sh(image="nvcr.io/team/app:1", mounts=mounts, workspace=Workspace({}, "abc"))
    script = (await plan(app)).request.files["batch.sh"]
    assert "'--container-image=nvcr.io#team/app:1'" in script
    assert '--container-mounts="$dir:$dir,$outputs:$outputs",/data:/in:ro' in script


async def test_lsf_asks_for_a_host_per_replica(sh):
    app = sh(resource=GPU, num_replicas=3)
    assert (await plan(app, "lsf", lsf_queue="gpu", bsub_flags=["-P", "x"])).request.command == [
        *("bsub", "-J", "job", "-o", "batch.log", "-n", "24", "-q", "gpu"),
        *("-R", "span[ptile=8] rusage[mem=4096MB/host]"),
        *("-gpu", "num=2:mode=shared:j_exclusive=yes", "-r", "-P", "x"),
    ]
    app.roles.append(Role("reader", entrypoint="r"))
    assert (
        "24*{span[ptile=8] rusage[mem=4096MB/host:ngpus_physical=2/host]} + 1*{span[ptile=1]}"
        in (await plan(app, "lsf")).request.command
    )


async def test_lsf_gives_docker_the_roles_limits_mounts_and_ports(sh, shims, tmp_path):
    mounts = [BindMount("/a b", "/a", True), VolumeMount("v", "/v"), DeviceMount("/d", "/e", "r")]
    app = sh(image="app:1", resource=GPU, mounts=mounts, port_map={"c10d": 29500})
    script = (await plan(app, "lsf", container_workdir="/w")).request.files["role-main.sh"]
    shims.add("docker", 'printf "%s\\n" "$@"')
    command = ["env", "CUDA_VISIBLE_DEVICES=2,3", "sh", "-c", script, "sh", "/j/lsf/job", "0"]
    words = subprocess.check_output(command, text=True).splitlines()
    assert words.pop(3).startswith("--name=")
    assert re.fullmatch(r"--volume=(/j/outputs/job-\w{16}):\1", words.pop(4))
    assert words.pop(-5).endswith('exec /bin/sh "$@" 3<&-')
    assert words == [
        *("run", "--rm", "--init", "--volume=/j/lsf/job:/j/lsf/job", '--gpus="device=2,3"'),
        "--interactive",
        *("--cpus=8", "--memory=4096m", "--mount=type=bind,src=/a b,dst=/a,readonly"),
        *("--mount=type=volume,src=v,dst=/v", "--device=/d:/e:r", "--workdir=/w"),
        *("--shm-size=64m", "--publish=29500:29500", "--entrypoint=/bin/sh", "app:1"),
        *("-c", "sh", "/j/lsf/job/container-main.sh", "/j/lsf/job", "0"),
    ]
