# Signals, journals and tokens, for the batch script and the replicas. POSIX sh.

# Those that are passed on: all but the ones for job control, and for a process's own faults.
_signals="TERM INT HUP USR1 USR2 QUIT ABRT ALRM VTALRM PROF XCPU XFSZ URG WINCH IO PWR"
_n=33
while [ $((_n += 1)) -le 64 ]; do _signals="$_signals $_n"; done # the real-time signals

append() { # JOURNAL LINE: on a full disk it uses the reserve, and ends the torn line first
  printf '%s\n' "$2" >>"$1" && return
  rm -f "${1%state/*}reserve"
  printf '\n%s\n' "$2" >>"$1"
}

create() { (set -C; printf %s "$2" >"$1") 2>/dev/null; } # an empty file needs no room on the disk

take_token() { # PREFIX COUNT: creates the first of PREFIX.1 to PREFIX.COUNT that is free
  _n=1
  while [ $_n -le "$2" ]; do
    create "$1.$_n" "" && return
    [ -e "$1.$_n" ] || break
    _n=$((_n + 1))
  done
  return 1
}
