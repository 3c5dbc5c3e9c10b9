"""What jobs at real sites do with Slurm."""

import pytest

from asyncjobx import AppDef, Resource, Role, Runner, UnsupportedError, set_overlay

slurm = pytest.mark.service("slurm")


@slurm
async def test_a_roles_flags_stay_with_it(bench_for, local_cfg):
    bench = await bench_for("slurm", local_cfg)
    say = "echo has $ASYNCJOBX_ROLE $(squeue -h -j $SLURM_JOB_ID -w $SLURMD_NODENAME -o '%l %m')"
    roles = [bench.role(say, name=name) for name in ("big", "none", "own")]
    roles[0].resource = roles[2].resource = Resource(1, 0, 8000)
    for number, role in enumerate(roles, 1):
        set_overlay(role, "slurm", "sbatch", {"nodelist": f"n{number}"})
    set_overlay(roles[2], "slurm", "sbatch", {"mem-per-cpu": 7})
    set_overlay(roles[0], "slurm", "sbatch", {"time": 5})
    outcome = await bench.run(AppDef("three", roles))
    expected = ["big 5:00 8000M", "none UNLIMITED 100M", "own UNLIMITED 7M"]
    assert sorted(outcome.said("has")) == expected, outcome.status.msg


async def test_roles_that_would_inherit_from_each_other_are_refused():
    roles = [Role("a", entrypoint="a", resource=Resource(1, 0, 64)), Role("b", entrypoint="b")]
    set_overlay(roles[1], "slurm", "sbatch", {"qos": "low"})
    async with Runner({}, home=False) as runner:
        with pytest.raises(UnsupportedError, match="give role b the --mem of role a"):
            await runner.dryrun(AppDef("two", roles), "slurm")


@slurm
@pytest.mark.parametrize("names", ["a", "ab"])
async def test_a_program_may_run_its_own_srun(bench_for, local_cfg, names):
    bench = await bench_for("slurm", local_cfg)
    say = "echo ran $ASYNCJOBX_ROLE $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES"
    script, resource = f"timeout 60 srun -n1 sh -c '{say}'", Resource(2, 1, 64)
    roles = [bench.role(script, name=name, resource=resource) for name in names]
    for number, role in enumerate(roles, 1):
        set_overlay(role, "slurm", "sbatch", {"nodelist": f"n{number}"})
    outcome = await bench.run(AppDef("nested", roles))
    assert sorted(outcome.said("ran")) == ["a n1 0", "b n2 0"][: len(names)], outcome


@slurm
async def test_set_up_may_replace_the_path(bench_for, local_cfg):
    bench = await bench_for("slurm", local_cfg, setup=["export PATH=/opt/tool/bin"])
    role = Role("main", entrypoint="/bin/sh", args=["-c", "echo $PATH >&2; exit 3"])
    status = (await bench.run(AppDef("path", [role]))).status
    assert status.msg == "main[0] exited with code 3: /opt/tool/bin"


@slurm
async def test_replicas_on_one_node_are_not_kept_from_each_others_gpus(bench_for, local_cfg):
    """Slurm sets ROCR_VISIBLE_DEVICES here too, which shows what the task may open."""
    bench = await bench_for("slurm", local_cfg, replicas_per_node=2, gpu_flag="gpus-per-task")
    script = "echo has $CUDA_VISIBLE_DEVICES of $ROCR_VISIBLE_DEVICES"
    outcome = await bench.run(bench.app(script, num_replicas=2, resource=Resource(1, 2, 64)))
    assert sorted(outcome.said("has")) == ["0,1 of 0,1,2,3", "2,3 of 0,1,2,3"]
