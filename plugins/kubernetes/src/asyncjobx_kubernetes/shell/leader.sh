# The rules of asyncjobx.gang, which the app's first replica, the leader, applies for all.
# replica.sh calls `lead` twice a second. render/supervision.py sets the app's settings.
#
# Each attempt is a new pod, the leader's too, so a new leader knows only the two numbers that the
# Job controller keeps for each replica: its attempt, and how many of its pods failed. A pod exits
# so as to count as failed only if it spends a retry. All other restarts are "free": they are
# interruptions and continuations, which continuations.sh tells apart.
#
# The phase is `hold` until the replicas are there, `go` while they run, and `signal` once they have
# been told to save. The verdict, such as ERROR:3, says how the app ended and which replica caused it.
#
# The shell has no arrays, so replica i has these variables. Unset ones count as 0.
#   attempt_i       the attempt that it should be at
#   failures_i      the retries that it has spent
#   state_i         what that attempt last reported, or nothing
#   heard_tick_i    the tick of its last report, which orders reports within a second
#   heard_at_i      the time of that report
#   failed_tick_i   the tick at which it reported a failure
#   leaving_i       1 while the pod of an earlier attempt still runs
#   present_i       1 from a pod's first report until its last
#   dropped_i       1 if its elastic role goes on without it
#   ended_i         1 once it has acted on the verdict

# Sets the variables of role $1.
load_role() {
  eval "set -- \$role_$1"
  first=$1 size=$2 minimum=$3 max_retries=$4 policy=$5 sidecar=$6
}

# Sets `role` and its variables for replica $1.
load_role_of() {
  role=0
  while load_role $role; [ $1 -ge $((first + size)) ]; do role=$((role + 1)); done
}

# Calls a function for each replica, with its index as $1, and `its_state` and its role's variables set.
for_each() {
  role=0
  while [ $role -lt $roles ]; do
    load_role $role
    index=$first
    while [ $index -lt $((first + size)) ]; do
      eval "its_state=\${state_$index-}"
      $1 $index
      index=$((index + 1))
    done
    role=$((role + 1))
  done
}

# A report is: index, attempt, failures, state. `exits` queues the replicas for `handle_exit`.
take_report() {
  [ $# = 4 ] && [ $1 -lt $replicas ] || return
  [ $((heard_tick_$1)) = 0 ] && reporters=$((reporters + 1))
  : $((heard_tick_$1 = tick)) $((heard_at_$1 = now))
  : $((failures_$1 = $3 > failures_$1 ? $3 : failures_$1)) $((leaving_$1 = $2 < attempt_$1))
  case $4 in
  left) : $((leaving_$1 = 0)) $((present_$1 = 0)) && return ;;
  ended) : $((ended_$1 = 1)) $((present_$1 = 0)) && return ;;
  esac
  : $((present_$1 = 1))
  [ $2 -lt $((attempt_$1)) ] && return
  if [ $2 -gt $((attempt_$1)) ]; then # its pod was replaced, and this leader had not asked for that
    [ $2 -gt $((attempt_$last_interrupted)) ] && last_interrupted=$1
    eval "attempt_$1=$2 state_$1= dropped_$1=0 budgets_unchecked=1"
  fi
  eval "[ \"\${state_$1-}\" = $4 ] && return; state_$1=$4"
  case $4 in
  interrupted) exits="$1 $exits" ;; # first, since it makes its peers fail
  failed | missing) exits="$exits $1" && : $((failed_tick_$1 = tick)) ;;
  esac
}

tally_replica() {
  : $((all_retries += failures_$1)) $((retries_$role += failures_$1))
  : $((latest_$role = attempt_$1 > latest_$role ? attempt_$1 : latest_$role))
  : $((earliest = attempt_$1 < earliest ? attempt_$1 : earliest))
  [ $policy = APPLICATION ] && : $((app_restarts = attempt_$1 > app_restarts ? attempt_$1 : app_restarts))
  [ $((leaving_$1)) = 1 ] && [ $((now - heard_at_$1)) -lt $silence ] && any_leaving=1
  [ $1 != 0 ] && [ $((present_$1)) = 1 ] && [ $((now - heard_at_$1)) -lt $silence ] && any_peer=1
  if [ $((heard_tick_$1)) != 0 ]; then
    [ $((ended_$1)) = 0 ] && any_untold=1
  elif [ $minimum = $size ] && [ "${verdict%:*}" != ABSENT ]; then
    any_untold=1 # its pod is on its way, unlike a spare one or one that was waited for in vain
  fi
  if [ -z "$its_state" ]; then
    absent=$1
    [ $((absent_$role += 1)) -gt $((size - minimum)) ] && absent_and_needed=$1
  fi
  if [ $((dropped_$1)) = 0 ] && [ $((heard_tick_$1)) != 0 ]; then # or else it is a spare with no pod
    : $((alive_$role += 1))
    [ $sidecar = 0 ] && [ "$its_state" != succeeded ] && any_unfinished=1
    case $sidecar$its_state in 0running | 0saving) any_running=1 ;; esac
  fi
  case $its_state in saving | saved) any_signalled=1 ;; esac
  case $its_state in '' | interrupted) ;; *)
    [ $((heard_tick_$1)) -lt $((heard_tick_$quietest)) ] && quietest=$1 ;;
  esac
}

# Adds the restarts that involved only this replica, or only its role.
tally_partial_restarts() {
  case $policy in
  REPLICA) ahead=$((attempt_$1 - app_restarts)) ;;
  ROLE) ahead=$(($1 == first ? latest_$role - app_restarts : 0)) ;;
  *) ahead=0 ;;
  esac
  : $((free_restarts += ahead > 0 ? ahead : 0))
}

# Sums up the replicas' variables.
#   For role r: retries_r, latest_r (its highest attempt), absent_r and alive_r.
#   Counts: all_retries, app_restarts (of the whole app) and free_restarts.
#   Replicas: `absent` has not reported at its attempt, `absent_and_needed` is one that its role
#   cannot spare, and `quietest` has been silent for the longest.
#   Flags: those named any_*. A replica is "untold" until it has acted on the verdict.
tally() {
  role=0
  while [ $role -lt $roles ]; do
    eval "retries_$role=0 latest_$role=0 absent_$role=0 alive_$role=0"
    role=$((role + 1))
  done
  all_retries=0 app_restarts=0 earliest=$((attempt_0)) quietest=0 absent= absent_and_needed=
  any_leaving= any_untold= any_unfinished= any_running= any_signalled= any_peer=
  for_each tally_replica
  # A continuation restarts every replica, whatever its policy.
  [ -n "$signal" ] && app_restarts=$((earliest > app_restarts ? earliest : app_restarts))
  free_restarts=$((app_restarts - all_retries))
  for_each tally_partial_restarts
}

# Moves replica $1 to attempt $2. Its pod exits when it reads that in the orders.
advance() {
  eval "attempt_$1=$2 state_$1= dropped_$1=0"
  [ -n "$its_state" ] && : $((leaving_$1 = 1))
}

advance_if_in_scope() {
  case $scope in
  REPLICA) [ $1 = $cause ] || return ;;
  ROLE) [ $role = $cause_role ] || return ;;
  esac
  advance $1 $((attempt_$1 + 1))
}

# Restarts replica $1, and the others that the policy $2 names. That is by default its role's.
restart() {
  load_role_of $1
  cause=$1 cause_role=$role scope=${2:-$policy} phase=hold held_at=$now
  for_each advance_if_in_scope
  tally
}

# Peers follow a replica whose pod was replaced without notice.
catch_up() {
  due=$app_restarts
  [ $policy = ROLE ] && due=$((latest_$role > due ? latest_$role : due))
  [ $((attempt_$1)) -lt $due ] && advance $1 $due && phase=hold held_at=$now
}

# Sets the verdict to the reason $1 and the replica $2, unless there is one already.
end_app() { verdict=${verdict:-$1:${2-}}; }

check_retries() {
  [ $((failures_$1)) != 0 ] && [ $((retries_$role)) -gt $((max_retries + size - minimum)) ] && end_app ERROR
}

# A pod that is killed whole, as for its memory, reports nothing. Only its replacement's counts
# show that a budget has been exceeded.
check_budgets() {
  budgets_unchecked=
  for_each check_retries
  interruptions_exceed $max_interruptions && end_app INTERRUPTED $last_interrupted
}

# Acts on the exit of replica $1. Returns 1 while it is too early to tell whether it is to blame.
handle_exit() {
  eval "its_state=\$state_$1"
  case $its_state in
  missing) end_app START_FAILED $1 ;;
  interrupted)
    if [ $max_interruptions = 0 ] || interruptions_exceed $((max_interruptions - 1)); then
      end_app INTERRUPTED $1
    else restart $1; fi
    ;;
  failed)
    # A lost node makes the replicas on other nodes fail, which must not spend their retries.
    # So every other replica has to report after this failure, or it counts as interrupted.
    if [ $((heard_tick_$quietest)) -le $((failed_tick_$1)) ]; then
      [ $((now - heard_at_$quietest)) -lt $silence ] && return 1
      last_interrupted=$quietest
      restart $quietest
      eval "[ -z \"\$state_$1\" ]" # the failure is dealt with if that restart included it
      return
    fi
    load_role_of $1
    if [ $((retries_$role)) -lt $max_retries ]; then
      count_as_failed $1
      : $((failures_$1 += 1))
      restart $1
    elif [ $((alive_$role)) -gt $minimum ]; then
      : $((dropped_$1 = 1))
      tally
    else end_app ERROR $1; fi
    ;;
  esac
  return 0
}

# Orders the present pod of replica $1 to exit so that the Job counts it as failed.
count_as_failed() { counted_pods="$counted_pods$1.$((attempt_$1)),"; }

check_time_limit() {
  [ $time_limit != 0 ] && [ -n "$started_at" ] || return
  if [ -z "$signal" ]; then
    [ $((now - started_at)) -gt $time_limit ] && end_app TIME_LIMIT
  elif [ $attempt -lt $((attempt_0)) ]; then
    : # this pod is about to be replaced, and the next has a new clock
  elif [ $phase != signal ]; then
    [ $((now - started_at)) -gt $((time_limit - before)) ] && phase=signal signalled_at=$now
  elif [ -z "$any_running" ] || [ $((now - signalled_at)) -gt $before ]; then
    is_count_settled || return
    started_at=
    if spend_continuation; then restart 0 APPLICATION; else end_app TIME_LIMIT; fi
  fi
}

decide() {
  # A new leader first hears from those who are already there.
  [ $reporters = $replicas ] || [ $((now - leading_since)) -ge $silence ] || return
  [ -n "$budgets_unchecked" ] && [ $reporters = $replicas ] && check_budgets
  [ -n "$verdict" ] && return
  for_each catch_up
  tally
  # The replicas remember the signal, even if the leader that sent it has been replaced.
  [ -n "$any_signalled" ] && [ $phase != signal ] && phase=signal signalled_at=$now started_at=$now
  if [ $phase != signal ]; then # after the signal, exit codes do not count
    set -- $exits
    while [ $# != 0 ] && [ -z "$verdict" ] && handle_exit $1; do shift; done
    exits=$*
  fi
  if [ $phase = hold ]; then
    # Spare replicas are waited for too, but only for a while.
    if [ -z "$absent_and_needed$any_leaving" ] && [ -z "$absent" -o $((now - held_at)) -ge $((2 * silence)) ]; then
      check_budgets
      phase=go started_at=${started_at:-$now}
    elif [ $((now - held_at)) -ge $gang_timeout ]; then
      end_app ABSENT ${absent_and_needed:-$absent}
    fi
  elif [ $phase = go ] && [ -z "$any_unfinished" ]; then
    end_app SUCCEEDED
  elif [ $((now - heard_at_$quietest)) -ge $gang_timeout ]; then
    end_app ABSENT $quietest
  fi
  check_time_limit
}

list_attempt() { orders="$orders $((attempt_$1))"; }

# Takes the reports, and publishes the orders: the run's uid, the phase, the verdict, the pods that
# count as failed (as ",INDEX.ATTEMPT,"), the leader's offer of logs, and each replica's attempt.
lead() {
  tick=$((tick + 1))
  if [ -s inbox ] && mv inbox reports; then
    while read -r line; do take_report $line; done <reports
  fi
  take_report 0 $attempt $failures $state
  tally
  [ -n "$verdict" ] || decide
  offer_logs
  orders="$uid $phase ${verdict:--} $counted_pods $log_offer"
  for_each list_attempt
  [ $replicas = 1 ] || [ "$orders" = "$published" ] || { echo "$orders" >draft && mv draft orders; }
  published=$orders
}

# The paths hold the run's uid, so a request that is meant for another run does nothing. The server
# gets none of the environment, and has no file to serve.
start_leading() {
  tick=0 reporters=0 last_interrupted=0 phase=hold held_at=$now leading_since=$now counted_pods=,
  exits= budgets_unchecked= started_at= published=
  recall_continuations
  [ $replicas = 1 ] && return
  mkdir -p www/cgi-bin
  : >orders
  # A report is checked well, because the leader uses its words in `eval` and in arithmetic.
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
  serve_logs
  chmod +x www/cgi-bin/$uid www/cgi-bin/$uid.logs
  env -i /.asyncjobx/bin/httpd -c /dev/null -p $port -h /.asyncjobx/www || exit
}
