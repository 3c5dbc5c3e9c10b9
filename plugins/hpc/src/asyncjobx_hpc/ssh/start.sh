# Becomes the agent, with the account's login environment. Its standard input is the channel.

load_login_environment() {
  local entry folder folders
  IFS=: read -ra folders <<<"$PATH"
  # NULs set the listing apart from what the profile prints, and from a daemon that it starts.
  {
    read -r -d '' entry
    while IFS= read -r -d '' entry && [ -n "$entry" ]; do export "$entry"; done
  } < <("${SHELL:-bash}" -l -c 'printf "\0"; env -0; printf "\0"')
  # /etc/profile often replaces the PATH, and so would undo sshd's settings and ~/.bashrc.
  for folder in "${folders[@]}"; do [[ :$PATH: == *":$folder:"* ]] || PATH+=:$folder; done
}

start_agent() { # PYTHON ARGUMENT...: without PYTHON, the first on the PATH that is new enough
  local python candidates=("$1") check='import sys; sys.exit(sys.version_info < (3, 10))'
  [ -n "$1" ] || candidates=(python3 python python3.{19..10})
  load_login_environment </dev/null &>/dev/null
  cd || exit
  for python in "${candidates[@]}"; do
    "$python" -I -S -c "$check" </dev/null &>/dev/null && exec "$python" -I -S -X utf8 -c "${@:2}"
  done
  echo "asyncjobx cannot start there: it found no Python 3.10 or later${1:+ at $1};" \
    "set the option python to its path"
}
