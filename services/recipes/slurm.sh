# Slurm with accounting (munge, MariaDB, slurmdbd) and four nodes, each with four fake GPUs.
DEBIAN="slurmctld slurmd slurm-client slurmdbd munge mariadb-server"
NODES=(1 2 3 4)

exports() { echo "SLURM_CONF=$DIR/slurm.conf"; }

setup() {
  mkdir "$DIR"/{gpu,spool,state}
  (umask 077; head -c 128 /dev/urandom >"$DIR/munge.key")
  local gpu
  for gpu in 0 1 2 3; do ln -s /dev/null "$DIR/gpu/gpu$gpu"; done
  echo "Name=gpu File=$DIR/gpu/gpu[0-3]" >"$DIR/gres.conf"
  echo "CgroupPlugin=cgroup/v1" >"$DIR/cgroup.conf" # Unused, but keeps slurmd away from v2 and D-Bus.
  write_slurm_conf 300 on

  spawn munged munged --foreground --key-file="$DIR/munge.key" --socket="$DIR/munge.sock" \
    --pid-file="$DIR/munged.pid" --seed-file="$DIR/munge.seed"
  setup_database
  wait_for munged munge -n -S "$DIR/munge.sock"
  start_slurmdbd
  start_cluster
  wait_for slurmdbd sacct -n
}

setup_database() {
  # On the lab's tmpfs, so that nothing waits for the disk.
  local options=(--no-defaults --datadir=/run/mariadb --user=root --innodb-log-file-size=32M)
  mariadb-install-db "${options[@]}" --skip-test-db >"$LAB/log/mariadbd.log" 2>&1 ||
    die "mariadb-install-db: $(tail "$LAB/log/mariadbd.log")"
  spawn mariadbd mariadbd "${options[@]}" --socket="$DIR/db.sock" --bind-address=127.0.0.1 --port=13306
  wait_for mariadbd mariadb --no-defaults -S "$DIR/db.sock" -e \
    "create user if not exists slurm@localhost identified by 'slurm';
     grant all on slurm_acct_db.* to slurm@localhost"
  cat >"$DIR/slurmdbd.conf" <<E
AuthType=auth/munge
AuthInfo=socket=$DIR/munge.sock
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort=16819
SlurmUser=root
PidFile=$DIR/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=13306
StorageUser=slurm
StoragePass=slurm
E
  chmod 600 "$DIR/slurmdbd.conf"
}

write_slurm_conf() { # MIN_JOB_AGE on|off
  local node
  {
    cat <<E
ClusterName=lab
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its credential has expired, which by default takes 120 s.
AuthInfo=socket=$DIR/munge.sock,cred_expire=8
StateSaveLocation=$DIR/state
SlurmdSpoolDir=$DIR/spool/%n
SlurmctldPidFile=$DIR/slurmctld.pid
SlurmdPidFile=$DIR/slurmd-%n.pid
SlurmdLogFile=$LAB/log/slurmstepd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=2
# Only the backfill scheduler starts heterogeneous jobs, and by default it runs every 30 s.
SchedulerType=sched/backfill
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
MinJobAge=$1
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP PriorityTier=2
PartitionName=spare Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=1 GraceTime=4
E
    for node in "${NODES[@]}"; do
      echo "NodeName=n$node NodeHostname=localhost NodeAddr=127.0.0.1 Port=$((17000 + node))" \
        "CPUs=32 RealMemory=64000 Gres=gpu:4"
    done
    [ "$2" = off ] || cat <<E
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=16819
AccountingStoragePass=$DIR/munge.sock
AccountingStorageTRES=gres/gpu
AccountingStoreFlags=job_comment,job_script
E
  } >"$DIR/slurm.conf"
}

start_slurmdbd() {
  spawn slurmdbd slurmdbd -D
  wait_for_port slurmdbd 16819
}

start_slurmctld() {
  spawn slurmctld slurmctld -D
  wait_for_port slurmctld 16817
  wait_for slurmctld squeue -h
}

start_cluster() {
  local node
  start_slurmctld
  for node in "${NODES[@]}"; do
    mkdir -p "$DIR/spool/n$node"
    spawn "slurmd-n$node" slurmd -D -N "n$node"
  done
  for node in "${NODES[@]}"; do wait_for_port "slurmd-n$node" $((17000 + node)); done
  wait_for slurmctld sh -c "[ \$(sinfo -hN -p main -o %t | grep -cxE 'idle|mix|alloc') = ${#NODES[@]} ]"
}

configure_slurm() { # SETTING...: what is not given returns to its default
  local setting node min_job_age=300 accounting=on
  for setting; do
    [[ $setting =~ ^(min-job-age=[0-9]+|accounting=(on|off))$ ]] || usage
    case $setting in
      min-job-age=*) min_job_age=${setting#*=} ;;
      accounting=*) accounting=${setting#*=} ;;
    esac
  done
  end_daemon slurmctld
  for node in "${NODES[@]}"; do end_daemon "slurmd-n$node"; done
  write_slurm_conf "$min_job_age" "$accounting"
  start slurmdbd
  start_cluster
}

export SLURM_CONF=$DIR/slurm.conf
