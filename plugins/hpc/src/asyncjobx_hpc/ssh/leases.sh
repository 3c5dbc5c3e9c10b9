# A run has its own copy of an upload from its submit on, and so needs it no longer than that. Its
# link in `users` only keeps the upload for the next submits. The link points nowhere, so
# `sweep_uploads` removes it after a day. See scripts/uploads.sh.

lease_upload() { # DIGEST UID...: prints the folder of its files, or fails with 48 if there is none
  local upload uids=("${@:2}")
  find_upload "$1" || return 48
  upload=$job_dir/uploads/$upload
  if ! ln -sf -t "$upload/users" -- "${uids[@]/#/../}"; then
    [ -d "$upload/users" ] && return 1 || return 48
  fi
  if [ "$(upload_checksum "$upload")" != "$(<"$upload/checksum")" ]; then
    create "$upload/damaged"
    return 48
  fi
  printf %s "$upload/files"
}

end_leases() { # UID...
  local uid link upload links=()
  local -A uploads=()
  for uid; do
    for link in "$job_dir"/uploads/*/users/"$uid"; do
      [ -L "$link" ] && links+=("$link") && uploads[${link%/users/*}]=
    done
  done
  rm -f -- "${links[@]}"
  for upload in "${!uploads[@]}"; do remove_upload_if_unused "$upload"; done
}
