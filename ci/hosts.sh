#!/usr/bin/env bash
# Several hosts on one machine, for tests: network namespaces joined by veth pairs and a bridge.
#
#   ci/hosts.sh COUNT
#
# Prints a line for each host: its address, then the words to put before a command that is to run
# there. They hold no spaces, and the command keeps the process id, so it can be signalled.
#
#   10.77.0.1 nsenter --target=4242 --net --
#
# It then takes orders on standard input, and answers each with "ok":
#
#   drop FROM TO    packets from one address to another vanish, and the sender is not told
#   heal            all packets arrive again
#
# When standard input ends, as it does when the caller dies, so do the hosts and whatever still runs
# on them. Nothing changes in the machine's own network. It needs root, or user namespaces.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "hosts.sh: $*" >&2
    exit 1
}

count=${1-}
[[ $count =~ ^[1-9][0-9]?$ ]] || fail "give the number of hosts, from 1 to 99"
for program in ip nft nsenter setpriv unshare; do
    command -v $program >/dev/null || fail "$program is missing: ci/install.sh installs it"
done

make=(unshare --net)
enter=(--net)
if ((EUID != 0)); then
    make+=(--map-current-user --keep-caps)
    enter+=(--user --preserve-credentials)
fi
# The bridge gets a namespace too, in which the rest of this script runs.
if [[ ${FERROW_BRIDGE-} != "$$" ]]; then
    "${make[@]}" true || fail "cannot make a network namespace: be root, or allow user namespaces"
    FERROW_BRIDGE=$$ exec "${make[@]}" "$BASH" "$0" "$count"
fi

declare -A holders
namespaces=() # As open descriptors, which cannot come to mean another, as a process id can.
end_hosts() {
    local namespace process tenants=()
    for namespace in "${namespaces[@]}"; do
        for process in /proc/[0-9]*; do
            [[ $process/ns/net -ef /proc/$$/fd/$namespace ]] && tenants+=("${process#/proc/}")
        done
    done
    kill -KILL "${tenants[@]}" 2>/dev/null || true
}
trap end_hosts EXIT

on() {
    nsenter --target="${holders[$1]:?no host has the address $1}" --net -- "${@:2}"
}

ip link add bridge0 up type bridge
lines=()
for ((host = 1; host <= count; host++)); do
    address=10.77.0.$host
    # A namespace without a name lasts as long as a process is in it.
    read -r holder < <(exec unshare --net setpriv --pdeathsig=KILL sh -c 'echo $$; exec sleep infinity')
    exec {namespace}<"/proc/$holder/ns/net"
    holders[$address]=$holder
    namespaces+=("$namespace")
    ip link add "port$host" up master bridge0 type veth peer name eth0 netns "$holder"
    on $address ip -batch - <<<"link set lo up
        address add $address/24 dev eth0
        link set eth0 up"
    lines+=("$address nsenter --target=$holder ${enter[*]} --")
done
# The kernel opens a port some time after its link comes up.
for ((tries = 0; $(bridge link | grep -c 'state forwarding') < count; tries++)); do
    ((tries < 1000)) || fail "the bridge does not forward"
    sleep 0.02
done
printf '%s\n' "${lines[@]}"

while read -r order from to; do
    case $order in
    # At the receiver, since a sender's own filter would fail the send.
    drop) on "$to" nft "add table ip faults
            add chain ip faults input { type filter hook input priority 0; }
            add rule ip faults input ip saddr $from drop" ;;
    heal) for address in "${!holders[@]}"; do on "$address" nft flush ruleset; done ;;
    *) fail "\"$order\" is not an order: give \"drop FROM TO\" or \"heal\"" ;;
    esac
    echo ok
done
