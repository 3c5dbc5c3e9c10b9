# Runs the app: enforces retries and the time limit, and records the outcome. With replica.sh it
# follows the rules of `asyncjobx.gang`. Needs bash 4.2.

deadline=0 # the time limit of an app with no checkpoint, in seconds since 1970
_ours=     # see `run_setup`

is_this_run() { # A job may still run after it was deleted, when another run has its folder name.
  local app
  read -r app <"$dir/state/app" && [[ $app == *"\"uid\":\"$uid\""* ]]
}

record() {
  local now
  printf -v now '%(%s)T' -1
  is_this_run && append "$dir/state/batch" "$now $*"
}

finish() { # OUTCOME [DETAIL...]
  trap - EXIT
  stop_steps
  if [ -e "$dir/tokens/full" ] || [ ! -e "$dir/reserve" ] || disk_is_full "$dir/tokens"; then
    record full
  fi
  is_this_run && rm -rf "$dir/secrets" "$dir/reserve"
  record end "$@"
  [ -z "$interrupted" ] || drop_job
  [ "$1" = succeeded ]
  exit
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

ran_out_of_memory() { # ROLE_INDEX REPLICA CODE
  (($# == 3)) && log_since "${log_sizes[$1]}" | grep -qaiE 'oom.kill|out of memory' || return
  # A step outlasts a replica's own retries, so the report may be of an earlier attempt.
  [[ ${policies[$1]} != REPLICA || ${retries[$1]} == 0 || $3 == -9 || $3 == 137 ]]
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
    ran_out_of_memory "$1" $culprit && culprit+=" out of memory"
    [ -z "$culprit" ] || finish replica "$role" "$culprit"
    finish failed "role $role was stopped, or could not start (code $2): $(log_tail)"
  fi
}

log_since() { tail -c "+$(($1 + 1))" "$dir/batch.log"; } # SIZE
log_tail() { tail -n 3 "$dir/batch.log" | tail -c 500 | tr '\n' ' '; }

# The set-up lines see the user's variables in place of ours, which the traps then take from $_ours.
run_setup() {
  local _name _names=$(list_variables -v)
  _ours=$(declare -p $_names)
  local $_names
  [ -z "$_inherited" ] || eval "export $_inherited"
  run_setup_lines || return
  set +eu
  # From here on we may overwrite them, so a role's script restores them from these copies.
  export ASYNCJOBX_KEPT=$(list_variables -e)
  while read -r _name; do
    [ -z "$_name" ] || export "ASYNCJOBX_KEPT_$_name=${!_name}"
  done < <(echo "$ASYNCJOBX_KEPT")
}

keep_tools() { # `setup` may have replaced the PATH. A role's script takes this part off again.
  [[ :$PATH: == *":$own_path:"* ]] || export PATH=$PATH:$own_path ASYNCJOBX_TOOLS_PATH=$own_path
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

place_inputs() { # see storage/inputs.py
  [ ! -d "$dir/.asyncjobx" ] || [ -e "$outputs/.asyncjobx" ] || mv "$dir/.asyncjobx" "$outputs"
}

check_awaited() { # Slurm counts an array task that was cancelled in the queue as a success.
  local run state success='^[0-9]* end succeeded'
  [ -e "$dir/state/awaits" ] && [ ! -s "$dir/state/batch" ] || return 0
  for run in $(<"$dir/state/awaits"); do # ID-UID
    state=${dir%/*}/${run%-*}/state
    grep -qs "$success" "$state/batch" && grep -qsF "\"uid\":\"${run##*-}\"" "$state/app" ||
      grep -qs "$success" "${dir%/*}/.ended/$run/state/batch" ||
      finish cancelled "it never started, as ${run%-*} had not succeeded"
  done
}

main() {
  local stored index pid code signal ticks=0
  is_this_run || exit 1
  exec >>"$dir/batch.log" 2>&1 # LSF would hold it back until the job has ended
  create "$dir/state/job" "$job"$'\n'
  read -r stored <"$dir/state/job" || { sleep 5; read -r stored <"$dir/state/job"; }
  [ "$stored" = "$job" ] || { echo "job $stored runs this app, so job $job does not"; exit 1; }
  grep -qs '^[0-9]* end succeeded' "$dir/state/batch" && exit 0
  grep -qs '^[0-9]* end ' "$dir/state/batch" && exit 1
  [ ! -e "$dir/state/cancel" ] || finish cancelled
  check_awaited
  check_restarts_left

  for signal in $_signals; do trap "on_signal $signal" $signal; done
  trap 'eval "$_ours"; keep_tools; finish failed "the batch script exited early: $(log_tail)"' EXIT
  [ ! -s "$dir/state/batch" ] || record restart
  record begin
  own_path=$PATH started=$(($(date +%s) - SECONDS)) log_start=$(wc -c <"$dir/batch.log")
  [ -n "$checkpoint" ] || ((time_limit == 0)) || deadline=$((started + time_limit))
  cd "$dir" && mkdir -p -m 700 "$outputs" && place_inputs && copy_workspaces &&
    run_setup && _ours= && keep_tools && cd "$dir" && find_hosts ||
    { set +eu; keep_tools; [ -z "$_ending" ] || exit_stopped; finish failed "$(log_tail)"; }
  [ -z "$_ending" ] || exit_stopped
  [ -z "$checkpoint" ] || plan_checkpoint
  ((save_at == 0 || save_at > started)) ||
    finish failed "the checkpoint is due $before s before the job ends, which leaves no time to run"

  for index in "${!roles[@]}"; do start_role "$index"; done
  until only_sidecars_run; do
    if ((ticks++ < 100)); then sleep 0.1; else sleep 0.5; fi
    [ -z "$_ending" ] || exit_stopped
    answer_replicas
    for pid in "${!steps[@]}"; do
      [ -n "${steps[pid]}" ] && ! kill -0 "$pid" 2>/dev/null || continue
      index=${steps[pid]}
      unset "steps[pid]"
      wait "$pid" || { code=$? ticks=0; [ -n "$saving" ] || on_failure "$index" $code; }
    done
    only_sidecars_run || { check_time_limit; check_checkpoint; }
  done
  [ -z "$saving" ] || continue_later
  exit_if_stopped
  finish succeeded
}

main
