# Our variables have lower-case names, and so may the user's: `size`, `steps`, `checkpoint`. An
# assignment of ours would change what the job inherits. So this comes before any such assignment.

list_variables() { compgen "$1" -X '![[:lower:]]*'; } # -e|-v: the exported ones, or all

_names=$(list_variables -e) _inherited=
for _name in $_names; do printf -v _inherited '%s %s=%q' "$_inherited" "$_name" "${!_name}"; done
