name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # Pinned, so that a new release's lints fail no change that has nothing to do with them.
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      # Some tests make network namespaces, which Ubuntu allows only to root.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: ci/test.sh
        env:
          # The next job runs them all.
          CI_WITHOUT_VERBS: "1"

  verbs:
    runs-on: ubuntu-24.04
    # The emulated machine boots Debian's kernel.
    container: debian:12
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: ci/verbs.sh

  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          # Cargo fetches from a clone of this one, which must not be shallow.
          fetch-depth: 0
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: ci/release.sh
