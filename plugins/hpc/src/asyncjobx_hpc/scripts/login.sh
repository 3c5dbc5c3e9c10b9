# What asyncjobx does on the login node. Each call runs in a subshell, from the folder that holds
# the jobs' folders, with stderr joined to stdout. Needs bash 4.2.

unset CDPATH # or `cd ID` could enter another folder of that name

# The batch system's `commands` may replace these.
list_history() { false; }
cluster_name() { :; }
sweep_arrays() { :; }

# Slurm replaces these, for array tasks. They work in a job's folder.
read_fingerprint() { read -r stored <fingerprint; }
print_definition() { [ ! -e app.json ] || cat app.json; }
is_array_being_sent() { false; }
unpack() { :; }
look_for_task() { :; }
leave_arrays() { :; }

enter() { # FOLDER: exits with 44 if there is none
  cd -- "$1" 2>/dev/null && job_folders=$PWD job_dir=${PWD%/*} && return
  local error; error=$(LC_ALL=C ls -d -- "$1/." 2>&1)
  [[ $error == *"No such file"* ]] && exit 44
  echo "$error"
  exit 1
}

create() { # FILE TEXT: fails if it exists. On a full disk it uses the job's reserve.
  set -C
  { echo "$2" || { rm -f "${1%state/*}reserve"; echo "$2"; } || ! rm -f "$1"; } 2>/dev/null >"$1"
  local code=$?
  set +C
  return $code
}

tell_full_disk() { # fails if it is not full
  disk_is_full "$job_folders" && echo "the disk of $job_dir is full or over quota"
}

remove_tree() { rm -rf -- "$@" 2>/dev/null || { chmod -R u+rwx -- "$@"; rm -rf -- "$@"; }; }

read_uid() { # FOLDER: sets uid, as `_read_app` in records.py does
  local app
  read -r app 2>/dev/null <"$1/state/app" || return
  [[ $app =~ ^\{\"format\":[0-9]+,\"uid\":\"([0-9a-f]+)\" ]] && uid=${BASH_REMATCH[1]} && return
  uid=$(printf %s "$app" | sha256sum) && uid=${uid::16}
}

# Afterwards, relative paths point at that run, even if its folder is renamed and its id reused.
enter_run() { # ID UID: fails unless that run has the id. An empty UID means any.
  local uid
  cd "$job_folders/$1" 2>/dev/null && read_uid . && [ "${2:-$uid}" = "$uid" ]
}

read_records() { # ID...: prints FILE:LINE. Ids hold no spaces and no wildcards.
  local LC_ALL=C n=$((($# + 3) / 4))
  (($# > 100)) || { read_states "$@"; return; }
  # Four readers wait for the file system together, and `cat` keeps their lines apart.
  cat <(read_states "${@:1:n}") <(read_states "${@:1+n:n}") \
    <(read_states "${@:1+2*n:n}") <(read_states "${@:1+3*n}")
}

read_states() { # ID...: no status needs the file `group`, which is left out
  printf '%s\0' ${@/%//state/[!g]*} | LC_ALL=C xargs -0 grep -aH '' --
} 2>&1

read_log_ends() { # ID...: prints the line `==> ID/batch.log <==` before each
  printf '%s\0' "${@/%//batch.log}" | xargs -0 tail -v -c 8192 -- 2>/dev/null
}

read_apps() { LC_ALL=C grep -aH '' -- "${@/%//state/app}"; } # ID...

# NFS clients cache sizes, and that a file is missing, until the file or its folder is opened.
read_sizes() { # FILE...
  local file
  for file; do [ -e "$file" ] || true <"${file%/*}"; done 2>/dev/null
  printf '%s\0' "$@" | LC_ALL=C xargs -0 wc -c --
}

read_bytes() { # FILE OFFSET COUNT
  exec dd if="$1" iflag=skip_bytes,count_bytes skip="$2" count="$3" bs=256K 2>/dev/null
}

# One rename frees the id and turns the folder into the run's trace. It cannot move a later run by
# mistake: if one has the id, this run's trace exists already, and the rename fails.
retire() { # ID UID: enters the trace, or fails with 44 if there is no such run
  local trace=$job_folders/.ended/$1-$2 try
  shopt -s nullglob dotglob
  export LC_ALL=C
  for try in first last; do
    enter_run "$@" || break
    # The first try may have failed on a full disk, so make room.
    [ $try = first ] || rm -f reserve ../.arrays/*.reserve batch.log logs/*.[0-9]*.[0-9]*.{out,err}
    touch state 2>/dev/null # `sweep` takes this for the time of the delete
    mkdir -p -m 700 "${trace%/*}" && mv -T "$job_folders/$1" "$trace" && break
    [ -d "$trace" ] && break
    [ $try = first ] || return 1
  done
  cd "$trace" 2>/dev/null || return 44
  leave_arrays || :
}

delete() { # ID UID: prints a NUL, and then each place that holds outputs, with a NUL
  local outputs=$job_dir/outputs/$1-$2 left
  refuse_foreign "$@"
  retire "$@"
  case $? in
    0) collect_outputs "$outputs"; left=$(find_own -o ! -type d -print -quit) ;;
    44) ;;
    *) return 1 ;;
  esac
  printf '\0'
  [ ! -d "$outputs" ] || printf '%s\0' "$outputs"
  [ -z "$left" ] || printf '%s\0' "$PWD" # files that we may not move
  (sweep) >/dev/null 2>&1
  return 0
}

sweep() { # Once a day, removes week-old traces, and finishes deletes that were killed.
  local name count=0
  cd "$job_folders/.ended" && [ -z "$(find .swept -mtime -1)" ] || return
  while read -r name; do
    ((++count <= 200)) || return # the next delete goes on
    (
      cd "./$name" || exit
      [ "$(echo *)" = state ] || collect_outputs "$job_dir/outputs/$name"
      if [ "$(find_own -o ! -type d -print -quit)" ]; then touch state; else remove_tree "$PWD"; fi
    )
  done < <(find . -mindepth 2 -maxdepth 2 -name state -mtime +6 -printf '%h\n' | cut -c 3-)
  touch .swept
  find "$job_folders/" -maxdepth 1 -name '.new.*' -mtime +0 -exec rm -rf {} + # of killed submits
  sweep_arrays
  sweep_uploads
}

# The rest calls the batch system's find_job and cancel_job, and the request's write_files,
# write_secrets and send.

claim() { # ID DIGEST...: creates the job's folder atomically, locked by $me; fails if it exists
  local draft=.new.$HOSTNAME.$BASHPID.$RANDOM code
  mkdir -m 700 "$draft" "$draft"/{state,logs,tokens} && cd "$draft" || exit
  # The reserve is given up when a record cannot be written, to make room on a full disk.
  hold_uploads "$@" && write_files && printf %32768s >reserve &&
    { [ -z "$me" ] || echo "$me" >state/sending; }
  code=$?
  ((code == 0)) && mv -T "../$draft" "../$1" 2>/dev/null && cd "$job_folders" && return
  release_uploads
  cd "$job_folders" && rm -rf "$draft"
  ((code == 0)) || exit $code
  return 1
}

withdraw_claim() { # ID: removes the current folder, whose job never reached the queue
  local uid
  read_uid . && retire "$1" "$uid" && release_uploads
  [ "$PWD" != "$job_folders/.ended/$1-$uid" ] || remove_tree "$PWD"
}

stamp() { printf -v me '%s %s %(%s)T' "$HOSTNAME" "$BASHPID" -1; } # what a lock holds

take_lock() { # the submit lock of the current folder
  ! is_array_being_sent || return
  create state/sending "$me" && return
  lock_is_stale state/sending && rm -f state/sending
  return 1
}

why_locked() { tell_full_disk || echo "another process is submitting it"; }

delete_claim() { # ID: removes what an interrupted submit left, and never a run
  local me job
  stamp
  enter_run "$1" && ! is_run && ! is_foreign . && has_our_mark || return 0
  take_lock || take_lock || return 0
  trap 'rm -f state/sending' EXIT
  look_for_job "$1" || return
  [ -n "$job" ] || is_run || withdraw_claim "$1"
}

is_run() { [ -s state/job ] || [ -s state/batch ]; } # fails for a folder whose job was never sent

lock_is_stale() { # FILE
  local host pid since
  # A lock stays empty if its writer was killed, or the disk was full.
  read -r host pid since <"$1" || since=$(date -r "$1" +%s) || return
  (($(date +%s) - since > 600)) || { [ "$host" = "$HOSTNAME" ] && ! kill -0 "$pid"; }
} 2>/dev/null

look_for_job() { # ID: sets job, if the queue has a job of this folder
  local said line
  job=
  said=$(find_job "$1" 2>&1) || { echo "$said"; return 1; }
  while read -r line; do
    [[ $line == *"$(pwd -P)"* || $line == *"$PWD"* ]] && [[ $line =~ ^[0-9]+ ]] && job=$BASH_REMATCH
  done < <(echo "$said") # a here-string may need a file, and the disk may be full
  look_for_task || return
  [ . -ef "$PWD" ] || job= # another run has the folder's name by now
  return 0
}

read_job() { # REPLY ACCEPTED_PATTERN: sets job to the number in a submit's reply, or fails
  local line
  job=
  while read -r line; do [[ ! $line =~ $2 ]] || job=${BASH_REMATCH[1]}; done < <(echo "$1")
  [ -n "$job" ]
}

is_in_doubt() { # CODE REPLY DOUBT_PATTERN: may a submit that gave no number have made a job?
  (($1 == 0 || ($1 > 128 && $1 < 160))) || [[ $2 =~ $3 ]]
}

accept() { read_uid . && printf '\n%s' "$uid" && exit 0; exit 46; }

# Exits with 0 accepted, and prints the run's uid last. Otherwise 45 taken by another app, 46 in
# doubt, 47 refused, 48 an upload is missing; with any other code nothing was sent.
submit() { # ID FINGERPRINT ACCEPTED_PATTERN DOUBT_PATTERN UID DIGEST...
  local id=$1 me resumed= try stored job= said code uid
  stamp
  for ((try = 0; ; try++)); do
    cd "$job_folders" || exit
    cd ".ended/$id-$5" 2>/dev/null && accept # an earlier try started it, and it was deleted
    if [ ! -d "$id" ]; then
      claim "$id" "${@:6}" && { enter_run "$id" "$5" || exit 46; } && break
    elif { cd "$id" && read_fingerprint; } 2>/dev/null; then
      [ "$stored" = "$2" ] && ! is_foreign . || exit 45
      is_run && accept
      has_our_mark || exit 45
      take_lock && resumed=1 && break
    elif ((try > 10)); then
      echo "$job_folders/$id is in the way, and is not a job folder that you can read"
      exit 1
    fi
    ((try < 100)) || { why_locked; exit 46; }
    sleep 0.2
  done

  trap 'rm -f state/sending' EXIT
  is_run && accept
  [ -z "$resumed" ] || look_for_job "$id" || exit 46
  if [ -z "$job" ]; then
    unpack && (umask 077; write_secrets) || { withdraw_claim "$id"; exit 1; }
    said=$(send <batch.sh 2>&1)
    code=$?
    read_job "$said" "$3"
  fi
  if [ -z "$job" ]; then
    echo "$said"
    is_in_doubt $code "$said" "$4" || [ -s state/job ] && exit 46
    withdraw_claim "$id"
    exit 47
  fi
  record_job "$job" || exit 46
  accept
}

record_job() { # JOB: the batch script makes the same claim, so of two jobs only one can ever run
  local stored=$1
  create state/job "$1" || read -r stored <state/job || return
  # A cancel that came meanwhile has found no job to stop.
  [ "$stored" = "$1" ] && [ ! -e state/cancel ] || cancel_job "$1" >/dev/null 2>&1
  return 0
}

cancel() { # ID UID
  local job= marked=
  enter_run "$@" || return 0
  refuse_foreign "$@"
  # An ended job may still be in the queue, and cancelling it would cancel its dependants.
  grep -qs '^[0-9]* end ' state/batch && return
  # Write the mark first, so that the batch script does not take the signals for a failure.
  create state/cancel "$(date +%s)" && marked=1
  { read -r job 2>/dev/null <state/job || look_for_job "$1"; } &&
    { [ -z "$job" ] || cancel_job "$job"; } && { rm -rf secrets; return 0; }
  [ -z "$marked" ] || rm -f state/cancel
  return 1
}

settle() { # ID UID [VERDICT]: for a job that has ended with no record of its own
  enter_run "$1" "$2" || return 0
  [ ! -e secrets ] || rm -rf secrets
  [ -z "$3" ] || create state/verdict "$3"
}
