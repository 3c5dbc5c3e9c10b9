# Bash that both the login node and the batch script use.

upload_checksum() { # UPLOAD
  find "$1/files" -type f -printf '%s %T@ %P\0' -o -printf '%y %P\0' | LC_ALL=C sort -z | cksum
}

disk_is_full() { # FOLDER: succeeds if that is why a small file cannot be written there
  local probe=$1/.probe.$HOSTNAME.$BASHPID said
  said=$(LC_ALL=C dd if=/dev/urandom of="$probe" bs=8K count=1 2>&1)
  rm -f "$probe"
  [[ $said == *"No space left"* || $said == *[Qq]"uota exceeded"* ]]
}
