#!/usr/bin/env bash
# Usage: ci/real-data.sh PROGRAM
# Runs the demo on Fashion-MNIST, then loads it and reads it back, locally and over TCP:
# from memory, from a spill directory, after a restart and after a kill.
set -euo pipefail

ferrow=$1
images=/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
header_bytes=16

"$ferrow" demo "$images"

FERROW_DIR=$(mktemp -d)
FERROW_SECRET=$(head -c 24 /dev/urandom | base64)
export FERROW_DIR FERROW_SECRET
unset FERROW_SERVER
trap '"$ferrow" cache stop 2>/dev/null || true; rm -r "$FERROW_DIR"' EXIT

start() {
    local said
    said=$("$ferrow" cache start --listen tcp://127.0.0.1:0 "$@" 2>&1) || { echo "$said"; false; }
    mapfile -t addresses < <(sed -n 's/^listening on //p' <<<"$said")
    ((${#addresses[@]} == 2))
}

reads_back() {
    for address in "${addresses[@]}"; do
        "$ferrow" cache cat images --server "$address" |
            cmp - <(gzip -dc "$images" | tail -c "+$((header_bytes + 1))")
        echo "identical through $address, $1"
    done
}

start
for load_at in "${addresses[@]}"; do
    "$ferrow" cache load images "$images" --server "$load_at"
    reads_back "from memory"
    "$ferrow" cache drop images
done
"$ferrow" cache stop

spilling=(--memory 16MiB --spill-dir "$FERROW_DIR/spill")
start "${spilling[@]}"
"$ferrow" cache load images "$images"
reads_back "spilled"

"$ferrow" cache stop
start "${spilling[@]}"
reads_back "after stop and start"

server=$("$ferrow" cache info --json | sed 's/.*"pid":\([0-9]*\).*/\1/')
kill -KILL "$server"
# The lock is free once the process has gone.
flock --timeout 30 "$FERROW_DIR/spill/ferrow-lock" true
start "${spilling[@]}"
reads_back "after SIGKILL"
