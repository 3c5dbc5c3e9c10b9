# The rules of asyncjobx.gang, which the app's first replica applies for all.
#
# Each attempt is a new pod, the leader's too, so no state is kept but what the Job controller counts
# for each replica: its attempt, and how many of its pods failed. A pod exits so as to count as
# failed only if it spends a retry. The budgets follow from those two numbers, and from `continued`,
# the number of continuations, which is empty if there is nowhere to keep it.
#
# For replica i: attempt_i is the attempt that it should be at, failures_i the retries it has spent,
# state_i what that attempt last reported, and leaving_i is set while an earlier one still runs.

# Sets the variables of role $1.
load_role() {
  eval "set -- \$role_$1"
  first=$1 size=$2 minimum=$3 retries=$4 policy=$5 sidecar=$6
}

# Calls a function for each replica, with its index as $1 and its role's variables set.
for_each() {
  role=0
  while [ $role -lt $roles ]; do
    load_role $role
    at=$first
    while [ $at -lt $((first + size)) ]; do
      eval "its_state=\${state_$at-}"
      $1 $at
      at=$((at + 1))
    done
    role=$((role + 1))
  done
}

load_role_of() {
  role=0
  while load_role $role; [ $1 -ge $((first + size)) ]; do role=$((role + 1)); done
}

# A report is: index, attempt, failures, state.
take_report() {
  [ $# = 4 ] && [ $1 -lt $replicas ] || return
  [ $((heard_$1)) = 0 ] && seen=$((seen + 1))
  : $((heard_$1 = tick)) $((heard_at_$1 = now)) $((failures_$1 = $3 > failures_$1 ? $3 : failures_$1))
  : $((leaving_$1 = $2 < attempt_$1))
  case $4 in
  left) : $((leaving_$1 = 0)) && return ;;
  ended) : $((ended_$1 = 1)) && return ;;
  esac
  [ $2 -lt $((attempt_$1)) ] && return
  if [ $2 -gt $((attempt_$1)) ]; then # its pod was replaced, and this leader had not asked for that
    [ $2 -gt $((attempt_$suspect)) ] && suspect=$1
    eval "attempt_$1=$2 state_$1= dropped_$1=0 unchecked=1"
  fi
  eval "[ \"\${state_$1-}\" = $4 ] && return; state_$1=$4"
  case $4 in
  interrupted) exits="$1 $exits" ;; # first, since it makes its peers fail
  failed | missing) exits="$exits $1" && : $((failed_at_$1 = tick)) ;;
  esac
}

count_one() {
  : $((spent += failures_$1)) $((spent_$role += failures_$1))
  : $((latest_$role = attempt_$1 > latest_$role ? attempt_$1 : latest_$role))
  : $((earliest = attempt_$1 < earliest ? attempt_$1 : earliest))
  [ $policy = APPLICATION ] && : $((whole = attempt_$1 > whole ? attempt_$1 : whole))
  [ $((leaving_$1)) = 1 ] && [ $((now - heard_at_$1)) -lt $silence ] && leaving=1
  [ $((heard_$1)) != 0 -a $((ended_$1)) = 0 -o $((heard_$1)) = 0 -a $minimum = $size ] && untold=1
  if [ -z "$its_state" ]; then
    absent=$1
    [ $((absent_$role += 1)) -gt $((size - minimum)) ] && short=$1
  fi
  if [ $((dropped_$1)) = 0 ] && [ $((heard_$1)) != 0 ]; then # or else it is a spare with no pod
    : $((alive_$role += 1))
    [ $sidecar = 0 ] && [ "$its_state" != succeeded ] && awaited=1
    case $sidecar$its_state in 0running | 0saving) running=1 ;; esac
  fi
  case $its_state in saving | saved) cut_short=1 ;; esac
  case $its_state in '' | interrupted) ;; *)
    [ $((heard_$1)) -lt $((heard_$quietest)) ] && quietest=$1 ;;
  esac
}

count_restarts() {
  case $policy in
  REPLICA) : $((unspent += attempt_$1 > whole ? attempt_$1 - whole : 0)) ;;
  ROLE) [ $1 = $first ] && : $((unspent += latest_$role > whole ? latest_$role - whole : 0)) ;;
  esac
}

# `whole` counts the restarts of the whole app, and `unspent` all restarts that were no retries.
count() {
  role=0
  while [ $role -lt $roles ]; do
    eval "spent_$role=0 latest_$role=0 absent_$role=0 alive_$role=0"
    role=$((role + 1))
  done
  spent=0 whole=0 earliest=$((attempt_0)) quietest=0
  leaving= untold= absent= short= awaited= running= cut_short=
  for_each count_one
  [ -n "$signal" ] && whole=$((earliest > whole ? earliest : whole))
  unspent=$((whole - spent))
  for_each count_restarts
}

advance() {
  eval "attempt_$1=$2 state_$1= dropped_$1=0"
  [ -n "$its_state" ] && : $((leaving_$1 = 1))
}

restart_one() {
  case $scope in
  REPLICA) [ $1 = $cause ] || return ;;
  ROLE) [ $role = $cause_role ] || return ;;
  esac
  advance $1 $((attempt_$1 + 1))
}

# Restarts replica $1, and the others that its role's policy, or else $2, names.
restart() {
  load_role_of $1
  cause=$1 cause_role=$role scope=${2:-$policy} phase=hold held_at=$now
  for_each restart_one
  count
}

# Peers follow a replica whose pod was replaced without notice.
catch_up() {
  due=$whole
  [ $policy = ROLE ] && due=$((latest_$role > due ? latest_$role : due))
  [ $((attempt_$1)) -lt $due ] && advance $1 $due && phase=hold held_at=$now
}

end() { verdict=${verdict:-$1:${2-}}; }

# A pod that is killed whole, as for its memory, reports nothing. Its replacement's counts tell.
check_budget() {
  [ $((failures_$1)) != 0 ] && [ $((spent_$role)) -gt $((retries + size - minimum)) ] && end ERROR
}

check_budgets() {
  unchecked=
  for_each check_budget
  [ $unspent -gt $((interruptions + ${continued:-$continuations})) ] && end INTERRUPTED $suspect
}

# Returns 1 while it is too early to tell whether the replica itself is to blame.
handle_exit() {
  eval "its_state=\$state_$1"
  case $its_state in
  missing) end START_FAILED $1 ;;
  interrupted)
    if [ $interruptions = 0 ] || [ $unspent -ge $((interruptions + ${continued:-$continuations})) ]; then
      end INTERRUPTED $1
    else restart $1; fi
    ;;
  failed)
    # A lost node makes the replicas on other nodes fail, which must not spend their retries.
    if [ $((heard_$quietest)) -le $((failed_at_$1)) ]; then
      [ $((now - heard_at_$quietest)) -lt $silence ] && return 1
      suspect=$quietest
      restart $suspect
      eval "[ -z \"\$state_$1\" ]"
      return
    fi
    load_role_of $1
    if [ $((spent_$role)) -lt $retries ]; then
      charged="$charged$1.$((attempt_$1)),"
      : $((failures_$1 += 1))
      restart $1
    elif [ $((alive_$role)) -gt $minimum ]; then
      : $((dropped_$1 = 1))
      count
    else end ERROR $1; fi
    ;;
  esac
  return 0
}

# A lone replica without retries has no other use for its count of failures. Other apps keep a file
# among their outputs, from the first continuation until the end.
recall_continuations() {
  continued= ledger=
  if [ $continues_by_failing = 1 ]; then
    continued=$failures failures=0
  elif [ -n "$signal" ] && [ -w "${ASYNCJOBX_OUTPUT_DIR-}" ]; then
    ledger=$ASYNCJOBX_OUTPUT_DIR/.continuations continued=0
    [ -f "$ledger" ] && continued=$(($(wc -l <"$ledger")))
  fi
}

continue_app() {
  [ $continues_by_failing = 1 ] && charged=${charged}0.$attempt,
  [ -n "$ledger" ] && echo "attempt $attempt" >>"$ledger"
  continued=${continued:+$((${continued:-0} + 1))}
  restart 0 APPLICATION
}

watch_clock() {
  [ $time_limit != 0 ] && [ -n "$started_at" ] || return
  if [ -z "$signal" ]; then
    [ $((now - started_at)) -gt $time_limit ] && end TIME_LIMIT
  elif [ $attempt -lt $((attempt_0)) ]; then
    : # this pod is about to be replaced, and the next has a new clock
  elif [ $phase != signal ]; then
    [ $((now - started_at)) -gt $((time_limit - before)) ] && phase=signal signalled_at=$now
  elif [ -z "$running" ] || [ $((now - signalled_at)) -gt $before ]; then
    started_at=
    if [ ${continued:-$unspent} -lt $continuations ]; then continue_app; else end TIME_LIMIT; fi
  fi
}

decide() {
  # A new leader first hears from those who are already there.
  [ $seen = $replicas ] || [ $((now - born_at)) -ge $silence ] || return
  [ -n "$unchecked" ] && [ $seen = $replicas ] && check_budgets
  [ -n "$verdict" ] && return
  for_each catch_up
  count
  # The replicas remember the signal, even if the leader that sent it has been replaced.
  [ -n "$cut_short" ] && [ $phase != signal ] && phase=signal signalled_at=$now started_at=$now
  if [ $phase != signal ]; then # after the signal, exit codes do not count
    set -- $exits
    while [ $# != 0 ] && [ -z "$verdict" ] && handle_exit $1; do shift; done
    exits=$*
  fi
  if [ $phase = hold ]; then
    if [ -z "$short$leaving" ] && [ -z "$absent" -o $((now - held_at)) -ge $((2 * silence)) ]; then
      check_budgets
      phase=go started_at=${started_at:-$now}
    elif [ $((now - held_at)) -ge $timeout ]; then
      end ABSENT ${short:-$absent}
    fi
  elif [ $phase = go ] && [ -z "$awaited" ]; then
    end SUCCEEDED
  elif [ $((now - heard_at_$quietest)) -ge $timeout ]; then
    end ABSENT $quietest
  fi
  watch_clock
}

list_attempt() { orders="$orders $((attempt_$1))"; }

# Orders are: the run's uid, the phase, the verdict, who spends a retry, and each replica's attempt.
lead() {
  tick=$((tick + 1))
  if [ -s inbox ] && mv inbox reports; then
    while read -r line; do take_report $line; done <reports
  fi
  take_report 0 $attempt $failures $state
  count
  [ -n "$verdict" ] || decide
  orders="$uid $phase ${verdict:--} $charged"
  for_each list_attempt
  [ $replicas = 1 ] || [ "$orders" = "$published" ] || { echo "$orders" >draft && mv draft orders; }
  published=$orders
}

# The path holds the run's uid, so a request that is meant for another run does nothing. The server
# gets none of the environment, and has no file to serve.
start_leading() {
  tick=0 seen=0 suspect=0 phase=hold held_at=$now born_at=$now charged=,
  exits= unchecked= started_at= published=
  recall_continuations
  [ $replicas = 1 ] && return
  mkdir -p www/cgi-bin
  : >orders
  cat >www/cgi-bin/$uid <<'CGI'
#!/.asyncjobx/bin/sh
case $QUERY_STRING in *[!a-z0-9,]* | 0[0-9]* | *,0[0-9]*) exit ;; esac
IFS=,
set -- $QUERY_STRING
case $#:$1$2$3 in 4:*[!0-9]* | 4:????????????????*) exit ;; 4:*) ;; *) exit ;; esac
echo $1 $2 $3 $4 >>/.asyncjobx/inbox
read -r orders </.asyncjobx/orders
printf 'Content-Type: text/plain\r\n\r\n%s\n' "$orders"
CGI
  chmod +x www/cgi-bin/$uid
  env -i /.asyncjobx/bin/httpd -c /dev/null -p $port -h /.asyncjobx/www || exit
}
