# The supervisor: runs one replica, records its attempts, and takes the decisions that concern it
# alone. It gives its exit code to the task, and then ends all that is left in its process group.

trap 'echo $?; kill -s KILL 0' EXIT
_signalled=
trap : $_signals
trap _signalled=1 TERM INT HUP

record() { append "$_journal" "$(date +%s) $_attempt $*"; }

# The program writes to pipes, since `echo >/dev/stderr` would truncate a file.
relay() { # FILE: appends stdin to it in the background. What cannot be written is dropped.
  exec 3<&0
  (
    exec <&3 5>>"$1" >/dev/null 2>&1 3<&- 4>&-
    until _error=$(LC_ALL=C cat 2>&1 >&5); do
      case $?$_error in
        12[67]*) exit ;;
        *"No space left"* | *"uota exceeded"*) create tokens/full ;;
      esac
    done
  ) &
  echo "_relays=\"\$_relays $!\"" >&4
}

# The redirections use `exec`. For `{ ...; } 2>&1` the shell would keep a copy of the step's stderr,
# which a relay would hold open, and the batch system would wait for.
run_program() { # prints shell code that sets _code and _relays
  trap '' $_signals
  exec 4>&1
  {
    exec 2>&1
    {
      exec 3>&1 5>&2
      # `exit 137` and SIGKILL give the same $?, but the shell prints a message only for a signal.
      # Within `$(...)`, bash does that only in a pipeline.
      _said=$(exec 2>&1; : | { (exec_program); exit $?; })
      _code=$?
      [ $_code -gt 128 ] && [ -n "$_said" ] && _code=$((128 - _code))
      echo "_code=$_code" >&4
    } | relay "$_log.out"
  } | relay "$_log.err"
}

exec_program() {
  trap - $_signals
  exec </dev/null >&3 2>&5 3>&- 4>&- 5>&-
  read -r _pid _ </proc/self/stat &&
    record pid $$ "${_rank0:--}" "${SLURMD_NODENAME:--}" "$_pid" 2>/dev/null
  cd "$_start" || exit 126
  exec /bin/sh "$_dir/role-$_role.sh" "$_dir" "$_replica" "$_attempt" "$_rank0" "$_dir/$_log.json"
}

# A relay ends once it has written everything, which a slow disk gets a minute for. A process that
# the program left, such as `tee`, holds the pipe open: it gets half a second, and then SIGTERM.
await_relays() {
  _n=0
  for _relay in $_relays; do
    while is_running "$_relay" && [ $((_n += 1)) -le 3000 ]; do
      [ $_n != 25 ] || stop_leftovers
      [ $((_n % 100)) = 0 ] && has_writer "$_relay" && return
      sleep 0.02
    done
  done
}

stop_leftovers() { # the processes that the program left in this process group
  [ -z "$_signalled" ] || return # they have had their signal, and may be saving a checkpoint
  trap '' TERM
  kill -s TERM 0
  trap _signalled=1 TERM
}

has_writer() { # PID: succeeds if another process has that one's input pipe open
  for _fd in /proc/[0-9]*/fd/[1-9]*; do [ "$_fd" -ef "/proc/$1/fd/0" ] && return; done
}

is_running() { # PID: an orphan that has ended may stay a zombie for long
  read -r _ _ _state _ <"/proc/$1/stat" && [ "$_state" != Z ]
} 2>/dev/null

# As `hide_secrets` in asyncjobx.gang. It prints nothing if the secrets are gone, or awk is missing.
hide_secrets() { # [CUT]: filters stdin. CUT is 1 if its start may be within a value.
  [ -n "$_forms" ] || { cat; return; }
  tr '\0' '?' | _forms=$_forms LC_ALL=C awk -v cut="${1:-0}" '
    BEGIN {
      while ((got = (getline form < ENVIRON["_forms"])) > 0) forms[++count] = form
      if (got < 0) exit
    }
    {
      line = $0
      gsub(/\033\[[0-9;?]*[A-Za-z]/, "", line)
      for (n = 1; n <= count; n++) {
        for (seen = ""; (at = index(line, forms[n])) > 0; line = substr(line, at + length(forms[n])))
          seen = seen substr(line, 1, at - 1) "***"
        line = seen line
      }
      print (NR == 1 && cut == 1 ? substr(line, length(forms[1]) + 1) : line)
    }'
} 2>/dev/null

record_error() { # It never uses the reserve, which is for the exit code.
  # A link leads to the role's own file, which an earlier attempt or job may have left.
  if [ -f "$_log.json" ] && [ -s "$_log.json" ] &&
    ! { [ -L "$_log.json" ] && [ "$_journal" -nt "$_log.json" ]; }; then
    _error="error $(hide_secrets <"$_log.json" | head -c @MAX_ERROR_BYTES@ | tr '\n' '\r')"
  elif [ -s "$_log.err" ] && [ ! -e tokens/full ]; then
    _cut=$(($(wc -c <"$_log.err") > @STDERR_TAIL_BYTES@))
    _error=$(tail -c @STDERR_TAIL_BYTES@ "$_log.err" | hide_secrets $_cut | tr '\n\0' '\036?')
    _error="stderr $_error"
  else
    return
  fi
  [ -z "${_error#* }" ] || printf '%s %s %s\n' "$(date +%s)" "$_attempt" "$_error" >>"$_journal"
}

has_retry_left() { [ "$_retries" != 0 ] && [ ! -e "tokens/retry.$_role.$_retries" ]; }

fail() { # [TOKEN]: tells the batch script of this failure, and why it must not be retried
  [ -z "$1" ] || create "tokens/$1" ""
  _cause=$(printf %s "${_cause##*exec: }" | hide_secrets | tail -c 300)
  create "tokens/failed.$_role.$_round" "$_replica $_code $_cause"
  exit 1
}

_forms=secrets/$_role@forms
[ -e "$_forms" ] || _forms=
_attempt=$_round
if [ -f "$_journal" ]; then
  while read -r _ _earlier _; do
    [ "$_earlier" -ge "$_attempt" ] 2>/dev/null && _attempt=$((_earlier + 1))
  done <"$_journal"
fi

until is_ordered_to_stop; do
  _log=logs/$_role.$_replica.$_attempt
  record start "$(uname -n)" && true >>"$_log.out" && true >>"$_log.err" || exit
  _code=137 _relays=
  watch_signals >/dev/null 2>&1 &
  eval "$(run_program)"
  { kill -s KILL $!; wait $!; } 2>/dev/null
  await_relays

  if is_ordered_to_stop || { [ -n "$_signalled" ] && signal_means_stop 600; }; then
    record stop $_code
    break
  fi
  _signalled=
  [ $_code = 0 ] || record_error
  record exit $_code
  [ $_code = 0 ] && exit

  _cause=
  case $_code in 126 | 127) _cause=$(tail -n 1 "$_log.err" | tail -c 5000) ;; esac
  # If our own script complains, the program never started, and a retry would fare no better.
  case $_cause in
    "$_dir/role-$_role.sh:"* | "$_dir/container-$_role.sh:"*) fail "fatal.$_role.$_round" ;;
  esac
  _cause=

  # The clock comes first. A peer would take a retry that is spent in vain for the cause of the end.
  if [ "$_policy" = REPLICA ] && has_retry_left; then
    [ "$_deadline" = 0 ] || [ "$(date +%s)" -le "$_deadline" ] || fail "overdue.$_deadline"
  fi
  if [ "$_policy" = REPLICA ] && take_token "tokens/retry.$_role" "$_retries"; then
    stop_leftovers
    _attempt=$((_attempt + 1))
    record restart
    continue
  fi
  has_retry_left || { take_token "tokens/lost.$_role.$_round" "$_spares" && exit; }
  fail
done
# Slurm kills a step once one of its tasks fails, and the other replicas may still be saving.
is_ordered_to_stop
