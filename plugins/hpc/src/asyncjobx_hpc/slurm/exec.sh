# The login node's part of `exec`. See exec.py.

# Prints what exec.py needs, joined by NULs; or why it cannot be done; or nothing if it has ended.
find_replica() { # ID UID ROLE REPLICA
  local flags attempt event supervisor rank0 node try
  enter_run "$1" "$2" || return 0
  read -r flags 2>/dev/null <"tokens/$3@step" || flags=old # see `describe_step` in functions.sh
  [[ $flags == --* ]] || { printf %s "$flags"; return; }
  for ((try = 0; try < 100; try++)); do
    read -r _ attempt event supervisor rank0 node _ < <(tail -n 1 "state/replica.$3.$4" 2>&1)
    [ "$event" = start ] || break
    sleep 0.1 # its program is about to start
  done
  [ "$event" = pid ] || return 0
  printf '%s\0' "$PWD" "$flags --nodelist=$node" "$supervisor" "$attempt"
  printf %s "$rank0"
}

take_exec_token() { enter_run "$1" "$2" && : >"tokens/$3"; } # ID UID TOKEN

release_exec_token() { # ID UID TOKEN: prints the step's answer, if it has given one
  local answer
  enter_run "$1" "$2" || return 0
  for answer in "tokens/$3".*; do [ ! -e "$answer" ] || printf %s "${answer##*.}"; done
  rm -f "tokens/$3"*
}
