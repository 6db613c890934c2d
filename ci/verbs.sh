#!/usr/bin/env bash
# Runs the fabric's tests of verbs, and the command over it, on a software RoCE card in an emulated machine.
set -euo pipefail
cd "$(dirname "$0")/.."
source ci/steps.sh

ci/install.sh --build libfabric-bin=fi_pingpong

FI_MR_CACHE_MAX_COUNT=0 cargo test --locked --workspace --test fabric \
    --config "target.'cfg(unix)'.runner = ['$PWD/ci/rdma-machine.sh']" -- --ignored

cargo build --locked --workspace --bin ferrow
use=(ci/verbs-command.sh "$(realpath "${CARGO_TARGET_DIR:-target}/debug/ferrow")")
# First with the provider's cache of registrations, which is its default, and then with the card's own RMA.
ci/rdma-machine.sh bash -c '"$@" && FI_MR_CACHE_MAX_COUNT=0 "$@"' - "${use[@]}"
