#!/usr/bin/env bash
# Usage: ci/slurm.sh COMMAND...
# Runs COMMAND on the login node of a real Slurm cluster, whose nodes node-1 to node-3 are namespaces
# of this machine. Each has a FERROW_DIR of its own, under one path. It needs root.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

cluster=$(mktemp -d)
coproc hosts { exec "$(dirname "$0")/hosts.sh" 4; }
# The hosts end with that script's input, and so does all that runs on them.
trap 'exec {hosts[1]}>&-; wait; rm -rf "${cluster:?}"' EXIT

chmod 755 "$cluster"
mkdir "$cluster"/{local,state}
echo "127.0.0.1 localhost" >"$cluster/hosts"
declare -A enter
for name in login node-{1..3}; do
    read -r address words <&"${hosts[0]}"
    enter[$name]=$words
    echo "$address $name" >>"$cluster/hosts"
done

export SLURM_CONF=$cluster/slurm.conf FERROW_DIR=$cluster/local/ferrow
# KillOnBadExit keeps its default. Nothing outside the namespaces can reach the daemons.
cat >"$SLURM_CONF" <<END
ClusterName=ferrow
SlurmctldHost=login
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MailProg=/bin/true
StateSaveLocation=$cluster/state
SlurmctldPidFile=$cluster/state/pid
SlurmdSpoolDir=$cluster/local
SlurmdPidFile=$cluster/local/pid
TmpFS=$cluster/local
NodeName=node-[1-3] CPUs=8
PartitionName=all Nodes=ALL Default=YES
END

on() {
    # shellcheck disable=SC2086
    ${enter[$1]} unshare --uts --mount sh -ec '
        hostname "$1"
        mount --bind "$0/hosts" /etc/hosts
        mount -t tmpfs local "$0/local"
        mount -t tmpfs shm /dev/shm
        shift
        exec "$@"' "$cluster" "$@"
}

on login slurmctld -D >>"$cluster/log" 2>&1 &
for name in node-{1..3}; do on "$name" slurmd -D >>"$cluster/log" 2>&1 & done
for ((tries = 0; $(on login sinfo --noheader --Node --states=idle --responding | wc -l) < 3; tries++)); do
    ((tries < 300)) || { cat "$cluster/log"; echo "slurm.sh: the nodes do not come up"; exit 1; } >&2
    sleep 0.2
done
on login "$@"
