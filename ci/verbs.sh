#!/usr/bin/env bash
# Usage: ci/verbs.sh [--short]
# Tests verbs on a software RoCE card in an emulated machine: the command, generated scenarios and,
# unless it is to be short, the fabric's tests.
set -euo pipefail
cd "$(dirname "$0")/.."
source ci/steps.sh

ci/install.sh --build libfabric-bin=fi_pingpong

seeds=2
if [[ ${1-} != --short ]]; then
    seeds=20
    in_machine=(--config "target.'cfg(unix)'.runner = ['$PWD/ci/rdma-machine.sh']" -- --ignored)
    step cargo test --locked --package ferrow-fabric --lib "${in_machine[@]}"
    step cargo test --locked --workspace --test fabric "${in_machine[@]}"
fi
# A test of each package has its programs built as `cargo test` has them.
step cargo test --locked --workspace --no-run --quiet
step ci/rdma-machine.sh ci/verbs-programs.sh "$(realpath "${CARGO_TARGET_DIR:-target}/debug")" "$seeds"
