# Copies of the program's output. Kubelet removes a pod's log with the pod, so a supervisor keeps:
#   - the end of stderr, for the termination message of a program that failed;
#   - the whole log in the output folder, if there is one;
#   - the end of the log, which an evicted pod hands to a peer, for the peer's termination message.
#
# The file `held` has a line for each log end that this pod holds:
#   asyncjobx-log INDEX.ATTEMPT.POD_UID whole|end BASE64
# Replicas hand theirs to the leader. An evicted leader offers its own in the orders.

start_copying() {
  tail -c $tail_size <stderr_copy >stderr_end &
  tail_pids=$!
  if [ $replicas = 1 ] && [ -z "${ASYNCJOBX_OUTPUT_DIR-}" ]; then # nowhere to keep the log
    tee stderr_copy <stderr >&2 &
    tee_pids=$!
    return
  fi
  mkfifo stdout log_copy
  copy_log <log_copy 2>/dev/null | tail -c $tail_size >log_end &
  tail_pids="$tail_pids $!"
  # Both open log_copy before the program can start, or its reader might see the end too early.
  tee log_copy 5>log_copy <stdout &
  tee_pids=$!
  tee stderr_copy log_copy 5>log_copy <stderr >&2 &
  tee_pids="$tee_pids $!"
}

# `tee` goes on if the storage is full. The second file tells readers that nothing is missing.
copy_log() {
  folder=${ASYNCJOBX_OUTPUT_DIR-}/$log_folder
  [ -n "${ASYNCJOBX_OUTPUT_DIR-}" ] && mkdir -p "$folder" || exec cat
  tee "$folder/$log_name.log" && : >"$folder/$log_name.whole"
}

# Waits for the program's last output. Its children may keep the pipes open, and storage may hang.
finish_copying() {
  [ -n "$tail_pids" ] || return
  read -r group <pid
  (sleep 1; kill -KILL -$group; sleep 4; kill $tee_pids; sleep 3; kill $tail_pids) >/dev/null 2>&1 &
  watchdog=$!
  # This polls, as a SIGTERM would end a `wait` early.
  for child in $tail_pids; do
    while kill -0 $child 2>/dev/null; do sleep 0.05; done
  done
  kill $watchdog 2>/dev/null
  tail_pids=
}

# Prints the file $1, with *** for each line of the secrets, which are the other arguments.
masked() (
  file=$1
  shift
  [ $# = 0 ] && exec cat $file
  export LC_ALL=C
  # A first line that was cut may start in the middle of a secret.
  text=$(if [ $(wc -c <$file) -lt $tail_size ]; then cat $file; else tail -n +2 $file; fi)
  [ -n "$text" ] || exit 0
  IFS=$(printf '\n\r')
  # The longest come first, as one may contain another.
  lines=$(for line in $*; do printf '%s %s\n' ${#line} "$line"; done | sort -rn) || exit
  for line in $lines; do
    secret=${line#* } rest=$text text=
    while case $rest in *"$secret"*) ;; *) false ;; esac; do
      text=$text${rest%%"$secret"*}*** rest=${rest#*"$secret"}
    done
    text=$text$rest
  done
  printf '%s\n' "$text" | tail -c $tail_size
)

is_evicted() { [ -n "$terminated" ] && [ $replicas != 1 ] && [ "$verdict" != CANCELLED: ]; }

# Adds this pod's own log to those that it holds, and sends them all to the leader.
# The arguments are the secrets.
hand_over_logs() {
  handed_over_at=$now
  if [ $can_mask = 1 ]; then
    : >>log_end # the program may never have started
    if [ $(wc -c <log_end) -lt $tail_size ]; then extent=whole; else extent=end; fi
    echo "asyncjobx-log $log_name $extent $(masked log_end "$@" | base64 | tr -d '\n')" >>held
  fi
  [ $me != 0 ] && [ -s held ] || return
  timeout 5 wget -q -Y off -O /dev/null --post-data "$(tail -n $max_held held)" \
    "http://$leader:$port/cgi-bin/$uid.logs" 2>/dev/null
}

# Sets the leader's offer: `soon` makes peers stay for it, and `ready` makes one of them take it.
# It lasts while a peer is there, however slow, and a few seconds for one that has yet to report.
offer_logs() {
  log_offer=-
  is_evicted || return
  if [ -z "$handed_over_at" ]; then
    log_offer=soon
  elif [ -n "$any_peer" ] || [ $((now - handed_over_at)) -le $((interval + 3)) ]; then
    if [ -s held ] || [ -s offered ]; then log_offer=ready; fi
  fi
}

take_logs() {
  http_get $leader $uid.logs | grep '^asyncjobx-log ' >>held && http_get $leader "$uid.logs?taken" >/dev/null
}

# A POST adds to the logs that the leader holds, and a GET fetches them. They stay on offer until
# the peer says that it has them, or else the leader could exit in the middle of its reply.
serve_logs() {
  cat >www/cgi-bin/$uid.logs <<'CGI'
#!/.asyncjobx/bin/sh
PATH=/.asyncjobx/bin
cd /.asyncjobx || exit
if [ "$REQUEST_METHOD" = POST ]; then
  lines=$(head -c $((CONTENT_LENGTH < 50000 ? CONTENT_LENGTH : 50000)) | grep '^asyncjobx-log ')
  [ -n "$lines" ] && echo "$lines" >posted.$$ && cat posted.$$ >>held
  rm -f posted.$$
  printf 'Content-Type: text/plain\r\n\r\n'
elif [ "$QUERY_STRING" = taken ]; then
  rm -f offered
  printf 'Content-Type: text/plain\r\n\r\n'
else
  printf 'Content-Type: text/plain\r\n\r\n'
  grep -q ' ready ' orders || exit
  [ -e offered ] || mv held offered
  cat offered
fi
CGI
}

# Prints the logs that this pod holds, cut to equal shares of $1 bytes.
print_held_logs() {
  [ -s held ] || return
  tail -n $max_held held >shown
  # Each line has 80 bytes of its own, and base64 can be cut at any multiple of 4.
  share=$((($1 / $(wc -l <shown) - 80) / 4 * 4))
  [ $share -gt 0 ] || return
  echo
  while read -r mark name extent data; do
    [ ${#data} -gt $share ] && extent=end data=$(printf %s "$data" | tail -c $share)
    printf '%s\n' "$mark $name $extent $data."
  done <shown
}
