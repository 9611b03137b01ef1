#!/usr/bin/env bash
# One job on two nodes of 8 GPUs. Submit it from a folder that both nodes share, with qhost's own arguments:
#
#   sbatch recipes/slurm.sh --parallel tp=8,ep=16 recipes/sft.lua model=/models/GLM-5.2-NVFP4 data=chats.jsonl
#
# Twenty minutes before the time is up, the run saves and stops. Submit it again to go on.
# --exclusive gives a job the cores alone. --mem=0 adds all the memory, which background saves need.
#
#SBATCH --job-name=qhost
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@1200
set -euo pipefail

# A task is a rank. Each sees all of its node's GPUs, as NCCL needs, and takes the one with its own number.
exec srun --gpu-bind=none "${QHOST:-build/qhost}" --device cuda "$@"
