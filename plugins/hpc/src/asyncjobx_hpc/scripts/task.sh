# The start of replica.sh, which runs twice. The batch system starts the *task*, which only takes
# note of signals. The task starts the *supervisor*, which runs the program in a session of its own.
# POSIX sh, since it may run in a container. Its variables have odd names to keep out of the job's way.
# usage: replica.sh ROLE ROUND RETRIES POLICY SPARE_REPLICAS RANK0_HOST DEADLINE REPLICA

# What a shell starts in the background ignores SIGINT, and only bash can undo that.
[ -n "$BASH" ] || ! command -v bash >/dev/null || exec bash --posix "$0" "$@"
# Posix mode keeps bash from reading $BASH_ENV, but also from telling of a program's fatal signal.
[ -z "$BASH" ] || set +o posix

_role=$1 _round=$2 _retries=$3 _policy=$4 _spares=$5 _rank0=$6 _deadline=$7 _replica=$8
_task=$9 _start=${10:-$PWD}
case $_replica in [!0-9]*) eval "_replica=\$$_replica" ;; esac
# Relative paths keep pointing at this run's folder, even if it is deleted and its id is reused.
cd "$(dirname "$0")" || exit
_dir=$PWD
_journal=state/replica.$_role.$_replica
_orders=tokens/$_role@$_round@send # see `order` in steps.sh
_own=tokens/$_role@$_round@$_replica@

start_supervisor() {
  trap - INT QUIT
  exec setsid "${BASH:-/bin/sh}" ${BASH:+--posix} ./replica.sh "$@" $$ "$_start"
}

if [ -z "$_task" ]; then
  for _signal in $_signals; do trap "_woken=1; create \"\${_own}got-$_signal\"" "$_signal"; done
  # Slurm's notice of a preemption is SIGTERM, which at some sites goes to all our descendants.
  # As an orphan, a program that saves on another signal is spared it.
  if [ -n "$_checkpoint" ]; then start_supervisor "$@" & else start_supervisor "$@"; fi |
    { trap '' $_signals; read -r _code && [ "$_code" = 0 ]; } &
  while _woken=; wait $!; _code=$?; [ -n "$_woken" ] && [ $_code -gt 128 ]; do :; done
  exit $_code
fi
