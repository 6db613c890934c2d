#!/usr/bin/env bash
# Usage: ci/python.sh [PIP_PACKAGE...]
# Builds this checkout's wheel, installs it in an environment that has PyTorch and the tools that
# the checks use, and prints that environment's directory.
set -euo pipefail
cd "$(dirname "$0")/.."

base=$(ci/conda.sh python python=3.12 pip pytorch-cpu torchvision pillow pandas h5py)
environment=$(realpath -m "${CARGO_TARGET_DIR:-target}/python")
# Libraries whose data sets, rows and settings the tests put behind the cache.
tried=(accelerate datasets lightning lmdb ml_dtypes monai nibabel omegaconf pydantic torch_geometric transformers)
pip=("$environment/bin/python" -m pip --quiet --disable-pip-version-check)
{
    "$base/bin/python" -m venv --system-site-packages --without-pip "$environment"
    "${pip[@]}" install --no-compile maturin mypy pytest pytest-xdist ruff "${tried[@]}" "$@"
    rm -rf "${environment:?}/wheels"
    "$environment/bin/maturin" build --quiet --locked --release --out "$environment/wheels"
    "${pip[@]}" install --force-reinstall --no-deps "$environment"/wheels/*.whl
} >&2
echo "$environment"
