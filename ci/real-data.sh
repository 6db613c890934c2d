#!/usr/bin/env bash
# Usage: ci/real-data.sh PROGRAM
# Runs the demo on Fashion-MNIST, then loads it and reads it back, locally and over TCP.
set -euo pipefail

ferrow=$1
images=/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
header_bytes=16

"$ferrow" demo "$images"

FERROW_DIR=$(mktemp -d)
FERROW_SECRET=$(head -c 24 /dev/urandom | base64)
export FERROW_DIR FERROW_SECRET
unset FERROW_SERVER

coproc "$ferrow" cache serve --listen tcp://127.0.0.1:0 2>&1
server=$COPROC_PID
trap 'kill "$server"; wait "$server"; rm -r "$FERROW_DIR"' EXIT

addresses=()
while read -r -t 30 line <&"${COPROC[0]}" && [[ $line != ready* ]]; do
    echo "$line"
    [[ $line != "listening on "* ]] || addresses+=("${line#listening on }")
done
((${#addresses[@]} == 2))

for load_at in "${addresses[@]}"; do
    "$ferrow" cache load images "$images" --server "$load_at"
    for read_at in "${addresses[@]}"; do
        "$ferrow" cache cat images --server "$read_at" |
            cmp - <(gzip -dc "$images" | tail -c "+$((header_bytes + 1))")
        echo "identical through $read_at"
    done
    "$ferrow" cache drop images
done
