# Nothing runs: the apptainer command, in user namespaces, and the busybox image as a .sif.
DEBIAN="fuse2fs busybox-static python3" # Without fuse2fs, every job's log starts with a note about it.
CONDA="apptainer=1.4"
CONTAINERS=yes

exports() {
  echo "ASYNCJOBX_TEST_APPTAINER_IMAGE=$DIR/busybox.sif"
  echo "ASYNCJOBX_TEST_APPTAINER_ARCHIVE=$DIR/busybox.tar"
}

setup() {
  mkdir "$DIR"/{config,tmp}
  # The settings are in the command itself, because SSH sessions do not get the lab's variables.
  cat >"$LAB/bin/apptainer" <<E
#!/bin/sh
export APPTAINER_USERNS=1 APPTAINER_CONFIGDIR=$DIR/config APPTAINER_CACHEDIR=$DIR/cache
export APPTAINER_TMPDIR=$DIR/tmp PATH=\$PATH:$CACHE/apptainer/bin
exec $CACHE/apptainer/bin/apptainer "\$@"
E
  chmod +x "$LAB/bin/apptainer"
  cp "$IMAGES/busybox.tar" "$DIR/"
  apptainer build "$DIR/busybox.sif" "docker-archive:$DIR/busybox.tar" >"$LAB/log/apptainer.log" 2>&1 ||
    die "apptainer build: $(tail "$LAB/log/apptainer.log")"
}
