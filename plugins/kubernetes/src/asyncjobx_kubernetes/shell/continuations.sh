# The leader's count of continuations, which has to outlast its pod. The Job controller keeps only
# two counts, and a restart may have three causes. So this count is kept in the first of:
#   - the Job's count of failures, for a lone replica without retries, which has no other use for it;
#   - a file in the output folder, from the first continuation until the end;
#   - the Job of the counter, a small pod beside the app (counter.sh).
# While it is not known, `continuations` is empty.

recall_continuations() {
  continuations= continuations_file= counter_due_at=
  if [ $continues_by_failing = 1 ]; then
    continuations=$failures failures=0
  elif [ -n "$signal" ] && [ -w "${ASYNCJOBX_OUTPUT_DIR-}" ]; then
    continuations_file=$ASYNCJOBX_OUTPUT_DIR/.continuations continuations=0
    [ -f "$continuations_file" ] && continuations=$(($(wc -l <"$continuations_file")))
    # The plan could not know that the folder is writable.
    [ -n "$counter" ] && dismiss_counter 120 &
    counter=
  fi
}

# Sends the counter a count to keep, or `end`, and sets `continuations` from its reply.
ask_counter() {
  set -- $(http_get $counter "$uid?$1")
  [ $# = 2 ] && [ "$1" = $uid ] && continuations=$2
}

# Tries for $1 seconds, as the counter's pod may still be starting.
dismiss_counter() {
  tries=$1
  until ask_counter end || [ $((tries -= 1)) -lt 0 ]; do sleep 1; done
}

# Whether the app has been interrupted more than $1 times. Without the count, as many free restarts
# as possible are taken for continuations, so that the app does not end too early.
interruptions_exceed() {
  [ $free_restarts -gt $1 ] || return
  [ -n "$counter" ] && [ -z "$continuations" ] && ask_counter 0
  [ $((free_restarts - ${continuations:-$max_continuations})) -gt $1 ]
}

# Returns 1 while it is worth waiting for the counter.
is_count_settled() {
  [ -z "$counter" ] || ask_counter ${continuations:-0} || [ $now -ge ${counter_due_at:=$((now + 2 * silence))} ]
}

# Returns 1 if none is left. Without the count, every free restart is taken for a continuation,
# or else the app could go on for ever.
spend_continuation() {
  [ ${continuations:-$free_restarts} -lt $max_continuations ] || return
  [ -z "$continuations" ] && return
  continuations=$((continuations + 1))
  [ $continues_by_failing = 1 ] && count_as_failed 0
  [ -n "$continuations_file" ] && echo "attempt $attempt" >>"$continuations_file"
  [ -n "$counter" ] && ask_counter $continuations
  return 0
}

forget_continuations() {
  [ -n "$continuations_file" ] && rm -f "$continuations_file"
  [ -n "$counter" ] || return
  if [ -n "$terminated" ]; then dismiss_counter 0; else dismiss_counter 5; fi
}
