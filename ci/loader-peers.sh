#!/usr/bin/env bash
# Installs FFCV, SPDL and DALI for the benchmarks, and prints their environment's directory. A peer
# that cannot be installed is left out, and the benchmarks then name it.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$(ci/conda.sh peers python=3.11 pip libopencv=4 py-opencv=4 libjpeg-turbo pkg-config numba \
    'numpy<2' pytorch-cpu torchvision cxx-compiler setuptools)
export PATH=$prefix/bin:$PATH PKG_CONFIG_PATH=$prefix/lib/pkgconfig
pip=(python -m pip --quiet --disable-pip-version-check install 'numpy<2')
{
    # FFCV asks for a second OpenCV, which would replace the one that it is linked to.
    "${pip[@]}" assertpy fastargs psutil pytorch-pfn-extras terminaltables tqdm &&
        "${pip[@]}" --no-build-isolation --no-deps ffcv || true
    # SPDL uses the FFmpeg that came with OpenCV, and looks for it beside its own libraries.
    "${pip[@]}" spdl &&
        ln -sf "$prefix"/lib/lib{av,sw}*.so.* "$prefix"/lib/python3.11/site-packages/spdl/io/lib || true
    "${pip[@]}" nvidia-dali-cuda120 || true
} >&2
echo "$prefix"
