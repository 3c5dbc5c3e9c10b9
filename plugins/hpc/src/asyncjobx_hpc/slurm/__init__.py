"""The `slurm` scheduler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib.resources import files
from typing import cast

from asyncjobx import AsyncJobXError, BackendRefusedError
from asyncjobx.plugins import Capabilities, ExecRequest, Group, Submission
from asyncjobx_hpc.batch import BatchScheduler
from asyncjobx_hpc.contract import BatchRequest
from asyncjobx_hpc.slurm import exec, replies, request
from asyncjobx_hpc.slurm.arrays import Trial
from asyncjobx_hpc.slurm.groups import GroupSender
from asyncjobx_hpc.slurm.options import SlurmOptions
from asyncjobx_hpc.storage.inputs import Inputs
from asyncjobx_hpc.transport.shells import Result

_CLEAN_ENVIRONMENT = r"""
# Inside a job these describe that job, and the others would filter or redirect our commands.
for name in ${!SLURM_*} ${!SLURMD_*} ${!SRUN_*} ${!SQUEUE_*} ${!SACCT_*} ${!SCANCEL_*} \
  ${!SBATCH_MEM_*} ${!SBATCH_ARRAY_*} SBATCH_CLUSTERS SBATCH_WAIT; do
  case $name in SLURM_CONF | SLURM_CONF_SERVER | SLURM_JWT) ;; *) unset "$name" ;; esac
done
"""
_COMMANDS = r"""
# Text, since the shape of `--json` changes with each release. What may hold `|` comes last.
list_jobs() { squeue --me --all --array --states=all --format='%i|%T|%r|%j|%Z'; }

list_history() { # 5,000 at a time, as one argument can have 128 kB
  local IFS=, n
  for ((n = 1; n <= $#; n += 5000)); do
    sacct --allocations --noheader --parsable2 --format=JobID,State,ExitCode,JobName,WorkDir \
      -j "${*:n:5000}" || return
  done
}

cluster_name() {
  local said port; said=$(scontrol show config 2>&1)
  [[ $'\n'$said =~ $'\n'ClusterName\ *=\ *([^[:space:]]+) ]] || { echo "$said"; return 1; }
  echo "${BASH_REMATCH[1]}"
  login_mark "$SLURM_CONF" "$SLURM_CONF_SERVER"
  [[ $said =~ SlurmctldPort\ *=\ *([0-9]+) ]] && port=${BASH_REMATCH[1]}
  # `localhost` is another controller on each machine.
  echo "$said" | sed -n "/= *localhost/d; s/^SlurmctldHost.*= *\(.*\)/\1:$port/p"
}

find_job() { squeue --me --all --noheader --name="$1" --format='%i %Z'; }

cancel_job() {
  local said; said=$(scancel "$1" 2>&1)
  [[ $? == 0 && $said != *rror* || $said =~ already\ complet|Invalid\ job\ id ]] && return
  echo "$said"
  return 1
}
"""
_ARRAYS = "\n".join(
    (files(__package__) / f"{name}.sh").read_text()
    for name in ("packs", "arrays", "lanes", "claims", "sending")
)


class Slurm(BatchScheduler[SlurmOptions]):
    Options = SlurmOptions
    capabilities = replace(
        BatchScheduler.capabilities,
        overlays="slurm",
        checkpoints=True,
        inputs=True,
        limits=True,
        max_batch=5000,
    )

    name = "slurm"
    program = "sbatch"
    commands = "\n".join([_CLEAN_ENVIRONMENT, _COMMANDS, _ARRAYS, exec.COMMANDS])
    accepted = "^([0-9]+)(;.*)?$"
    in_doubt = "timed out|Zero Bytes|(send|receive|shutdown) failure|Unexpected message|[Ii]nsane"
    unavailable = (
        "Unable to contact|Connection refused|temporarily|standby mode|[Rr]ate limit|try again"
        "|persistent connection|talking to the database"
    )
    keeps_all_history = True

    launch = staticmethod(request.launch)
    read_queue = staticmethod(replies.read_squeue)
    read_history = staticmethod(replies.read_sacct)
    read_farewell = staticmethod(replies.read_farewell)

    def capabilities_for(self, options: SlurmOptions) -> Capabilities:
        if options.queue_sweeps:
            return self.capabilities
        return replace(self.capabilities, limits=False, max_batch=0)

    async def submit_batch(
        self, batch: Sequence[tuple[Submission[SlurmOptions], BatchRequest]]
    ) -> Sequence[str | AsyncJobXError]:
        submissions = [submission for submission, _ in batch]
        polled = await self._poll_dependencies(submissions)
        trials, results = [], dict[str, Result | AsyncJobXError]()
        for submission, planned in batch:
            try:
                completed = self._completed(submission, planned, polled)
                trials.append(Trial(submission, completed.command, completed.files))
            except AsyncJobXError as error:
                results[submission.app_id] = error
        contents = (content for s in submissions for content in s.inputs.values())
        async with Inputs(self._folders, contents) as inputs:
            results |= await self._groups.send(trials, cast("Group", submissions[0].group), inputs)
        return [self._outcome(submission, results[submission.app_id]) for submission in submissions]

    async def exec(self, request: ExecRequest) -> int:
        prelude = f"{{\n{self._profile}\n{_CLEAN_ENVIRONMENT}}} </dev/null >/dev/null 2>&1"
        return await exec.execute(request, self._folders, self._transport, prelude)

    @cached_property
    def _groups(self) -> GroupSender:
        return GroupSender(self, self._folders)

    def _outcome(
        self, submission: Submission[SlurmOptions], result: Result | AsyncJobXError
    ) -> str | AsyncJobXError:
        if not isinstance(result, Result):
            return result
        if result.code and "MaxSubmit" in result.text:
            advice = (
                "to submit trials as others end, use --limit with the option queue_sweeps=false"
            )
            return BackendRefusedError(f"{result.complaint}; {advice}")
        try:
            return self._uid(submission, result)
        except AsyncJobXError as error:
            return error

    def after_flags(self, jobs: Sequence[str]) -> Sequence[str]:
        return [f"--dependency=afterok:{':'.join(jobs)}", "--kill-on-invalid-dep=yes"]
