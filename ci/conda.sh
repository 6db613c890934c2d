#!/usr/bin/env bash
# Usage: ci/conda.sh NAME PACKAGE...
# Makes an environment of conda-forge's packages, unless it is there, and prints its directory.
# It uses micromamba, mamba or conda, and fetches micromamba if there is none of them.
set -euo pipefail

home=${FERROW_ENVIRONMENTS:-${XDG_CACHE_HOME:-$HOME/.cache}/ferrow/environments}
prefix=$home/$1
shift
mkdir -p "$home"
exec 9>"$home/lock"
flock 9

fetch_micromamba() {
    local platform=linux-64
    [[ $(uname -m) == x86_64 ]] || platform=linux-$(uname -m)
    [[ -x $home/bin/micromamba ]] ||
        curl --proto '=https' -sSfL "https://micro.mamba.pm/api/micromamba/$platform/latest" |
        tar -xj -C "$home" bin/micromamba || return
    echo "$home/bin/micromamba"
}

if [[ ! -f $prefix/packages || $(<"$prefix/packages") != "$*" ]]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda || fetch_micromamba) || {
        echo "error: cannot fetch micromamba; install it, mamba or conda, and run this again" >&2
        exit 1
    }
    echo "installing $* in $prefix" >&2
    rm -rf "${prefix:?}"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 9>&-
    echo "$*" >"$prefix/packages"
fi
echo "$prefix"
