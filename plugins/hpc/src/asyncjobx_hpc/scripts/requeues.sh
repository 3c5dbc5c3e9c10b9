# Signals, interruptions and checkpoints: all that ends one run of the job, and may lead to another.

# `Launch` in contract.py describes these. The batch system's own definitions come first.
for hook in job_is_ending job_is_running job_is_over interruption job_end drop_job; do
  declare -F $hook >/dev/null || eval "$hook() { false; }"
done

_ending= noticed= interrupted= saving=
save_at=0 save_until=0 # in seconds since 1970
signal_count=0
replan_interval=60 # seconds; a limit may be changed while the job runs

on_signal() { # SIGNAL: while the job runs on, it is meant for the programs, as with --signal=B:USR1
  eval "$_ours" # see `run_setup`
  case $1 in TERM | INT | HUP | USR2) job_is_running || { _ending=1; return; } ;; esac
  order "$1-$((++signal_count))"
}

answer_replicas() { # see `signal_means_stop` in signals.sh
  local questions=("$dir"/tokens/*@ask)
  [ -e "$questions" ] || return 0
  exit_if_stopped
  job_is_running || { sleep 2; exit_if_stopped; } # a signal for this script may be on its way
  rm -f "${questions[@]}"
}

# While the job is being stopped, the replicas' exit codes say nothing about the app.
exit_if_stopped() {
  [ -n "$_ending" ] || [ -e "$dir/state/cancel" ] || job_is_ending || [ -n "$_ending" ] || return 0
  await_the_end
}

await_the_end() {
  local seconds
  notice_the_end
  for ((seconds = 0; seconds < 3600 && ! _ending; seconds++)); do
    [ -e "$dir/state/cancel" ] && finish cancelled
    sleep 1
  done
  exit_stopped
}

notice_the_end() {
  [ -z "$noticed" ] || return 0
  noticed=1
  [ -n "$checkpoint" ] || order stop
  [ -e "$dir/state/cancel" ] || interrupted=$(interruption)
  [ -z "$interrupted" ] || [ -n "$saving" ] || record interrupted "$interrupted"
  if [ -n "$interrupted" ] && [ -n "$checkpoint" ]; then order save; else order stop; fi
}

# Exits with no outcome: the batch system knows why it stops the job, and may run it again.
exit_stopped() {
  trap - EXIT
  record stopped
  notice_the_end
  [ -d "$dir/secrets" ] && job_is_over && is_this_run && rm -rf "$dir/secrets"
  await_steps 3600
  [ -z "$interrupted" ] || check_restarts_left
  record stopped
  exit 143
}

# Each run of the job so far has ended in a checkpoint or in an interruption. A lost node records
# nothing, so the next run checks this too.
check_restarts_left() {
  local runs continuations cause
  runs=$(grep -c '^[0-9]* begin$' "$dir/state/batch")
  continuations=$(grep -c '^[0-9]* checkpoint$' "$dir/state/batch")
  ((continuations <= max_continuations)) || finish failed "$overdue_message"
  ((runs - continuations > max_interruptions)) || return 0
  cause=$(sed -n '/^[0-9]* begin$/h; /^[0-9]* interrupted /h; ${x;s/^[0-9]* interrupted //p}' \
    "$dir/state/batch")
  finish failed "interrupted: ${cause:-the job was requeued, or lost a node}"
}

plan_checkpoint() { # at the app's time limit or the batch system's, whichever comes first
  local end margin=$((before < 20 ? before / 2 : 10))
  planned=$SECONDS
  end=$(job_end) || { ((save_at == 0)) || return 0; } # with no answer, an earlier plan holds
  save_at=0
  ((time_limit == 0)) || save_until=$((started + time_limit)) save_at=$((save_until - before))
  [ -n "$end" ] || return 0
  # The requeue must come before the batch system ends the job.
  ((time_limit && save_at < end - before)) || save_at=$((end - before))
  ((time_limit && save_until < end - margin)) || save_until=$((end - margin))
}

check_checkpoint() {
  local now
  printf -v now '%(%s)T' -1
  if [ -n "$saving" ]; then
    ((now < save_until)) || continue_later
  elif [ -n "$checkpoint" ]; then
    ((SECONDS - planned < replan_interval && (save_at == 0 || now < save_at))) || plan_checkpoint
    ((save_at && now >= save_at)) || return 0
    exit_if_stopped
    saving=1
    record checkpoint
    order save
  fi
}

continue_later() {
  local said
  exit_if_stopped # the program may have requeued the job itself
  check_restarts_left
  order stop
  until said=$(trap '' TERM INT; requeue 2>&1); do
    exit_if_stopped
    [[ $said =~ $outage ]] ||
      finish failed "the app reached its time limit, and cannot be requeued: ${said//$'\n'/ }"
    sleep 2
  done
  await_the_end
}
