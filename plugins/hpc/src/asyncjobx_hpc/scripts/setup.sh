# The option `setup`, whose lines are in the array `_setup`.

run_setup_lines() {
  local _line
  if ((${#_setup[@]})) && ! type module >/dev/null 2>&1; then
    for _line in /etc/profile.d/*{lmod,module}*.sh; do [ ! -r "$_line" ] || . "$_line"; done
  fi
  for _line in "${_setup[@]}"; do
    eval "$_line" || { echo "set-up line failed with code $?: $_line"; return 1; }
  done
}
