# Prepares the program, which starts once `go` is written. This part comes before any assignment,
# so that no variable of the program's environment is changed.
export ASYNCJOBX_ATTEMPT=$((ASYNCJOBX_FAILURES + ${ASYNCJOBX_RESTARTS:-0}))
(
  PATH=/.asyncjobx/bin:$PATH:/usr/bin:/bin
  cd /.asyncjobx && mkfifo go stderr stderr_copy
) || exit

# `&` would make the program ignore SIGINT and SIGQUIT. So it is part of a pipeline instead, whose
# other part kills the subshell that would wait for it. `setsid` keeps the program's `kill 0` from
# reaching the supervisor.
exec 3>&1 4>&2 2>/dev/null
(
  {
    trap : TERM
    $(PATH=/.asyncjobx/bin:/usr/bin:/bin:$PATH; command -v setsid) "$ASYNCJOBX_SHELL" -c '
      read -r ASYNCJOBX_SHELL </.asyncjobx/go || exit
      [ -p /.asyncjobx/stdout ] && exec 3>/.asyncjobx/stdout
      exec >&3 3>&- 4>&- 2>/.asyncjobx/stderr
      echo $$ >/.asyncjobx/pid
      # Search PATH here, as a busybox shell may prefer its own applet to the program.
      ASYNCJOBX_SHELL=$(
        case $1 in */*) test -f "$1" -a -x "$1" && printf %s "$1"; exit ;; esac
        set -f; IFS=:
        for d in $PATH; do
          test -f "${d:-.}/$1" -a -x "${d:-.}/$1" && printf %s "${d:-.}/$1" && exit
        done
      )
      if [ -z "$ASYNCJOBX_SHELL" ]; then
        printf "%s: no such program, or permission denied\n" "$1" >&2
        : >/.asyncjobx/missing
        exit 127
      fi
      shift
      set -- "$ASYNCJOBX_SHELL" "$@"
      eval "$ASYNCJOBX_RESTORE" # see render/variables.py
      unset ASYNCJOBX_SHELL ASYNCJOBX_FAILURES ASYNCJOBX_RESTARTS ASYNCJOBX_RESTORE
      exec "$@"' asyncjobx "$@"
    echo $? >/.asyncjobx/code
  } | "$ASYNCJOBX_SHELL" -c 'kill -KILL $PPID'
  :
)
exec 2>&4 3>&- 4>&-
