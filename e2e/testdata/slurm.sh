#!/bin/bash
# slurm.sh COMMAND... runs a command beside a Slurm cluster of one node, in the current
# directory. It is for new network, process and host-name namespaces, whose end ends the daemons.
set -euo pipefail
hostname localhost
head -c 64 /dev/urandom >munge.key
chmod 600 munge.key
munged --force --socket="$PWD/munge" --key-file="$PWD/munge.key" --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed" 2>/dev/null
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/munge
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
ProctrackType=proctrack/pgid
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 State=IDLE
PartitionName=all Nodes=localhost Default=YES
END
echo CgroupPlugin=cgroup/v1 >cgroup.conf # which it then has no use for; v2 would want systemd
export SLURM_CONF=$PWD/slurm.conf
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
for _ in {1..300}; do
	[[ $(sinfo -ho %T 2>/dev/null) == idle ]] && break
	sleep 0.1
done
"$@" || { tail -n 20 ./*.log && exit 1; }
