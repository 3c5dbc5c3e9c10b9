# The step of `exec`: runs a role's script with the environment of the replica's supervisor.
# It answers with an empty file, TOKEN.CODE, since srun would print an error for a code other than 0.
# usage: exec_step.sh JOB_FOLDER TOKEN SUPERVISOR_PID TERM ROLE_SCRIPT ARG...

token=tokens/$2
caller_is_there() { true <tokens && [ -e "$token" ]; } # opening the folder makes NFS look again

watch_caller() {
  trap '' HUP INT QUIT TERM
  while caller_is_there; do sleep 0.5; done
  kill -TERM -$$
  sleep 2
  kill -KILL -$$
}

run() { # Only arguments are used here, as the replica's variables may have any name.
  unset $(compgen -e)
  while IFS= read -r -d '' _entry; do
    case $_entry in
      BASH_FUNC_*) # an exported function, such as `module`
        _entry=${_entry#BASH_FUNC_}
        eval "${_entry%%[%(]*} ${_entry#*=}" && export -f "${_entry%%[%(]*}" ;;
      *) export "$_entry" ;;
    esac
  done <"/proc/$3/environ"
  [ -z "$4" ] || export TERM=$4
  exec /bin/sh "${@:5}" 2>&9 9>&-
}

exec 9>&2 2>/dev/null # or bash would report a signal that ends the command
cd "$1" && caller_is_there || exit 0
[ . -ef "/proc/$3/cwd" ] || { : >"$token.gone"; exit 0; }
trap : HUP INT QUIT TERM
watch_caller </dev/null >/dev/null 9>&- &
(run "$@")
code=$?
if caller_is_there; then : >"$token.$code"; kill -KILL $!; fi
wait
exit 0
