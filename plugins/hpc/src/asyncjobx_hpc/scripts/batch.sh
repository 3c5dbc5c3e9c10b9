# The rest is the same for every app. It starts the roles, enforces retries and the time limit,
# and records the outcome. With replica.sh it follows the rules of `asyncjobx.gang`. Needs bash 4.2.

# Succeeds if the batch system is stopping the job, as for a cancel, a requeue or its time limit.
declare -F job_is_ending >/dev/null || job_is_ending() { false; }
# Succeeds if it is stopping the job for good, and is sure not to run it again.
declare -F job_is_over >/dev/null || job_is_over() { false; }
# Sends SIGTERM to every replica, where that is not the same as sending it to what `launch` started.
declare -F warn_replicas >/dev/null || warn_replicas() { false; }

steps=()    # by process id, the index of the role
ending=
deadline=0  # the time limit, in seconds since 1970
outage_limit=3600 # seconds; a lasting fault can read like an outage, and would hold the nodes

is_this_run() { # A job may still run after it was deleted, when another run has its folder name.
  local app
  read -r app <"$dir/state/app" && [[ $app == *"\"uid\":\"$uid\""* ]]
}

record() {
  local now
  printf -v now '%(%s)T' -1
  is_this_run && append "$dir/state/batch" "$now $*"
}

track() { steps[$1]=$launching; }

start_role() { # ROLE_INDEX
  rounds[$1]=$(grep -c " start ${roles[$1]//./\\.}\$" "$dir/state/batch")
  record start "${roles[$1]}" || finish failed "cannot write to $dir"
  starts[$1]=$(count_starts "$1")
  first_tried[$1]=$SECONDS
  launch_role "$1"
}

launch_role() { # ROLE_INDEX
  launching=$1
  log_sizes[$1]=$(wc -c <"$dir/batch.log")
  launch "$1" "${roles[$1]}" "${rounds[$1]}" "${retries[$1]}" "${policies[$1]}" "${spares[$1]}" \
    "$rank0" "$deadline"
}

count_starts() { # ROLE_INDEX
  cat "$dir/state/replica.${roles[$1]}".* 2>/dev/null | grep -ac '^[0-9]* [0-9]* start '
}

met_an_outage() { # ROLE_INDEX: succeeds if that is why none of its replicas has started
  ((SECONDS - first_tried[$1] < outage_limit)) || return
  # Search all output since the launch, as other roles write there too. A network error from
  # pyxis is about an image registry, not about the batch system.
  [[ $(tail -c "+$((log_sizes[$1] + 1))" "$dir/batch.log" | grep -av pyxis:) =~ $outage ]] || return
  stop_steps "$1"
  [ "$(count_starts "$1")" = "${starts[$1]}" ]
}

signal_steps() { # SIGNAL [ROLE_INDEX]: fails when none is left
  local pid left=1
  for pid in "${!steps[@]}"; do
    [ "${2:-${steps[pid]}}" = "${steps[pid]}" ] || continue
    if kill "-$1" "$pid" 2>/dev/null; then left=0; else unset "steps[pid]"; fi
  done
  return $left
}

await_steps() { # SECONDS [ROLE_INDEX]
  local tenths
  for ((tenths = 0; tenths < $1 * 10; tenths++)); do
    signal_steps 0 "$2" || return 0
    sleep 0.1
  done
  return 1
}

stop_steps() { # [ROLE_INDEX]
  signal_steps 0 "$1" || return 0
  [ -z "$1" ] && warn_replicas && await_steps "$grace_period" && return
  signal_steps TERM "$1"
  await_steps "$grace_period" "$1" && return
  signal_steps KILL "$1"
  await_steps 30 "$1"
}

finish() { # OUTCOME [DETAIL...]
  trap - EXIT
  stop_steps
  if [ -e "$dir/tokens/full" ] || [ ! -e "$dir/reserve" ] || disk_is_full "$dir/tokens"; then
    record full
  fi
  is_this_run && rm -rf "$dir/secrets" "$dir/reserve"
  record end "$@"
  [ "$1" = succeeded ]
  exit
}

# Exits with no outcome: the batch system knows why it stops the job, and may run it again.
exit_stopped() {
  trap - EXIT
  record stopped
  [ -d "$dir/secrets" ] && job_is_over && is_this_run && rm -rf "$dir/secrets"
  await_steps 3600
  record stopped
  exit 143
}

# While the job is being stopped, the replicas' exit codes say nothing about the app.
exit_if_stopped() {
  local seconds
  [ -n "$ending" ] || [ -e "$dir/state/cancel" ] || job_is_ending || [ -n "$ending" ] || return 0
  for ((seconds = 0; seconds < 3600 && ! ending; seconds++)); do
    [ -e "$dir/state/cancel" ] && finish cancelled
    sleep 1
  done
  exit_stopped
}

find_culprit() { # ROLE_INDEX: prints REPLICA CODE [CAUSE], if a replica has failed
  local token=$dir/tokens/failed.${roles[$1]}.${rounds[$1]} journal attempt event code
  [ -e "$token" ] || return
  grep -a '' "$token" && return
  # On a full disk the token is empty, but a short journal still has room in its block.
  for journal in "$dir/state/replica.${roles[$1]}".*; do
    [ "${journal%.*}" = "$dir/state/replica.${roles[$1]}" ] || continue
    read -r _ attempt event code < <(tail -n 1 "$journal")
    [[ $event == exit && $code != 0 && $attempt -ge ${rounds[$1]} ]] &&
      echo "${journal##*.} $code" && return
  done
}

check_time_limit() {
  local now
  printf -v now '%(%s)T' -1
  ((deadline == 0 || now <= deadline)) || finish failed "$overdue_message"
}

on_failure() { # ROLE_INDEX EXIT_CODE
  local role=${roles[$1]} culprit index only=
  read -r culprit < <(find_culprit "$1")
  if [ -z "$culprit" ]; then sleep 2; fi # a signal for this script may be on its way
  exit_if_stopped
  [ ! -e "$dir/tokens/overdue.$deadline" ] || finish failed "$overdue_message" # from replica.sh
  if [ -z "$culprit" ] && met_an_outage "$1"; then
    echo "launching role $role again"
    launch_role "$1"
  elif [ ! -e "$dir/tokens/fatal.$role.${rounds[$1]}" ] &&
    take_token "$dir/tokens/retry.$role" "${retries[$1]}"; then
    [ "${policies[$1]}" = APPLICATION ] || only=$1
    stop_steps $only
    check_time_limit
    record restart
    for index in ${only:-${!roles[@]}}; do start_role "$index"; done
  else
    grep -qiE 'oom.kill|out of memory' "$dir/batch.log" && culprit+=${culprit:+ out of memory}
    [ -z "$culprit" ] || finish replica "$role" "$culprit"
    finish failed "role $role was stopped, or could not start (code $2): $(log_tail)"
  fi
}

log_tail() { tail -n 3 "$dir/batch.log" | tail -c 500 | tr '\n' ' '; }

run_setup() {
  # Local variables, so that a set-up line that uses one of these names cannot change ours.
  local line dir=$dir job roles retries policies spares steps time_limit grace_period
  local deadline overdue_message outage outage_limit uid=$uid outputs
  if ((${#setup[@]})) && ! type module >/dev/null 2>&1; then
    for line in /etc/profile.d/*{lmod,module}*.sh; do [ ! -r "$line" ] || . "$line"; done
  fi
  for line in "${setup[@]}"; do
    eval "$line" || { echo "set-up line failed with code $?: $line"; return 1; }
  done
}

copy_workspaces() { # so that a job cannot change what other jobs run; see uploads.sh
  local link upload
  [ -e "$dir/uploads" ] || return 0
  while read -r link; do
    upload=${dir%/*/*}/uploads/${link%%/*}
    [ -d "$dir/work-${link%%.*}" ] && continue
    rm -rf "$dir/copying" && cp -a "$upload/files" "$dir/copying" || return
    if [ "$(upload_checksum "$upload")" != "$(<"$upload/checksum")" ]; then
      create "$upload/damaged"
      echo "its uploaded workspace has changed, as when old files are purged: submit it again"
      return 1
    fi
    mv -T "$dir/copying" "$dir/work-${link%%.*}" || return
  done <"$dir/uploads"
}

main() {
  local stored index pid ticks=0
  is_this_run || exit 1
  exec >>"$dir/batch.log" 2>&1 # LSF would hold it back until the job has ended
  create "$dir/state/job" "$job"$'\n'
  read -r stored <"$dir/state/job" || { sleep 5; read -r stored <"$dir/state/job"; }
  [ "$stored" = "$job" ] || { echo "job $stored runs this app, so job $job does not"; exit 1; }
  grep -qs '^[0-9]* end succeeded' "$dir/state/batch" && exit 0
  grep -qs '^[0-9]* end ' "$dir/state/batch" && exit 1
  [ ! -e "$dir/state/cancel" ] || finish cancelled

  trap ending=1 TERM INT HUP USR2
  trap : USR1
  trap 'finish failed "the batch script exited early: $(log_tail)"' EXIT
  [ ! -s "$dir/state/batch" ] || record restart
  record begin
  ((time_limit == 0)) || deadline=$(($(date +%s) - SECONDS + time_limit))
  cd "$dir" && mkdir -p -m 700 "$outputs" && copy_workspaces &&
    run_setup && set +eu && cd "$dir" && find_hosts ||
    { [ -z "$ending" ] || exit_stopped; finish failed "$(log_tail)"; }
  [ -z "$ending" ] || exit_stopped

  for index in "${!roles[@]}"; do start_role "$index"; done
  while ((${#steps[@]})); do
    if ((ticks++ < 100)); then sleep 0.1; else sleep 0.5; fi
    [ -z "$ending" ] || exit_stopped
    for pid in "${!steps[@]}"; do
      [ -n "${steps[pid]}" ] && ! kill -0 "$pid" 2>/dev/null || continue
      index=${steps[pid]}
      unset "steps[pid]"
      wait "$pid" || { on_failure "$index" $?; ticks=0; }
    done
    ((${#steps[@]} == 0)) || check_time_limit
  done
  exit_if_stopped
  finish succeeded
}

main
