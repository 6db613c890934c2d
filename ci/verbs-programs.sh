#!/usr/bin/env bash
# Usage: ci/verbs-command.sh FERROW
# Pipes data and reads a cache over verbs, encrypted and in plaintext. ci/verbs.sh runs it.
set -euo pipefail
ferrow=$1
FERROW_DIR=$(mktemp -d)
FERROW_SECRET=$("$ferrow" secret)
export FERROW_DIR FERROW_SECRET
cd "$FERROW_DIR"
mkdir rows
for size in 1 5000 3000000; do head -c "$size" /dev/urandom >"rows/$(printf %07d "$size")"; done
cat rows/* >sent

for plaintext in 0 1; do
    export FERROW_PLAINTEXT=$plaintext
    "$ferrow" pipe listen "ofi+verbs://10.77.0.1:700$plaintext" >piped &
    "$ferrow" pipe connect "ofi+verbs://10.77.0.1:700$plaintext" --wait <sent
    wait $!
    cmp sent piped

    server=ofi+verbs://10.77.0.1:710$plaintext
    "$ferrow" cache start --listen "$server" --memory 256MiB
    "$ferrow" cache load --server "$server" files rows
    "$ferrow" cache cat --server "$server" files 0 1 2 | cmp sent -
    "$ferrow" cache stop
done
