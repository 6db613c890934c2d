#!/usr/bin/env bash
# Usage: sbatch train.sbatch SCRIPT [ARGUMENT...]
# Trains with one task for each rank. On nodes with GPUs, ask for as many tasks as GPUs.
#SBATCH --job-name=train
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) WORLD_SIZE=$SLURM_NTASKS

# The servers end with the job. With this, a later job on the same nodes starts warm:
# export FERROW_SPILL_DIR=/local/ssd/$USER/ferrow

# Without --kill-on-bad-exit, PyTorch's ranks would wait for one that has died.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python "$@"' rank "$@"
