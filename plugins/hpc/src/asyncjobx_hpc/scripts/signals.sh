# How signals reach the program. Slurm with cgroups signals only the task, while other set-ups signal
# every process. A watcher beside the program sees which it was, and passes on what did not arrive.

is_ordered_to_stop() {
  true <tokens # makes an NFS client look again
  [ -e "$_orders-stop" ] || [ -e "$_orders-save" ]
} 2>/dev/null

is_stopping() {
  is_ordered_to_stop || [ -e "tokens/failed.$_role.$_round" ] || [ -e state/cancel ]
}

# Only the batch script can tell the end of the job from a signal that is meant for the program.
signal_means_stop() { # TENTHS: how long to wait for its answer, which is to remove the question
  is_stopping && return
  create "${_own}ask" || [ -e "${_own}ask" ] || return 0
  _n=0
  until is_stopping || [ $((_n += 1)) -gt "$1" ]; do
    [ -e "${_own}ask" ] || return 1
    sleep 0.1
  done
}

send_signal() { # SIGNAL TARGET: unless the program had it in the last four seconds, by any route
  eval "_ago=\$((_tick - \${_had_$1:--99}))"
  [ $_ago -le 8 ] || { eval "_had_$1=$_tick"; kill -s "$1" "$2"; }
}

obey() { # ORDER: once
  case $_obeyed in *" $1 "*) return ;; esac
  case $1 in
    kill) kill -s KILL 0 ;;
    stop) send_signal TERM 0 ;;
    save) find_program && send_signal "$_checkpoint" "$_pid" ;;
    *) find_program && send_signal "${1%-*}" "$_pid" ;;
  esac && _obeyed="$_obeyed $1 "
}

find_program() { # fails while its container is starting, as the runtime would drop a signal
  [ ! -e "container-$_role.sh" ] || [ -e "tokens/$_role@$_replica@$_attempt@up" ] || return
  _pid=$(grep -a "^[0-9]* $_attempt pid " "$_journal") && _pid=${_pid##* }
}

pass_on() { # SIGNAL, which the task got
  sleep 0.1 # it may still be on its way to the other processes
  if { [ "$1" = TERM ] || [ "$1" = INT ] || [ "$1" = HUP ]; } && signal_means_stop 50; then
    [ -e "$_orders-save" ] || obey stop
  else
    send_signal "$1" "$_pid"
  fi
}

watch_signals() { # during one attempt
  _tick=0 _obeyed=
  for _signal in $_signals; do trap "_had_$_signal=\$_tick" "$_signal"; done
  for _token in "$_orders"-*-*; do _obeyed="$_obeyed ${_token#"$_orders"-} "; done # not for this one
  while sleep 0.5; is_running "$_task"; do
    _tick=$((_tick + 1))
    for _token in "$_own"got-* "$_orders"-*; do
      [ -e "$_token" ] || continue
      case $_token in
        "$_orders"-*) obey "${_token#"$_orders"-}" ;;
        *) find_program && rm "$_token" && pass_on "${_token##*-}" ;;
      esac
    done
    [ -d tokens ] || [ ! -e state/cancel ] || obey stop # the app was deleted
  done
  kill -s KILL 0 # the task was killed, and the batch system may not know of this session
}
