# What every script here shares: where things are, what is installed, and the safe environment.
#
# A service is a file recipes/NAME.sh. It may set DEBIAN (packages to install), one of UNPACK, CONDA
# and VENV (packages to put in $CACHE/NAME) and CONTAINERS (it runs containers), and defines:
#   setup          writes its configuration into $DIR and starts its daemons
#   exports        prints the NAME=VALUE lines that its clients get
#   start_DAEMON   starts one daemon and returns when it answers; stop_DAEMON is optional
# UNPACK lists Debian packages whose files are wanted without their set-up or dependencies.
# In VENV, a word LABEL: opens an environment of its own; see install.
set -euo pipefail

SERVICES=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
CHECKOUT=$(dirname "$SERVICES")
CACHE=${ASYNCJOBX_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/asyncjobx-services}
IMAGES=$CACHE/images
SYSTEM_PATH=/usr/sbin:/usr/bin:/sbin:/bin
ALL=($(basename -s .sh "$SERVICES"/recipes/*.sh))
BASE_DEBIAN="curl iproute2 procps util-linux"

die() { echo "services: $*" >&2; exit 1; }
usage() { sed -n 's/^# usage: /usage: /p; s/^#        /       /p' "$0" >&2; exit 2; }

check_names() {
  local name
  for name; do [[ " ${ALL[*]} " == *" $name "* ]] || die "unknown service '$name' (known: ${ALL[*]})"; done
}

declared() { # NAME VARIABLE: prints what that recipe sets it to
  (unset "$2"; DIR=; . "$SERVICES/recipes/$1.sh"; echo "${!2:-}")
}

run_containers() { # NAME...
  local name
  for name; do [ -z "$(declared "$name" CONTAINERS)" ] || return 0; done
  return 1
}

missing_debian() { # PACKAGE...
  local package
  for package; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || echo "$package"
  done
}

has_prefix() { # NAME UNPACK|CONDA|VENV: true when that folder is not needed, or holds what the recipe lists
  local packages; packages=$(declared "$1" "$2")
  [ -z "$packages" ] || [ "$(cat "$CACHE/$1/installed" 2>/dev/null)" = "$packages" ]
}

images_version() { sha256sum <"$SERVICES/build-images"; }
images_built() { [ "$(cat "$IMAGES/installed" 2>/dev/null)" = "$(images_version)" ]; }

is_installed() { # NAME
  [ -z "$(missing_debian $BASE_DEBIAN $(declared "$1" DEBIAN))" ] && has_prefix "$1" UNPACK &&
    has_prefix "$1" CONDA && has_prefix "$1" VENV && { ! run_containers "$1" || images_built; }
}

export_safe_environment() {
  local line name
  while read -r line; do
    case $line in
      '#'*) ;;
      *=*) export "${line?}" ;;
      *) for name in $(compgen -e); do [[ $name != $line ]] || unset "$name"; done ;;
    esac
  done <"$SERVICES/safe.env"
}

start_time() { # PID: prints nothing once it has ended. With the pid, this names one process for good.
  sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" { print $20 }' || true
}

live_pid() { # FILE holding "PID START_TIME": prints the pid, or fails if that process is gone
  local pid started
  [ -s "$1" ] && read -r pid started <"$1" && [ "$(start_time "$pid")" = "$started" ] && echo "$pid"
}

ends_within() { # SECONDS FILE
  local deadline=$((SECONDS + $1))
  while live_pid "$2" >/dev/null; do
    ((SECONDS < deadline)) || return 1
    sleep 0.05
  done
}
