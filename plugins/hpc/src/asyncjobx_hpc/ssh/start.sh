# Becomes the agent, with the account's login environment. Its standard input is the channel.
# The variables have odd names, so that they replace none of the user's.

load_login_environment() {
  local _entry _folder _folders
  IFS=: read -ra _folders <<<"$PATH"
  # NULs set the listing apart from what the profile prints, and from a daemon that it starts.
  {
    read -r -d '' _entry
    while IFS= read -r -d '' _entry && [ -n "$_entry" ]; do export "$_entry"; done
  } < <("${SHELL:-bash}" -l -c 'printf "\0"; env -0; printf "\0"')
  # /etc/profile often replaces the PATH, and so would undo sshd's settings and ~/.bashrc.
  for _folder in "${_folders[@]}"; do [[ :$PATH: == *":$_folder:"* ]] || PATH+=:$_folder; done
}

start_agent() { # PYTHON ARGUMENT...: without PYTHON, the first on the PATH that is new enough
  local _python _candidates=("$1") _check='import sys; sys.exit(sys.version_info < (3, 10))'
  [ -n "$1" ] || _candidates=(python3 python python3.{19..10})
  load_login_environment </dev/null &>/dev/null
  cd || exit
  for _python in "${_candidates[@]}"; do
    "$_python" -I -S -c "$_check" </dev/null &>/dev/null &&
      exec "$_python" -I -S -X utf8 -c "${@:2}"
  done
  echo "asyncjobx cannot start there: it found no Python 3.10 or later${1:+ at $1};" \
    "set the option python to its path"
}
