# Starts a command of `exec` in a replica's container. The arguments are the run's uid, and then the
# command. Its variables have our prefix, so that none of the replica's is changed.

# A pod is asked for by name, and some controllers give that name to a later run's pod.
[ "${ASYNCJOBX_UID-$1}" = "$1" ] || { echo "the pod belongs to another run" >&2; exit 1; }
shift

# The program gets these changes from launch.sh.
if [ -n "${ASYNCJOBX_SHELL-}" ]; then
  export ASYNCJOBX_ATTEMPT=$((ASYNCJOBX_FAILURES + ${ASYNCJOBX_RESTARTS:-0}))
  unset ASYNCJOBX_SHELL ASYNCJOBX_FAILURES ASYNCJOBX_RESTARTS
fi

# The runtime lets a command run on when its caller hangs up, so the caller needs the process id.
echo "asyncjobx $$"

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
exec "$ASYNCJOBX_PROGRAM" "$@"
