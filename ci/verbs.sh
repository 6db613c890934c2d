#!/usr/bin/env bash
# Usage: ci/verbs.sh [ARGUMENT OF THE TESTS...]
# Runs the fabric's tests of verbs on a software RoCE card, in an emulated machine.
set -euo pipefail
cd "$(dirname "$0")/.."

export FI_MR_CACHE_MAX_COUNT=0
cargo test --locked --workspace --test fabric \
    --config "target.'cfg(unix)'.runner = ['$PWD/ci/rdma-machine.sh']" -- --ignored "$@"
