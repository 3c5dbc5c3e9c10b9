# Starts a command of `exec` in a replica's container. The arguments are the run's uid, and then
# the command. Its variables have our prefix, so that none of the replica's is changed.
unset ASYNCJOBX_SCRIPT

# A pod is asked for by name, and some controllers give that name to a later run's pod.
[ "${ASYNCJOBX_UID-$1}" = "$1" ] || { echo "the pod belongs to another run" >&2; exit 1; }
shift

# The program gets these changes from launch.sh.
if [ -n "${ASYNCJOBX_SHELL-}" ]; then
  export ASYNCJOBX_ATTEMPT=$((ASYNCJOBX_FAILURES + ${ASYNCJOBX_RESTARTS:-0}))
  unset ASYNCJOBX_SHELL ASYNCJOBX_FAILURES ASYNCJOBX_RESTARTS
fi

# Search PATH here, as a busybox shell may prefer its own applet to the program.
ASYNCJOBX_PROGRAM=$(
  case $1 in */*) exit ;; esac
  set -f; IFS=:
  for d in $PATH; do
    test -f "${d:-.}/$1" -a -x "${d:-.}/$1" && printf %s "${d:-.}/$1" && exit
  done
)
ASYNCJOBX_PROGRAM=${ASYNCJOBX_PROGRAM:-$1}
shift

# Once this process has ended, late input or a ping between the servers resets a connection, and the
# output still on its way is lost with the exit code. So this shell outlives the command.
trap ASYNCJOBX_STOPPED=1 TERM
trap : INT QUIT # a terminal sends these to both
exec 3>&2 2>/dev/null # or the shell would print "Killed"
(
  # The runtime lets a command run on when its caller hangs up, so the caller needs the process ids.
  (read -r _ _ _ parent _ </proc/self/stat; echo "asyncjobx $$ ${parent:-$$}")
  exec "$ASYNCJOBX_PROGRAM" "$@" 2>&3 3>&-
)
code=$?
trap '' INT QUIT

# It reports the exit code, discards the rest of the input, and waits for the caller's signal. It
# ends with 1, because the API server also reports success when it has lost the node.
PATH=/.asyncjobx/bin:/usr/bin:/bin:$PATH
sleep 3600 >/dev/null 3>&- &
finish() { kill -KILL $!; wait; exit $1; }
trap 'finish 1' TERM
printf '\036asyncjobx %s %03d' $$ $code >&3 || finish $code
[ -n "${ASYNCJOBX_STOPPED-}" ] && finish 1
cat >/dev/null
wait
exit 1
