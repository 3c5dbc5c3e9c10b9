# Runs beside a program, and fails if the pod is stopped while that runs. Otherwise a program that
# exits 0 on SIGTERM would make its Job succeed. $1 names the program's container.
#
# A pod's deadline stops it just as a deletion does, so from the age of $2 seconds on, that is taken
# for the cause. Kubelet made the folder as it started the pod's clock, before it pulled any image.
is_early() {
  [ -z "$1" ] && return
  born=$(date -r /.asyncjobx +%s) && now=$(date +%s) && [ $((now - born)) -lt $1 ]
}
deadline=$2
trap 'is_early $deadline && exit 213; exit 214' TERM
command -v sleep >/dev/null || exit 128 # as if the image had no shell

# The program has no parent in the pod, and kubelet mounts a file named after its container.
is_program() {
  read -r stat <"$1/stat" || return
  case ${stat##*) } in ?' 0 '*) ;; *) return 1 ;; esac
  while read -r mount; do
    case $mount in */containers/"$2"/*) return ;; esac
  done <"$1/mountinfo"
  return 1
}

for process in /proc/[0-9]*; do
  if is_program "$process" "$1" 2>/dev/null; then
    while [ -e "$process" ]; do sleep 1 & wait; done
    break
  fi
done
# If the program ended on a SIGTERM, ours is on its way.
sleep 1 & wait
