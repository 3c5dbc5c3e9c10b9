# Slurm's part of the batch script. `Launch` in contract.py says what each function is for.

# These are the first component's, and srun would apply them to the steps of the others.
[ -z "$SLURM_HET_SIZE" ] || unset SLURM_MEM_PER_{CPU,GPU,NODE}

find_hosts() {
  local node group=SLURM_JOB_NODELIST_HET_GROUP_$rank0_group
  node=$(scontrol show hostnames "${!group:-$SLURM_JOB_NODELIST}") || return
  rank0=${node%%$'\n'*}
  # A node's name need not resolve.
  until node=$(scontrol show node "$rank0" 2>&1) || [[ $_ending || ! $node =~ $outage ]]; do
    sleep 2
  done
  [[ $node =~ NodeAddr=([^[:space:]]+) ]] && rank0=${BASH_REMATCH[1]}
  return 0
}

describe_step() { # ROLE HET_GROUP [RUNTIME]: stores srun's flags for `find_replica` in exec.sh
  local flags="--jobid=$SLURM_JOB_ID${2:+ --het-group=$2}"
  [ "$3" != pyxis ] || flags=pyxis
  echo "$flags" >"$dir/tokens/$1@step"
} 2>/dev/null

# A program's own srun would run in the first component, and no variable can name another. So the
# PATH that this prints starts with an srun that adds the flag.
path_for_group() { # HET_GROUP
  local folder=$dir/tokens/group-$1 srun
  srun=$(type -P srun) && mkdir -p "$folder" && printf '#!/bin/bash
for word; do
  case $word in --het-group* | --pack-group* | --jobid* | :) exec %q "$@" ;; esac
done
[ "$SLURM_JOB_ID" != %q ] || set -- --het-group=%q "$@"
exec %q "$@"
' "$srun" "$SLURM_JOB_ID" "$1" "$srun" >"$folder/new" && chmod +x "$folder/new" &&
    mv "$folder/new" "$folder/srun" && printf %s "$folder:"
  printf %s "$PATH"
}

show_job() { # sets said. The signal that ends the job would end scontrol too.
  said=$(trap '' TERM; SLURM_TIME_FORMAT=%s scontrol show job "$job" 2>/dev/null)
}

was_preempted() { [[ $said == *PreemptTime=[0-9]* ]]; }
was_requeued() { [[ $said != *" Restarts=${SLURM_RESTART_COUNT:-0} "* ]]; } # counted before the stop
runs_on() { ! was_preempted && [[ $said =~ JobState=(RUNNING|SUSPENDED|RESIZING|SIGNALING) ]]; }

job_is_ending() { local said; show_job && ! runs_on; }
job_is_running() { local said; show_job && runs_on; }

job_is_over() {
  local said
  show_job && [[ $said == *JobState=COMPLETING* ]] && ! was_requeued && ! was_preempted
}

interruption() {
  local said farewell
  farewell=$(log_since "$log_start" | grep -aE '\*\*\* (JOB|STEP) .* CANCELLED AT')
  show_job || said=
  if was_preempted || [[ $farewell == *PREEMPTION* ]]; then
    echo "the job was preempted"
  elif [[ $farewell == *"NODE FAILURE"* ]]; then
    echo "a node failed"
  elif [[ $farewell == *REQUEUE* ]] || { [ -n "$said" ] && was_requeued; }; then
    echo "the job was requeued"
  fi
}

job_end() { # of the component that ends first
  local said
  show_job || return
  grep -oE ' EndTime=[0-9]+' < <(echo "$said") | cut -d = -f 2 | sort -n | head -n 1
}

requeue() { scontrol requeue "$job"; }
drop_job() { scancel "$job"; }
