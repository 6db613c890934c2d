#!/usr/bin/env bash
# Usage: ci/demo.sh [DATA]
# Builds the `ferrow` command and runs its demo. It first installs Rust and a C compiler if they are missing.
set -euo pipefail
root=$(dirname "$0")/..
source "$root/ci/steps.sh"

"$root/ci/install.sh" --build
cargo run --locked --release --manifest-path "$root/Cargo.toml" -- demo "$@"
