#!/usr/bin/env bash
# Usage: ci/python-checks.sh [PYTEST_ARGUMENT...]
# Lints all Python, and tests the package as its wheel installs it.
set -euo pipefail
cd "$(dirname "$0")/.."

environment=$(ci/python.sh)
export PATH="$environment/bin:$PATH"
unset PYTHONPATH

ruff format --check
ruff check
mypy
# The stub against the module itself.
python -m mypy.stubtest --mypy-config-file pyproject.toml --allowlist <(echo ferrow._native.__all__) ferrow._native
ferrow --version
pytest --quiet --numprocesses auto --maxprocesses 4 "$@"
