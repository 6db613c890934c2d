#!/bin/sh
# rustdoc's JSON is unstable. Allowing that for all of Cargo would rebuild the dependencies.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
