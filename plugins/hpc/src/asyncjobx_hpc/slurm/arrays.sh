# Submits the trials of a sweep, on the login node. See groups.py for the order of the calls.
#
# An array is submitted from the folder .arrays/GROUP.RANDOM, which holds a link to the job folder
# of each task. Such a path, GROUP.RANDOM/INDEX, is what a trial's records call its task. These lie
# beside that folder, and go with its last link:
#
#   GROUP.RANDOM.pack      the files of the tasks that have not started; see packs.py
#   GROUP.RANDOM.reserve   makes room for a delete on a full disk
#   GROUP.RANDOM.sending   stands for `state/sending` in each folder that was claimed for the array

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
  local task tasks
  read_tasks
  for task in "${tasks[@]}"; do job=${job:-${task:+${queued[$task]}}}; done
}

look_for_task() { # for `look_for_job`
  local tasks
  local -A queued
  read_tasks
  ((${#tasks[@]} == 0)) || { read_unfinished && match_task; }
}

leave_arrays() { # for `retire`
  local task tasks
  read_tasks
  for task in "${tasks[@]}"; do
    [[ ! $task =~ ^[A-Za-z0-9][^/]*/[0-9]+$ ]] || unlink_tasks "${task%/*}" "${task#*/}"
  done
}

unlink_tasks() { # ARRAY_FOLDER INDEX...
  local base=$job_folders/.arrays/$1
  shift
  (cd "$base" 2>/dev/null && rm -f -- "$@")
  ! rmdir "$base" 2>/dev/null || rm -f "$base".{pack,reserve,sending}
}

sweep_arrays() { # for `sweep`: drops the links to folders that were removed by hand, or never made
  local name
  cd "$job_folders/.arrays" || return
  find . -mindepth 2 -maxdepth 2 -mtime +0 -xtype l -delete -printf '%h\n' | uniq |
    while read -r name; do unlink_tasks "${name#./}"; done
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
  drafts=$job_folders/.new.$HOSTNAME.$BASHPID.$RANDOM
  trap 'rm -rf "$lock" "$drafts"' EXIT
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

# The request defines `receive`, which writes the files `.pack` and `.records`. For each row of the
# pack, the latter has the text of `state/app`, escaped for `printf %b`.
open_drafts() {
  draft_parts=4
  mkdir -m 700 "$drafts" "$drafts"/{0..3} && cd "$drafts" && receive && chmod 600 .pack || exit
  mapfile -t records <.records
}

# Sends the trials that still need it, as one array or one job. Their rows in the pack begin at
# FIRST. The request defines `send`, which takes more flags. Its tables `own_files` and
# `secret_files` have, by uid, the commands that write what is not in the pack.
send_trials() { # ARRAY_FOLDER|'' FIRST DEPENDENCY DOUBT_PATTERN ACCEPTED_PATTERN TRIAL...
  local array=$1 first=$2 dependency=$3 doubt=$4 accepted=$5 trials=("${@:6}")
  local trial id uid index draft job said code claim=claim_job locked=() unused=()
  local ids=() uids=() # by index: the trials to send, and the uids of those that are new
  if [ -n "$halted" ]; then
    for trial in "${trials[@]}"; do report "${trial%%/*}" 46 "$halted"; done
    return
  fi
  stamp
  echo "$me" >"$lock" # so that a long sweep's lock does not look stale
  find_new
  [ -z "$array" ] || claim=claim_tasks locked=("$job_folders/.arrays/$array.sending")
  { said=$($claim 2>&1); } 3>&1
  code=$?
  for index in "${!trials[@]}"; do
    id=${ids[index]} draft=$drafts/$((index % draft_parts))/$id
    if [[ $array && $id && $code == 0 && ! -d $draft ]]; then
      [[ -z ${secret_files[${uids[index]}]} ]] && continue
      cd "$job_folders/$id" && finish_claim eval "${secret_files[${uids[index]}]}" && continue
    else
      [ -z "$id" ] || (cd "$draft" && release_uploads) 2>/dev/null
      trial=${trials[index]}
      unset "uids[index]"
      is_new
      if ((code)); then report "$id" $code "$said"
      elif resume; then ids[index]=$id; continue
      fi
    fi
    unset "ids[index]" "uids[index]"
    unused+=("$index")
  done
  ((${#ids[@]} == 0)) || send_enlisted
  [[ ! $array || ! $unused ]] || unlink_tasks "$array" "${unused[@]}"
  printf '%s\0' "${locked[@]}" | xargs -0 rm -f -- 2>/dev/null
}

resume() { # enlists a trial whose folder was not claimed for this array, or else reports and fails
  enter_unsent || return
  take_lock || take_lock || { report "$id" 46 "another process is submitting it"; return 1; }
  locked+=("$job_folders/$id/state/sending")
  if is_run; then report_run "$id"; return 1; fi
  # An earlier try may have lost its reply. But for a new folder, that job is a deleted run's.
  job=
  [[ ${ids[index]} || ! -e state/group ]] || job=${queued[$id]}
  match_task
  [ -z "$job" ] || { adopt "$id" "$job"; return 1; }
  printf . # a silent shell would be taken for a lost one
  finish_claim enlist
}

enlist() {
  unpack && echo "$group" >state/group && eval "${secret_files[$uid]}" || return
  [ -z "$array" ] || echo "$array/$index" >>state/array
}

finish_claim() { # COMMAND...: runs it in the trial's folder, and gives the folder up if it fails
  "$@" && return
  (withdraw_claim "$id")
  report "$id" 1 "its files cannot be written"
  return 1
}

send_enlisted() { # uses the variables of `send_trials`
  local count=${#ids[@]} width=0 waits=$barrier flags=() lane code line number= index
  local ranges= last=-2
  ((limit == 0)) || width=$((count < limit ? count : limit))
  for ((lane = next_lane; lane < next_lane + width; lane++)); do
    for job in ${lanes[lane % limit]//:/ }; do
      ((width > 1)) && [[ $waits: == *:$job:* ]] || waits+=:$job
    done
  done
  [ -z "$waits" ] || dependency+=${dependency:+,}afterany$waits
  [ -z "$dependency" ] || flags+=("--dependency=$dependency")
  if [ -n "$array" ]; then
    for index in "${!ids[@]}"; do
      if ((index == last + 1)); then ranges=${ranges%-*}-$index; else ranges+=,$index-$index; fi
      last=$index
    done
    flags+=("--array=${ranges#,}")
    ((limit == 0)) || flags[${#flags[@]} - 1]+=%$width
    said=$(cd "$job_folders/.arrays/$array" && array_script | send "${flags[@]}" 2>&1)
  else
    said=$(cd "$job_folders/${ids[0]}" && send "${flags[@]}" <batch.sh 2>&1)
  fi
  code=$?
  while read -r line; do
    [[ $line =~ $accepted ]] && number=${BASH_REMATCH[1]}
  done < <(echo "$said")
  if [ -n "$number" ]; then
    for ((; width > 0; width--, next_lane++)); do lanes[next_lane % limit]+=:$number; done
    [ -z "$array" ] || record_tasks "$number"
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

# Does what `adopt` does for the trials that were just claimed, in a third of its time. Those with
# anything unusual stay in `ids`.
record_tasks() { # ARRAY_NUMBER
  local index state reports=()
  set -C
  for index in "${!uids[@]}"; do
    state=$job_folders/${ids[index]}/state
    { echo "$1_$index" || ! rm -f "$state/job"; } >"$state/job" || continue
    [[ ! -e $state/cancel ]] || continue
    reports+=("${ids[index]}" 0 "${uids[index]}")
    unset "ids[index]"
    ((index % 100)) || printf .
  done 2>/dev/null
  set +C
  ((${#reports[@]} == 0)) || report "${reports[@]}"
}

array_script() { # Its own names stay in a subshell, as the job's environment may have them too.
  echo '#!/bin/bash
('
  declare -f read_packed read_tasks read_pack read_own_pack place_file unpack start_task
  echo 'start_task
) && cd -P "./$SLURM_ARRAY_TASK_ID" && SLURM_SUBMIT_DIR=$PWD exec /bin/bash "$PWD/batch.sh"'
}

start_task() { # The check keeps a deleted run's task from starting a later run with its id.
  local own=${PWD##*/}/$SLURM_ARRAY_TASK_ID tasks said
  cd -P "./$SLURM_ARRAY_TASK_ID" && read_tasks && [[ " ${tasks[*]} " == *" $own "* ]] || return
  said=$(unpack 2>&1) && return
  # Without a record, it would pass for cancelled once the queue has forgotten it.
  rm -rf secrets reserve "../.arrays/${own%/*}.reserve"
  printf '%(%s)T end failed its files cannot be unpacked: %s\n' -1 "${said//$'\n'/ }" >>state/batch
  return 1
}

adopt() { # ID JOB
  if record_job "$2"; then report_run "$1"; else report "$1" 46 "cannot record job $2"; fi
}
