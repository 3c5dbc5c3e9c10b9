# Runs one attempt of one replica: reports to the leader, follows its orders, and exits with a code
# that tells the Job controller what to do. The termination message tells readers the rest.
# The arguments are the values of the role's secrets.
PATH=/.asyncjobx/bin:$PATH:/usr/bin:/bin
unset IFS LD_PRELOAD
set -f
cd /.asyncjobx || exit
attempt=$ASYNCJOBX_ATTEMPT failures=$ASYNCJOBX_FAILURES me=$((offset + ASYNCJOBX_REPLICA_ID))
state=waiting code=- pid= verdict= leave= stopped_at= signalled= terminated= reported= asked_at=0
trap 'terminated=${terminated:-${now:-0}}' TERM

read_clock() { read -r now _ </proc/uptime && now=${now%.*}; }

# Opening the pipe waits for its reader, and busybox gives up if any child exits meanwhile.
write_go() { until $1 >go; do sleep 0.05; done 2>/dev/null; }

start() {
  tail -c 3000 <copy >tail &
  tail_pid=$!
  tee copy <stderr >&2 &
  tee_pid=$!
  write_go echo
  until [ -s pid ]; do sleep 0.05; done
  read -r pid <pid
  state=running
}

notice_exit() {
  [ -n "$pid" ] && [ -s code ] || return
  read -r code <code
  pid=
  [ $state = saving ] && state=saved # whatever its code, it has not finished
  [ $state = running ] && [ -z "$stopped_at" ] || return
  if [ -e missing ]; then state=missing; elif [ $code = 0 ]; then state=succeeded; else state=failed; fi
}

send_checkpoint_signal() {
  [ -n "$pid" ] && [ -z "$signalled" ] && kill -s $signal $pid 2>/dev/null
  signalled=1
}

stop() {
  [ -n "$pid" ] || return
  if [ -z "$stopped_at" ]; then
    stopped_at=$now
    # The notice of an interruption is the checkpoint's signal, for the peers too.
    if [ -n "$signal" ] && [ $state = interrupted -o "$leave$signalled" = $exit_restart ]; then
      send_checkpoint_signal
    else kill -s TERM $pid 2>/dev/null; fi
  elif [ $((now - stopped_at)) -gt $grace ]; then
    kill -s KILL $pid 2>/dev/null
  fi
}

report() {
  reported=$1 asked_at=$now
  url="http://$leader:$port/cgi-bin/$uid?$me,$attempt,$failures,$1"
  # The option -T crashes the wget of some builds.
  orders=$(exec 2>/dev/null; timeout 5 wget -q -Y off -O - "$url"; :)
}

follow_orders() {
  set -- $orders
  [ $# = $((replicas + 4)) ] && [ "$1" = $uid ] || return
  led_at=$now
  eval "due=\${$((me + 5))}"
  if [ "$3" != - ]; then
    verdict=$3
  elif [ "$due" -gt $attempt ]; then
    case $4 in *,$me.$attempt,*) leave=$exit_retry ;; *) leave=$exit_restart ;; esac
  elif [ "$2" = go ] && [ $state = waiting ] && [ -z "$verdict" ]; then
    start
  elif [ "$2" = signal ]; then
    [ $state = running ] && state=saving
    send_checkpoint_signal
  fi
}

# The leader stays until the others have left, so that none misses an order, unless kubelet is
# about to kill it.
may_exit() {
  [ $me = 0 ] && [ $replicas != 1 ] && [ "$verdict" != CANCELLED: ] || return 0
  [ -n "$terminated" ] && [ $((now - terminated)) -gt $((grace + 5)) ] && return
  : $((leaving_0 = 0)) $((ended_0 = 1))
  count
  if [ -z "$verdict" ]; then [ -z "$leaving" ]; return; fi
  [ -z "$untold" ] || [ $((now - ${ended_at:=$now})) -gt $((grace + 4 * silence)) ]
}

# Prints the end of stderr with *** for each line of the secrets, which are the arguments.
masked_tail() (
  [ $# = 0 ] && exec cat tail
  export LC_ALL=C
  # A first line that was cut may start in the middle of a secret.
  text=$(if [ $(wc -c <tail) -lt 3000 ]; then cat tail; else tail -n +2 tail; fi)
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
  printf '%s\n' "$text" | tail -c 3000
)

finish() {
  if [ $code != - ]; then # a child of the program may keep stderr open
    (sleep 1; kill $tee_pid) 2>/dev/null &
    wait $tail_pid
  else
    write_go true # with no line, the program never starts
  fi
  [ $state = running ] && state=stopped
  {
    echo "asyncjobx $state $code ${verdict:--}"
    case $shows_tail$state in 1failed | 1missing) masked_tail "$@" ;; esac
  } >/dev/termination-log
  [ $me = 0 ] && [ -n "$verdict" ] && [ -n "$ledger" ] && rm -f "$ledger"
  [ $me = 0 ] || if [ -n "$verdict" ]; then report ended; else report left; fi
  case $verdict in
  '') exit ${leave:-$exit_restart} ;;
  SUCCEEDED:*) exit 0 ;;
  INTERRUPTED:*) [ $replicas = 1 ] && exit $exit_interrupted ;;
  esac
  exit $exit_end
}

read_clock
led_at=$now
[ $me = 0 ] && start_leading
while :; do
  read_clock
  # A cancel annotates the pod, which kubelet shows in this file.
  [ -s /.asyncjobx-pod/stopped ] && verdict=${verdict:-CANCELLED:}
  [ -n "$terminated" ] && [ -z "$verdict$leave" ] && state=interrupted
  notice_exit
  orders=
  if [ $me = 0 ]; then
    lead
  elif [ $state != "$reported" ] || [ $((now - asked_at)) -ge $interval ]; then
    report $state
  fi
  follow_orders
  [ $((now - led_at)) -ge $timeout ] && verdict=${verdict:-ABSENT:0}
  if [ -n "$verdict$leave$terminated" ]; then
    stop
    [ -z "$pid" ] && may_exit && finish "$@"
  fi
  sleep 0.5 &
  wait $!
done
