# A run's outputs, on the login node: JOB_DIR/outputs/ID-UID, and what the job left in its own
# folder. That is what differs between work-DIGEST and its upload, and any file that is not ours,
# since `setup` and some containers start in the job folder itself.

own_names='state|tokens|secrets|copying|reserve|uploads|fingerprint|app\.json|batch\.log'
own_names+='|(batch|replica|role-[^/]*|container-[^/]*)\.sh'
own_names+='|(logs/)?\.nfs[0-9a-f]+|logs/[^/]*\.[0-9]+\.[0-9]+\.(out|err|json|said)'
work_names='\./work-[A-Za-z0-9]+'
bytecode='*/__pycache__/*.pyc*'

enter_run_or_trace() { enter_run "$1" "$2" || cd "$job_folders/.ended/$1-$2" 2>/dev/null; } # ID UID
find_own() { find . -mindepth 1 -regextype posix-extended -regex "\./($own_names)" -prune "$@"; }
work_folders() { find . -maxdepth 1 -type d -regex "$work_names" -printf '%P\n' | sort; }

inventory() { # FOLDER [FIND_TEST...]: prints MODE TYPE SIZE TIME /PATH//LINK_TARGET and a NUL
  [ ! -d "$1" ] || find -H "$1" -ignore_readdir_race -regextype posix-extended "${@:2}" \( \
    -type f -printf '%m f %s %T@ /%P//\0' -o -type l -printf '%m l 0 0 /%P//%l\0' \)
}

# With -u, prints what the job created or changed, and with -d the rest. If the upload is gone,
# every file counts as new.
compare_with_upload() { # WORK_FOLDER -u|-d
  local digest=${1#work-} upload
  upload=$job_dir/workspaces/$digest
  [ ! -e uploads ] || upload=$job_dir/uploads/$(grep -o "^$digest\.[^/]*" uploads)/files
  {
    # Twice for -u, so that a file that the job removed is not unique.
    if [ "$2" = -u ]; then inventory "$upload" | sed -z p; else inventory "$upload"; fi 2>/dev/null
    inventory "$1" ! -path "$bytecode"
  } | sort -z -k2 | uniq -z -f1 "$2"
}

list_outputs() { # ID UID: each folder's name, followed by its inventory
  local work was_in
  export LC_ALL=C
  set -o pipefail
  printf '%s\0' "$job_dir/outputs/$1-$2"
  enter_run_or_trace "$@" && was_in=$PWD
  inventory "$job_dir/outputs/$1-$2" || return
  [ -n "$was_in" ] || return 0
  for work in $(work_folders); do
    printf '%s\0' "./$work"
    compare_with_upload "$work" -u || return
  done
  printf '.\0'
  inventory . \( -regex "\./($own_names)" -o -type d -regex "$work_names" \) -prune -o
}

# Prints a tar archive, and then what tar had to say.
send_outputs() { # ID UID BYTES: that many bytes of names, each with a NUL, come on stdin
  local said before
  unset TAR_OPTIONS
  enter_run_or_trace "$@" || cd /
  before=$(pwd -P)
  # `tail` takes in all names before tar writes, as the client reads only after it has sent them.
  { said=$(head -c "$3" | tail -c "$3" | LC_ALL=C tar -cPf - --format=gnu --no-recursion \
    --hard-dereference --no-unquote --null -T - 2>&1 >&3); } 3>&1
  [ "$before" = / ] || [ . -ef "$before" ] || said+=$'\nthe app was deleted meanwhile; pull again'
  printf %s "$said"
}

remove_outputs() { # ID UID
  refuse_foreign "$@"
  remove_tree "$job_dir/outputs/$1-$2" || return
  enter_run_or_trace "$@" || return 0
  remove_tree $(work_folders) && find_own -o ! -type d -print0 | xargs -0 rm -f --
}

# Leaves only `state` in the current folder, which is a deleted run's. It is safe to repeat, and
# only renames what it keeps. Needs nullglob, dotglob and the C locale.
collect_outputs() { # OUTPUT_FOLDER
  local work entry older
  remove_tree secrets tokens copying reserve
  for work in $(work_folders); do
    find "$work" -type d ! -perm -u+rwx -exec chmod u+rwx {} \;
    compare_with_upload "$work" -d | sed -z 's|^[^/]*/||; s|//.*||' |
      (cd "$work" && xargs -0 rm -f --)
    find "$work" -depth \( -path "$bytecode" -type f -o -type d -empty \) -delete
  done
  older=$(older_uploads)
  release_uploads
  find_own ! -name state -exec rm -rf {} +
  remove_older_uploads $older
  rmdir logs
  [ "$(find -H "$1" ! -type d -print -quit)" ] || find "$1" -depth -type d -empty -delete
  for work in $(work_folders); do
    mkdir -p "$job_dir/outputs" && chmod 700 "$work" && move_into "$1" "$work"
  done
  for entry in *; do
    [[ $entry == state || -z $(find "./$entry" ! -type d -print -quit) ]] && continue
    [[ -d $entry && ./$entry =~ ^$work_names$ ]] ||
      { mkdir -p -m 700 "$1" && move_into "$1/$entry" "./$entry"; }
  done
} 2>/dev/null

is_taken() { [ -e "$1" ] || [ -L "$1" ]; }
is_folder() { [ -d "$1" ] && [ ! -L "$1" ]; }

move_into() { # TARGET SOURCE: merges folders, and names collisions as `place_outputs` does
  local target=$1 n entry free=()
  for ((n = 2; ; n++)); do
    is_taken "$target" || { mv -nT "$2" "$target"; return; }
    is_folder "$2" && is_folder "$target" && break
    target=$1~$n
  done
  for entry in "$2"/*; do
    if is_taken "$target/${entry##*/}"; then
      move_into "$target/${entry##*/}" "$entry"
    else
      free+=("$entry")
    fi
  done
  ((${#free[@]} == 0)) || printf '%s\0' "${free[@]}" | xargs -0 mv -nt "$target" --
  rmdir "$2"
}
