#!/usr/bin/env bash
# Usage: ci/verbs-programs.sh FOLDER SEEDS
# Uses the programs in FOLDER over verbs, encrypted and in plaintext. ci/verbs.sh runs it in its machine.
set -euo pipefail
trap 'echo "failed: $BASH_COMMAND" >&2' ERR
PATH=$1:$PATH
card=ofi+verbs://10.77.0.1
cd "$(mktemp -d)"
FERROW_SECRET=$(ferrow secret)
export FERROW_DIR=$PWD/client FERROW_SECRET

mkdir rows
for row in {10..33}; do head -c $((row < 12 ? row : 1000000)) /dev/urandom >"rows/$row"; done
cat rows/* >all

# What the card has sent as messages, and not moved by RMA.
sends() { cat /sys/class/infiniband/roce/ports/1/hw_counters/rdma_sends; }

pipe() {
    ferrow pipe listen "$1" >piped &
    ferrow pipe connect "$1" --wait <rows/33
    wait $!
    cmp rows/33 piped
}

perf() {
    ferrow perf listen "$1" --once &
    ferrow perf connect "$1" --wait --duration 0.2s "${@:2}"
    wait $!
}

pool() {
    local member before
    for member; do
        FERROW_DIR=$PWD/${member##*:} ferrow cache start --listen "$member" --memory 256MiB
    done
    ferrow cache load --server "$1,$2" files rows
    before=$(sends)
    ferrow cache cat --server "$1,$2" files {0..23} | cmp all -
    # The rows fill 1,300 packets, unless RMA moves them.
    ((FERROW_PLAINTEXT == ($(sends) - before < 500)))
    for member; do FERROW_DIR=$PWD/${member##*:} ferrow cache stop; done
}

for plaintext in 0 1; do
    export FERROW_PLAINTEXT=$plaintext
    pipe "$card:7${plaintext}00"
    perf "$card:7${plaintext}01" --test stream --size 1MiB
    pool "$card:7${plaintext}02" "$card:7${plaintext}03"
done
unset FERROW_PLAINTEXT

FI_PROVIDER=verbs ferrow doctor | grep -E '^ofi\+verbs +ok .* on roce$'
ferrow-trials scenarios --transport ofi+verbs --seeds "$2"
