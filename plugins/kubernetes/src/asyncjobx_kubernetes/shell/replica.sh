# Runs one attempt of one replica: reports to the leader, follows its orders, and exits with a code
# that tells the Job controller what to do. The termination message tells readers the rest.
# The arguments are the values of the role's secrets.
#
# `state` is what it reports. `code` is the program's exit code, and `pid` is set while that runs.
# `restart_code` is set once the leader has ordered a restart, and `terminated` is the time of
# kubelet's SIGTERM.
PATH=/.asyncjobx/bin:$PATH:/usr/bin:/bin
unset IFS LD_PRELOAD
set -f
cd /.asyncjobx || exit
attempt=$ASYNCJOBX_ATTEMPT failures=$ASYNCJOBX_FAILURES me=$((offset + ASYNCJOBX_REPLICA_ID))
state=waiting code=- pid= verdict= restart_code= stopped_at= signalled= terminated= reported= asked_at=0
tail_pids= handed_over_at= log_offer=-
read -r pod_uid </.asyncjobx-pod/uid
log_name=$me.$attempt.$pod_uid
# Kubelet does not say that it has rotated a log, so readers look for this line, and remove it.
echo "asyncjobx: start of the log of pod $pod_uid"
trap 'terminated=${terminated:-${now:-0}}' TERM

read_clock() { read -r now _ </proc/uptime && now=${now%.*}; }

# Opening the pipe waits for its reader, and busybox gives up if any child exits meanwhile.
write_go() { until $1 >go; do sleep 0.05; done 2>/dev/null; }

start() {
  start_copying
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
    if [ -n "$signal" ] && [ $state = interrupted -o "$restart_code$signalled" = $exit_restart ]; then
      send_checkpoint_signal
    else kill -s TERM $pid 2>/dev/null; fi
  elif [ $((now - stopped_at)) -gt $grace ]; then
    kill -s KILL $pid 2>/dev/null
  fi
}

# Prints the reply of host $1 to the CGI request $2. A lone replica has only its image's own tools.
http_get() (
  exec 2>/dev/null
  if command -v wget >/dev/null; then
    timeout 5 wget -q -Y off -O - "http://$1:$port/cgi-bin/$2" # -T crashes some builds
  else
    timeout 5 bash -c 'exec 3<>/dev/tcp/$0/$1 && printf "GET /cgi-bin/%s HTTP/1.0\r\n\r\n" "$2" >&3 &&
      tail -n 1 <&3' $1 $port "$2"
  fi
  :
)

report() {
  reported=$1 asked_at=$now
  orders=$(http_get $leader "$uid?$me,$attempt,$failures,$1")
}

# `lead` in leader.sh describes the orders.
follow_orders() {
  set -- $orders
  [ $# = $((replicas + 5)) ] && [ "$1" = $uid ] || return
  led_at=$now log_offer=$5
  [ $log_offer = ready ] && [ -z "$terminated" ] && take_logs
  eval "due=\${$((me + 6))}"
  if [ "$3" != - ]; then
    verdict=$3
  elif [ "$due" -gt $attempt ]; then
    case $4 in *,$me.$attempt,*) restart_code=$exit_retry ;; *) restart_code=$exit_restart ;; esac
  elif [ "$2" = go ] && [ $state = waiting ] && [ -z "$verdict" ]; then
    start
  elif [ "$2" = signal ]; then
    [ $state = running ] && state=saving
    send_checkpoint_signal
  fi
}

# The leader stays until the others have left, so that none misses an order, unless kubelet is
# about to kill it. If the leader is evicted, the others stay until one of them has its log.
may_exit() {
  [ $replicas != 1 ] && [ "$verdict" != CANCELLED: ] || return 0
  if [ $me != 0 ]; then
    [ $log_offer = - ] || [ -n "$terminated" ] || [ $((now - led_at)) -gt $((interval + 3)) ]
    return
  fi
  [ -n "$terminated" ] && [ $((now - terminated)) -gt $((grace + 10)) ] && return
  offer_logs
  [ $log_offer = - ] || return
  : $((leaving_0 = 0)) $((ended_0 = 1))
  tally
  if [ -z "$verdict" ]; then [ -z "$any_leaving" ]; return; fi
  [ -z "$any_untold" ] || [ $((now - ${ended_at:=$now})) -gt $((grace + 4 * silence)) ]
}

# The arguments are the secrets.
finish() {
  [ $code = - ] && write_go true # with no line, the program never starts
  [ $state = running ] && state=stopped
  {
    echo "asyncjobx $state $code ${verdict:--}"
    case $can_mask$state in 1failed | 1missing) masked stderr_end "$@" ;; esac
  } >/dev/termination-log
  [ -z "$terminated" ] && print_held_logs $((message_size - $(wc -c </dev/termination-log))) >>/dev/termination-log
  if [ $me = 0 ]; then
    [ -n "$verdict" ] && forget_continuations
  elif [ -n "$verdict" ]; then report ended; else report left; fi
  case $verdict in
  '') exit ${restart_code:-$exit_restart} ;;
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
  [ -n "$terminated" ] && [ -z "$verdict$restart_code" ] && state=interrupted
  notice_exit
  orders=
  if [ $me = 0 ]; then
    lead
  elif [ $state != "$reported" ] || [ $((now - asked_at)) -ge $interval ]; then
    report $state
  fi
  follow_orders
  [ $((now - led_at)) -ge $gang_timeout ] && verdict=${verdict:-ABSENT:0}
  if [ -n "$verdict$restart_code$terminated" ]; then
    stop
    if [ -z "$pid" ]; then
      finish_copying
      is_evicted && [ -z "$handed_over_at" ] && read_clock && hand_over_logs "$@"
      may_exit && finish "$@"
    fi
  fi
  sleep 0.5 &
  wait $!
done
