#!/usr/bin/env bash
# The checks that are too slow for ci/test.sh, of the last commit. It publishes nothing.
# `cargo xtask outside bench` is left to an idle machine.
set -euo pipefail
cd "$(dirname "$0")/.."
source ci/steps.sh

step ci/install.sh git=git python3-venv=/usr/share/doc/python3-venv
step cargo xtask oldest-rust
step cargo xtask aarch64
step cargo xtask fuzz --check
step env DIFFERENTIAL_SEEDS=300 ci/python-checks.sh -k test_differential
step ci/cluster.sh
step cargo xtask wheels
step cargo xtask outside
printf '\n[%3d s] every check passed\n' "$SECONDS"
