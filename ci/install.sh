#!/usr/bin/env bash
# Usage: ci/install.sh [--build | PACKAGE=PROOF...]
# Installs whatever ci/test.sh needs and this machine lacks, or with --build only what compiling
# needs. For Debian and its relatives.
set -euo pipefail

# Each package, with a command or a file that shows it is there.
declare -A proofs=(
    [build-essential]=cc
    [ca-certificates]=/etc/ssl/certs/ca-certificates.crt
    [curl]=curl
)
[[ ${1-} == --build ]] && shift || proofs+=(
    [bzip2]=bzip2
    [cmake]=cmake
    [dataset-fashion-mnist]=/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
    [iproute2]=/bin/ip
    [libfabric-bin]=fi_pingpong
    [libfabric-dev]=/usr/include/rdma/fabric.h
    [mpich]=mpiexec.hydra
    [nasm]=nasm
    [nftables]=/usr/sbin/nft
    [openmpi-bin]=mpirun.openmpi
    [pkgconf]=pkg-config
    [python3-numpy]=/usr/lib/python3/dist-packages/numpy
)

for extra; do proofs[${extra%%=*}]=${extra#*=}; done

missing=()
for package in "${!proofs[@]}"; do
    proof=${proofs[$package]}
    [[ $proof == /* && -e $proof ]] || command -v "$proof" >/dev/null || missing+=("$package")
done

if ((${#missing[@]})); then
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    echo "installing ${missing[*]}"
    # One unreachable source need not matter: the install says so if it does.
    "${apt[@]}" update || true
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
fi

if ! command -v cargo >/dev/null; then
    curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path --profile minimal
fi
cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
