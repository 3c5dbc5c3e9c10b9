# Uploaded workspaces, on the login node. Each is a folder JOB_DIR/uploads/DIGEST.RANDOM:
#
#   files/      the workspace, which is never changed
#   checksum    of its names, sizes and times, since sites purge old files
#   users/      a link to each job folder that needs it; the job's file `uploads` lists them
#
# `rmdir users` succeeds only when no job is left, and then no link can be added, so removing an
# upload needs no lock. A name is never used twice, so a slow removal cannot hit a newer upload.

receive_upload() { # UPLOADS DIGEST RANDOM SIZE: unpacks a tar archive from stdin, all or nothing
  local archive=$1/.$3.tar draft=$1/.$3.tar.d
  # After an error the rest is still read, so that the sender gets to hear of it.
  head -c "$4" | { mkdir -p -m 700 "$1" && cat >"$archive" || ! cat >/dev/null; } &&
    (($(wc -c <"$archive") == $4)) && mkdir "$draft" "$draft"/{files,users} &&
    tar -xp --no-same-owner -f "$archive" -C "$draft/files" && chmod -R u+w "$draft" &&
    upload_checksum "$draft" >"$draft/checksum" && mv -T "$draft" "$1/$2.$3"
  local code=$?
  rm -rf "$archive" "$draft"
  return $code
}

find_upload() { # DIGEST: sets upload to the name of one that can be used
  for upload in "$job_dir/uploads/$1".*; do
    [ -d "$upload/users" ] && [ ! -e "$upload/damaged" ] && upload=${upload##*/} && return
  done
  return 1
}

hold_uploads() { # ID DIGEST...: for the draft that is the current folder; 48 if one is missing
  local digest upload link
  for digest in "${@:2}"; do
    find_upload "$digest" || return 48
    link=$upload/users/${PWD##*/.new.}
    echo "$link" >>uploads || return
    ln -s "../../../${job_folders##*/}/$1" "$job_dir/uploads/$link" && continue
    [ -d "$job_dir/uploads/$upload/users" ] && return 1 || return 48
  done
}

release_uploads() { # of the job in the current folder
  local link
  [ -e uploads ] || return 0
  while read -r link; do
    rm -f "$job_dir/uploads/$link"
    remove_upload_if_unused "$job_dir/uploads/${link%%/*}"
  done <uploads
}

remove_upload_if_unused() { # FOLDER
  rmdir "$1/users" 2>/dev/null && remove_tree "$1"
}

# Older jobs have no file `uploads`. Their batch.sh names folders in JOB_DIR/workspaces.
older_uploads() { sed -n 's/^workspaces=(\([A-Za-z0-9 ]*\))$/\1/p' batch.sh 2>/dev/null; }

remove_older_uploads() { # DIGEST...: those that no job names
  local digest
  for digest; do
    grep -qs "^workspaces=(.*$digest" /dev/null "$job_dir"/*/{,.ended/}*/batch.sh
    [ $? != 1 ] || remove_tree "$job_dir/workspaces/$digest"
  done
}

sweep_uploads() { # removes what killed processes and job folders removed by hand have left
  local upload
  cd "$job_dir/uploads" || return
  find . -maxdepth 1 -name '.*.tar*' -mtime +0 -exec rm -rf {} +
  for upload in *.*; do
    [ -e "$upload/checksum" ] && [ "$(find "$upload/checksum" -mtime +0)" ] || continue
    [ -d "$upload/users" ] || { remove_tree "$upload"; continue; }
    find "$upload/users" -mtime +0 -xtype l -delete
    remove_upload_if_unused "$upload"
  done
}
