#!/usr/bin/env bash
# Every check but those of ci/release.sh and the long part of ci/verbs.sh. It first installs what is missing, as root or with sudo.
set -euo pipefail
cd "$(dirname "$0")/.."
source ci/steps.sh

step ci/install.sh
step cargo fmt --all --check
step cargo fmt --check --manifest-path crates/ferrow-trials/fuzz/Cargo.toml
linters=$(ci/conda.sh linters actionlint cargo-deny)/bin
step "$linters/actionlint" .github/workflows/ci.yml
step "$linters/cargo-deny" --locked --workspace check licenses bans
step cargo xtask check
step cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
step env RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --lib --all-features --no-deps
step cargo xtask api
step cargo test --locked --workspace
step ci/libfabric-2.sh
# The emulated machine boots Debian's kernel. On Ubuntu, a job of its own has a container for that.
[[ ${CI_WITHOUT_VERBS-} ]] || step ci/verbs.sh --short
# Link-time optimisation would repeat most of the build for the program and again for the wheel.
export CARGO_PROFILE_RELEASE_LTO=off
# Naming both packages gives the libraries the wheel's features, so that they are built once.
step cargo build --locked --release --package ferrow-cli --package ferrow-python --bins
ferrow=${CARGO_TARGET_DIR:-target}/release/ferrow
step "$ferrow" demo
step ci/real-data.sh "$ferrow"
step ci/python-checks.sh
printf '\n[%3d s] every check passed\n' "$SECONDS"
