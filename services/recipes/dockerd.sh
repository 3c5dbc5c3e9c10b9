# Docker's own daemon, without cgroups, with the busybox and Python images loaded.
DEBIAN="containerd runc crun tini iptables libdevmapper1.02.1 busybox-static python3"
UNPACK="docker.io" # Installed, it would start at every boot and rewrite the machine's firewall.
CONTAINERS=yes

exports() { echo "ASYNCJOBX_TEST_DOCKERD=unix://$DIR/docker.sock"; }

setup() {
  mkdir "$DIR/bin"
  printf '#!/bin/sh\nexec /usr/bin/crun --cgroup-manager=disabled "$@"\n' >"$DIR/bin/crun"
  ln -s /bin/true "$DIR/bin/modprobe" # dockerd would load firewall modules for the whole machine.
  ln -s /usr/bin/tini-static "$DIR/bin/docker-init" # The package's own link works only in /usr/bin.
  cat >"$LAB/bin/docker" <<E
#!/bin/sh
export DOCKER_HOST=unix://$DIR/docker.sock DOCKER_CONFIG=$DIR/client
exec $CACHE/dockerd/usr/bin/docker "\$@"
E
  chmod +x "$DIR/bin/crun" "$LAB/bin/docker"
  # The containerd that dockerd would start itself writes to /opt/containerd, by its "opt" plugin.
  cat >"$DIR/containerd.toml" <<E
version = 2
root = "$DIR/containerd"
state = "/run/docker-containerd"
disabled_plugins = [
  "io.containerd.grpc.v1.cri",
  "io.containerd.internal.v1.opt",
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs",
]
[grpc]
address = "$DIR/containerd.sock"
E
  # The default OOM score and limit on open files both need CAP_SYS_RESOURCE.
  cat >"$DIR/daemon.json" <<E
{
  "hosts": ["unix://$DIR/docker.sock"],
  "group": "root",
  "containerd": "$DIR/containerd.sock",
  "data-root": "$DIR/data",
  "exec-root": "/run/docker",
  "deprecated-key-path": "$DIR/key.json",
  "storage-driver": "overlay2",
  "live-restore": true,
  "iptables": false,
  "oom-score-adjust": 0,
  "default-ulimits": {"nofile": {"Name": "nofile", "Soft": 4096, "Hard": 4096}},
  "default-runtime": "crun",
  "runtimes": {"crun": {"path": "$DIR/bin/crun"}}
}
E
  spawn docker-containerd containerd --config "$DIR/containerd.toml"
  wait_for docker-containerd test -S "$DIR/containerd.sock"
  start_dockerd
  local image
  for image in busybox python; do docker load -q -i "$IMAGES/$image.tar" >/dev/null; done
}

start_dockerd() {
  # With $container set, dockerd loads no AppArmor profile into the machine's kernel.
  spawn dockerd env container=lab "PATH=$DIR/bin:$CACHE/dockerd/usr/sbin:$CACHE/dockerd/usr/bin:$SYSTEM_PATH" \
    dockerd --config-file "$DIR/daemon.json"
  wait_for dockerd curl -fsS --unix-socket "$DIR/docker.sock" http://localhost/_ping
}
