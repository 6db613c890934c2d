# shellcheck shell=bash
# For a script of checks to source.

# ci/install.sh may have just put Rust there.
export PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"

step() {
    printf '\n[%3d s] %s\n' "$SECONDS" "$*"
    "$@"
}
