"""From an app to `sbatch` and `srun` commands: one component and one step for each role."""

from __future__ import annotations

import itertools
import math
import re
import shlex
from collections.abc import Iterable, Mapping
from importlib.resources import files

from asyncjobx import (
    AppDef,
    InvalidAppError,
    InvalidOptionError,
    Role,
    UnsupportedError,
    get_overlay,
)
from asyncjobx.plugins import Submission
from asyncjobx_hpc.contract import Launch
from asyncjobx_hpc.scripts import containers
from asyncjobx_hpc.scripts.rendering import workspace_is_in_image
from asyncjobx_hpc.slurm.options import SlurmOptions

Flags = dict[str, object]
"""By long name. True is a flag with no value; None and False leave it out."""

_RESERVED = {
    *("array", "chdir", "clusters", "cluster", "error", "het-group", "input", "job-name", "nodes"),
    *("ntasks", "ntasks-per-node", "open-mode", "output", "parsable", "quiet", "test-only", "wait"),
    *("wrap", "kill-on-bad-exit", "multi-prog", "help", "usage", "version"),
}
_CONFLICTS = [
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"requeue", "no-requeue"},
    {"overlap", "exclusive"},
]
# A component of a heterogeneous job inherits these, and no value unsets them. On the command line
# they reach every component that lacks them, and in the script only those that follow.
_INHERITED = {
    *("account", "acctg-freq", "begin", "deadline", "delay-boot", "distribution", "exclude"),
    *("export", "export-file", "mcs-label", "mem", "nice", "no-kill", "priority", "profile"),
    *("propagate", "qos", "reboot", "reservation", "signal", "time", "time-min", "wckey"),
}
# One task of an array has the array's own number, with which a command would reach all of them.
_JOB = "${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}"
_FUNCTIONS = (files(__package__) / "functions.sh").read_text()
# Slurm's own binding hides the other replicas' devices, which NCCL needs to reach them.
_SHARE_GPUS = """
for name in CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES ZE_AFFINITY_MASK; do
  eval "all=\\$$name"
  [ -n "$all" ] || continue
  first=$((SLURM_LOCALID * $0 + 1))
  export "$name=$(echo "$all," | cut -d , -f "$first-$((first + $0 - 1))" | sed "s/,$//")"
  break
done
exec "$@"
"""


def launch(submission: Submission[SlurmOptions]) -> Launch:
    app, options = submission.app, submission.options
    order, uneven = _component_order(submission)
    command, directives, cases, in_containers = ["sbatch", "--parsable"], [], [], {}
    for group, index in enumerate(order):
        role = app.roles[index]
        allocation = _allocation(submission, role, first=not group)
        if app.checkpoint and allocation.get("no-requeue"):
            raise UnsupportedError("a checkpoint is continued by a requeue: remove --no-requeue")
        common = {name: value for name, value in allocation.items() if name not in uneven}
        command += [*([":"] if group else []), *_words(common)]
        if uneven:
            directives += ["#SBATCH hetjob"] if group else []
            directives += map(_directive, _words({name: allocation.get(name) for name in uneven}))
        step = _merged(
            {
                "het-group": group if len(app.roles) > 1 else None,
                "job-name": role.name,
                **{name: allocation[name] for name in ("nodes", "ntasks", "ntasks-per-node")},
                # Since 22.05 a step no longer inherits it.
                "cpus-per-task": allocation.get("cpus-per-task"),
                "gpus-per-task": allocation.get("gpus-per-task"),
                "export": "ALL",
                "kill-on-bad-exit": 1,
                "wait": 0,
                "overlap": True,  # or a program's own srun would wait for this step to end
            },
            _given("srun_flags", options.srun_flags),
            *(_overlay(owner, "srun") for owner in (app, role)),
        )
        # With setsid, a signal for the whole job does not reach srun, which would kill the step.
        srun = ["setsid", "srun", *map(shlex.quote, _words(step))]
        runtime = options.container or ("pyxis" if workspace_is_in_image(role) else None)
        if role.image and runtime == "pyxis":
            srun += containers.pyxis(role, options.container_flags)
            in_containers[role.name] = list[str]()
        elif role.image and runtime == "apptainer":
            in_containers[role.name] = containers.apptainer(role, options.container_flags)
        if gpus := _unbound_gpus(role, allocation | step):
            srun.append(shlex.join(["/bin/sh", "-c", _SHARE_GPUS, str(gpus)]))
        srun.append('/bin/sh "$dir/replica.sh" "${@:2}" SLURM_PROCID')
        het_group = group if len(app.roles) > 1 else "''"
        described = f'describe_step "$2" {het_group} {runtime if role.image and runtime else ""}'
        path = f"PATH=$(path_for_group {group}) " if group else ""
        cases.append(f"    {index}) {described.strip()}; {path}{' '.join(srun)} & ;;")
    function = "\n".join(["launch() {", "  case $1 in", *cases, "  esac", "  track $!", "}"])
    return Launch(
        command=command,
        job=_JOB,
        functions=f"rank0_group={order.index(0)}\n\n{function}\n\n{_FUNCTIONS}",
        directives=directives,
        containers=in_containers,
    )


def _component_order(submission: Submission[SlurmOptions]) -> tuple[list[int], list[str]]:
    """The roles' indexes, so that none inherits a flag, and the flags that only some have."""
    roles = submission.app.roles
    if len(roles) == 1:
        return [0], []
    flags = [_INHERITED & _present(_allocation(submission, role)).keys() for role in roles]
    order = sorted(range(len(roles)), key=lambda index: len(flags[index]))
    for earlier, later in itertools.pairwise(order):
        if leaked := flags[earlier] - flags[later]:
            raise UnsupportedError(
                f"Slurm would give role {roles[later].name} the --{min(leaked)} of role "
                f"{roles[earlier].name}: give it its own"
            )
    return order, sorted(flags[order[-1]] - flags[order[0]])


def _directive(word: str) -> str:
    if re.search(r'["\\\r\n]', word):
        raise UnsupportedError(f"{word!r} cannot be written in a batch script")
    return f'#SBATCH "{word}"'


def _allocation(submission: Submission[SlurmOptions], role: Role, first: bool = False) -> Flags:
    return _merged(
        {**_placement(submission, first=first), **_size(role, submission.options)},
        _given("sbatch_flags", submission.options.sbatch_flags),
        *(_overlay(owner, "sbatch") for owner in (submission.app, role)),
    )


def _placement(submission: Submission[SlurmOptions], *, first: bool) -> Flags:
    options, limit = submission.options, submission.app.time_limit
    flags: Flags = {
        "job-name": submission.app_id,
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
        "constraint": options.constraint,
        "time": options.time or (math.ceil(limit / 60) if limit else None),
        "requeue": True,
    }
    if first:
        flags |= {"output": "batch.log", "error": "batch.log", "open-mode": "append"}
        flags |= {"comment": options.comment}
        flags |= {"mail-user": options.mail_user, "mail-type": options.mail_type}
    return flags


def _size(role: Role, options: SlurmOptions) -> Flags:
    per_node = min(options.replicas_per_node, role.num_replicas)
    flags: Flags = {
        "nodes": math.ceil(role.num_replicas / per_node),
        "ntasks": role.num_replicas,
        "ntasks-per-node": per_node,
    }
    if resource := role.resource:
        if resource.cpu > 0:
            flags["cpus-per-task"] = resource.cpu
        if resource.memMB > 0 and not options.nomem:
            flags["mem"] = f"{resource.memMB * per_node}M"
        if resource.gpu > 0:
            count = resource.gpu * per_node
            if options.gpu_flag == "gres":
                flags["gres"] = f"gpu:{count}"
            else:  # --gpus-per-task would bind them
                flags[options.gpu_flag if per_node == 1 else "gpus-per-node"] = count
    return flags


def _unbound_gpus(role: Role, flags: Flags) -> int:
    """How many of its node's GPUs each replica must pick, unless the user has Slurm bind them."""
    is_bound = any(map(flags.get, ("gpus-per-task", "gpu-bind", "tres-per-task", "tres-bind")))
    if is_bound or flags["ntasks-per-node"] == 1 or not role.resource:
        return 0
    return max(0, role.resource.gpu)


def _given(key: str, items: Iterable[str]) -> Flags:
    flags: Flags = {}
    for item in items:
        name, equals, value = item.removeprefix("--").partition("=")
        if problem := _problem(name):
            raise InvalidOptionError(key, f"option {key}: {item!r} {problem}")
        flags[name] = value if equals else True
    return flags


def _overlay(owner: AppDef | Role, command: str) -> Flags:
    flags = get_overlay(owner, "slurm", command, flat_fallback=False)
    for name, value in flags.items():
        problem = "takes one value" if isinstance(value, list | tuple | dict) else _problem(name)
        if problem:
            raise InvalidAppError(f"metadata.slurm.{command}", f"{name!r} {problem}")
    return flags


def _problem(name: str) -> str | None:
    if not re.fullmatch("[a-z][a-z0-9_-]+", name):
        return "is not a long flag, as in --exclusive or --nice=100"
    if name == "dependency":
        return "cannot be given; use `after`"
    return "is one that asyncjobx sets or relies on" if name in _RESERVED else None


def _merged(flags: Flags, *layers: Mapping[str, object]) -> Flags:
    """A later flag also removes the earlier flags that conflict with it."""
    for layer in layers:
        for name, value in layer.items():
            replaced = next((group for group in _CONFLICTS if name in group), set())
            if name == "gres" and "gpu" in str(value):
                replaced = _CONFLICTS[1]
            elif name in _CONFLICTS[1] and str(flags.get("gres")).startswith("gpu:"):
                replaced = replaced | {"gres"}
            flags = {**{k: v for k, v in flags.items() if k not in replaced}, name: value}
    return flags


def _present(flags: Flags) -> Flags:
    return {name: v for name, v in flags.items() if v is not None and v is not False}


def _words(flags: Flags) -> list[str]:
    return [f"--{name}" if v is True else f"--{name}={v}" for name, v in _present(flags).items()]
