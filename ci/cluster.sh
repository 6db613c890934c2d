#!/usr/bin/env bash
# Usage: ci/cluster.sh [PYTEST_ARGUMENT...]
# Tests jobs and training under Slurm and Open MPI, and the sample systemd unit. It needs root.
set -euo pipefail
cd "$(dirname "$0")/.."

ci/install.sh slurm-wlm=/usr/sbin/slurmctld systemd=systemd-analyze \
    libpmix-dev=/usr/share/doc/libpmix-dev
PATH=$(ci/python.sh)/bin:$PATH
pytest --quiet --numprocesses 2 crates/ferrow-python/tests/cluster "$@"
