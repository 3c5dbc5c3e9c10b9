# Claims the job folders of many trials at once, on the login node. It does what `claim` in login.sh
# does for one, but starts each program once for all of them, as that is what takes the time.
#
# A TRIAL is ID/FINGERPRINT/UID/DIGESTS, with spaces between the digests. The request defines
# `write_files_UID`, which writes the start of one trial's files, and `write_endings`, which appends
# to them what all have in common.

prepare() { # GROUP TRIAL...: reports each as `submit` would, or with 49 if it is not sent yet
  local drafts=$job_folders/.new.$HOSTNAME.$BASHPID.$RANDOM LC_ALL=C trial id uid stored said code=0
  local -A new=() # UID/DIGESTS, by id
  for trial in "${@:2}"; do
    id=${trial%%/*} uid=${trial#*/*/}
    [ -d "$id" ] || [ -d ".ended/$id-${uid%/*}" ] || new[$id]=$uid
  done
  ((${#new[@]} == 0)) || said=$(claim_new 2>&1) || code=$?
  for trial in "${@:2}"; do
    id=${trial%%/*} uid=${trial#*/*/}
    if [ -n "${new[$id]}" ] && ((code)); then
      report "$id" $code "$said"
    elif [ -n "${new[$id]}" ] && [ ! -d "$drafts/$id" ]; then
      report "$id" 49 ""
    elif cd "$job_folders/.ended/$id-${uid%/*}" 2>/dev/null; then
      report_run "$id"
    elif ! { cd "$job_folders/$id" && read -r stored <fingerprint; } 2>/dev/null; then
      report "$id" 1 "$job_folders/$id is in the way, and is not a job folder that you can read"
    else
      create state/group "$1" # an earlier run counts for the limit, however it was submitted
      if [[ $trial != "$id/$stored/"* ]] || is_foreign .; then report "$id" 45 ""
      elif is_run; then report_run "$id"
      else report "$id" 49 ""
      fi
    fi
  done
  for id in "${!new[@]}"; do cd "$drafts/$id" 2>/dev/null && release_uploads; done
  cd "$job_folders" && rm -rf "$drafts"
}

claim_new() { # uses the variables of `prepare`. The draft of a trial whose id is taken stays.
  local ids=("${!new[@]}") digest upload link links=()
  for id in "${ids[@]}"; do
    for digest in ${new[$id]#*/}; do find_upload "$digest" || return 48; done
  done
  mkdir -m 700 "$drafts" && cd "$drafts" &&
    mkdir -m 700 "${ids[@]}" "${ids[@]/%//state}" "${ids[@]/%//logs}" "${ids[@]/%//tokens}" || return
  for id in "${ids[@]}"; do
    cd "$drafts/$id" && "write_files_${new[$id]%/*}" || return
    for digest in ${new[$id]#*/}; do # as `hold_uploads` does
      find_upload "$digest" || return 48
      link=$upload/users/${drafts##*/.new.}.${#links[@]}
      echo "$link" >>uploads || return
      links+=("../../../${job_folders##*/}/$id" "$job_dir/uploads/$link")
    done
  done
  cd "$drafts" && write_endings && append_to_all reserve "$(printf %32768s)" || return
  if ! make_links "${links[@]}"; then
    for link in "${links[@]}"; do [[ $link != /* || -d ${link%/*} ]] || return 48; done
    return 1
  fi
  mv -t "$job_folders" -- "${ids[@]}" 2>/dev/null
  return 0
}

append_to_all() { printf %s "$2" | tee -a -- "${ids[@]/%//$1}" >/dev/null; } # PATH TEXT

# `ln` needs a process for each link whose name is not its target's, and perl one for all of them.
make_links() { # TARGET NAME...
  (($#)) || return 0
  perl -e 'while (@ARGV) { symlink(shift, shift) or exit 1 }' -- "$@" >/dev/null 2>&1 ||
    printf '%s\0' "$@" | xargs -0 -n 2 -P 4 ln -sfT --
}
