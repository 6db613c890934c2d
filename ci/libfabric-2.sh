#!/usr/bin/env bash
# Runs the fabric's tests of tcp, and conformance on shm, again: the same binaries, on conda-forge's libfabric 2.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$(ci/conda.sh libfabric 'libfabric>=2,<3')
export FERROW_LIBFABRIC=$prefix/lib/libfabric.so.1 FERROW_LIBFABRIC_HEADERS=$prefix/include
export FERROW_TEST_CYCLES=100
cargo test --locked --workspace --test fabric --test layout -- tcp shm_conforms every_layout \
    --skip ipv6 --skip router --test-threads 4
