# The option `setup`, whose lines are in the array of that name.

run_setup_lines() {
  local line
  if ((${#setup[@]})) && ! type module >/dev/null 2>&1; then
    for line in /etc/profile.d/*{lmod,module}*.sh; do [ ! -r "$line" ] || . "$line"; done
  fi
  for line in "${setup[@]}"; do
    eval "$line" || { echo "set-up line failed with code $?: $line"; return 1; }
  done
}
