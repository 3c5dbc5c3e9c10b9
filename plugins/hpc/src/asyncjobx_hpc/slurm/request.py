"""From an app to `sbatch` and `srun` commands: one component and one step for each role."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Mapping

from asyncjobx import AppDef, InvalidAppError, InvalidOptionError, Role, get_overlay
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
]
_FUNCTIONS = """
find_hosts() {
  local node
  node=$(scontrol show hostnames "${SLURM_JOB_NODELIST_HET_GROUP_0:-$SLURM_JOB_NODELIST}") || return
  rank0=${node%%$'\\n'*}
  # A node's name need not resolve.
  until node=$(scontrol show node "$rank0" 2>&1) || [[ $ending || ! $node =~ $outage ]]; do
    sleep 2
  done
  [[ $node =~ NodeAddr=([^[:space:]]+) ]] && rank0=${BASH_REMATCH[1]}
  return 0
}

job_is_ending() {
  local said
  # The signal that ends the job would end scontrol too.
  said=$(trap '' TERM; scontrol show job "$job" 2>/dev/null) || return
  [[ $said =~ PreemptTime=[0-9] || ! $said =~ JobState=(RUNNING|SUSPENDED|RESIZING|SIGNALING) ]]
}

job_is_over() { # Slurm counts a requeue before it stops the job
  local said
  said=$(trap '' TERM; scontrol show job "$job" 2>/dev/null) || return
  [[ $said =~ JobState=COMPLETING && $said == *" Restarts=${SLURM_RESTART_COUNT:-0} "* ]] &&
    [[ ! $said =~ PreemptTime=[0-9] ]]
}

warn_replicas() { scancel --signal=TERM "$job"; } # to srun, SIGTERM would mean SIGKILL
"""


def launch(submission: Submission[SlurmOptions]) -> Launch:
    app, options = submission.app, submission.options
    command, cases, in_containers = ["sbatch", "--parsable"], [], {}
    for index, role in enumerate(app.roles):
        size = _size(role, options)
        allocation = _merged(
            {**_placement(submission, first=not index), **size},
            _given("sbatch_flags", options.sbatch_flags),
            *(_overlay(owner, "sbatch") for owner in (app, role)),
        )
        command += [*([":"] if index else []), *_words(allocation)]
        step = _merged(
            {
                "het-group": index if len(app.roles) > 1 else None,
                "job-name": role.name,
                **{name: size[name] for name in ("nodes", "ntasks", "ntasks-per-node")},
                # Since 22.05 a step no longer inherits it.
                "cpus-per-task": allocation.get("cpus-per-task"),
                "gpus-per-task": _step_gpus(role, options, allocation),
                "export": "ALL",
                "kill-on-bad-exit": 1,
                "wait": 0,
            },
            _given("srun_flags", options.srun_flags),
            *(_overlay(owner, "srun") for owner in (app, role)),
        )
        srun = ["srun", *map(shlex.quote, _words(step))]
        runtime = options.container or ("pyxis" if workspace_is_in_image(role) else None)
        if role.image and runtime == "pyxis":
            srun += containers.pyxis(role, options.container_flags)
            in_containers[role.name] = list[str]()
        elif role.image and runtime == "apptainer":
            in_containers[role.name] = containers.apptainer(role, options.container_flags)
        srun.append('/bin/sh "$dir/replica.sh" "${@:2}" SLURM_PROCID')
        cases.append(f"    {index}) {' '.join(srun)} & ;;")
    function = "\n".join(["launch() {", "  case $1 in", *cases, "  esac", "  track $!", "}"])
    return Launch(
        command=command,
        job="$SLURM_JOB_ID",
        functions=f"{function}\n{_FUNCTIONS}",
        containers=in_containers,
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
            count = resource.gpu * (1 if options.gpu_flag == "gpus-per-task" else per_node)
            flags[options.gpu_flag] = f"gpu:{count}" if options.gpu_flag == "gres" else count
    return flags


def _step_gpus(role: Role, options: SlurmOptions, allocation: Flags) -> object:
    """Replicas that share a node must not share its GPUs."""
    gpus = role.resource.gpu if role.resource and options.replicas_per_node > 1 else 0
    return allocation.get("gpus-per-task") or (gpus if gpus > 0 else None)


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


def _words(flags: Flags) -> list[str]:
    present = {name: v for name, v in flags.items() if v is not None and v is not False}
    return [f"--{name}" if v is True else f"--{name}={v}" for name, v in present.items()]
