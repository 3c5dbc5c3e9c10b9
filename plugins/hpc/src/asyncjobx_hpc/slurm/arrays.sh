# Submits the trials of a sweep, on the login node. See groups.py for the order of the calls.
#
# An array is submitted from the folder .arrays/GROUP.RANDOM, which holds a link to the job folder
# of each task. Such a path, GROUP.RANDOM/INDEX, is what `state/array` lists.

report() { printf '\0%s %s %s\0' "$@"; } # ID CODE TEXT, with the codes of `submit` in login.sh

# Fills `queued` with the user's unfinished jobs, by app id or by the path of the array task.
read_unfinished() {
  local said job folder root
  said=$(squeue --me --all --array --noheader --format='%i %Z' 2>&1) || { echo "$said"; return 1; }
  root=$(cd "$job_folders" && pwd -P)
  while read -r job folder; do
    folder=${folder#"$root"/}
    case $folder in
      .arrays/*) queued[${folder#*/}/${job#*_}]=$job ;;
      [A-Za-z0-9]*) queued[$folder]=${job%+*} ;;
    esac
  done < <(echo "$said")
}

match_task() { # sets job, if `queued` has an array task for the current folder
  local task
  [ -e state/array ] || return 0
  while read -r task; do job=${job:-${task:+${queued[$task]}}}; done <state/array
}

look_for_task() { local -A queued; read_unfinished && match_task; } # for `look_for_job`

leave_arrays() { # for `retire`
  local task
  while read -r task; do
    [[ $task =~ ^[A-Za-z0-9][^/]*/[0-9]+$ ]] || continue
    rm -f "$job_folders/.arrays/$task"
    rmdir "$job_folders/.arrays/${task%/*}" 2>/dev/null
  done <state/array
}

stamp() { printf -v me '%s %s %(%s)T' "$HOSTNAME" "$BASHPID" -1; }

# A limit of N is N lanes. A job takes one lane, and an array with %K takes K. Each waits for all
# that came before it in its lanes, and not just for the last, which may be cancelled early.
open_group() { # GROUP LIMIT: takes the group's lock, and gives its unfinished jobs their lanes
  local try key name earlier=() job
  group=$1 limit=$2 lock=$job_folders/.sending.$1 lanes=() next_lane=0 barrier= halted=
  declare -gA queued=()
  for ((try = 0; ; try++)); do
    stamp
    create "$lock" "$me" && break
    lock_is_stale "$lock" && rm -f "$lock"
    ((try < 200)) || { echo "cannot take $lock: another process is submitting the sweep"; exit 46; }
    sleep 0.2
  done
  trap 'rm -f "$lock"' EXIT
  read_unfinished || exit 46
  for key in "${!queued[@]}"; do
    name=${key%.*}
    [[ $key == */* ]] || { name=; read -r name 2>/dev/null <"$key/state/group"; }
    [ "$name" != "$group" ] || earlier+=("${queued[$key]}")
  done
  if ((${#earlier[@]} < limit)); then
    for key in "${!earlier[@]}"; do lanes[limit - 1 - key]=:${earlier[key]}; done
  elif ((limit)); then
    for job in "${earlier[@]%_*}"; do [[ $barrier: == *:$job:* ]] || barrier+=:$job; done
  fi
}

# Sends the trials that still need it, as one array or one job. The request defines `send`, which
# takes more flags, and `write_secrets_UID` for each trial.
send_trials() { # ARRAY_FOLDER|'' DEPENDENCY DOUBT_PATTERN ACCEPTED_PATTERN ID/FINGERPRINT/UID...
  local array=$1 dependency=$2 doubt=$3 accepted=$4 trial id stored job said ids=() locked=()
  stamp
  echo "$me" >"$lock" # so that a long sweep's lock does not look stale
  for trial in "${@:5}"; do
    id=${trial%%/*} job= stored=
    if [ -n "$halted" ]; then report "$id" 46 "$halted"; continue; fi
    cd "$job_folders/$id" 2>/dev/null && read -r stored <fingerprint
    if [[ $trial != "$id/$stored/"* ]]; then report "$id" 46 "it was deleted meanwhile"; continue; fi
    take_lock || take_lock || { report "$id" 46 "another process is submitting it"; continue; }
    locked+=("$job_folders/$id/state/sending")
    if is_run; then report_run "$id"; continue; fi
    [ ! -e state/group ] || job=${queued[$id]} # an earlier try may have lost its reply
    match_task
    if [ -n "$job" ]; then
      adopt "$id" "$job"
    elif enlist "${trial##*/}" ${#ids[@]}; then
      ids+=("$id")
    else
      (withdraw_claim "$id")
      report "$id" 1 "its files cannot be written"
    fi
  done
  ((${#ids[@]} == 0)) || send_enlisted
  printf '%s\0' "${locked[@]}" | xargs -0 rm -f -- 2>/dev/null
}

enlist() { # UID INDEX: in the trial's folder
  (($2 % 20)) || printf . # a silent shell would be taken for a lost one
  echo "$group" >state/group && "write_secrets_$1" || return
  [ -z "$array" ] || echo "$array/$2" >>state/array
}

link_tasks() { # makes the array's folder and enters it; descriptor 3 is the reply
  local index links=()
  mkdir -p -m 700 "$job_folders/.arrays/$array" && cd "$job_folders/.arrays/$array" || return
  for index in "${!ids[@]}"; do
    links+=("../../${ids[index]}" "$index")
    ((${#links[@]} < 400)) || { make_links "${links[@]}" && links=() && printf . >&3; } || return
  done
  make_links "${links[@]}"
}

send_enlisted() { # uses the variables of `send_trials`
  local count=${#ids[@]} width=0 waits=$barrier flags=() lane code line number= index
  ((limit == 0)) || width=$((count < limit ? count : limit))
  for ((lane = next_lane; lane < next_lane + width; lane++)); do
    for job in ${lanes[lane % limit]//:/ }; do
      ((width > 1)) && [[ $waits: == *:$job:* ]] || waits+=:$job
    done
  done
  [ -z "$waits" ] || dependency+=${dependency:+,}afterany$waits
  [ -z "$dependency" ] || flags+=("--dependency=$dependency")
  if [ -n "$array" ]; then
    flags+=("--array=0-$((count - 1))")
    ((limit == 0)) || flags[${#flags[@]} - 1]+=%$width
    { said=$(link_tasks 2>&1 && array_script | send "${flags[@]}" 2>&1 3>&-); } 3>&1
  else
    said=$(cd "$job_folders/${ids[0]}" && send "${flags[@]}" <batch.sh 2>&1)
  fi
  code=$?
  while read -r line; do
    [[ $line =~ $accepted ]] && number=${BASH_REMATCH[1]}
  done < <(echo "$said")
  if [ -n "$number" ]; then
    for ((; width > 0; width--, next_lane++)); do lanes[next_lane % limit]+=:$number; done
  elif ((code == 0 || (code > 128 && code < 160))) || [[ $said =~ $doubt ]]; then
    halted=${said:-sbatch gave no reply} # later jobs could not wait for one whose number is unknown
  fi
  for index in "${!ids[@]}"; do
    id=${ids[index]}
    if ! cd "$job_folders/$id" 2>/dev/null; then
      report "$id" 46 "it was deleted meanwhile"
    elif [ -n "$number" ]; then
      adopt "$id" "$number${array:+_$index}"
    elif [ -n "$halted" ] || [ -s state/job ]; then
      report "$id" 46 "${halted:-$said}"
    else
      (withdraw_claim "$id")
      report "$id" 47 "$said"
    fi
  done
}

array_script() { # The check keeps a deleted run's task from starting a later run with its id.
  echo '#!/bin/bash
task=${PWD##*/}/$SLURM_ARRAY_TASK_ID
cd -P "./$SLURM_ARRAY_TASK_ID" && grep -qxF "$task" state/array &&
  SLURM_SUBMIT_DIR=$PWD exec /bin/bash "$PWD/batch.sh"'
}

adopt() { # ID JOB
  if record_job "$2"; then report_run "$1"; else report "$1" 46 "cannot record job $2"; fi
}

report_run() { # ID
  local uid
  if read_uid .; then report "$1" 0 "$uid"; else report "$1" 46 "cannot read its folder"; fi
}
