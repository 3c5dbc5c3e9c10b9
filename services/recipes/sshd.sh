# OpenSSH on 127.0.0.1:2222 with throwaway keys: the login node of the lab's Slurm.
DEBIAN="openssh-client openssh-server rsync" # rsync is a floor of benchmarks/ssh_pull.py

exports() {
  echo "ASYNCJOBX_TEST_SSH_CONFIG=$DIR/ssh_config"
  echo "ASYNCJOBX_TEST_SSH_HOME=$DIR/home"
}

setup() {
  mkdir -p /run/sshd "$DIR/home"
  ssh-keygen -q -t ed25519 -N '' -f "$DIR/host"
  ssh-keygen -q -t ed25519 -N '' -f "$DIR/id"
  echo "[127.0.0.1]:2222 $(cat "$DIR/host.pub")" >"$DIR/known_hosts"
  cat >"$DIR/sshd_config" <<E
ListenAddress 127.0.0.1:2222
HostKey $DIR/host
PidFile none
LogLevel VERBOSE
AuthorizedKeysFile $DIR/id.pub
StrictModes no
UsePAM no
PermitRootLogin prohibit-password
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
Subsystem sftp internal-sftp
SetEnv "PATH=$LAB/bin:$CHECKOUT/.venv/bin:$SYSTEM_PATH" SLURM_CONF=$LAB/slurm/slurm.conf GLOO_SOCKET_IFNAME=lo
E
  cat >"$DIR/ssh_config" <<E
Host lab
  HostName 127.0.0.1
  Port 2222
  User root
  IdentityFile $DIR/id
  IdentitiesOnly yes
  UserKnownHostsFile $DIR/known_hosts
  BatchMode yes
E
  # sshd alone sees this copy, which keeps sessions out of the real home and its start-up files.
  awk -F: -v OFS=: -v home="$DIR/home" '$1 == "root" { $6 = home } 1' /etc/passwd >"$DIR/passwd"
  start_sshd
}

start_sshd() {
  spawn sshd unshare --mount sh -c \
    'mount --bind "$0/passwd" /etc/passwd && exec /usr/sbin/sshd -D -e -f "$0/sshd_config"' "$DIR"
  wait_for sshd ssh -F "$DIR/ssh_config" lab true
}

# Open connections outlive the listener, so they are cut too. The commands that they ran are left
# to notice, as after a real loss of connection.
stop_sshd() {
  local listener; listener=$(daemon_pid sshd) || return 0
  kill -STOP "$listener" # accepts nothing more
  kill -KILL $(connections_of "$listener") 2>/dev/null || true
  end_daemon sshd KILL
}

connections_of() { # PID: the sshd processes below it
  local child
  for child in $(pgrep --parent "$1" '^sshd'); do
    echo "$child"
    connections_of "$child"
  done
}
