#!/usr/bin/env bash
# Usage: crates/ferrow-c/install.sh PREFIX [--debug]
# Builds the C libraries, and installs them with their header, pkg-config file and CMake file.
set -euo pipefail
prefix=$(realpath -m "${1:?usage: install.sh PREFIX [--debug]}")
cd "$(dirname "$0")"

profile=release flags=(--release --package ferrow-c)
# With the whole workspace the features are those of `cargo test`, so little is left to build.
[[ ${2-} == --debug ]] && profile=debug flags=(--workspace --lib --bins --examples)
(cd ../.. && cargo build --quiet --locked "${flags[@]}")
built=$(cd ../.. && realpath "${CARGO_TARGET_DIR:-target}/$profile")
version=$(cargo pkgid | sed 's/.*[#@]//')

install -D -m 644 include/ferrow.h "$prefix/include/ferrow.h"
install -D -m 644 "$built/libferrow_c.a" "$prefix/lib/libferrow.a"
install -D "$built/libferrow_c.so" "$prefix/lib/libferrow.so.0"
ln -sf libferrow.so.0 "$prefix/lib/libferrow.so"
install -D -m 644 package/ferrow-config.cmake "$prefix/lib/cmake/ferrow/ferrow-config.cmake"
mkdir -p "$prefix/lib/pkgconfig"
sed "s/@VERSION@/$version/" package/ferrow.pc.in >"$prefix/lib/pkgconfig/ferrow.pc"
