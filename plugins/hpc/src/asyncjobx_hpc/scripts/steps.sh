# Starts and stops the steps: the processes through which `launch` runs the replicas.

steps=()          # by process id, the index of the role
outage_limit=3600 # seconds; a lasting fault can read like an outage, and would hold the nodes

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
  rm -f "$dir/tokens/${roles[$1]}@${rounds[$1]}@"* # from a launch that met an outage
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
  [[ $(log_since "${log_sizes[$1]}" | grep -av pyxis:) =~ $outage ]] || return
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

# Files carry the orders, since they need no controller and reach one role alone. See signals.sh.
order() { # stop|kill|save|SIGNAL-NUMBER [ROLE_INDEX]
  local index
  is_this_run || return 0
  for index in ${2:-${!rounds[@]}}; do
    create "$dir/tokens/${roles[index]}@${rounds[index]}@send-$1" ""
  done
}

stop_steps() { # [ROLE_INDEX]
  signal_steps 0 "$1" || return 0
  order stop "$1"
  await_steps $((grace_period + 1)) "$1" && return
  order kill "$1"
  await_steps 2 "$1" && return
  signal_steps TERM "$1" # to srun, this means SIGKILL
  await_steps 5 "$1" && return
  signal_steps KILL "$1"
  await_steps 30 "$1"
}

only_sidecars_run() {
  local index
  for index in "${steps[@]}"; do ((sidecars[index])) || return; done
}
