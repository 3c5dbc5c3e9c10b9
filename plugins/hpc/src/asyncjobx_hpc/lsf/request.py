"""From an app to one `bsub`, whose script starts each replica with `blaunch`."""

from __future__ import annotations

import math
import re

from asyncjobx import InvalidOptionError, Role
from asyncjobx.plugins import Submission
from asyncjobx_hpc.contract import Launch
from asyncjobx_hpc.lsf.options import LsfOptions
from asyncjobx_hpc.scripts import containers

_OURS = {"-J", "-o", "-oo", "-e", "-eo", "-n", "-cwd", "-outdir", "-K", "-I", "-Ip", "-Is", "-w"}
_FUNCTIONS = """
find_hosts() {
  local n
  slots=()
  set -- $LSB_MCPU_HOSTS # HOST SLOTS HOST SLOTS...
  while (($# > 1)); do
    for ((n = 0; n < $2; n++)); do slots+=("$1"); done
    shift 2
  done
  rank0=${slots[0]}
  ((${#slots[@]} >= slots_needed)) || { echo "the job has too few slots: $LSB_MCPU_HOSTS"; false; }
}

launch() {
  local n
  for ((n = 0; n < replica_counts[$1]; n++)); do
    # blaunch keeps the working directory, and these words need no quoting for its shell.
    blaunch "${slots[first_slots[$1] + n * slots_each[$1]]}" /bin/sh replica.sh "${@:2}" "$n" &
    track $!
  done
}

requeue() { brequeue "$job"; }
job_end() { ((run_limit == 0)) || echo $((started + run_limit)); }
"""


def launch(submission: Submission[LsfOptions]) -> Launch:
    app, options = submission.app, submission.options
    if taken := _OURS.intersection(options.bsub_flags):
        problem = f"{min(taken)} is one that asyncjobx sets or relies on"
        raise InvalidOptionError("bsub_flags", f"option bsub_flags: {problem}")
    totals = [_cpus(role) * role.num_replicas for role in app.roles]
    flags = {
        "-J": submission.app_id,
        "-o": "batch.log",
        "-n": str(sum(totals)),
        "-q": options.lsf_queue,
        "-W": str(math.ceil(app.time_limit / 60)) if app.time_limit else None,
        **_resources(app.roles, totals),
    }
    ours = [
        w for flag, v in flags.items() if v and flag not in options.bsub_flags for w in (flag, v)
    ]
    rerun = [] if {"-r", "-rn"} & set(options.bsub_flags) else ["-r"]
    layout = {
        "replica_counts": [role.num_replicas for role in app.roles],
        "slots_each": [_cpus(role) for role in app.roles],
        "first_slots": [sum(totals[:index]) for index in range(len(totals))],
    }
    arrays = "".join(f"{name}=({' '.join(map(str, row))})\n" for name, row in layout.items())
    command = ["bsub", *ours, *rerun, *options.bsub_flags]
    limit = re.search(r" -W (?:(\d+):)?(\d+)", " ".join(command))
    seconds = int(limit[1] or 0) * 3600 + int(limit[2]) * 60 if limit else 0
    if app.checkpoint and not limit:
        submission.warn("LSF's own run limit sends no checkpoint signal: set `time_limit`, or -W")
    return Launch(
        command=command,
        job="$LSB_JOBID",
        functions=f"{arrays}slots_needed={sum(totals)} run_limit={seconds}\n{_FUNCTIONS}",
        containers={
            role.name: _container(role, options)
            for role in app.roles
            if role.image and options.container != "none"
        },
    )


def _cpus(role: Role) -> int:
    return max(1, role.resource.cpu if role.resource else 1)


def _resources(roles: list[Role], totals: list[int]) -> dict[str, str | None]:
    """A host for each replica. `-gpu` holds for a whole job, so several roles use `rusage`."""
    if len(roles) > 1:
        terms = (f"{n}*{{{_term(r, gpus=True)}}}" for r, n in zip(roles, totals, strict=True))
        return {"-R": " + ".join(terms)}
    gpus = roles[0].resource.gpu if roles[0].resource else 0
    return {
        "-R": _term(roles[0], gpus=False),
        "-gpu": f"num={gpus}:mode=shared:j_exclusive=yes" if gpus > 0 else None,
    }


def _term(role: Role, *, gpus: bool) -> str:
    usage = []
    if role.resource and role.resource.memMB > 0:
        usage.append(f"mem={role.resource.memMB}MB/host")
    if gpus and role.resource and role.resource.gpu > 0:
        usage.append(f"ngpus_physical={role.resource.gpu}/host")
    return f"span[ptile={_cpus(role)}]" + (f" rusage[{':'.join(usage)}]" if usage else "")


def _container(role: Role, options: LsfOptions) -> list[str]:
    workdir = options.container_workdir
    if options.container == "apptainer":
        flags = [f"--pwd={workdir}"] if workdir else []
        return containers.apptainer(role, [*flags, *options.container_flags])
    flags = [f"--workdir={workdir}"] if workdir else []
    if options.host_network:
        flags += ["--network=host", "--ipc=host"]
    else:
        flags.append(f"--shm-size={options.shm_size}")
        flags += [f"--publish={port}:{port}" for port in role.port_map.values() if port]
    return containers.docker(role, [*flags, *options.container_flags])
