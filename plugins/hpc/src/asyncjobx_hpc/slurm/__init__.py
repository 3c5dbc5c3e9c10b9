"""The `slurm` scheduler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from asyncjobx_hpc.batch import BatchScheduler
from asyncjobx_hpc.slurm import replies, request
from asyncjobx_hpc.slurm.options import SlurmOptions

_COMMANDS = r"""
# Inside a job these describe that job, and the others would filter or redirect our commands.
for name in ${!SLURM_*} ${!SLURMD_*} ${!SRUN_*} ${!SQUEUE_*} ${!SACCT_*} ${!SCANCEL_*} \
  ${!SBATCH_MEM_*} ${!SBATCH_ARRAY_*} SBATCH_CLUSTERS SBATCH_WAIT; do
  case $name in SLURM_CONF | SLURM_CONF_SERVER | SLURM_JWT) ;; *) unset "$name" ;; esac
done

# Text, since the shape of `--json` changes with each release. What may hold `|` comes last.
list_jobs() { squeue --me --all --states=all --format='%i|%T|%r|%j|%Z'; }

list_history() {
  local IFS=,
  sacct --allocations --noheader --parsable2 --format=JobID,State,ExitCode,JobName,WorkDir -j "$*"
}

find_job() { squeue --me --all --noheader --name="$1" --format='%i %Z'; }

cancel_job() {
  local said; said=$(scancel "$1" 2>&1)
  [[ $? == 0 && $said != *rror* || $said =~ already\ complet|Invalid\ job\ id ]] && return
  echo "$said"
  return 1
}
"""


class Slurm(BatchScheduler[SlurmOptions]):
    Options = SlurmOptions
    capabilities = replace(BatchScheduler.capabilities, overlays="slurm", checkpoints=True)

    name = "slurm"
    program = "sbatch"
    commands = _COMMANDS
    accepted = "^([0-9]+)(;.*)?$"
    in_doubt = "timed out|Zero Bytes|(send|receive|shutdown) failure|Unexpected message|[Ii]nsane"
    unavailable = (
        "Unable to contact|Connection refused|temporarily|standby mode|[Rr]ate limit|try again"
        "|persistent connection|talking to the database"
    )

    launch = staticmethod(request.launch)
    read_queue = staticmethod(replies.read_squeue)
    read_history = staticmethod(replies.read_sacct)
    read_farewell = staticmethod(replies.read_farewell)

    def after_flags(self, jobs: Sequence[str]) -> Sequence[str]:
        return [f"--dependency=afterok:{':'.join(jobs)}", "--kill-on-invalid-dep=yes"]
