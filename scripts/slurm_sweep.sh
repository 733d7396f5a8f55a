#!/usr/bin/env bash
# One run of a sweep in each task of an array; `relood sweep --list` gives the indices:
#   sbatch --array=0-9 scripts/slurm_sweep.sh --config losses --out runs/losses --data.root imagenet --data-root data
#SBATCH --job-name=relood-sweep
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=48
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -uo pipefail

python -m relood sweep "$@" --index "$SLURM_ARRAY_TASK_ID" &
sweep=$!
trap 'kill -TERM "$sweep"; wait "$sweep"; scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"' USR1
wait "$sweep"
